"""Tells the user what reading and checking found, at every start."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lightning_collate.readers.layout import (
    HARMLESS,
    describe_unused,
    unused_files,
    unused_findings,
)
from lightning_collate.readers.records import Source
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.storage.prepared import PreparedData

log = logging.getLogger(__name__)


def with_unused_files(data: PreparedData, source: Source[Any], roots: list[Path]) -> PreparedData:
    """Unused files are no part of the cache's key, so they are looked for at every start."""
    unused = unused_files(roots, source.files, source.unused)
    findings = [*data.findings, *unused_findings(unused)]
    return replace(data, notes=data.notes | {"unused": unused}, findings=findings)


def refuse_meaningless(data: PreparedData) -> None:
    if faults := [text for text, stops in data.findings if stops]:
        problem = (
            f"scores on this data would mean nothing: {'; '.join(faults)}. It can run all the same"
        )
        raise Ambiguous(problem, [{"data_checks": "warn"}])


@rank_zero_only
def report(data: PreparedData, generated_for: str | None) -> None:
    if generated_for:
        log.warning("Data: %s was given none, so it runs on a generated sample", generated_for)
    for choice in data.notes["choices"]:
        log.info("Data: %s", choice)
    for reason in filter(data.notes["unused"].__contains__, HARMLESS):
        log.info("Data: %s", describe_unused(reason, data.notes["unused"][reason]))
    for reason, count in data.notes["dropped"].items():
        first = data.notes["places"][reason][0]
        log.warning("Data: dropped %d: %s (first at %s)", count, reason, first)
    if data.warnings:
        log.warning("Data: before you trust a score, note that %s", ". Also, ".join(data.warnings))
