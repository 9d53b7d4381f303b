"""Numbers the classes, with one map for all splits."""

import re
from array import array
from collections.abc import Sequence

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.storage.flat import Store, StoreWriter
from lightning_collate.storage.prepared import Schema

RecordLabels = str | Sequence[str] | None
KINDS = {"none": "no label", "one": "one label", "several": "a sequence of labels"}
# What published test sets hold in place of their withheld labels.
PLACEHOLDERS = {"-1", "-1.0", "-100", "-999", "?", "-", "n/a", "na", "nan", "none", "null"}
PLACEHOLDERS |= {"unknown", "unlabeled", "unlabelled", "test"}


class LabelCollector:
    """Labels are numbered as they come, and again in their final order once all have been seen."""

    def __init__(self, schema: Schema | None, declared: list[str]) -> None:
        self.kind: str | None = None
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
        classes = [name for name in (*self._declared, *found) if name not in self._withheld]
        classes = self._schema["classes"] if self._schema else classes
        number = {name: n for n, name in enumerate(classes)}
        ids = np.array([number.get(name, 0) for name in self._numbers] or [0], np.int64)[
            self._values
        ]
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
