"""A task's sources -> its `PreparedData`, built once for a key of all that it depends on."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lightning_collate.datamodules.sources import Files, content_of
from lightning_collate.files import hide_secrets
from lightning_collate.readers.joining import merged, with_notes
from lightning_collate.readers.layout import (
    HARMLESS,
    describe_unused,
    unused_files,
    unused_findings,
)
from lightning_collate.readers.records import Source
from lightning_collate.readers.refusals import refuse
from lightning_collate.storage.fingerprint import settings_digest
from lightning_collate.storage.prepare import Encoder, Splitting, prepare
from lightning_collate.storage.prepared import PreparedData, Schema

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoding:
    """All that decides the prepared data, beside the records.

    Attributes:
        settings: What the encoder's output, and the shares of the splits, depend on.
        schema: A trained model's, or `None` to fit one.
        may_be_unsplit: Whether data with a single split, of any name, is all the data.
    """

    encoder: Encoder
    settings: Any
    schema: Schema | None
    splitting: Splitting
    may_be_unsplit: bool


def prepare_sources(
    parts: list[Source[Any]], files: Files, encoding: Encoding, cache_dir: Path
) -> PreparedData:
    source, schema, splitting = merged(parts), encoding.schema, encoding.splitting
    lone = _lone_split(source, encoding)
    if lone:
        source = replace(source, splits={"train": source.splits[lone]})
        source = with_notes(source, [f"the data has only a {lone} split, so it is read as unsplit"])

    def key() -> list[Any]:
        return [
            settings_digest([encoding.settings, splitting[1:]]),
            schema,
            [[part.format, list(part.splits), part.classes] for part in parts],
            hide_secrets(files.names),
            list(map(str, files.roots)),
            [content_of(part, cache_dir) for part in parts if part.splits],
        ]

    build = partial(
        prepare, encoder=encoding.encoder, source=source, splitting=splitting, schema=schema
    )
    store, facts = files.store(key, build)
    if lone:
        facts["schema"] = facts["schema"] | {"lone_split": lone}
    return _with_unused_files(PreparedData(store, **facts), source, files.roots)


def _lone_split(source: Source[Any], encoding: Encoding) -> str | None:
    """A folder with only test files is unsplit data, unless a model of other data is tested."""
    if not encoding.may_be_unsplit or len(source.splits) > 1 or "train" in source.splits:
        return None
    is_own_data = encoding.schema is None or "lone_split" in encoding.schema
    return next(iter(source.splits)) if is_own_data else None


def _with_unused_files(data: PreparedData, source: Source[Any], roots: list[Path]) -> PreparedData:
    """Unused files are no part of the cache's key, so they are looked for at every start."""
    unused = unused_files(roots, source.files, source.unused)
    findings = [*data.findings, *unused_findings(unused)]
    return replace(data, notes=data.notes | {"unused": unused}, findings=findings)


def refuse_meaningless(data: PreparedData) -> None:
    if faults := [text for text, stops in data.findings if stops]:
        refuse(f"scores on this data would mean nothing: {'; '.join(faults)}")


@rank_zero_only
def report(data: PreparedData, generated_for: str | None) -> None:
    if generated_for:
        log.info("Data: %s was given none, so it runs on a generated sample", generated_for)
    for choice in data.notes["choices"]:
        log.info("Data: %s", choice)
    for reason in filter(data.notes["unused"].__contains__, HARMLESS):
        log.info("Data: %s", describe_unused(reason, data.notes["unused"][reason]))
    for reason, count in data.notes["dropped"].items():
        first = data.notes["places"][reason][0]
        log.info("Data: dropped %d: %s (first at %s)", count, reason, first)
    if data.warnings:
        log.warning("Data: before you trust a score, note that %s", ". Also, ".join(data.warnings))
