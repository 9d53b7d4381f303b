"""Orders samples so that neighbours have similar sizes on every side."""

from collections.abc import Callable

import numpy as np

# The least batch size that the blur assumes, so that tiny batches also change each epoch.
MIN_BLUR_ROWS = 16
CHUNK = 2**15  # samples at a time: temporaries then stay in the processor's cache


def size_groups(widths: np.ndarray, batch_size: float) -> np.ndarray:
    """Number each sample's `(sides, N)` size along a path that snakes through all sizes.

    One side after another is cut into strips, and the next side runs up one strip and down the
    next. Strips hold several batches, or sorting on the next side would have nothing to sort.
    """
    sides, samples = widths.shape
    batches = max(1.0, samples / batch_size)
    groups = _dense_rank(widths[0])
    for side in range(1, sides):
        least = batch_size * batches ** (1 - side / sides) / 5
        counts = np.bincount(groups)
        strip = _dense_rank(((np.cumsum(counts) - counts) // least).astype(np.int64)).astype(int)
        # The last strip runs upward, so that the path ends at the largest samples.
        downward = (strip.max() - strip) % 2
        top = int(widths[side].max())
        places = (1 - 2 * downward)[groups]
        places *= widths[side]
        places += (strip * (top + 1) + downward * top)[groups]
        groups = _dense_rank(places)
    return groups


def blurred_order(
    groups: np.ndarray, rows: np.ndarray, randomness: float, random: np.random.Generator
) -> np.ndarray:
    """Sort by group, shuffle within each, then blur: move every sample a little at random.

    A sample moves within a window of `randomness` batches of `rows[group]` samples.
    """
    samples = len(groups)
    counts = np.bincount(groups)
    firsts = np.cumsum(counts) - counts
    blurs = randomness * np.maximum(rows, MIN_BLUR_ROWS)
    reach = blurs.max()

    def places(chunk: slice) -> np.ndarray:
        group = groups[chunk].astype(np.intp)
        within, drift = random.random((2, len(group)))
        place = firsts[group] + within * counts[group]
        # The blur fades at the long end, where one stray outlier would pad a whole batch.
        fade = np.minimum((samples - place) / (2 * rows[group]), 1)
        return (place + (drift - 0.5) * fade * blurs[group] + reach) / (samples + 2 * reach)

    return _order_by(places, samples)


def shuffled(count: int, random: np.random.Generator) -> np.ndarray:
    # Built on plain uniforms: NumPy may change `permutation`, and a resume must not notice.
    return _order_by(lambda chunk: random.random(chunk.stop - chunk.start), count)


def _order_by(keys_of: Callable[[slice], np.ndarray], count: int) -> np.ndarray:
    """A stable argsort of keys from 0 to 1. Sorting key and index as one integer is faster."""
    index_bits = count.bit_length()
    packed = np.empty(count, np.int64)
    for start in range(0, count, CHUNK):
        chunk = slice(start, min(start + CHUNK, count))
        keys = (keys_of(chunk) * 2.0 ** (62 - index_bits)).astype(np.int64)
        packed[chunk] = keys << index_bits | np.arange(chunk.start, chunk.stop)
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed


def _dense_rank(values: np.ndarray) -> np.ndarray:
    """Each value's rank among the distinct values, in the smallest dtype that holds it."""
    if values.max() > 4 * len(values):
        distinct, ranks = np.unique(values, return_inverse=True)
        return ranks.astype(np.min_scalar_type(len(distinct)))
    ranks = np.cumsum(np.bincount(values) > 0) - 1
    return ranks.astype(np.min_scalar_type(ranks[-1]))[values]
