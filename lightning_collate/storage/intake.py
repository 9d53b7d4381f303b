"""The one pass over a task's records: spool them, and keep what splitting and checking need."""

import hashlib
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers.accounting import offer_prediction
from lightning_collate.readers.layout import split_of
from lightning_collate.readers.records import Notes, Record, Source
from lightning_collate.storage.fingerprint import content_bytes, input_key
from lightning_collate.storage.labels import LabelCollector, RecordLabels
from lightning_collate.storage.spool import Spool

BLANK_ANSWERS = ("blank label", "blank side")


@dataclass
class Intake:
    rows: dict[str, np.ndarray]  # of each split that the data states
    keys: np.ndarray  # a hash of each row's input
    groups: np.ndarray | None  # a hash of each row's group; 0 where it has none
    training_digest: bytes
    held_out_digest: bytes  # of the validation and test records that the data states


def take_in(
    records: Iterable[tuple[str, Record]],
    labels_of: Callable[[Record], RecordLabels],
    spool: Spool,
    labels: LabelCollector,
    stored_as: Mapping[str, str],
) -> Intake:
    """The digest counts a class by what it is `stored_as`, where the file numbers its classes."""
    rows: dict[str, array[int]] = defaultdict(lambda: array("q"))
    keys, groups, digest = bytearray(), bytearray(), hashlib.blake2b(digest_size=16)
    held_out = hashlib.blake2b(digest_size=16)
    for row, (split, record) in enumerate(records):
        spool.append(record)
        rows[split].append(row)
        keys += (key := input_key(record.input))
        group = getattr(record.where, "group", None) if record.group is None else record.group
        if group is not None and group != "":
            groups += bytes(8 * row - len(groups)) + input_key(str(group))
        if split != "predict":
            is_named = stored_as and isinstance(record.target, str)
            target = stored_as.get(record.target, record.target) if is_named else record.target
            (digest if split == "train" else held_out).update(key + content_bytes(target))
        if split == "predict":
            labels.add_unknown()
        else:
            labels.add(labels_of(record), record.where)
    return Intake(
        {split: np.asarray(found) for split, found in rows.items()},
        np.frombuffer(keys, "<u8"),
        np.frombuffer(groups.ljust(len(keys), b"\0"), "<u8") if groups else None,
        digest.digest(),
        held_out.digest(),
    )


def set_aside_unlabelled(
    rows: dict[str, np.ndarray],
    source: Source[Any],
    spool: Spool,
    labels: LabelCollector,
    notes: Notes,
) -> None:
    """Take evaluation rows whose labels are withheld out of `rows`. Refuse other empty splits."""
    for split in dict.fromkeys([*source.splits, *rows]):
        place = None
        if split in ("val", "test") and split in rows:
            is_withheld = labels.withheld(rows[split], rows.get("train"))
            if is_withheld.all():
                place = spool[rows.pop(split)[0]].where
            else:
                for row in rows[split][is_withheld]:
                    notes.drop("withheld label", spool[row].where)
                rows[split] = rows[split][~is_withheld]
        elif split in ("val", "test"):
            place = next(
                (notes.places[why][-1] for why in BLANK_ANSWERS if notes.dropped[why]), None
            )
        if place is not None:
            remark = f"the {split} split is unlabelled, so it is not scored"
            remark += _offer(source, split, place)
            if "train" not in rows:
                raise InputError(remark)
            notes.warn(remark)
        # The records of a lone `train` may all name other splits.
        elif split not in rows and (split != "train" or not rows):
            reasons = "".join(f"; {n} dropped: {reason}" for reason, n in notes.dropped.items())
            raise InputError(f"the {split} data has no usable sample{reasons}")


def _offer(source: Source[Any], split: str, place: str) -> str:
    file = Path(re.sub(r"(:(row )?\d+|:\w+\[\d+\]|\[\d+\])$", "", place))
    if file not in source.files:
        return ""
    shards = [f for f in source.files if f.parent == file.parent and f.suffix == file.suffix]
    named = [each for each in shards if split_of(each.name) == split]
    is_sample = str(file) == place  # such as an image, whose folder is the data
    return ". " + offer_prediction(list(map(str, [file.parent] if is_sample else named or [file])))
