"""Checks what a batch plan is given."""

import math
import warnings
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from lightning_collate.core.rows import RowLength, for_each_side
from lightning_collate.errors import InputError
from lightning_collate.loading.plan.cost import Cost, RowCost, SummedCost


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


def as_real_widths(real_sizes: ArrayLike, widths: np.ndarray) -> np.ndarray:
    """Shaped like `widths`. What is longer than its width is cut to that."""
    real = as_widths(real_sizes)
    if real.shape != widths.shape:
        raise InputError(f"real_sizes are shaped {real.T.shape}, and sizes {widths.T.shape}")
    return np.minimum(real, widths)


def as_weights(weights: ArrayLike, samples: int, kept: np.ndarray) -> np.ndarray:
    """Cumulative shares of the kept samples, ending at 1."""
    array = np.asarray(weights, dtype=np.float64)
    if array.shape != (samples,):
        raise InputError(f"expected one weight for each of {samples} samples, not {array.shape}")
    if not (np.isfinite(array).all() and array.min() >= 0 and array[kept].sum() > 0):
        raise InputError("sample weights must be finite, not negative, and not all zero")
    cumulative = np.cumsum(array[kept])
    return cumulative / cumulative[-1]


def as_loss_counts(loss_counts: ArrayLike, samples: int) -> np.ndarray:
    array = np.asarray(loss_counts)
    if array.shape != (samples,) or array.dtype.kind not in "iub" or array.min() < 0:
        raise InputError(
            f"loss_counts must be a whole number of 0 or more for each of {samples} samples, "
            f"not {array.dtype} shaped {array.shape}"
        )
    return array.astype(np.int64)


def as_cost(
    rule: str,
    row_length: RowLength | None,
    batch_size: int | None,
    max_tokens: int | None,
    sides: int,
) -> Cost:
    if rule not in ("padded", "summed"):
        raise InputError(f"cost must be padded or summed, not {rule!r}")
    max_rows = int(batch_size or max_tokens or 1)
    if row_length is None:
        return (SummedCost if rule == "summed" else Cost)(max_rows, max_tokens and int(max_tokens))
    if rule == "summed":
        raise InputError("set cost=summed for fields with no padding, or row_length, not both")
    lengths = for_each_side(row_length, sides)
    row_cells = int(lengths.sum())
    if max_tokens and max_tokens < row_cells:
        raise InputError(
            f"max_tokens={max_tokens} is less than one row, which has {row_cells} cells on its "
            f"{sides} side(s): raise it, or lower row_length"
        )
    max_rows = min(max_rows, int(max_tokens) // row_cells) if max_tokens else max_rows
    return RowCost(max_rows, max_rows * row_cells, lengths)


def require_options(randomness: object, oversized: str) -> None:
    if not isinstance(randomness, float | Real) or not 0 <= float(randomness) < math.inf:
        raise InputError(f"randomness must be 0 or more, not {randomness!r}")
    if oversized not in ("alone", "drop", "error"):
        raise InputError(f"oversized must be alone, drop or error, not {oversized!r}")


def settle_oversized(widths: np.ndarray, cost: Cost, policy: str, training: bool) -> np.ndarray:
    """The indices to batch, after applying `policy` to samples that exceed the budget alone."""
    everything = np.arange(widths.shape[1], dtype=np.int64)
    if not cost.oversized(widths.max(axis=1, keepdims=True))[0]:
        return everything
    too_large = cost.oversized(widths)
    if not too_large.any():
        return everything
    option, limit = cost.limit
    largest = (widths.sum(axis=0, dtype=np.int64) * too_large).argmax()
    size = widths[:, largest]
    needs = size.tolist() if isinstance(limit, list) else size.sum()
    found = (
        f"{too_large.sum()} {'training' if training else 'evaluation'} sample(s) exceed "
        f"{option}={limit} (the largest, index {largest}, needs {needs})"
    )
    dropping = policy == "drop" and training
    if policy == "error" or (dropping and too_large.all()):
        raise InputError(f"{found}: raise {option}, shorten them, or set oversized=alone")
    outcome = "they are left out" if dropping else "each gets a batch of its own, over the budget"
    warnings.warn(f"{found}: {outcome}", stacklevel=4)
    return everything[~too_large] if dropping else everything
