"""What readers take and give: options, records, their locations, and notes about the data."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from lightning_collate.errors import InputError, Setting, spelt_together
from lightning_collate.files import hide_secrets

Item = TypeVar("Item")
Column = str | int | Sequence[str | int] | None  # a name, a position, or a list of them
Label = str | tuple[str, ...]  # a tuple only under `multi_label`
PLACES_KEPT_A_REASON = 1000


class Location(str):
    """A place that a user can open, such as `a.csv:12`, which also holds its parts as data.

    Any text serves as a `where`. Our readers give these.

    Attributes:
        file: The file or URL.
        line: Its line, from 1, if it has lines and that is known.
        byte: Where the line starts, if its number is not known.
        id: The name and value of the row's id column.
        group: The value of the row's group column.
        guessed_group: That column's name, if no option has stated it.
        stated_split: The split that the row's split column, or the file's folder, states.
        source: The number of the row's source in a mixture, or -1.

    >>> where = Location("a.csv", 12)
    >>> where, where.file, Location("b.json", part="[3]")
    ('a.csv:12', 'a.csv', 'b.json[3]')
    """

    file: str
    line: int | None
    byte: int | None = None
    id: tuple[str, str] | None = None
    group: str | None = None
    guessed_group: str | None = None
    stated_split: str | None = None
    source: int = -1

    def __new__(cls, file: str, line: int | None = None, part: str = "") -> "Location":
        self = str.__new__(cls, file + part if line is None else f"{file}:{line}")
        self.file, self.line = file, line
        return self

    @staticmethod
    def of(where: str) -> "Location":
        """`where` itself if it is a `Location`. Any other text is taken to name a whole file."""
        return where if isinstance(where, Location) else Location(str(where))

    def of_row(self, **facts: Any) -> "Location":
        """Gives this location its row's id, group or split, and returns it."""
        vars(self).update(facts)
        return self


class Remark(str):
    """A text that keeps the options it names as data, so that a later run can spell them anew.

    >>> remark = Remark("set ", Setting("masks", True), " to read them")
    >>> remark, Remark.from_json(remark.as_json()) == remark
    ('set masks=True to read them', True)
    """

    parts: list[str | list[Setting]]  # A list is options that are to be given together.

    def __new__(cls, *given: str | Setting | list[Setting]) -> "Remark":
        parts: list[str | list[Setting]] = []
        for part in given:
            if isinstance(part, Remark):
                parts += part.parts
            else:
                parts.append([part] if isinstance(part, Setting) else part)
        texts = (part if isinstance(part, str) else spelt_together(part) for part in parts)
        self = str.__new__(cls, "".join(texts))
        self.parts = parts
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Remark, tuple(self.parts)

    def with_total(self, total: int) -> "Remark":
        """With the number in place of `{}`."""
        parts = (p.replace("{}", str(total)) if isinstance(p, str) else p for p in self.parts)
        return Remark(*parts)

    def as_json(self) -> list[Any]:
        def stored(setting: Setting) -> dict[str, Any]:
            fields = {key: value for key, value in setting._asdict().items() if value is not ...}
            return json.loads(json.dumps(fields, default=str))

        return [str(p) if isinstance(p, str) else list(map(stored, p)) for p in self.parts]

    @staticmethod
    def from_json(parts: list[Any]) -> "Remark":
        return Remark(*(p if isinstance(p, str) else [Setting(**s) for s in p] for p in parts))


class Finding(NamedTuple):
    """Something about the data that a user should know before trusting a score."""

    text: str
    stops: bool = False  # The scores would mean nothing.


class Dropped(StrEnum):
    """Why our readers leave a sample out. A user's own reason, as any text, counts alike."""

    BLANK_TEXT = "blank text"
    BLANK_IMAGE = "blank image"
    BLANK_LABEL = "blank label"
    BLANK_SIDE = "blank side"
    BLANK_PROMPT_OR_COMPLETION = "blank prompt or completion"
    NO_ANSWER = "no answer by the assistant"
    BAD_ANSWER = "answer that is rated bad"
    NO_ROOM = "prompt that leaves no room for its answer within max_length"
    WITHHELD_LABEL = "withheld label"
    MISSING_LABEL = "missing label"
    BLANK_SPLIT = "blank split"
    EVALUATION_INPUT = "training row whose input is in the validation or test data"
    EMPTY_SERIES = "empty series"
    CORRUPT_FILE = "corrupt or missing file"
    IMAGE_OUTSIDE_CLASSES = "image outside the class folders"
    IMAGE_IN_NO_SPLIT = "image in no split"
    ANNOTATION_IN_NO_SPLIT = "annotation in no split"
    LABELS_WITHOUT_IMAGE = "label file without an image in any split"


class Skipped(StrEnum):
    """Why our readers pass over something that was never a sample, so that no sample is lost."""

    EMPTY_ROW = "empty row"
    TITLE = "line above the table"
    REPEATED_HEADER = "repeated header"
    NOT_TEXT = "not a text file"
    NOT_AN_IMAGE = "not an image"
    DEGENERATE_BOX = "degenerate box"
    BOX_OF_UNLISTED_IMAGE = "box of an image that is not listed"
    ANNOTATION_WITHOUT_BOX = "annotation without a box"
    BACKGROUND = "box of the background"
    OTHER_SPLIT = "row of a split that is not read from this file"


class Unused(StrEnum):
    """Why a file is not read. A reason that names other files, or gives advice, is a `Remark`."""

    DOCUMENT = "it is a document, not data"
    HIDDEN = "it is hidden"
    OUTSIDE_LAYOUT = "it is no part of the layout that was recognised"
    UNLABELLED = "it has no labels"
    NO_SPLIT = "its name states no split"
    SURPLUS_SPLIT = "only one split each is read as train, validation and test"
    NO_CLASS = "it names no class"
    OTHER_TASK = "it is for another task"
    NOT_LISTED = "no annotation file that was read lists it"
    NOT_STREAMABLE = "it is not JSON Lines or Parquet"
    NOT_A_SHARD = "it is no shard of a split"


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
    sheet: str | int | None = None
    group_column: str | int | None = None  # `False` is none, as for the next
    split_column: str | int | None = None
    id_column: str | int | None = None
    multi_label: bool | str = False  # a text is the separator between a cell's labels
    label_separator: str | None = None  # keep the part of a label before this, as in TREC
    label_spelling: str | None = None
    box_format: str | None = None
    skip_corrupt: bool = False
    masks: bool = False
    keypoints: bool = False


@dataclass(frozen=True)
class LmOptions(ReadOptions):
    """`source` and `target` are the columns of the prompt and of the completion."""

    messages_column: str | None = None
    preferred: bool | None = None
    adapts: bool = True  # the option `adapt_data`
    documents: str = "file"  # what one text is in a text file: the file, a paragraph or a line
    part_characters: int = 32_768  # a longer file is read in parts of about this size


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
    faults: list[str] = field(default_factory=list)
    lost: Counter[str] = field(default_factory=Counter)  # The part of `dropped` that was samples.

    def count(self, remark: str, times: int) -> None:
        """Add to a total that is told at the end, in place of the `{}` in `remark`."""
        self.counts[remark] += int(times)

    def as_json(self) -> dict[str, Any]:
        """`choices`, with the totals among them; `dropped`; and `places`."""
        totals = [Remark(remark).with_total(n) for remark, n in self.counts.items() if n]
        return {
            "choices": self.choices + totals,
            "dropped": {str(reason): count for reason, count in self.dropped.items()},
            "places": {str(reason): list(map(str, at)) for reason, at in self.places.items()},
        }

    def tell(self, choice: str) -> None:
        """Say once how the data was read."""
        if choice not in self.choices:
            self.choices.append(choice)

    def warn(self, warning: str) -> None:
        """Add to the one warning about the data, which `metrics.json` repeats."""
        if warning not in self.warnings:
            self.warnings.append(warning)

    def refuse(self, fault: str) -> None:
        """Stop the run once all is read, unless `data_checks` is `warn`."""
        if fault not in self.faults:
            self.faults.append(fault)

    def drop(self, reason: str, where: str) -> None:
        """Count a record that is left out."""
        self.dropped[reason] += 1
        if not isinstance(reason, Skipped):
            self.lost[reason] += 1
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
        guards: Called before the records are cached. Each raises if a file has changed.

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
    guards: list[Callable[[], None]] = field(default_factory=list)

    def records(self, notes: Notes) -> Iterator[tuple[str, Record]]:
        """Each record with its split. One read as `train` may name a split that has no reader."""
        for name in self.splits:
            with blamed_on(f"reading the {name} data"):
                for record in self._with_stated_splits(name, notes):
                    if record.split is None or record.split == name or name == "predict":
                        yield name, record
                    elif record.split not in ("train", "val", "test"):
                        raise InputError(
                            f"{record.where}: the split {record.split!r} is not train, val or test"
                        )
                    elif name == "train" and record.split not in self.splits:
                        yield record.split, record
                    elif getattr(record.where, "stated_split", None):
                        notes.drop(Skipped.OTHER_SPLIT, record.where)
                    else:
                        reason = f"in the {name} data, but of the {record.split} split"
                        notes.drop(reason, record.where)

    def _with_stated_splits(self, name: str, notes: Notes) -> Iterator[Record]:
        """Data that is given for evaluation is whole, unless its rows state that very split."""

        def records(notes: Notes) -> Iterator[Record]:
            return (Record(*item) for item in self.splits[name](notes))  # type: ignore[misc]

        is_followed = True if name == "train" else None
        for record in records(notes):
            if split := getattr(record.where, "stated_split", None):
                if is_followed is None:
                    stated = (
                        getattr(each.where, "stated_split", None) for each in records(Notes())
                    )
                    is_followed = name in stated
                if is_followed:
                    record = record._replace(split=record.split or split)
            yield record


@contextmanager
def blamed_on(step: str) -> Iterator[None]:
    """An `OSError` in a task's own code is one line that names the step, and is not the cache's."""
    try:
        yield
    except OSError as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        shown = hide_secrets(reason)
        raise InputError(f"{step} failed: {shown}") from (error if shown == reason else None)
