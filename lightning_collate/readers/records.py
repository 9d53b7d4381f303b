"""What readers take and give. `where` is always a place a user can open, such as `a.csv:12`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from lightning_collate.errors import InputError

Item = TypeVar("Item")
Column = str | int | Sequence[str | int] | None  # a name, a position, or a list of them
Label = str | tuple[str, ...]  # a tuple only under `multi_label`
PLACES_KEPT_A_REASON = 1000


class Place(str):
    """A `where` that also holds its row's id, as (column, value), and its group."""

    id: tuple[str, str] | None = None
    group: str | None = None
    source: int = -1  # in a mixture


def placed(where: str, *, id: tuple[str, str] | None = None, group: str | None = None) -> Place:
    place = Place(where)
    place.id, place.group = id, group
    return place


class Record(NamedTuple):
    """One sample, as a task reads it. Its values must pickle.

    Args:
        input: A text, an array, the `Path` of a file, or anything else. Equal inputs stay on one
            side of the splits that we make; files are compared by their bytes.
        target: A class, a list of classes such as one tag a word, or any other answer.
        where: A place that a user can open, such as `a.csv:12`, for messages and predictions.
        split: `train`, `val` or `test`, if the data says so.
        extra: Whatever else `encode_records` needs.
        group: Records of one group, such as a speaker, stay on one side of the splits that we make.

    >>> Record("play some jazz", "music", "requests.csv:2").split is None
    True
    """

    input: Any
    target: Any = None
    where: str = ""
    split: str | None = None
    extra: Any = None
    group: Any = None


class LabelledText(NamedTuple):
    text: str
    label: Label
    where: str


class LabelledSeries(NamedTuple):
    values: np.ndarray  # float32 (T, channels), T >= 1, NaN where a value is missing
    label: Label
    where: str


class Pair(NamedTuple):
    source: str
    target: str
    where: str


class LabelledImage(NamedTuple):
    image: Path | np.ndarray  # a file that is known to decode, or uint8 (H, W, 1 or 3)
    label: Label
    where: str


@dataclass(frozen=True)
class ReadOptions:
    """What the user stated. `None` means: recognise it."""

    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    header: bool | None = None
    text_column: Column = None
    image_column: str | int | None = None
    label_column: Column = None
    source: Column = None
    target: Column = None
    group_column: str | int | None = None
    id_column: str | int | None = None
    multi_label: bool | str = False  # a text is the separator between a cell's labels
    label_separator: str | None = None  # keep the part of a label before this, as in TREC
    skip_corrupt: bool = False
    masks: bool = False
    keypoints: bool = False


@dataclass
class Notes:
    """What reading chose, changed and dropped. The user is told, and `mode=inspect` lists it.

    >>> notes = Notes()
    >>> notes.drop("blank text", "a.csv:7")
    >>> notes.count("cut {} row(s)", 2)
    >>> notes.as_json()["dropped"], notes.as_json()["choices"]
    ({'blank text': 1}, ['cut 2 row(s)'])
    """

    choices: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def count(self, remark: str, times: int) -> None:
        """Add to a total that is told at the end, in place of the `{}` in `remark`."""
        self.counts[remark] += int(times)

    def as_json(self) -> dict[str, Any]:
        """`choices`, with the totals among them; `dropped`; and `places`."""
        totals = [remark.replace("{}", str(n)) for remark, n in self.counts.items() if n]
        choices = self.choices + totals
        return {"choices": choices, "dropped": dict(self.dropped), "places": self.places}

    def tell(self, choice: str) -> None:
        """Say once how the data was read."""
        if choice not in self.choices:
            self.choices.append(choice)

    def warn(self, doubt: str) -> None:
        """Add to the one warning about the data, which `metrics.json` repeats."""
        if doubt not in self.warnings:
            self.warnings.append(doubt)

    def drop(self, reason: str, where: str) -> None:
        """Count a record that is left out."""
        self.dropped[reason] += 1
        if self.dropped[reason] <= PLACES_KEPT_A_REASON:
            self.places.setdefault(reason, []).append(where)


class Columns(NamedTuple):
    """A table's column names, and those that were chosen. A column with no name is ""."""

    header: list[str]
    input: str
    target: str


@dataclass
class Source(Generic[Item]):
    """A recognised data set. Making one is cheap; calling a split streams its records.

    Args:
        format: A name for how the data is read.
        files: Every file whose bytes or name decide the records. They key the cache; with none,
            the records are read at every start to do that.
        splits: `train`, `val` or `test` -> a function of `Notes` that yields `Record`s, or
            `(input, target, where)`. Data with no splits is `train`.
        classes: The classes that the data declares, in order, used or not.
        category_ids: The user's own id of each class.
        unused: Why a file or folder is not read. Others that `files` lacks get a general reason.
        columns: For a table, what was chosen, so that all its splits are read alike.
        version: Keys the cache in place of `files`: the name of a published data set, say.

    >>> source = Source("list", [], {"train": lambda notes: iter([("hello", "greeting", "row 1")])})
    >>> [(split, record.target) for split, record in source.records(Notes())]
    [('train', 'greeting')]
    """

    format: str
    files: list[Path]
    splits: dict[str, Callable[[Notes], Iterator[Item]]]
    classes: list[str] = field(default_factory=list)
    category_ids: dict[str, int] = field(default_factory=dict)
    unused: dict[Path, str] = field(default_factory=dict)
    columns: Columns | None = None
    version: str = ""

    def records(self, notes: Notes) -> Iterator[tuple[str, Record]]:
        """Each record with its split. One read as `train` may name a split that has no reader."""
        for name, read in self.splits.items():
            for item in read(notes):
                record = Record(*item)  # type: ignore[misc]
                split = name if record.split is None or name == "predict" else record.split
                if split != name and split not in ("train", "val", "test"):
                    raise InputError(
                        f"{record.where}: the split {split!r} is not train, val or test"
                    )
                if split == name or (name == "train" and split not in self.splits):
                    yield split, record
                else:
                    notes.drop(f"in the {name} data, but of the {split} split", record.where)
