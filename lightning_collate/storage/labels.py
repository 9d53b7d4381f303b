"""Numbers the classes, with one map for all splits and one class for each label's spellings."""

import re
from array import array
from collections.abc import Sequence
from unicodedata import normalize

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Notes, Remark
from lightning_collate.readers.refusals import offer
from lightning_collate.readers.tables.names import is_number
from lightning_collate.storage.flat import Store, StoreWriter
from lightning_collate.storage.prepared import Schema

RecordLabels = str | Sequence[str] | None
KINDS = {"none": "no label", "one": "one label", "several": "a sequence of labels"}
# What published test sets hold in place of their withheld labels.
PLACEHOLDERS = {"-1", "-1.0", "-100", "-999", "?", "-", "n/a", "na", "nan", "none", "null"}
PLACEHOLDERS |= {"unknown", "unlabeled", "unlabelled", "test"}

# How spreadsheets, SQL and data frames write a missing value; and words that may also be a class.
MISSING = {"#n/a", "#value!", "#ref!", "#name?", "#div/0!", "#null!", "#num!"}
MISSING |= {"n/a", "nan", "<na>", "null", "\\n"}
MAYBE_MISSING = {"NA", "None", "none", "?", "-"}
WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9]\d*))(?:\.0*)?")


def plain_spelling(label: str) -> str:
    """The same for spellings that can only mean one label.

    >>> [plain_spelling(label) for label in ("1.0", "+1", "TRUE", "1.10", "Pos")]
    ['1', '1', 'true', '1.10', 'Pos']
    """
    if number := WHOLE_NUMBER.fullmatch(label.strip()):
        return number[1]
    label = normalize("NFC", " ".join(label.split()) or label)
    return label.lower() if label.lower() in ("true", "false") else label


def loose_spelling(label: str) -> str:
    """The same for spellings that may mean one label. A lone letter keeps its case.

    >>> [loose_spelling(label) for label in ("Pos.", "not_spam", "07", "C++", "A-", "A")]
    ['pos', 'not spam', '7', 'c++', 'a-', 'A']
    """
    label = normalize("NFKC", plain_spelling(label))
    if label.isdecimal():
        return label.lstrip("0") or "0"
    bare = re.sub(r"(?<=[^\W\d])[ _-]+(?=[^\W\d])", " ", label.strip(" .,;:!\"'"))
    return bare.casefold() if len(bare) > 1 else bare or label


class LabelCollector:
    """Labels are numbered as they come, and again in their final order once all have been seen.

    Args:
        schema: A trained model's, whose classes are then the only ones.
        declared: The classes that the data declares.
        spelling: The option `label_spelling`.
    """

    def __init__(
        self, schema: Schema | None, declared: list[str], spelling: str | None = None
    ) -> None:
        self.kind: str | None = None
        self._spelling = spelling
        self._merged: dict[str, str] = {}  # a spelling -> the class that it stands for
        self._schema = schema
        self._numbers = {name: n for n, name in enumerate(schema["classes"] if schema else ())}
        self._values, self._lengths = array("i"), array("i")
        self._declared = declared
        self._withheld: set[str] = set()
        self.unknown: dict[str, str] = {}  # a class that the schema lacks -> its first place
        # A checkpoint may know the classes by the numbers that the data now gives names to.
        is_numbered = self._numbers.keys() <= set(map(str, range(len(declared))))
        self._aliases = {name: str(n) for n, name in enumerate(declared) if schema and is_numbered}

    def add(self, labels: RecordLabels, where: str) -> None:
        kind = "none" if labels is None else "one" if isinstance(labels, str) else "several"
        self.kind = self.kind or kind
        if kind != self.kind:
            raise InputError(f"{where} has {KINDS[kind]}, and earlier records {KINDS[self.kind]}")
        names = [labels] if isinstance(labels, str) else labels or ()
        for name in names:
            if self._schema and name not in self._numbers:
                if self._aliases.get(name) in self._numbers:
                    name = self._aliases[name]
                elif known := self._known_as(name):
                    name = known
                else:
                    self.unknown[name] = where
            self._values.append(self._numbers.setdefault(name, len(self._numbers)))
        if kind == "several":
            self._lengths.append(len(names))

    def add_unknown(self) -> None:
        """An input to predict on gets a stand-in, so that its sample has the usual fields."""
        self.kind = self.kind or (self._schema or {}).get("labels", "one")
        if self.kind == "several":
            self._lengths.append(0)
        elif self.kind == "one":
            self._values.append(0)

    def is_missing(self, name: str) -> bool:
        """Whether this is a way to write that there is no label."""
        known = self._schema["classes"] if self._schema else self._declared
        if self._spelling == "exact" or name in known:
            return False
        if name.lower() in MISSING:
            return True
        if name not in MAYBE_MISSING:
            return False
        others = (n for n in self._numbers if n not in MAYBE_MISSING and n.lower() not in MISSING)
        return all(map(is_number, others)) or (name == "NA" and self._spelling == "merge")

    def missing(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows have such a label. It is then no class."""
        if self.kind != "one":
            return np.zeros(len(rows), bool)
        found = {n: name for name, n in self._numbers.items() if self.is_missing(name)}
        self._withheld |= set(found.values())
        return np.isin(np.asarray(self._values)[rows], list(found))

    def merge_spellings(self, notes: Notes) -> None:
        """Make one class of the spellings of one label, and refuse those that may be two."""
        if self._schema or self._spelling == "exact":
            return
        counts = np.bincount(self._values, minlength=len(self._numbers))
        uses = {name: counts[n] for name, n in self._numbers.items() if name not in self._withheld}
        alike: dict[str, list[str]] = {}
        for name in sorted(uses, key=lambda name: (-uses[name], name)):
            alike.setdefault(loose_spelling(name), []).append(name)
        readings = offer([{"label_spelling": "merge"}, {"label_spelling": "exact"}])
        for names in (names for names in alike.values() if len(names) > 1):
            is_plain = len(set(map(plain_spelling, names))) == 1
            shown = " and ".join(map(repr, names))
            if not is_plain and self._spelling is None:
                notes.refuse(Remark(f"the labels {shown} may be one class or not: set ", readings))
                continue
            declared = [name for name in self._declared if name in names]
            kept = declared[0] if declared else min(names, key=len) if is_plain else names[0]
            self._merged |= {name: kept for name in names if name != kept}
            notes.tell(f"the labels {shown} are one class, {kept!r}")
        if self.kind == "one" and "NA" in uses.keys() - {*self._declared} and not self._spelling:
            notes.refuse(Remark("the label 'NA' may be missing or a class: set ", readings))

    def _known_as(self, name: str) -> str | None:
        if self._spelling == "exact" or not self._schema:
            return None
        spelt = loose_spelling if self._spelling == "merge" else plain_spelling
        return next((each for each in self._schema["classes"] if spelt(each) == spelt(name)), None)

    def withheld(self, rows: np.ndarray, training: np.ndarray | None) -> np.ndarray:
        """Which of an evaluation split's rows have a placeholder that training does not know.

        Where samples have several labels, that is all rows if the split has no label at all.
        """
        if self.kind == "several" and training is not None:
            lengths = np.asarray(self._lengths)
            return np.full(len(rows), lengths[training].any() and not lengths[rows].any())
        suspects = {n: name for name, n in self._numbers.items() if name.lower() in PLACEHOLDERS}
        if self.kind != "one" or not suspects:
            return np.zeros(len(rows), bool)
        values = np.asarray(self._values)
        known = [n for n, name in suspects.items() if name not in self.unknown]
        known = known if training is None else values[training].tolist()
        withheld = suspects.keys() - set(known)
        self._withheld |= {suspects[n] for n in withheld}
        return np.isin(values[rows], list(withheld))

    def write(self, writer: StoreWriter) -> list[str]:
        """Write the column `labels`, and return the classes: the declared ones come first."""
        for name, where in self.unknown.items():
            if name not in self._withheld:
                raise InputError(f"{where}: the checkpoint was not trained on the class {name!r}")
        found = sorted(self._numbers.keys() - set(self._declared), key=_natural_order)
        others = self._withheld | self._merged.keys()
        classes = [name for name in (*self._declared, *found) if name not in others]
        classes = self._schema["classes"] if self._schema else classes
        number = {name: n for n, name in enumerate(classes)}
        final = [number.get(self._merged.get(name, name), 0) for name in self._numbers]
        ids = np.array(final or [0], np.int64)[self._values]
        if self.kind == "several":
            writer.append_chained("labels", ids, self._lengths)
        else:
            writer.append("labels", ids)
        return classes


def strata(store: Store) -> np.ndarray | None:
    """One class a row, to split and balance by. A row with several counts as its rarest."""
    labels = store.array("labels")
    if not store.is_ragged("labels"):
        return labels if len(labels) else None
    counts = np.diff(store.array("labels.offsets"))
    rarity = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    rarest = np.full(len(counts), -1)  # a row with no label is a class of its own
    np.maximum.at(rarest, np.arange(len(counts)).repeat(counts), rarity[labels])
    return rarest


def _natural_order(label: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]{1,18})", label)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], label
