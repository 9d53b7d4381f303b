"""Orders samples so that neighbours have similar sizes on every side."""

import numpy as np

# Tiny batches would never trade members if the blur shrank with them.
MIN_BLUR_ROWS = 16


def size_groups(widths: np.ndarray, rows_a_batch: float) -> np.ndarray:
    """Number each sample's `(sides, N)` size along a path that snakes through all sizes.

    One side after another is cut into strips, and the next side runs up one strip and down the
    next. Strips hold several batches, or sorting on the next side would have nothing to sort.
    """
    sides, samples = widths.shape
    batches = max(1.0, samples / rows_a_batch)
    groups = _dense_rank(widths[0])
    for side in range(1, sides):
        least = rows_a_batch * batches ** (1 - side / sides) / 5
        strips = _merge_small(groups, least)
        ranks = _dense_rank(widths[side])
        top = int(ranks.max())
        # The last strip runs upward, so that the path ends at the largest samples.
        downward = (strips.max() - strips) % 2 == 1
        groups = _dense_rank(strips * np.int64(top + 1) + np.where(downward, top - ranks, ranks))
    return groups


def blurred_order(
    groups: np.ndarray, rows: float | np.ndarray, randomness: float, random: np.random.Generator
) -> np.ndarray:
    """Sort by group, shuffle within groups, and blur over `randomness` batches of `rows`."""
    counts = np.bincount(groups)
    places = random.random(len(groups))
    places *= counts[groups]
    places += (np.cumsum(counts) - counts)[groups]
    drift = random.random(len(groups))
    drift -= 0.5
    drift *= randomness * np.maximum(rows, MIN_BLUR_ROWS)
    # The blur fades at the long end, where one stray outlier would pad a whole batch.
    drift *= np.minimum((len(groups) - places) / (2 * rows), 1)
    places += drift
    return _stable_order(places)


def shuffled(count: int, random: np.random.Generator) -> np.ndarray:
    # Built on raw uniforms: NumPy may change `permutation`, and a resume must not notice.
    return _stable_order(random.random(count))


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Argsort of floats, which it overwrites. Sorting key and index as one integer is faster."""
    index_bits = len(keys).bit_length()
    keys -= keys.min()
    keys *= 2.0 ** (62 - index_bits) / (keys.max() or 1.0)
    packed = keys.astype(np.int64)
    packed <<= index_bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed


def _dense_rank(values: np.ndarray) -> np.ndarray:
    if values.max() > 4 * len(values):
        return np.unique(values, return_inverse=True)[1].astype(np.int32)
    return (np.cumsum(np.bincount(values) > 0, dtype=np.int32) - 1)[values]


def _merge_small(groups: np.ndarray, least: float) -> np.ndarray:
    """Join neighbouring groups into strips of about `least` samples or more."""
    counts = np.bincount(groups)
    return _dense_rank(((np.cumsum(counts) - counts) // least).astype(np.int64))[groups]
