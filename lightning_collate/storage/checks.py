"""Looks over prepared data for what would make its scores misleading."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_collate.errors import Setting
from lightning_collate.readers.layout import listing
from lightning_collate.readers.records import Finding, Notes, Record, Remark
from lightning_collate.readers.tables.names import is_fraction
from lightning_collate.storage.flat import Store
from lightning_collate.storage.labels import PLACEHOLDERS

FEWEST_ROWS = 20  # below this, a share says little
MOST_SHARED = 0.5  # of an evaluation split's inputs that training has too; past it, a run stops
MOST_UNSEEN = 0.5  # of an evaluation split's labels that training lacks; likewise
MOST_UNSEEN_OF_SEVERAL = 0.9  # A small detection set has classes too rare to be in every split.
MOST_REPEATED = 0.4
MOST_DROPPED = 0.1
MOST_CONTRADICTED = 0.25  # of the training rows, whose input has another label too
MISSING_VALUES = ("#n/a", "n/a", "nan", "<na>", "null", "\\n")  # as spreadsheets and SQL write them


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
        found = [*self._overlaps(), *self._repetition(), *self._dropped(notes)]
        if self.classes:
            found += [*self._class_count(), *self._contradictions(), *self._evaluation_labels()]
        return found

    def _overlaps(self) -> Iterator[Finding]:
        keys = self.store.array("keys")
        for one, other in (("train", "val"), ("train", "test"), ("val", "test")):
            # The data's own test split is compared with the splits that the data states.
            rows = self.given if other == "test" and other in self.given else self.rows
            if one not in rows or other not in rows:
                continue
            ours, theirs = keys[rows[one]], keys[rows[other]]
            shared = np.intersect1d(ours, theirs)
            if len(shared):
                share = len(shared) / len(np.unique(theirs))
                is_leak = one == "train" and share >= MOST_SHARED and len(shared) >= FEWEST_ROWS / 2
                first, second = (
                    self.records[rows[split][np.argmax(found == shared[0])]].where
                    for split, found in ((one, ours), (other, theirs))
                )
                yield Finding(
                    f"{len(shared)} of the {other} inputs ({share:.1%}) are in the {one} split "
                    f"too, such as {second} and {first}",
                    is_leak,
                )
            if self.groups is not None:
                both = np.intersect1d(self.groups[rows[one]], self.groups[rows[other]])
                if count := np.count_nonzero(both):  # 0 stands for no group
                    yield Finding(f"{count} group(s) are in both the {one} and the {other} split")

    def _repetition(self) -> Iterator[Finding]:
        for split, rows in self.given.items():
            repeats = len(rows) - len(np.unique(self.store.array("keys")[rows]))
            if len(rows) >= FEWEST_ROWS and repeats >= MOST_REPEATED * len(rows):
                yield Finding(f"{repeats} of the {len(rows)} {split} rows repeat an earlier input")

    def _dropped(self, notes: Notes) -> Iterator[Finding]:
        count = notes.lost.total()
        total = count + len(self.store.array("keys"))
        if count >= MOST_DROPPED * total:
            reasons = ", ".join(f"{n} for {why}" for why, n in notes.lost.items())
            yield Finding(f"{count / total:.0%} of the {total} rows were dropped: {reasons}")

    def _class_count(self) -> Iterator[Finding]:
        if self.store.is_ragged("labels") or len(self.given.get("train", ())) < FEWEST_ROWS:
            return
        rows = len(self.given["train"])
        names = [self.classes[n] for n in np.unique(self._labels(self.given["train"]))]
        count = f"{len(names)} classes in {rows} training rows ({listing(names, 4)})"
        if len(names) > FEWEST_ROWS / 2 and sum(map(is_fraction, names)) * 2 > len(names):
            problem = "the labels look like real numbers, which is regression, not classes"
            yield Finding(f"{problem}: {count}", len(names) > max(rows / 100, FEWEST_ROWS))
        if len(names) >= rows / 2:
            # With one example a class, evaluation data of the user's own can still be scored.
            stops = len(names) >= 0.8 * rows and len(self.given) == 1
            yield Finding(f"{count}: the labels look like ids or free text", stops)
        known = set(names)
        if doubled := [name for name in names if f"{name}.0" in known]:
            yield Finding(f"{count}: {doubled[0]!r} and '{doubled[0]}.0' are two classes")
        if gaps := [name for name in names if name.lower() in MISSING_VALUES]:
            yield Finding(f"the class {gaps[0]!r} looks like a missing label; a blank is dropped")
        parts = ([part.strip() for part in re.split("[,;|]| (?=\\w)", name)] for name in names)
        if sum(len(each) > 1 and known.issuperset(each) for each in parts) >= 3:
            problem = f"{count}: some look like several labels; see "
            yield Finding(Remark(problem, Setting("multi_label")))

    def _contradictions(self) -> Iterator[Finding]:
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
            yield Finding(
                f"{count} of the {len(rows)} training rows have an input that has another label "
                f"too, such as {first} and {second}: is a row one label or box of several?"
            )

    def _evaluation_labels(self) -> Iterator[Finding]:
        if "train" not in self.rows:
            return
        trained = np.bincount(self._labels(self.rows["train"]), minlength=len(self.classes))
        most = MOST_UNSEEN_OF_SEVERAL if self.store.is_ragged("labels") else MOST_UNSEEN
        for split in ("val", "test"):
            labels = self._labels(self.rows[split]) if split in self.rows else np.zeros(0, int)
            present = np.unique(labels)
            if unseen := [self.classes[n] for n in present if not trained[n]]:
                share = np.mean(trained[labels] == 0)
                yield Finding(
                    f"{share:.0%} of the {split} labels are of classes that training lacks: "
                    f"{listing(unseen)}",
                    bool(share >= most) and len(labels) >= FEWEST_ROWS / 2,
                )
            elif len(present) == 1 and (trained[present[0]] / trained.sum()) ** len(labels) < 1e-3:
                name = self.classes[present[0]]
                yield Finding(
                    f"all {len(labels)} {split} labels are {name!r}, which may be a placeholder",
                    len(labels) >= FEWEST_ROWS and name.lower() in {"0", *PLACEHOLDERS},
                )

    def _labels(self, rows: np.ndarray) -> np.ndarray:
        if self.store.is_ragged("labels"):
            return self.store.ragged("labels").gather(rows).values
        return self.store.array("labels")[rows]
