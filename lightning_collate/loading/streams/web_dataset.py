"""Reads a WebDataset: its own pipeline, run on one shard at a time."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from lightning_collate.errors import InputError
from lightning_collate.loading.seeding import derive_seed
from lightning_collate.loading.streams.stream import OpenShard, Stream, Visit, shards_identity

# Stages by name. Those that share out shards would do so a second time.
SHARING = ("split_by_node", "split_by_worker", "single_node_only", "check_empty")
SHUFFLING = ("_shuffle", "detshuffle")
OPENING = ("StreamingOpen", "FileCache", "url_opener", "cached_url_opener")


class _Skipped(NamedTuple):
    """Stands for a sample that a stage's `handler` has let go."""

    reason: str


class WebDatasetStream(Stream):
    """It has no state, so a resumed reader skips forward in the one shard that it was in."""

    runs_users_code, has_state = True, False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        first, *stages = dataset.pipeline
        self.urls = list(getattr(first, "urls", ()))
        if any(kind.__name__ == "WebDataset" for kind in type(dataset).__mro__):
            # All that it has before its opener are splitters, under any name, and a shard shuffle.
            stages = stages[next((n for n, s in enumerate(stages) if _name(s) in OPENING), 0) :]
        self.stages = [stage for stage in stages if _name(stage) not in SHARING]
        names = [_name(stage) for stage in self.stages]
        if not self.urls:
            raise InputError(f"a WebDataset must start with its shards' URLs, not {_name(first)}")
        if "_batched" in names and "_unbatched" not in names:
            raise InputError("leave .batched() out of the WebDataset: batches are planned for you")
        if dataset.repetitions != 1 or "Resampled" in _name(first):
            warnings.warn(
                "a WebDataset's resampled, repeat() and with_epoch() are set aside: a pass reads "
                "each shard once, and steps_per_epoch sets the length of an epoch",
                stacklevel=2,
            )
        self.is_sliced = islice.__name__ in names  # which must count across the shards
        if self.is_sliced:
            self.more_shards = "list fewer shards in place of slice()"

    def shard_count(self, readers: int) -> int:
        return 1 if self.is_sliced else len(self.urls)

    def shard_name(self, visit: Visit) -> str:
        return f"{self.urls[0]} or a later shard" if self.is_sliced else self.urls[visit.shard]

    def identity(self) -> dict[str, Any]:
        return shards_identity(self.urls)

    def open(self, visit: Visit, state: Any) -> OpenShard:
        urls = self.urls if self.is_sliced else [self.urls[visit.shard]]
        skipped: list[_Skipped] = []
        records: Any = iter([{"url": url} for url in urls])
        for number, stage in enumerate(self._reading_stages()):
            if _name(stage) not in SHUFFLING:
                records = self.dataset.invoke(_counting(stage, skipped), records)
            elif visit.seed is not None and not self.is_sliced:
                records = _reseeded(stage, derive_seed(visit.seed, visit.shard, number))(records)
        return OpenShard(_with_skipped(records, skipped))

    def encode(
        self, records: list[Any], counts: Counter[str]
    ) -> tuple[list[Any], Sequence[int] | None]:
        rows = [row for row, record in enumerate(records) if type(record) is not _Skipped]
        if len(rows) == len(records):
            return records, None
        counts.update(record.reason for record in records if type(record) is _Skipped)
        return [records[row] for row in rows], rows

    def _reading_stages(self) -> Iterator[Any]:
        """Whatever `handler` says, a shard that cannot be read whole is tried again or refused."""
        from webdataset import filters, reraise_exception, tariterators

        for stage in self.stages:
            name = _name(stage)
            if name == "tarfile_samples":  # three stages in one
                options = {k: v for k, v in stage.kw.items() if k != "handler"}
                yield from (tariterators.url_opener, _guarded)
                yield partial(tariterators.tar_file_expander, **options)
                yield filters.FilterFunction(tariterators.group_by_keys, handler=_handler(stage))
            elif name in OPENING:
                yield from (_with_handler(stage, reraise_exception), _guarded)
            else:
                is_reading = name == "tar_file_expander"
                yield _with_handler(stage, reraise_exception) if is_reading else stage


class _WholeFile:
    """`tarfile` stops at a tar's end mark. If the file ends first, it stops too, silently."""

    def __init__(self, file: Any) -> None:
        self.file = file

    def read(self, size: int = -1) -> bytes:
        if data := self.file.read(size):
            return data
        self.file.close()  # a pipe raises here if its command has failed
        raise EOFError("the shard is truncated: it ends before the end mark of a tar file")

    def __repr__(self) -> str:
        return "the shard"


def _guarded(opened: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for shard in opened:
        yield shard | {"stream": _WholeFile(shard["stream"])}


def _name(stage: Any) -> str:
    function = getattr(stage, "f", stage)
    return getattr(function, "__name__", type(function).__name__)


def _reseeded(stage: Any, seed: int) -> Callable[[Any], Any]:
    """Its own seed is the time of day, or the same in every pass."""
    from webdataset import shuffle

    if not hasattr(stage, "kw"):
        return shuffle(stage.bufsize, stage.initial, seed=seed)
    return shuffle(*stage.args[:2], **stage.kw | {"rng": None, "seed": seed})


def _handler(stage: Any) -> Any:
    from webdataset import reraise_exception

    options = stage.kw if hasattr(stage, "kw") else getattr(stage, "__dict__", {})
    return options.get("handler", reraise_exception)


def _with_handler(stage: Any, handler: Callable[[Exception], bool]) -> Any:
    stage = copy.copy(stage)
    if "handler" in getattr(stage, "kw", ()):
        stage.kw = stage.kw | {"handler": handler}
    elif hasattr(stage, "handler"):
        stage.handler = handler
    return stage


def _counting(stage: Any, skipped: list[_Skipped]) -> Any:
    handler = _handler(stage)

    def count(error: Exception) -> bool:
        if not handler(error):  # the pipeline would end here, as if the shard had
            raise error
        skipped.append(_Skipped(f"sample(s) left out by a handler of {type(error).__name__}"))
        return True

    return _with_handler(stage, count)


def _with_skipped(records: Iterator[Any], skipped: list[_Skipped]) -> Iterator[Any]:
    for record in records:
        while skipped:
            yield skipped.pop()
        yield record
    yield from skipped
