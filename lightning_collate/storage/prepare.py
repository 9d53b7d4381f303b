"""Turns a task's records into prepared data: read once, number the classes, split, fit, encode."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
from tqdm import tqdm

from lightning_collate.core.errors import naming_samples
from lightning_collate.errors import InputError
from lightning_collate.readers.layout import listing
from lightning_collate.readers.records import Notes, Record, Source
from lightning_collate.storage.checks import Checks, Finding
from lightning_collate.storage.flat import Store, StoreWriter
from lightning_collate.storage.folds import Fold, hold_out
from lightning_collate.storage.intake import Intake, set_aside_unlabelled, take_in
from lightning_collate.storage.labels import LabelCollector, RecordLabels, strata
from lightning_collate.storage.memory import MemoryWriter
from lightning_collate.storage.prepared import Schema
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
    """
    notes, labels = Notes(), LabelCollector(schema, source.classes)
    of_all = writer if most_training_rows is None else MemoryWriter()
    with tempfile.TemporaryFile(dir=writer.folder) as file:
        records = Spool(file, array("q", [0]))
        read = _progress(source.records(notes), "Reading")
        # Older checkpoints know a Parquet file's classes by number, and must still resume.
        named = source.classes if source.format == "parquet" else []
        stored_as = {name: str(number) for number, name in enumerate(named)}
        intake = take_in(read, encoder.record_labels, records, labels, stored_as)
        set_aside_unlabelled(intake.rows, source, records, labels, notes)
        of_all.append("keys", intake.keys)
        classes = labels.write(of_all)
        _require_groups(intake, splitting, source, records)
        rows = intake.rows | _held_out(of_all, intake, splitting, notes)
        checks = Checks(of_all.written(), rows, intake.rows, classes, intake.groups, records)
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
            schema |= _as_json(encoder.fit_schema(replace(records, rows=rows["train"])))
        content = intake.training_digest + rows.get("train", np.zeros(0)).tobytes()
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
    return {
        "splits": list(rows),
        "schema": schema,
        "fields": fields + ["labels"] * (bool(classes) and "target" not in fields),
        "format": source.format,
        "notes": notes.as_json(),
        "findings": findings,
        "stored_classes": [stored_as.get(name, name) for name in classes],
        "training_digest": hashlib.blake2b(content, digest_size=16).hexdigest(),
        "held_out_digest": intake.held_out_digest.hex(),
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


def _require_groups(
    intake: Intake, splitting: Splitting, source: Source[Any], records: Spool
) -> None:
    if "train" not in intake.rows or (intake.groups is None and splitting.group_column is None):
        return
    if intake.groups is None:
        known = f"the columns are {listing(source.columns.header, 40)}" if source.columns else ""
        raise InputError(
            f"datamodule.group_column={splitting.group_column} is not in the data: "
            + (known or "it must be a table's column, an .npz array, or a field of COCO's images")
        )
    pooled = ["train", "val"] if splitting.fold and "val" in intake.rows else ["train"]
    rows = np.concatenate([intake.rows[split] for split in pooled])
    if len(blank := rows[intake.groups[rows] == 0]):
        raise InputError(f"{records[blank[0]].where} has no group; {len(blank)} row(s) lack one")


def _held_out(
    writer: StoreWriter, intake: Intake, splitting: Splitting, notes: Notes
) -> dict[str, np.ndarray]:
    fractions, fold = splitting.fractions_for(intake.rows), splitting.fold
    if "train" not in intake.rows or not (fractions or fold):
        return {}
    given = intake.rows["train"]
    if fold and "val" in intake.rows:
        given = np.concatenate([given, intake.rows["val"]])
        notes.tell("the data's own validation split joins the training data, which is then folded")
    classes, groups = (
        None if column is None else column[given]
        for column in (strata(writer.written()), intake.groups)
    )
    parts = hold_out(
        intake.keys[given], classes, fractions, splitting.seed, groups=groups, fold=fold
    )
    made = " and ".join(name for name in parts if name != "train") or "nothing"
    how = ", by group" * (groups is not None) + (
        f", as fold {fold.number} of {fold.of}" if fold else ""
    )
    notes.tell(f"held out {made} from the training data{how}, with split_seed={splitting.seed}")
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
