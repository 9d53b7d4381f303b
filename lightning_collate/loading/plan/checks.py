"""Checks the sizes and weights that a batch plan is given."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from lightning_collate.errors import InputError


def as_widths(sizes: ArrayLike) -> np.ndarray:
    """int32 `(sides, N)`, from a sample count, `(N,)` or `(N, sides)`."""
    try:
        array = np.asarray(sizes)
    except ValueError:
        raise InputError("sample sizes must all have the same number of sides") from None
    if array.ndim == 0 and array.dtype.kind in "iu":
        array = np.ones(int(array), np.int32)
    if array.size == 0:
        raise InputError("there are no samples to batch")
    if array.ndim not in (1, 2) or array.dtype.kind not in "iu":
        raise InputError(
            "sample sizes must be whole numbers shaped (N,) or (N, sides), "
            f"not {array.dtype} shaped {array.shape}"
        )
    if array.min() < 0 or array.max() >= 2**31:
        raise InputError(
            f"sample sizes must be from 0 to 2**31, not {array.min()} to {array.max()}"
        )
    return np.array(array.reshape(len(array), -1).T, dtype=np.int32, order="C")


def as_weights(weights: ArrayLike, samples: int, kept: np.ndarray) -> np.ndarray:
    """Cumulative shares of the kept samples, ending at 1."""
    array = np.asarray(weights, dtype=np.float64)
    if array.shape != (samples,):
        raise InputError(f"expected one weight for each of {samples} samples, not {array.shape}")
    if not (np.isfinite(array).all() and array.min() >= 0 and array[kept].sum() > 0):
        raise InputError("sample weights must be finite, not negative, and not all zero")
    cumulative = np.cumsum(array[kept])
    return cumulative / cumulative[-1]


def settle_oversized(
    widths: np.ndarray, max_tokens: int | None, policy: str, training: bool
) -> np.ndarray:
    """The indices to batch, after applying `policy` to samples that exceed the budget alone."""
    if policy not in ("alone", "drop", "error"):
        raise InputError(f"oversized must be alone, drop or error, not {policy!r}")
    everything = np.arange(widths.shape[1], dtype=np.int64)
    if max_tokens is None or widths.max(axis=1).sum() <= max_tokens:
        return everything
    cells = widths.sum(axis=0, dtype=np.int64)
    too_large = cells > max_tokens
    if not too_large.any():
        return everything
    found = (
        f"{too_large.sum()} {'training' if training else 'evaluation'} sample(s) exceed "
        f"max_tokens={max_tokens} (the largest, index {cells.argmax()}, needs {cells.max()})"
    )
    dropping = policy == "drop" and training
    if policy == "error" or (dropping and too_large.all()):
        raise InputError(f"{found}: raise max_tokens, shorten them, or set oversized=alone")
    outcome = "they are left out" if dropping else "each gets a batch of its own, over the budget"
    warnings.warn(f"{found}: {outcome}", stacklevel=4)
    return everything[~too_large] if dropping else everything
