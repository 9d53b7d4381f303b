"""A split's results for each class: scores, confusions, and the worst errors."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

NO_CLASS = -1  # expected of a false alarm, or predicted for something missed
ERRORS_KEPT = 200


class Error(NamedTuple):
    sample: int  # its index in the split's Dataset
    expected: list[int]
    predicted: list[int]
    severity: float  # the sample's loss, or its number of wrong boxes


class ClassResults(NamedTuple):
    """Class `n` is the DataModule's `classes[n]`."""

    confusions: Counter[tuple[int, int]]  # (expected, predicted) -> how often
    errors: list[Error]  # the worst first
    extra: dict[str, dict[int, float]]  # further scores by name, such as a detector's AP
    # By sample, where the DataModule writes them to a file: what was found, and what is there.
    predictions: Mapping[int, Any] = {}
    truths: Mapping[int, Any] = {}

    def scores(self) -> dict[int, dict[str, float]]:
        """For each class that occurs or is predicted. A ratio with nothing to count is 0."""
        support, predicted = Counter[int](), Counter[int]()
        for (truth, guess), count in self.confusions.items():
            support[truth] += count
            predicted[guess] += count
        found = {}
        for n in sorted((support | predicted).keys() - {NO_CLASS}):
            hits = self.confusions[n, n]
            found[n] = {
                "precision": hits / max(predicted[n], 1),
                "recall": hits / max(support[n], 1),
                "f1": 2 * hits / (support[n] + predicted[n]),
                "support": support[n],
            } | {name: values[n] for name, values in self.extra.items() if n in values}
        return found

    def averages(self) -> dict[str, float]:
        """The mean of each score over those classes, and the F1 of all labels together."""
        rows = self.scores().values()
        columns = {
            f"macro_{name}": [row[name] for row in rows if name in row]
            for name in ("precision", "recall", "f1", *self.extra)
        }
        hits = sum(count for (truth, guess), count in self.confusions.items() if truth == guess)
        labels = sum(n * (2 - pair.count(NO_CLASS)) for pair, n in self.confusions.items())
        means = {name: float(np.mean(values or [0])) for name, values in columns.items()}
        return means | {"micro_f1": 2 * hits / max(labels, 1)}


def classified(
    samples: np.ndarray, expected: np.ndarray, predicted: np.ndarray, losses: np.ndarray
) -> ClassResults:
    """Labels are class ids `(N,)`, or booleans `(N, classes)` where a sample has any number."""
    if expected.ndim == 1:
        confusions = Counter(zip(expected.tolist(), predicted.tolist(), strict=True))
        is_wrong = expected != predicted
    else:
        hits, missed, false = (
            flags.nonzero()[1].tolist()
            for flags in (expected & predicted, expected & ~predicted, predicted & ~expected)
        )
        confusions = Counter((n, n) for n in hits)
        confusions.update([(n, NO_CLASS) for n in missed] + [(NO_CLASS, n) for n in false])
        is_wrong = (expected != predicted).any(axis=1)

    def ids(label: np.ndarray) -> list[int]:
        return label.nonzero()[0].tolist() if label.ndim else [int(label)]

    order = np.lexsort((samples, -losses))
    errors = [
        Error(int(samples[row]), ids(expected[row]), ids(predicted[row]), float(losses[row]))
        for row in order[is_wrong[order]][:ERRORS_KEPT]
    ]
    return ClassResults(confusions, errors, {})


def worst(errors: Iterable[Error]) -> list[Error]:
    return sorted(errors, key=lambda error: (-error.severity, error.sample))[:ERRORS_KEPT]
