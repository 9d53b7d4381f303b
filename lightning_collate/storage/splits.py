"""Held-out splits, by group or as folds. They depend on the data and `split_seed` alone."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_collate.errors import InputError, Setting
from lightning_collate.loading.seeding import derive_seed
from lightning_collate.storage.keys import linked

GROUPS_A_STRATUM = 5  # with fewer, each class would keep all its groups for training


class Fold(NamedTuple):
    number: int  # from 0
    of: int


def hold_out(
    keys: np.ndarray,
    labels: np.ndarray | None,
    fractions: dict[str, float],
    seed: int,
    *,
    groups: np.ndarray | None = None,
    fold: Fold | None = None,
) -> dict[str, np.ndarray]:
    """The rows of `train` and of each held-out split.

    Equal `keys` stay on one side, and so do equal `groups`. With a `fold`, the test split is the
    same for all folds, and the fold of what remains is the validation split.
    """
    labels = None if labels is None else np.unique(labels, return_inverse=True)[1]
    units = keys if groups is None else _linked(groups, keys)
    if fold:
        fractions = {name: share for name, share in fractions.items() if name != "val"}
    if groups is None:
        rows = split_rows(keys, labels, fractions, seed)
    else:
        rows = split_rows(units, _group_classes(units, labels), fractions, seed)
        if missing := fractions.keys() - rows.keys():
            raise InputError(
                f"{len(np.unique(units))} group(s) are too few to hold out "
                f"{' and '.join(sorted(missing))}: set {Setting('test_fraction', 0)}, "
                f"or {Setting('val_path')}"
            )
    if fold:
        rest = rows["train"]
        classes = np.zeros(len(rest), int) if labels is None else labels[rest]
        chosen = _in_fold(units[rest], classes, fold, seed, by_rows=groups is not None)
        rows = {"train": rest[~chosen], "val": rest[chosen]} | {
            name: found for name, found in rows.items() if name != "train"
        }
    return rows


def _linked(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Merge groups that share an input, unless common inputs would merge most of the data."""
    units = linked(groups, keys)
    largest, alone = (np.unique(x, return_counts=True)[1].max() for x in (units, groups))
    return groups if largest > max(2 * alone, len(groups) / 20) else units


def hold_out_again(ids: np.ndarray, held_out: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The splits of data that has grown: they keep their `ids`, and the rest is for training.

    It is empty if a split would be, as when all the data is new.
    """
    chosen = {name: np.isin(ids, theirs) for name, theirs in held_out.items()}
    if not chosen:
        return {}
    chosen = {"train": ~np.any(list(chosen.values()), axis=0)} | chosen
    rows = {name: np.flatnonzero(flags) for name, flags in chosen.items()}
    return rows if all(map(len, rows.values())) else {}


def _group_classes(units: np.ndarray, labels: np.ndarray | None) -> np.ndarray | None:
    """For each row, the rarest class of its group."""
    if labels is None:
        return None
    unit = np.unique(units, return_inverse=True)[1]
    rarity = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    rarest = np.zeros(unit.max() + 1, int)
    np.maximum.at(rarest, unit, rarity[labels])
    return rarest[unit] if len(rarest) >= GROUPS_A_STRATUM * len(np.unique(rarest)) else None


def _in_fold(
    units: np.ndarray, classes: np.ndarray, fold: Fold, seed: int, *, by_rows: bool
) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    distinct, first, unit = np.unique(units, return_index=True, return_inverse=True)
    if len(distinct) < fold.of:
        what = "groups" if by_rows else "different inputs"
        raise InputError(
            f"{Setting('folds', fold.of)} needs as many {what}, and there are {len(distinct)}"
        )
    # With a group for each of 20,000 inputs, StratifiedGroupKFold takes 7 s, and the other 0.02 s.
    kind = StratifiedGroupKFold if by_rows else StratifiedKFold
    y = classes if by_rows else classes[first]
    y = y if np.bincount(y).max() >= fold.of else np.zeros_like(y)
    splitter = kind(fold.of, shuffle=True, random_state=derive_seed(seed, "folds") % 2**32)
    with warnings.catch_warnings(action="ignore"):  # of classes with fewer rows than folds
        parts = [part for _, part in splitter.split(y, y, unit if by_rows else None)]
    if not all(map(len, parts)):
        raise InputError(f"the groups are too uneven for {Setting('folds', fold.of)}: choose fewer")
    return np.isin(np.arange(len(y)) if by_rows else unit, parts[fold.number])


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
