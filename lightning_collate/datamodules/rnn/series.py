"""Numeric series: standardised by the training split, a missing value becoming the mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_collate import InputError, Notes, Record
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import Schema

MOST_VALUES_TO_FIT = 10**7


def fit_series(records: Sequence[Record]) -> Schema:
    channels, total = records[0].input.shape[1], 0
    for record in records:
        _require_channels(record, channels)
        total += record.input.size
    some = spread(records, max(1, MOST_VALUES_TO_FIT * len(records) // total))
    known = np.ma.masked_invalid(np.concatenate([r.input for r in some]).astype(np.float64))
    mean, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    return {"mean": mean, "std": np.where(std > 0, std, 1)}


def standardised(record: Record, schema: Schema, max_length: int | None, notes: Notes) -> Any:
    if "mean" not in schema:
        raise InputError("the checkpoint was not trained on files of numeric series, as these are")
    _require_channels(record, len(schema["mean"]))
    values = (record.input[:max_length] - schema["mean"]) / schema["std"]
    missing = int(np.isnan(values).sum())
    notes.count("filled {} missing value(s) with their channel's training mean", missing)
    notes.count(f"cut {{}} series to max_length={max_length}", len(values) < len(record.input))
    return np.nan_to_num(values).astype(np.float32)


def as_series(values: Any, where: str) -> tuple[np.ndarray, str]:
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{where} must be numbers shaped (steps, channels)")
    return array.astype(np.float32).reshape(len(array), -1), where


def _require_channels(record: Record, channels: int) -> None:
    if record.input.shape[1] != channels:
        raise InputError(
            f"{record.where}: {record.input.shape[1]} channel(s), where the training series have "
            f"{channels} channels"
        )
