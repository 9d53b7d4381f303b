"""What readers take and give. `where` is always a place a user can open, such as `a.csv:12`."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Record = TypeVar("Record")
PLACES_KEPT_A_REASON = 1000


class LabelledText(NamedTuple):
    text: str
    label: str
    where: str


class LabelledSeries(NamedTuple):
    values: np.ndarray  # float32 (T, channels), T >= 1, NaN where a value is missing
    label: str
    where: str


class Pair(NamedTuple):
    source: str
    target: str
    where: str


class LabelledImage(NamedTuple):
    image: Path | np.ndarray  # a file that is known to decode, or uint8 (H, W, 1 or 3)
    label: str
    where: str


class AnnotatedImage(NamedTuple):
    path: Path  # known to decode
    width: int  # as displayed, after EXIF rotation; the boxes are in the same frame
    height: int
    boxes: np.ndarray  # float32 (N, 4) xyxy pixels from 0, inside the image, none degenerate
    labels: list[str]
    crowd: np.ndarray  # bool (N,)
    difficult: np.ndarray  # bool (N,)
    where: str


@dataclass(frozen=True)
class ReadOptions:
    """What the user stated. `None` means: recognise it."""

    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    header: bool | None = None
    text_column: str | int | None = None
    label_column: str | int | None = None
    source: str | int | None = None
    target: str | int | None = None
    label_separator: str | None = None  # keep the part of a label before this, as in TREC
    skip_corrupt: bool = False


@dataclass
class Notes:
    """What reading chose and dropped, for the user to see."""

    choices: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)

    def tell(self, choice: str) -> None:
        if choice not in self.choices:
            self.choices.append(choice)

    def drop(self, reason: str, where: str) -> None:
        self.dropped[reason] += 1
        if self.dropped[reason] <= PLACES_KEPT_A_REASON:
            self.places.setdefault(reason, []).append(where)


@dataclass
class Source(Generic[Record]):
    """A recognised data set. Making one is cheap; calling a split streams its records."""

    format: str
    files: list[Path]  # every file whose bytes or name decide the records
    splits: dict[str, Callable[[Notes], Iterator[Record]]]  # of train, val, test; unsplit is train
    classes: list[str] = field(default_factory=list)  # as declared, in order, used or not
    category_ids: dict[str, int] = field(default_factory=dict)  # the user's own id of a class
