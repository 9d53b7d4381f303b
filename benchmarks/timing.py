"""Time our code against a peer's: interleaved rounds, medians and spread."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple


class Row(NamedTuple):
    """Median seconds a call. `low` and `high` are the quartiles of the rounds' own speed-ups.

    `row._asdict()` converts to JSON, and `Row(**data)` reads it back.
    """

    work: str
    peer_name: str
    ours: float
    peer: float
    copy: float | None
    speedup: float
    low: float
    high: float
    reach: float

    @property
    def reached(self) -> bool:
        return self.speedup >= self.reach


def compare(
    work: str,
    peer_name: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    *,
    reach: float,
    copy: Callable[[], object] | None = None,
    rounds: int = 15,
    round_seconds: float = 0.02,
) -> Row:
    """Time the calls, `copy` being the physical limit. Check that the outputs agree beforehand.

    Each is called once to warm up and once to see how many calls fill `round_seconds`.
    """
    calls = [ours, peer] if copy is None else [ours, peer, copy]
    for call in calls:
        call()
    repeats = [max(1, int(round_seconds / _seconds(call, 1))) for call in calls]
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds):
        # The order rotates, so that no call always inherits the same one's cache and heap.
        for offset in range(len(calls)):
            i = (turn + offset) % len(calls)
            times[i].append(_seconds(calls[i], repeats[i]))
    medians = [statistics.median(each) for each in times]
    ratios = [theirs / mine for mine, theirs in zip(times[0], times[1], strict=True)]
    low, _, high = statistics.quantiles(ratios, method="inclusive") if rounds > 1 else ratios * 3
    limit = None if copy is None else medians[2]
    speedup = statistics.median(ratios)
    return Row(work, peer_name, medians[0], medians[1], limit, speedup, low, high, reach)


def against_each(
    work: str,
    ours: Callable[[], object],
    peers: Mapping[str, Callable[[], object]],
    *,
    reach: float,
    **options: Any,
) -> Iterator[Row]:
    """The row of the first peer, which `reach` is set against, and that of any stronger one."""
    (name, usual), *others = peers.items()
    yield (first := compare(work, name, ours, usual, reach=reach, **options))
    rows = (compare(work, name, ours, peer, reach=1, **options) for name, peer in others)
    yield from (row for row in rows if row.speedup < first.speedup)


def markdown_table(rows: Iterable[Row]) -> str:
    lines = [
        "| Work | Peer | Ours | Peer's | Plain copy | Speed-up (quartiles) | Target |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    for row in rows:
        times = " | ".join(_duration(seconds) for seconds in (row.ours, row.peer, row.copy))
        lines.append(
            f"| {row.work} | {row.peer_name} | {times} "
            f"| {row.speedup:.2f}x ({row.low:.2f} to {row.high:.2f}) "
            f"| {row.reach:g}x, {'met' if row.reached else 'missed'} |"
        )
    return "\n".join(lines)


def _seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs" if seconds >= 1e-5 else f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
