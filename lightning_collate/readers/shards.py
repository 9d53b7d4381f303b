"""Which files make up each split: shards are joined, and rivals are chosen between or refused."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.readers.choices import PATH_OPTIONS, Choice
from lightning_collate.readers.layout import SPLIT_WORDS, SPLITS, eval_twins, listing
from lightning_collate.readers.tables.names import words

COUNTED = re.compile(r"\d+[-_]of[-_](\d+)(?:[-_][0-9a-f]{6,})?")  # 00003-of-00008-<hash>
# Shards share a row by chance. Training folds share half of theirs or more, and subsets all.
MOST_SHARED_ROWS = 0.25


@dataclass
class Grouping:
    """The paths of each split, and the rival sets of paths that claimed it too."""

    chosen: dict[str, list[Path]] = field(default_factory=dict)
    rivals: dict[str, list[list[Path]]] = field(default_factory=dict)

    def choice(self, split: str, paths: Sequence[Path]) -> Choice:
        """The options that read `paths` as this split, and the other splits as they are."""
        groups = self.chosen | {split: list(paths)}
        if len(paths) == 1:  # a fold goes with the other splits' files of its number
            for name, group in groups.items():
                groups[name] = [p for p in group if _numbers(p) == _numbers(paths[0])] or group
        return {PATH_OPTIONS[s]: g[0] if len(g) == 1 else g for s, g in groups.items()}


def group_by_split(paths: Sequence[Path], split_of: Callable[[Path], str | None]) -> Grouping:
    """Paths that differ only in numbers form a set. A split takes its shortest-named set."""
    found: dict[str | None, dict[tuple[str, ...], list[Path]]] = {}
    for path in paths:
        pattern = re.sub(r"\d+", "0", COUNTED.sub("0-of-0", str(path)))
        key = (pattern, *COUNTED.findall(path.name))
        found.setdefault(split_of(path), {}).setdefault(key, []).append(path)
    if "train" in found and "val" not in found:
        training = [group[0] for group in found["train"].values()]
        twins = {k: g for k, g in found.get(None, {}).items() if eval_twins(training, g[:1])}
        found |= {"val": twins} if twins else {}
    if "train" not in found and None in found:
        found["train"] = found.pop(None)
    grouping = Grouping()
    for split in filter(found.__contains__, SPLITS):
        sets = found[split]
        order = sorted(sets, key=lambda key: (len(key[0]), key))
        grouping.chosen[split], *grouping.rivals[split] = (sets[key] for key in order)
    return grouping


def is_plain_choice(chosen: Sequence[Path], rivals: Sequence[Sequence[Path]]) -> bool:
    """Whether each rival's name only adds to the chosen one, as `train_small` does to `train`."""
    ours = _name_words(chosen[0])
    states_split = not ours.isdisjoint(SPLIT_WORDS)
    return all(
        ours == _name_words(rival) or (states_split and ours < _name_words(rival))
        for rival, *_ in rivals
    ) and not any(COUNTED.search(r.name) and r.suffix == chosen[0].suffix for r, *_ in rivals)


def are_named_folds(chosen: dict[str, list[Path]]) -> bool:
    """Two folds share no training rows, so only their names give them away."""
    folded = [g for g in chosen.values() if len(g) > 1 and "fold" in _name_words(g[0])]
    return len(folded) > 1 and not any(map(are_counted, folded))


def are_counted(paths: Sequence[Path]) -> bool:
    return all(COUNTED.search(path.name) for path in paths)


def doubt_about(paths: Sequence[Path]) -> str | None:
    """Why these may not be all the shards of one split."""
    if are_counted(paths):
        total = int(COUNTED.findall(paths[0].name)[-1])
        return None if len(paths) >= total else f"only {len(paths)} of {total} shards are there"
    numbers = zip(*map(_numbers, paths), strict=False)
    runs = [list(range(start, start + len(paths))) for start in (0, 1)]
    if len(paths) == 1 or any(sorted(column) in runs for column in numbers):
        return None
    return f"{listing(paths)} are joined, though they are not numbered like shards"


class OverlapWatch:
    """Compares each file's rows with those of the file before it."""

    def __init__(self) -> None:
        self.shared = 0.0
        self._before = np.zeros(0, np.int64)
        self._repeated = 0.0

    def watch(self, records: Iterable[Any]) -> Iterator[Any]:
        """Pass a file's records on. Then `shared` is the share of rows beyond chance in both."""
        hashes = array("q")
        for record in records:
            hashes.append(hash((_identity(record[0]), _identity(record[1]))))
            yield record
        rows, counts = np.unique(hashes, return_counts=True)
        repeated = counts[counts > 1].sum() / max(len(hashes), 1)
        common = len(np.intersect1d(rows, self._before, assume_unique=True))
        share = common / max(min(len(rows), len(self._before)), 1)
        # Where rows repeat within a file, as many are expected to repeat between files.
        self.shared = share if share > MOST_SHARED_ROWS + max(repeated, self._repeated) else 0
        self._before, self._repeated = rows, repeated


def _identity(value: Any) -> Any:
    if isinstance(value, Path):
        return value.name, value.stat().st_size
    return value.tobytes() if isinstance(value, np.ndarray) else str(value)


def _numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path.name)]


def _name_words(path: Path) -> set[str]:
    stem = re.sub(r"(\.(?!train|dev|val|test)\w+){1,2}$", "", path.name)
    return set(words(re.sub(r"\d+", " ", stem)))
