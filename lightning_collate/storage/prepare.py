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
from lightning_collate.readers.refusals import offer_prediction
from lightning_collate.storage.checks import Checks
from lightning_collate.storage.fingerprint import content_bytes, input_key
from lightning_collate.storage.flat import MemoryWriter, Store, StoreWriter
from lightning_collate.storage.labels import LabelCollector, RecordLabels, strata
from lightning_collate.storage.prepared import Schema
from lightning_collate.storage.splits import Fold, hold_out

BLANK_ANSWERS = (Dropped.BLANK_LABEL, Dropped.BLANK_SIDE)
CHUNK_ROWS = 1024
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
    groups: np.ndarray | None  # a hash of each row's group; 0 where it has none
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
    """How to make the splits that the data lacks."""

    fractions_for: Callable[[Collection[str]], dict[str, float]]  # given the splits that it has
    seed: int
    fold: Fold | None = None
    group_column: str | int | None = None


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
    notes, labels = Notes(), LabelCollector(schema, source.classes)
    of_all = writer if most_training_rows is None else MemoryWriter()
    with tempfile.TemporaryFile(dir=writer.folder) as file:
        records = Spool(file, array("q", [0]))
        read = _progress(source.records(notes), "Reading")
        # The digests count a Parquet file's classes as it stores them, which is by number.
        named = source.classes if source.format == "parquet" else []
        stored_as = {name: str(number) for number, name in enumerate(named)}
        scan = scan_records(read, encoder.record_labels, records, labels, stored_as)
        set_aside_unlabelled(scan, source, records, labels, notes)
        of_all.append("keys", scan.keys)
        classes = labels.write(of_all)
        _require_groups(scan, splitting, source, records)
        rows = scan.rows | _held_out(of_all, scan, splitting, notes)
        checks = Checks(of_all.written(), rows, scan.rows, classes, scan.groups, records)
        findings = [] if "predict" in rows and len(rows) == 1 else checks.findings(notes)
        if schema is None:
            if "train" not in rows:
                raise InputError(f"there is no training data, only {' and '.join(rows)}")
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
    findings += map(Finding, notes.warnings)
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
        "held_out_digest": scan.held_out_digest.hex(),
    }


def spread(items: Any, most: int) -> Any:
    """At most `most` of the items, evenly spaced: fitting stays bounded on any amount of data."""
    return items[:: -(-len(items) // most)]


def _copy_rows(store: Store, rows: np.ndarray, writer: StoreWriter) -> None:
    for name in ("keys", "labels"):
        if store.is_ragged(name):
            writer.append_column(name, store.ragged(name).gather(rows))
        else:  # `labels` is empty where there are no classes
            writer.append(name, (column := store.array(name))[rows if len(column) else []])


def _require_groups(scan: Scan, splitting: Splitting, source: Source[Any], records: Spool) -> None:
    if "train" not in scan.rows or (scan.groups is None and splitting.group_column is None):
        return
    if scan.groups is None:
        known = f"the columns are {listing(source.columns.header, 40)}" if source.columns else ""
        raise InputError(
            f"{Setting('group_column', splitting.group_column)} is not in the data: "
            + (known or "it must be a table's column, an .npz array, or a field of COCO's images")
        )
    pooled = ["train", "val"] if splitting.fold and "val" in scan.rows else ["train"]
    rows = np.concatenate([scan.rows[split] for split in pooled])
    if len(blank := rows[scan.groups[rows] == 0]):
        raise InputError(f"{records[blank[0]].where} has no group; {len(blank)} row(s) lack one")


def _held_out(
    writer: StoreWriter, scan: Scan, splitting: Splitting, notes: Notes
) -> dict[str, np.ndarray]:
    fractions, fold = splitting.fractions_for(scan.rows), splitting.fold
    if "train" not in scan.rows or not (fractions or fold):
        return {}
    given = scan.rows["train"]
    if fold and "val" in scan.rows:
        given = np.concatenate([given, scan.rows["val"]])
        notes.tell("the data's own validation split joins the training data, which is then folded")
    classes, groups = (
        None if column is None else column[given]
        for column in (strata(writer.written()), scan.groups)
    )
    parts = hold_out(scan.keys[given], classes, fractions, splitting.seed, groups=groups, fold=fold)
    made = " and ".join(name for name in parts if name != "train") or "nothing"
    made += " from the training data"
    if groups is not None:
        made += ", by group"
    if fold:
        made += f", as fold {fold.number} of {fold.of}"
    notes.tell(Remark(f"held out {made}, with ", Setting("split_seed", splitting.seed)))
    return {name: given[part] for name, part in parts.items()}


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
    held_out = hashlib.blake2b(digest_size=16)
    for row, (split, record) in enumerate(records):
        spool.append(record)
        if split not in rows:
            rows[split], first_places[split] = array("q"), record.where
        rows[split].append(row)
        keys += (key := input_key(record.input))
        group = getattr(record.where, "group", None) if record.group is None else record.group
        if group is not None and group != "":
            groups += bytes(8 * row - len(groups)) + input_key(str(group))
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
        np.frombuffer(groups.ljust(len(keys), b"\0"), "<u8") if groups else None,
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
    """Take evaluation rows with withheld labels out of the scan. Refuse other empty splits."""
    rows = scan.rows
    for split in dict.fromkeys([*source.splits, *rows]):
        place = None
        if split in ("val", "test") and split in rows:
            is_withheld = labels.withheld(rows[split], rows.get("train"))
            if is_withheld.all():
                place = scan.first_places[split]
                del rows[split]
            else:
                for row in rows[split][is_withheld]:
                    notes.drop(Dropped.WITHHELD_LABEL, spool[row].where)
                rows[split] = rows[split][~is_withheld]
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
            notes.warn(remark)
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
