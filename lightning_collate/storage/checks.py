"""Looks over prepared data for what would make its scores misleading."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_collate.readers.layout import listing
from lightning_collate.readers.records import Dropped, Finding, Notes, Record, Remark
from lightning_collate.readers.refusals import offer
from lightning_collate.readers.tables.names import is_fraction
from lightning_collate.storage.flat import Store
from lightning_collate.storage.labels import PLACEHOLDERS

FEWEST_ROWS = 20  # below this, a share says little
MOST_UNSEEN = 0.5  # of an evaluation split's labels that training lacks; past it, a run stops
MOST_UNSEEN_OF_SEVERAL = 0.9  # A small detection set has classes too rare to be in every split.
MOST_DROPPED = 0.1
DROPPED_ONCE_SCANNED = (
    Dropped.WITHHELD_LABEL,
    Dropped.MISSING_LABEL,
    Dropped.EVALUATION_INPUT,
    Dropped.NO_ROOM,
)
MOST_CONTRADICTED = 0.25  # of the training rows, whose input has another label too


def lost_rows(notes: Notes, scanned: int) -> list[Finding]:
    """A warning if many rows are left out, as the scores are then of part of the data."""
    count = notes.lost.total()
    total = scanned + count - sum(notes.lost[reason] for reason in DROPPED_ONCE_SCANNED)
    if not count or count < MOST_DROPPED * total:
        return []
    reasons = ", ".join(f"{n} for {why}" for why, n in notes.lost.items())
    return [Finding(f"{count / total:.0%} of the {total} rows were dropped: {reasons}")]


@dataclass
class Checks:
    """Works on the hashes and class ids that preparing has computed, so it reads no data again."""

    store: Store
    rows: dict[str, np.ndarray]
    given: dict[str, np.ndarray]  # the splits as the data states them
    classes: list[str]
    groups: np.ndarray | None
    records: Sequence[Record]

    def findings(self, notes: Notes) -> list[Finding]:
        """What stops a run, or deserves a warning. `notes` is told the rest."""
        found = list(self._overlaps(notes))
        if self.classes:
            self._tell_contradictions(notes)
            found += [*self._class_count(notes), *self._evaluation_labels(notes)]
        return found

    def _overlaps(self, notes: Notes) -> Iterator[Finding]:
        """Training shares inputs only if the user keeps them, or if it has no others."""
        keys = self.store.array("keys")
        for one, other in (("train", "val"), ("train", "test"), ("val", "test")):
            if one not in self.rows or other not in self.rows:
                continue
            ours, theirs = keys[self.rows[one]], keys[self.rows[other]]
            if len(shared := np.intersect1d(ours, theirs)):
                share = len(shared) / len(np.unique(theirs))
                first, second = (
                    self.records[self.rows[split][np.argmax(found == shared[0])]].where
                    for split, found in ((one, ours), (other, theirs))
                )
                text = (
                    f"{len(shared)} of the {other} inputs ({share:.1%}) are in the {one} split "
                    f"too, such as {second} and {first}"
                )
                if one == "train":
                    is_copy = len(shared) == len(np.unique(ours)) >= FEWEST_ROWS / 2
                    yield Finding(text, is_copy)
                else:
                    notes.tell(text)
            if self.groups is not None:
                both = np.intersect1d(self.groups[self.rows[one]], self.groups[self.rows[other]])
                if count := np.count_nonzero(both):  # 0 stands for no group
                    notes.tell(f"the data states {count} group(s) in both {one} and {other}")

    def _class_count(self, notes: Notes) -> Iterator[Finding]:
        if self.store.is_ragged("labels") or len(self.given.get("train", ())) < FEWEST_ROWS:
            return
        rows = len(self.given["train"])
        names = [self.classes[n] for n in np.unique(self._labels(self.given["train"]))]
        count = f"{len(names)} classes in {rows} training rows ({listing(names, 4)})"
        is_real = sum(map(is_fraction, names)) * 2 > len(names)
        if is_real and len(names) > max(rows / 100, FEWEST_ROWS):
            problem = "the labels look like real numbers, which is regression, not classes"
            yield Finding(f"{problem}: {count}", True)
        # With one example a class, evaluation data of the user's own can still be scored.
        if len(names) >= 0.8 * rows and len(self.given) == 1:
            yield Finding(f"{count}: the labels look like ids or free text", True)
        elif len(names) >= rows / 2:
            notes.tell(f"there are {count}")
        known = set(names)
        parts = ([part.strip() for part in re.split("[,;|]| (?=\\w)", name)] for name in names)
        if sum(len(each) > 1 and known.issuperset(each) for each in parts) >= 3:
            separator = True if any(re.search("[,;|]", name) for name in names) else " "
            problem = f"{count}: some look like several labels. To read them so, set "
            yield Finding(Remark(problem, offer([{"multi_label": separator}])), True)

    def _tell_contradictions(self, notes: Notes) -> None:
        if self.store.is_ragged("labels") or len(self.given.get("train", ())) < FEWEST_ROWS:
            return
        rows = self.given["train"]
        keys, labels = self.store.array("keys")[rows], self._labels(rows)
        _, firsts, inputs = np.unique(keys, return_index=True, return_inverse=True)
        differing = np.flatnonzero(labels != labels[firsts[inputs]])
        count = np.count_nonzero(np.isin(inputs, inputs[differing]))
        if count >= MOST_CONTRADICTED * len(rows):
            pair = firsts[inputs[differing[0]]], differing[0]
            first, second = (self.records[rows[n]].where for n in pair)
            notes.tell(
                f"{count} of the {len(rows)} training rows have an input that has another label "
                f"too, such as {first} and {second}; each row is one sample with one class"
            )

    def _evaluation_labels(self, notes: Notes) -> Iterator[Finding]:
        if "train" not in self.rows:
            return
        trained = np.bincount(self._labels(self.rows["train"]), minlength=len(self.classes))
        most = MOST_UNSEEN_OF_SEVERAL if self.store.is_ragged("labels") else MOST_UNSEEN
        for split in ("val", "test"):
            labels = self._labels(self.rows[split]) if split in self.rows else np.zeros(0, int)
            present = np.unique(labels)
            if unseen := [self.classes[n] for n in present if not trained[n]]:
                share = np.mean(trained[labels] == 0)
                text = f"{share:.0%} of the {split} labels are of classes that training lacks: "
                text += listing(unseen)
                stops = share >= most and len(labels) >= FEWEST_ROWS / 2
                if stops and self._were_left_out(present[trained[present] == 0], split):
                    text += ", since all their training rows are evaluated too. Split it anew"
            elif len(present) == 1 and (trained[present[0]] / trained.sum()) ** len(labels) < 1e-3:
                name = self.classes[present[0]]
                text = f"all {len(labels)} {split} labels are {name!r}, which may be a placeholder"
                stops = len(labels) >= FEWEST_ROWS and name.lower() in {"0", *PLACEHOLDERS}
            else:
                continue
            if stops:
                yield Finding(text, True)
            else:
                notes.tell(text)

    def _were_left_out(self, classes: np.ndarray, split: str) -> bool:
        """Whether the stated training data had these classes, before shared rows left it."""
        stated = self._labels(self.given["train"])
        return split in self.given and bool(np.isin(classes, stated).all())

    def _labels(self, rows: np.ndarray) -> np.ndarray:
        if self.store.is_ragged("labels"):
            return self.store.ragged("labels").gather(rows).values
        return self.store.array("labels")[rows]
