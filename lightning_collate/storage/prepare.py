"""Turns a task's records into prepared data: read once, number the classes, split, fit, encode."""

import hashlib
import json
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from lightning_collate.core.errors import naming_samples
from lightning_collate.errors import InputError
from lightning_collate.readers.records import Notes, Record, Source
from lightning_collate.storage.fingerprint import content_bytes, input_key
from lightning_collate.storage.flat import StoreWriter
from lightning_collate.storage.labels import LabelCollector, RecordLabels, strata
from lightning_collate.storage.prepared import Schema
from lightning_collate.storage.splits import split_rows
from lightning_collate.storage.spool import Spool

CHUNK_ROWS = 1024
OWN_COLUMNS = ("keys", "labels", "rows", "where")


class Encoder(Protocol):
    """The hooks of `TaskDataModule` that preparing needs."""

    def record_labels(self, record: Record) -> RecordLabels: ...

    def fit_schema(self, records: Sequence[Record]) -> Schema: ...

    def encode_records(
        self, records: list[Record], schema: Schema, notes: Notes
    ) -> Mapping[str, Any]: ...


def prepare(
    writer: StoreWriter,
    encoder: Encoder,
    source: Source[Any],
    *,
    fractions_for: Callable[[Collection[str]], dict[str, float]],
    split_seed: int,
    schema: Schema | None,
) -> dict[str, Any]:
    """Fill `writer`, and return the other fields of `PreparedData`. A given `schema` is kept."""
    notes, labels = Notes(), LabelCollector(schema)
    with tempfile.TemporaryFile(dir=writer.folder) as file:
        records = Spool(file, array("q", [0]))
        rows, digest = _read(writer, encoder, source, records, labels, notes)
        classes = labels.write(writer, source.classes)
        if "train" in rows and (fractions := fractions_for(rows)):
            rows |= _held_out(writer, rows["train"], fractions, split_seed, notes)
        if schema is None:
            if "train" not in rows:
                raise InputError(f"there is no training data, only {' and '.join(rows)}")
            if len(classes) == 1 and labels.kind == "one":
                raise InputError(f"the data has one class only, {classes[0]!r}: check the path")
            schema = {"classes": classes, "category_ids": source.category_ids}
            schema |= {"labels": labels.kind}
            schema |= _as_json(encoder.fit_schema(replace(records, rows=rows["train"])))
        is_training = np.zeros(len(records), bool)
        is_training[rows.get("train", [])] = True
        fields = _encode(writer, encoder, records, is_training, schema, notes)
    for split, found in rows.items():
        writer.append(f"rows.{split}", found)
    content = digest + rows.get("train", np.zeros(0)).tobytes()
    return {
        "splits": list(rows),
        "schema": schema,
        "fields": fields + ["labels"] * (bool(classes) and "target" not in fields),
        "format": source.format,
        "notes": notes.as_json(),
        "training_digest": hashlib.blake2b(content, digest_size=16).hexdigest(),
    }


def spread(items: Any, most: int) -> Any:
    """At most `most` of the items, evenly spaced: fitting stays bounded on any amount of data."""
    return items[:: -(-len(items) // most)]


def _read(
    writer: StoreWriter,
    encoder: Encoder,
    source: Source[Any],
    records: Spool,
    labels: LabelCollector,
    notes: Notes,
) -> tuple[dict[str, np.ndarray], bytes]:
    """Each split's rows, and a digest of the training records."""
    rows: dict[str, array[int]] = defaultdict(lambda: array("q"))
    keys, digest = bytearray(), hashlib.blake2b(digest_size=16)
    for row, (split, record) in enumerate(_progress(source.records(notes), "Reading")):
        records.append(record)
        rows[split].append(row)
        keys += (key := input_key(record.input))
        if split == "train":
            digest.update(key + content_bytes(record.target))
        if split == "predict":
            labels.add_unknown()
        else:
            labels.add(encoder.record_labels(record), record.where)
    for split in source.splits.keys() - rows.keys():
        if split != "train" or not rows:  # the records of a lone `train` may all name other splits
            reasons = "".join(f"; {n} dropped: {reason}" for reason, n in notes.dropped.items())
            raise InputError(f"the {split} data has no usable sample{reasons}")
    writer.append("keys", np.frombuffer(keys, "<u8"))
    return {split: np.asarray(found) for split, found in rows.items()}, digest.digest()


def _held_out(
    writer: StoreWriter, given: np.ndarray, fractions: dict[str, float], seed: int, notes: Notes
) -> dict[str, np.ndarray]:
    store = writer.written()
    classes = strata(store)
    classes = None if classes is None else classes[given]
    parts = split_rows(store.array("keys")[given], classes, fractions, seed)
    made = " and ".join(name for name in parts if name != "train") or "nothing"
    notes.tell(f"held out {made} from the training data, with split_seed={seed}")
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
    waiting, start, names = _progress(records, "Encoding"), 0, None
    while chunk := list(islice(waiting, CHUNK_ROWS)):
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
        start += len(chunk)
    return [name for name, column in columns.items() if not isinstance(column[0], str)]


def _as_json(fitted: Schema) -> Schema:
    try:
        return json.loads(json.dumps(fitted, default=lambda value: value.tolist()))
    except (AttributeError, TypeError) as error:
        raise InputError(f"fit_schema must return JSON values or arrays: {error}") from error


def _progress(items: Iterable[Any], doing: str) -> Iterator[Any]:
    return iter(tqdm(items, doing, leave=False, delay=2, disable=None))
