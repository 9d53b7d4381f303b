"""Rows of a NumPy array as series or as images."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from lightning_collate.errors import InputError
from lightning_collate.readers.images import to_pixels
from lightning_collate.readers.npz import Arrays
from lightning_collate.readers.records import Notes


def series_rows(arrays: Arrays, notes: Notes) -> Iterator[tuple[int, np.ndarray]]:
    """float32 (T, channels), cut to its length, or else before its closing rows of NaN."""
    x, lengths, name = arrays
    if x.ndim > 3:
        raise InputError(f"{name} has shape {x.shape}; series are (N, T) or (N, T, channels)")
    x = x[..., None] if x.ndim == 2 else x
    notes.tell(f"{name}: {x.shape} is read as (series, steps, channels)")
    if lengths is not None and not (
        lengths.shape == x.shape[:1] and np.isin(lengths, np.arange(x.shape[1] + 1)).all()
    ):
        raise InputError(f"{name}: lengths must be {len(x)} whole numbers from 0 to {x.shape[1]}")
    for index, row in enumerate(x):
        with np.errstate(over="ignore"):
            values = row[: None if lengths is None else int(lengths[index])].astype(np.float32)
        if np.isinf(values).any():
            raise InputError(f"{name}[{index}]: a value is infinite, or too large for float32")
        present = np.flatnonzero(~np.isnan(values).all(1))
        if len(present):
            yield index, values[: present[-1] + 1] if lengths is None else values
        else:
            notes.drop("empty series", f"{name}[{index}]")


def image_rows(arrays: Arrays, notes: Notes) -> Iterator[tuple[int, np.ndarray]]:
    """uint8 (H, W, 1 or 3)."""
    x, _, name = arrays
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim == 4 and x.shape[3] not in (1, 3, 4) and x.shape[1] in (1, 3, 4):
        notes.tell(f"{name}: {x.shape} is read as (images, channels, height, width)")
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or x.shape[3] not in (1, 3, 4) or not x.size:
        raise InputError(
            f"{name} has shape {arrays.x.shape}; images are (N, H, W), (N, H, W, C) "
            "or (N, C, H, W), with 1, 3 or 4 channels"
        )
    white = _white(x, name)
    if white != 255:
        notes.tell(f"{name}: pixel values run from 0 to {white}")
    for index, row in enumerate(x):
        if x.dtype != np.uint8:
            row = (row * (255 / white)).round().astype(np.uint8)
        row = np.ascontiguousarray(row)
        yield index, to_pixels(Image.fromarray(row)) if row.shape[2] == 4 else row


def _white(x: np.ndarray, name: str) -> int:
    if x.dtype == np.uint8:
        return 255
    low, high = float(x.min()), float(x.max())
    if x.dtype == np.uint16 and high > 255:
        return 65535
    if not 0 <= low <= high <= 255:
        raise InputError(f"{name} runs from {low:g} to {high:g}; pixels are 0 to 255, or 0 to 1")
    return 1 if high <= 1 else 255
