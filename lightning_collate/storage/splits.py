"""Makes validation and test splits that depend on the data and `split_seed` alone."""

import numpy as np

from lightning_collate.loading.seeding import derive_seed


def split_rows(
    keys: np.ndarray, labels: np.ndarray | None, fractions: dict[str, float], seed: int
) -> dict[str, np.ndarray]:
    """Rows of `train` and of each held-out split: stratified, and equal `keys` on one side."""
    distinct, group_of_row, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    classes = np.zeros(len(distinct), np.int64)
    if labels is not None:
        np.maximum.at(classes, group_of_row, np.unique(labels, return_inverse=True)[1])
    order = np.lexsort((_scramble(distinct, seed), classes))
    classes, sizes = classes[order], sizes[order]
    class_sizes = np.bincount(classes, weights=sizes)
    middles = np.cumsum(sizes) - sizes / 2 - (np.cumsum(class_sizes) - class_sizes)[classes]

    side = np.zeros(len(order), np.int8)
    free = np.append(classes[1:] == classes[:-1], False)  # each class keeps a group for training
    quotas = np.zeros(len(class_sizes))
    for number, fraction in enumerate(fractions.values(), start=1):
        # Rounded as a running total, so that many small classes still fill the split.
        quotas += np.diff(np.round(np.cumsum(class_sizes) * fraction), prepend=0)
        chosen = free & (middles < quotas[classes])
        if not chosen.any() and free.any():
            chosen[np.flatnonzero(free)[0]] = True
        side[order[chosen]] = number
        free &= ~chosen
    side = side[group_of_row]
    rows = {name: np.flatnonzero(side == n) for n, name in enumerate(["train", *fractions])}
    return {name: found for name, found in rows.items() if len(found)}


def _scramble(keys: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's finaliser. A row's split depends on its content, not its place in the file."""
    mixed = keys.astype(np.uint64) + np.uint64(derive_seed(seed, "split") * 0x9E3779B9)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
