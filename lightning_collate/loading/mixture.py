"""Several sources of training data, the share that each is to have, and the draws that give it."""

import math
import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset

from lightning_collate.errors import InputError, did_you_mean
from lightning_collate.loading.seeding import keyed_random, shuffled

BySource = Mapping[str, float] | Sequence[float]


class Mixture:
    """Training data that is drawn from several sources, each with a stated share.

    Give it as a DataModule's training Dataset, or as the `path` of a task. A source gives each of
    its samples once before it gives any again, so a small source with a large share repeats.

    Args:
        sources: Name -> a Dataset or a stream; as a task's `path`, name -> a path.
        weights: The shares are in proportion to these: by name, or in the order of `sources`.
        temperature: In place of `weights`, the shares follow `size ** (1 / temperature)`. 1, the
            default, keeps the sources' own proportions; higher values even them out.
        unit: What the shares are shares of. A sample's `tokens` are the sum of its sizes.
        sizes: Each source's size in `unit`, for a temperature over streams, which have no length.

    Attributes:
        names: The sources' names.
        sources: The sources, in the same order.

    Raises:
        InputError: For a weight that is missing or below 0, or for weights with a temperature.

    Examples:
        >>> books, web = ["a book"] * 10, ["a page"] * 90
        >>> Mixture({"books": books, "web": web}, weights=[3, 1]).shares().tolist()
        [0.75, 0.25]
        >>> Mixture({"books": books, "web": web}, temperature=2).shares().round(2).tolist()
        [0.25, 0.75]
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: BySource | None = None,
        *,
        temperature: float | None = None,
        unit: Literal["samples", "tokens"] = "samples",
        sizes: BySource | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise InputError("a mixture's sources must map a name to each, as in {'web': ...}")
        self.names, self.sources = list(map(str, sources)), list(sources.values())
        if unit not in ("samples", "tokens"):
            raise InputError(f"a mixture's unit must be samples or tokens, not {unit!r}")
        if weights is not None and (temperature is not None or sizes is not None):
            raise InputError("give a mixture weights, or a temperature and sizes, not both")
        if temperature is not None and not (_is_number(temperature) and temperature > 0):
            raise InputError(f"a mixture's temperature must be above 0, not {temperature!r}")
        for name, source in zip(self.names, self.sources, strict=True):
            if source is None or isinstance(source, Mixture):
                raise InputError(f"the source {name!r} must be data, not {type(source).__name__}")
        self.unit, self.temperature = unit, temperature
        self.weights = self._by_source("weights", weights)
        self.sizes = self._by_source("sizes", sizes)

    @property
    def is_indexed(self) -> bool:
        """Whether all sources have a length. The mixture is then a Dataset of them, end to end."""
        return all(map(_is_indexed, self.sources))

    def shares(self, measured: ArrayLike | None = None) -> np.ndarray:
        """Each source's share, in `unit`. `measured` are their sizes, where the caller knows."""
        if self.weights is not None:
            return np.array(self.weights) / sum(self.weights)
        sizes = self.sizes or measured
        if sizes is None and self.is_indexed and self.unit == "samples":
            sizes = list(map(len, self.sources))
        if sizes is None:
            raise InputError(
                f"the sources' sizes in {self.unit} are not known: give the mixture weights=, or "
                "sizes= with a temperature"
            )
        relative = np.asarray(sizes, np.float64) / np.max(sizes)
        tempered = relative ** (1 / (self.temperature or 1)) * (relative > 0)
        return tempered / tempered.sum()

    def with_sources(self, sources: Sequence[Any], measured: BySource | None = None) -> "Mixture":
        """The same shares of other data, such as these sources once they are opened."""
        return Mixture(
            dict(zip(self.names, sources, strict=True)),
            self.weights,
            temperature=self.temperature,
            unit=self.unit,
            sizes=None if self.weights else self.sizes or measured,
        )

    def identity(self) -> dict[str, Any]:
        """What must be unchanged for a run to resume."""
        total = sum(self.weights or [1])
        return {
            "the mixture's sources": self.names,
            "the mixture's weights": self.weights and [round(w / total, 9) for w in self.weights],
            "the mixture's temperature": self.temperature and float(self.temperature),
            "the mixture's sizes": self.sizes,
            "the mixture's unit": self.unit,
        }

    def source_numbers(self) -> np.ndarray:
        """For each sample of an indexed mixture, the place of its source in `names`."""
        return np.arange(len(self.names)).repeat(np.diff(self._starts))

    @property
    def datasets(self) -> list[Any]:
        """The sources, by the name under which a ConcatDataset has them."""
        return self.sources

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self.sources[number][index - self._starts[number]]

    def __repr__(self) -> str:
        return f"Mixture({', '.join(self.names)})"

    @cached_property
    def _starts(self) -> list[int]:
        if not self.is_indexed:
            raise TypeError("a mixture of streams or paths has no length")
        return [0, *accumulate(map(len, self.sources))]

    def _by_source(self, option: str, given: Any) -> list[float] | None:
        if given is None:
            return None
        if isinstance(given, Mapping):
            given = {str(name): value for name, value in given.items()}
            for name in given.keys() - set(self.names):
                hint = did_you_mean(name, self.names)
                raise InputError(f"the mixture's {option} name {name!r}, which is no source{hint}")
            given = [given[name] for name in self.names if name in given]
        if np.ndim(given) != 1 or len(given) != len(self.names):
            raise InputError(f"the mixture's {option} need a number for each of {self.names}")
        if not all(_is_number(n) and 0 <= n < math.inf for n in given) or not any(given):
            raise InputError(
                f"the mixture's {option} must be numbers of 0 or more, and not all 0: {list(given)}"
            )
        return list(map(float, given))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_indexed(source: Any) -> bool:
    if isinstance(source, IterableDataset | str | os.PathLike):
        return False
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


class Quotas:
    """`sources` holds each sample's place in `mixture.names`, and `tokens` its size, if known."""

    def __init__(self, mixture: Mixture, sources: np.ndarray, tokens: np.ndarray | None) -> None:
        if mixture.unit == "tokens" and tokens is None:
            raise InputError("shares in tokens need sizes: pass sizes=, or override sample_sizes")
        self.mixture, self.sources, self.tokens = mixture, sources, tokens

    def restrict_to(self, kept: np.ndarray, sample_count: int) -> np.ndarray:
        """Draw from these samples only. Returns the chance of each sample, for one draw."""
        if len(self.sources) != sample_count:
            raise InputError(f"{sample_count} sizes for a mixture of {len(self.sources)} samples")
        names = self.mixture.names
        self._members = [kept[self.sources[kept] == number] for number in range(len(names))]
        samples, tokens = self.counts(kept)
        amounts = samples if tokens is None or self.mixture.unit == "samples" else tokens
        shares = self.mixture.shares(amounts)
        for number in np.flatnonzero((shares > 0) & (amounts == 0)):
            raise InputError(
                f"the source {names[number]!r} has no training {self.mixture.unit}, and is to have "
                f"a share of {shares[number]:.0%}"
            )
        chances = shares / np.maximum(amounts, 1)
        self._sample_shares = chances * samples / (chances * samples).sum()
        return chances[self.sources]

    def draw(self, seed: int, epoch: int, count: int) -> np.ndarray:
        """`count` samples. Each source goes on where the epoch before left it."""
        spans = zip(self._given(epoch * count), self._given((epoch + 1) * count), strict=True)
        drawn = [self._turns(seed, number, *span) for number, span in enumerate(spans)]
        return np.concatenate(drawn)

    def counts(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """How many of these samples each source has, and how many tokens those hold."""
        sources, count = self.sources[samples], len(self.mixture.names)
        if self.tokens is None:
            return np.bincount(sources, minlength=count), None
        tokens = np.bincount(sources, self.tokens[samples], count).astype(np.int64)
        return np.bincount(sources, minlength=count), tokens

    def _given(self, total: int) -> list[int]:
        """Each source's part of the first `total` draws. Webster's method never takes one back."""
        shares = self._sample_shares
        given = (max(0, total - len(shares)) * shares).astype(np.int64)
        with np.errstate(divide="ignore"):
            for _ in range(total - given.sum()):
                given[((given + 0.5) / shares).argmin()] += 1
        return given.tolist()

    def _turns(self, seed: int, number: int, start: int, stop: int) -> np.ndarray:
        """These places of a source's endless order, which is shuffled for each pass over it."""
        members = self._members[number]
        if start == stop:
            return members[:0]

        def order(of_pass: int) -> np.ndarray:
            return members[shuffled(len(members), keyed_random(seed, "source", number, of_pass))]

        (first, begin), (last, end) = divmod(start, len(members)), divmod(stop, len(members))
        if first == last:
            return order(first)[begin:end]
        between = np.tile(members, last - first - 1)  # the plan shuffles an epoch anyway
        return np.concatenate([order(first)[begin:], between, order(last)[:end]])
