"""Turns a task's records into prepared data: read once, number the classes, split, fit, encode."""

import hashlib
import json
import pickle
import tempfile
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from tqdm import tqdm

from lightning_collate.core.errors import naming_samples
from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.layout import listing, split_of
from lightning_collate.readers.records import (
    Dropped,
    Finding,
    Location,
    Notes,
    Record,
    Remark,
    Source,
    blamed_on,
)
from lightning_collate.readers.refusals import offer, offer_prediction
from lightning_collate.storage.checks import Checks, lost_rows
from lightning_collate.storage.fingerprint import content_bytes
from lightning_collate.storage.flat import MemoryWriter, Store, StoreWriter
from lightning_collate.storage.keys import input_key, input_keys, linked
from lightning_collate.storage.labels import LabelCollector, RecordLabels, strata
from lightning_collate.storage.prepared import Schema
from lightning_collate.storage.splits import Fold, hold_out, hold_out_again

BLANK_ANSWERS = (Dropped.BLANK_LABEL, Dropped.BLANK_SIDE, Dropped.MISSING_LABEL)
CHUNK_ROWS = 1024
FEWEST_GUESSED_GROUPS = 10
OWN_COLUMNS = ("keys", "labels", "rows", "where")


@dataclass
class Spool(Sequence[Record]):
    """A list of records in a temporary file. A slice of it is read only when used."""

    file: IO[bytes]
    offsets: "array[int]"
    rows: Any = None

    def append(self, record: Record) -> None:
        input, target, where, *rest = record
        # Later steps use only a location's text, id and source, and plain text pickles far faster.
        if type(where) is Location and where.id is None and where.source < 0:
            where = str(where)
        size = self.file.write(pickle.dumps((input, target, where, *rest)))
        self.offsets.append(self.offsets[-1] + size)

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.rows is None else len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self)) if self.rows is None else self.rows
        if isinstance(index, slice):
            return replace(self, rows=rows[index])
        return self._read(rows[index])

    def __iter__(self) -> Iterator[Record]:
        return map(self._read, range(len(self)) if self.rows is None else self.rows)

    def _read(self, row: int) -> Record:
        start = self.file.seek(self.offsets[row])
        return Record._make(pickle.loads(self.file.read(self.offsets[row + 1] - start)))


@dataclass
class Scan:
    rows: dict[str, np.ndarray]  # of each split that the data states
    first_places: dict[str, str]  # of each of those splits
    keys: np.ndarray  # a hash of each row's input
    similar: np.ndarray  # one that near-equal inputs share
    groups: np.ndarray | None  # a hash of each row's group; 0 where it has none
    guessed_group: str | None  # the column that gave them, if no option has stated it
    training_digest: bytes
    held_out_digest: bytes  # of the validation and test records that the data states


class Encoder(Protocol):
    """The hooks of `TaskDataModule` that preparing needs."""

    def record_labels(self, record: Record) -> RecordLabels: ...

    def fit_schema(self, records: Sequence[Record]) -> Schema: ...

    def encode_records(
        self, records: list[Record], schema: Schema, notes: Notes
    ) -> Mapping[str, Any]: ...


class Splitting(NamedTuple):
    """How to make the splits that the data lacks, and the classes to make them by."""

    fractions_for: Callable[[Collection[str]], dict[str, float]]  # given the splits that it has
    seed: int
    fold: Fold | None = None
    group_column: str | int | None = None
    keeps_similar_together: bool = True
    drops_shared_inputs: bool = True
    label_spelling: str | None = None
    held_out: Mapping[str, np.ndarray] = {}  # the `held_out_ids` of an earlier load, to keep


def prepare(
    writer: StoreWriter,
    encoder: Encoder,
    source: Source[Any],
    splitting: Splitting,
    schema: Schema | None,
    most_training_rows: int | None = None,
) -> dict[str, Any]:
    """Fill `writer`, and return the other fields of `PreparedData`. A given `schema` is kept.

    With `most_training_rows`, all rows are checked and fitted to, but only so many are stored.

    Raises:
        FileChanged: If a file has changed since the source was opened. Nothing is to be cached.
    """
    try:
        return _prepare(writer, encoder, source, splitting, schema, most_training_rows)
    finally:  # A change is also the real cause of what looks like bad data.
        for guard in source.guards:
            guard()


def _prepare(
    writer: StoreWriter,
    encoder: Encoder,
    source: Source[Any],
    splitting: Splitting,
    schema: Schema | None,
    most_training_rows: int | None,
) -> dict[str, Any]:
    notes, labels = Notes(), LabelCollector(schema, source.classes, splitting.label_spelling)
    of_all = writer if most_training_rows is None else MemoryWriter()
    with tempfile.TemporaryFile(dir=writer.folder) as file:
        records = Spool(file, array("q", [0]))
        read = _progress(source.records(notes), "Reading")
        # The digests count a Parquet file's classes as it stores them, which is by number.
        named = source.classes if source.format == "parquet" else []
        stored_as = {name: str(number) for number, name in enumerate(named)}
        scan = scan_records(read, encoder.record_labels, records, labels, stored_as)
        set_aside_unlabelled(scan, source, records, labels, notes)
        labels.merge_spellings(notes)
        if not splitting.keeps_similar_together:
            scan.similar = scan.keys
        of_all.append("keys", scan.keys)
        of_all.append("keys.similar", scan.similar)
        classes = labels.write(of_all)
        units = linked(scan.keys, scan.similar) if _has_repeats(scan.similar) else scan.keys
        row_classes = strata(of_all.written())
        _settle_groups(scan, splitting, source, records, row_classes, notes)
        made, held_out = _held_out(scan, units, row_classes, splitting, notes)
        for split, ids in held_out.items():
            writer.append(f"keys.held_out.{split}", ids)
        rows = scan.rows | made
        if splitting.drops_shared_inputs:
            _leave_out_shared(rows, units, records, notes)
        checks = Checks(of_all.written(), rows, scan.rows, classes, scan.groups, records)
        findings = [] if "predict" in rows and len(rows) == 1 else checks.findings(notes)
        if schema is None:
            if "train" not in rows:
                problem = f"there is no training data, only {' and '.join(rows)}"
                if "train" in source.splits:
                    problem += f", as its rows state; {Setting('split_column', False)} splits anew"
                raise InputError(problem)
            if len(classes) == 1 and labels.kind == "one":
                raise InputError(f"the data has one class only, {classes[0]!r}: check the path")
            schema = {"classes": classes, "category_ids": source.category_ids}
            schema |= {"labels": labels.kind}
            if source.columns and source.columns.input:  # for `mode=predict` to read the same
                schema["input_column"] = source.columns.input
            with blamed_on("fit_schema"):
                schema |= _as_json(encoder.fit_schema(replace(records, rows=rows["train"])))
        content = scan.training_digest + rows.get("train", np.zeros(0)).tobytes()
        if most_training_rows is not None:
            rows["train"] = spread(rows["train"], most_training_rows)
            kept = np.sort(np.concatenate(list(rows.values())))
            _copy_rows(of_all.written(), kept, writer)
            rows = {split: kept.searchsorted(found) for split, found in rows.items()}
            records = replace(records, rows=kept)
        is_training = np.zeros(len(records), bool)
        is_training[rows.get("train", [])] = True
        fields = _encode(writer, encoder, records, is_training, schema, notes)
    findings += lost_rows(notes, len(scan.keys))
    findings += [*(Finding(fault, True) for fault in notes.faults), *map(Finding, notes.warnings)]
    for split, found in rows.items():
        writer.append(f"rows.{split}", found)
    if classes and "target" not in fields:
        fields.append("labels")
    return {
        "splits": list(rows),
        "schema": schema,
        "fields": fields,
        "format": source.format,
        "notes": notes.as_json(),
        "findings": findings,
        "stored_classes": [stored_as.get(name, name) for name in classes],
        "training_digest": hashlib.blake2b(content, digest_size=16).hexdigest(),
        "is_split_by_group": bool(made) and scan.groups is not None,
        "held_out_digest": scan.held_out_digest.hex(),
    }


def spread(items: Any, most: int) -> Any:
    """At most `most` of the items, evenly spaced: fitting stays bounded on any amount of data."""
    return items[:: -(-len(items) // most)]


def _copy_rows(store: Store, rows: np.ndarray, writer: StoreWriter) -> None:
    for name in ("keys", "keys.similar", "labels"):
        if store.is_ragged(name):
            writer.append_column(name, store.ragged(name).gather(rows))
        else:  # `labels` is empty where there are no classes
            writer.append(name, (column := store.array(name))[rows if len(column) else []])


def _has_repeats(values: np.ndarray) -> bool:
    return len(np.unique(values)) < len(values)


def _rows_to_split(scan: Scan, splitting: Splitting) -> np.ndarray:
    """Empty if the data has all the splits that are wanted."""
    if "train" not in scan.rows or not (splitting.fold or splitting.fractions_for(scan.rows)):
        return np.zeros(0, int)
    pooled = ["train", "val"] if splitting.fold and "val" in scan.rows else ["train"]
    return np.concatenate([scan.rows[split] for split in pooled])


def _settle_groups(
    scan: Scan,
    splitting: Splitting,
    source: Source[Any],
    records: Spool,
    classes: np.ndarray | None,
    notes: Notes,
) -> None:
    """Refuse a stated group that rows lack, and keep a guessed one only if it is plainly one."""
    if "train" not in scan.rows or (scan.groups is None and splitting.group_column is None):
        return
    if scan.groups is None:
        known = f"the columns are {listing(source.columns.header, 40)}" if source.columns else ""
        raise InputError(
            f"{Setting('group_column', splitting.group_column)} is not in the data: "
            + (known or "it must be a table's column, an .npz array, or a field of COCO's images")
        )
    rows, column = _rows_to_split(scan, splitting), scan.guessed_group
    if column is None:
        if len(blank := rows[scan.groups[rows] == 0]):
            where = records[blank[0]].where
            raise InputError(f"{where} has no group; {len(blank)} row(s) lack one")
        return
    groups, scan.groups = scan.groups, None
    named = rows[groups[rows] != 0]
    count = len(np.unique(groups[named]))
    # An id of the class, or of a family of classes, would keep whole classes out of training.
    is_class_id = classes is not None and len(np.unique(classes[named])) == len(
        np.unique(np.stack([groups[named], classes[named].astype(np.uint64)]), axis=1).T
    )
    if count in (1, len(named)) or is_class_id:
        return
    unset = {"group_column": False}
    if count < FEWEST_GUESSED_GROUPS:
        problem = f"the {count} values of {column!r} may be groups that a split must not part: set "
        notes.refuse(Remark(problem, offer([{"group_column": column}, unset])))
        return
    scan.groups = np.where(groups == 0, scan.keys, groups)
    notes.tell(Remark(f"{column!r} gives {count} groups; ", offer([unset]), " splits by row"))


def _held_out(
    scan: Scan, units: np.ndarray, classes: np.ndarray | None, splitting: Splitting, notes: Notes
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The rows of the splits that we make, and the groups or inputs of the held-out ones."""
    given, fold = _rows_to_split(scan, splitting), splitting.fold
    if not len(given):
        return {}, {}
    if fold and "val" in scan.rows:
        notes.tell("the data's own validation split joins the training data, which is then folded")
    classes, groups = (None if each is None else each[given] for each in (classes, scan.groups))
    ids, fractions = (
        scan.keys[given] if groups is None else groups,
        splitting.fractions_for(scan.rows),
    )
    parts = hold_out_again(ids, splitting.held_out) or hold_out(
        units[given], classes, fractions, splitting.seed, groups=groups, fold=fold
    )
    made = " and ".join(name for name in parts if name != "train") or "nothing"
    made += " from the training data"
    if groups is not None:
        made += ", by group"
    if fold:
        made += f", as fold {fold.number} of {fold.of}"
    notes.tell(Remark(f"held out {made}, with ", Setting("split_seed", splitting.seed)))
    held_out = {name: np.unique(ids[part]) for name, part in parts.items() if name != "train"}
    return {name: given[part] for name, part in parts.items()}, held_out


def _leave_out_shared(
    rows: dict[str, np.ndarray], units: np.ndarray, records: Spool, notes: Notes
) -> None:
    """Training never sees an evaluation input. If nothing else is left, the checks say so."""
    evaluated = [units[rows[split]] for split in ("val", "test") if split in rows]
    if "train" not in rows or not evaluated:
        return
    is_shared = np.isin(units[rows["train"]], np.concatenate(evaluated))
    if not is_shared.all():
        _drop(rows, "train", is_shared, Dropped.EVALUATION_INPUT, records, notes)


def _drop(
    rows: dict[str, np.ndarray],
    split: str,
    flags: np.ndarray,
    reason: Dropped,
    records: Spool,
    notes: Notes,
) -> None:
    for row in rows[split][flags]:
        notes.drop(reason, records[row].where)
    rows[split] = rows[split][~flags]


def _encode(
    writer: StoreWriter,
    encoder: Encoder,
    records: Spool,
    is_training: np.ndarray,
    schema: Schema,
    notes: Notes,
) -> list[str]:
    """Write the task's columns, and return the names of the numeric ones."""
    keeps_ids = getattr(records[0].where, "id", None) is not None
    is_mixed = getattr(records[0].where, "source", -1) >= 0
    waiting, start, names = _progress(records, "Encoding"), 0, None
    while chunk := list(islice(waiting, CHUNK_ROWS)):
        with blamed_on("encode_records"):
            columns = encoder.encode_records(chunk, schema, notes)
        names = names or list(columns)
        if list(columns) != names:
            raise InputError(f"encode_records gave the columns {names}, and then {list(columns)}")
        places = [record.where for record in chunk]
        for name, column in columns.items():
            if name.partition(".")[0] in OWN_COLUMNS or not name.replace(".", "").isidentifier():
                raise InputError(f"encode_records cannot call a column {name!r}")
            if len(column) != len(chunk):
                raise InputError(f"encode_records gave {len(column)} {name} for {len(chunk)} rows")
            with naming_samples(places):
                writer.append_column(name, column)
        # Training rows are the bulk of the data, and no report names them.
        shown = zip(places, is_training[start : start + len(chunk)], strict=True)
        writer.append_texts("where", ["" if hidden else place for place, hidden in shown])
        if keeps_ids:  # the input's id column, which the answers keep
            writer.append_texts("where.id", [json.dumps(getattr(p, "id", None)) for p in places])
        if is_mixed:
            sources = [getattr(place, "source", -1) for place in places]
            writer.append("where.source", np.array(sources, np.int32))
        start += len(chunk)
    return [name for name, column in columns.items() if not isinstance(column[0], str)]


def _as_json(fitted: Schema) -> Schema:
    try:
        return json.loads(json.dumps(fitted, default=lambda value: value.tolist()))
    except (AttributeError, TypeError) as error:
        raise InputError(f"fit_schema must return JSON values or arrays: {error}") from error


def _progress(items: Iterable[Any], doing: str) -> Iterator[Any]:
    return iter(tqdm(items, doing, leave=False, delay=2, disable=None))


def scan_records(
    records: Iterable[tuple[str, Record]],
    labels_of: Callable[[Record], RecordLabels],
    spool: Spool,
    labels: LabelCollector,
    stored_as: Mapping[str, str],
) -> Scan:
    """The digest counts a class by what it is `stored_as`, where the file numbers its classes."""
    rows: dict[str, array[int]] = {}
    first_places = {}
    keys, groups, digest = bytearray(), bytearray(), hashlib.blake2b(digest_size=16)
    similar, guessed_group, held_out = bytearray(), None, hashlib.blake2b(digest_size=16)
    for row, (split, record) in enumerate(records):
        spool.append(record)
        if split not in rows:
            rows[split], first_places[split] = array("q"), record.where
        rows[split].append(row)
        key, shared_key = input_keys(record.input)
        keys += key
        similar += shared_key
        group = getattr(record.where, "group", None) if record.group is None else record.group
        if group is not None and group != "":
            groups += bytes(8 * row - len(groups)) + input_key(str(group))
            guessed_group = record.where.guessed_group if record.group is None else None  # type: ignore[attr-defined]
        if split == "predict":
            labels.add_unknown()
        else:
            is_named = stored_as and isinstance(record.target, str)
            target = stored_as.get(record.target, record.target) if is_named else record.target
            (digest if split == "train" else held_out).update(key + content_bytes(target))
            labels.add(labels_of(record), record.where)
    return Scan(
        {split: np.asarray(found) for split, found in rows.items()},
        first_places,
        np.frombuffer(keys, "<u8"),
        np.frombuffer(similar, "<u8"),
        np.frombuffer(groups.ljust(len(keys), b"\0"), "<u8") if groups else None,
        guessed_group,
        digest.digest(),
        held_out.digest(),
    )


def set_aside_unlabelled(
    scan: Scan,
    source: Source[Any],
    spool: Spool,
    labels: LabelCollector,
    notes: Notes,
) -> None:
    """Take rows with missing or withheld labels out of the scan. Refuse other empty splits."""
    rows = scan.rows
    for split in [split for split in rows if split != "predict"]:
        _drop(rows, split, labels.missing(rows[split]), Dropped.MISSING_LABEL, spool, notes)
        if not len(rows[split]):
            del rows[split]
    for split in dict.fromkeys([*source.splits, *rows]):
        place = None
        if split in ("val", "test") and split in rows:
            is_withheld = labels.withheld(rows[split], rows.get("train"))
            if is_withheld.all():
                place = scan.first_places[split]
                del rows[split]
            else:
                _drop(rows, split, is_withheld, Dropped.WITHHELD_LABEL, spool, notes)
        elif split in ("val", "test"):
            place = next(
                (notes.places[why][-1] for why in BLANK_ANSWERS if notes.dropped[why]), None
            )
        if place is not None:
            remark = Remark(f"the {split} split is unlabelled, so it is not scored")
            if inputs := _files_of(source, split, Location.of(place)):
                remark = Remark(remark, ". ", offer_prediction(inputs))
            if "train" not in rows:
                raise InputError(remark)
            notes.tell(remark)
        # The records of a lone `train` may all name other splits.
        elif split not in rows and (split != "train" or not rows):
            reasons = "".join(f"; {n} dropped: {reason}" for reason, n in notes.dropped.items())
            raise InputError(f"the {split} data has no usable sample{reasons}")


def _files_of(source: Source[Any], split: str, where: Location) -> Path | list[Path] | None:
    """The path or paths of the split that holds this location."""
    file = Path(where.file)
    if file not in source.files:
        return None
    if where == where.file:  # The file is one sample, such as an image.
        return file.parent
    shards = [f for f in source.files if f.parent == file.parent and f.suffix == file.suffix]
    named = [each for each in shards if split_of(each.name) == split] or [file]
    return named if len(named) > 1 else named[0]
