"""Turns a task's records into a store: read once, number the classes, split, fit, encode."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Notes, Source
from lightning_collate.storage.flat import Store, StoreWriter
from lightning_collate.storage.splits import split_rows

Schema = dict[str, Any]  # what training fixes about the data; primitives, kept in checkpoints


class Codec:
    """How one kind of record lies in a store."""

    chunk_rows = 4096
    needs_two_classes = True

    def settings(self) -> Any:
        """The options that change the store, as JSON."""
        return None

    def input_bytes(self, record: Any) -> bytes:
        """Equal for inputs that must stay on one side of a split."""
        raise NotImplementedError

    def target_bytes(self, record: Any) -> bytes:
        return str(record.label).encode("utf-8", "surrogatepass")

    def labels(self, record: Any) -> Sequence[str]:
        return (record.label,)

    def write(self, writer: StoreWriter, records: list[Any]) -> None:
        raise NotImplementedError

    def fit(self, store: Store, training_rows: np.ndarray) -> Schema:
        return {}

    def encode(self, writer: StoreWriter, schema: Schema, notes: Notes) -> None:
        """Write what depends on the schema."""

    def strata(self, store: Store) -> np.ndarray | None:
        """One class a row."""
        return store.array("labels")


def prepare(
    writer: StoreWriter,
    codec: Codec,
    source: Source[Any],
    *,
    fractions: dict[str, float],
    split_seed: int,
    schema: Schema | None,
) -> dict[str, Any]:
    """Fill `writer`. With a `schema`, from a checkpoint, nothing is fitted."""
    notes = Notes()
    labels = _Labels(schema)
    rows, digests, written = {}, {}, 0
    for split, read in source.splits.items():
        count, digests[split] = _write_split(writer, codec, read(notes), split, labels)
        if not count:
            raise InputError(f"the {split} data has no usable sample{_reasons(notes)}")
        rows[split] = np.arange(written, written + count)
        written += count

    classes = labels.classes(source.classes)
    writer.append("labels", labels.ids(writer.written(), classes))
    store = writer.written()
    if fractions:
        given, strata = rows["train"], codec.strata(store)
        strata = None if strata is None else strata[given]
        parts = split_rows(store.array("keys")[given], strata, fractions, split_seed)
        rows |= {name: given[part] for name, part in parts.items()}
        made = " and ".join(name for name in parts if name != "train") or "nothing"
        notes.tell(f"held out {made} from the training data, with split_seed={split_seed}")
    for split, found in rows.items():
        writer.append(f"rows.{split}", found)

    if schema is None:
        if "train" not in rows:
            raise InputError(f"there is no training data, only {' and '.join(rows)}")
        if len(classes) == 1 and codec.needs_two_classes:
            raise InputError(f"the data has one class only, {classes[0]!r}: check the path")
        schema = {"classes": classes, "category_ids": source.category_ids}
        schema |= codec.fit(store, rows["train"])
    codec.encode(writer, schema, notes)
    content = hashlib.blake2b(digests.get("train", b""), digest_size=16)
    content.update(rows.get("train", np.zeros(0)).tobytes())
    return {
        "format": source.format,
        "splits": list(rows),
        "schema": schema,
        "notes": asdict(notes) | {"dropped": dict(notes.dropped)},
        "training_digest": content.hexdigest(),
    }


def content_of(codec: Codec, source: Source[Any]) -> str:
    """A digest of records that lie in no file."""
    digest = hashlib.blake2b(digest_size=16)
    for split, read in source.splits.items():
        digest.update(split.encode())
        for record in read(Notes()):
            exact = record[0].encode() if isinstance(record[0], str) else codec.input_bytes(record)
            digest.update(_key(exact) + _key(codec.target_bytes(record)))
    return digest.hexdigest()


def text_identity(text: str) -> bytes:
    """Letter case and spacing do not make a text a new one."""
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return folded.encode("utf-8", "surrogatepass")


def spread(rows: np.ndarray, most: int) -> list[int]:
    """At most `most` of the rows, evenly spaced: fitting stays bounded on any amount of data."""
    return rows[:: -(-len(rows) // most)].tolist()


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def progress(items: Iterable[Any], doing: str, total: int | None = None) -> Iterable[Any]:
    return tqdm(items, doing, total, leave=False, delay=2, disable=None)


class _Labels:
    """One label map for all splits. Labels get draft numbers until all have been seen."""

    def __init__(self, schema: Schema | None) -> None:
        self.fixed: list[str] | None = schema and schema["classes"]  # type: ignore[assignment]
        self.drafts: dict[str, int] = {name: n for n, name in enumerate(self.fixed or ())}

    def draft(self, label: str, where: str) -> int:
        if label not in self.drafts and self.fixed is not None:
            raise InputError(f"{where}: the checkpoint was not trained on the class {label!r}")
        return self.drafts.setdefault(label, len(self.drafts))

    def classes(self, declared: list[str]) -> list[str]:
        if self.fixed is not None:
            return self.fixed
        return [*declared, *sorted(self.drafts.keys() - set(declared), key=_natural_order)]

    def ids(self, store: Store, classes: list[str]) -> np.ndarray:
        number = {name: n for n, name in enumerate(classes)}
        return np.array([number[name] for name in self.drafts], np.int64)[store.array("drafts")]


def _write_split(
    writer: StoreWriter, codec: Codec, records: Iterator[Any], split: str, labels: _Labels
) -> tuple[int, bytes]:
    count, digest = 0, hashlib.blake2b(digest_size=16)
    draft: Callable[[str, str], int] = labels.draft
    for chunk in chunks(progress(records, f"Reading {split}"), codec.chunk_rows):
        codec.write(writer, chunk)
        keys = [_key(codec.input_bytes(record)) for record in chunk]
        writer.append("keys", np.frombuffer(b"".join(keys), "<u8"))
        for key, record in zip(keys, chunk, strict=True):
            digest.update(key + codec.target_bytes(record))
        if split == "predict":
            writer.append_texts("where", [record.where for record in chunk])
            drafts = [0 for record in chunk for _ in codec.labels(record)]
        else:
            drafts = [draft(label, r.where) for r in chunk for label in codec.labels(r)]
        writer.append("drafts", np.array(drafts, np.int32))
        count += len(chunk)
    return count, digest.digest()


def _key(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def _natural_order(label: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]{1,18})", label)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], label


def _reasons(notes: Notes) -> str:
    return "".join(f"; {count} dropped: {reason}" for reason, count in notes.dropped.items())
