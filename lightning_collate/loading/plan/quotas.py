"""Draws an epoch from a mixture: an exact number from each source, and its samples in turn."""

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.plan.order import shuffled
from lightning_collate.loading.seeding import keyed_random


class Quotas:
    """`sources` holds each sample's place in `mixture.names`, and `tokens` its size, if known."""

    def __init__(self, mixture: Mixture, sources: np.ndarray, tokens: np.ndarray | None) -> None:
        if mixture.unit == "tokens" and tokens is None:
            raise InputError("shares in tokens need sizes: pass sizes=, or override sample_sizes")
        self.mixture, self.sources, self.tokens = mixture, sources, tokens

    def settle(self, kept: np.ndarray, sample_count: int) -> np.ndarray:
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
