"""Splits by group, and cross-validation. `splits.py` makes the plain ones."""

import warnings
from typing import NamedTuple

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.loading.seeding import derive_seed
from lightning_collate.storage.splits import split_rows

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
                f"{' and '.join(sorted(missing))}: set datamodule.test_fraction=0, or val_path="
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
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, group = np.unique(groups, return_inverse=True)
    _, first, key = np.unique(keys, return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(group), bool), (group, group[first][key])), (len(names),) * 2)
    merged = connected_components(links, directed=False)[1]
    largest, allowed = np.bincount(merged[group]).max(), 2 * np.bincount(group).max()
    if largest > max(allowed, len(groups) / 20):
        return groups
    return names[np.unique(merged, return_index=True)[1]][merged[group]]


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
        raise InputError(f"folds={fold.of} needs as many {what}, and there are {len(distinct)}")
    # With a group for each of 20,000 inputs, StratifiedGroupKFold takes 7 s, and the other 0.02 s.
    kind = StratifiedGroupKFold if by_rows else StratifiedKFold
    y = classes if by_rows else classes[first]
    y = y if np.bincount(y).max() >= fold.of else np.zeros_like(y)
    splitter = kind(fold.of, shuffle=True, random_state=derive_seed(seed, "folds") % 2**32)
    with warnings.catch_warnings(action="ignore"):  # of classes with fewer rows than folds
        parts = [part for _, part in splitter.split(y, y, unit if by_rows else None)]
    if not all(map(len, parts)):
        raise InputError(f"the groups are too uneven for folds={fold.of}: choose fewer")
    return np.isin(np.arange(len(y)) if by_rows else unit, parts[fold.number])
