"""What a loader logs: how long training waited for it, and the shares of a mixture's sources."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lightning_collate.loading.mixture import Mixture

log = logging.getLogger(__name__)

METRIC = "data/wait_share"
HIGH_SHARE = 0.2
LEAST_SECONDS = 0.5  # a shorter wait is noise, and not worth a line
FEWEST_BATCHES = 5  # that follow a step, and so can be compared with one
MOST_WORKERS = 8


@dataclass
class _Span:
    waited: float = 0.0
    elapsed: float = 0.0
    batches: int = 0


@dataclass
class _Clock:
    whole: _Span = field(default_factory=_Span)
    unlogged: _Span = field(default_factory=_Span)
    last_batch_at: float | None = None  # None after work that is no training step

    def add(self, asked: float, given: float) -> None:
        # An epoch's first batch has no step before it to compare with, and may start the workers.
        if self.last_batch_at is not None:
            for span in (self.whole, self.unlogged):
                span.waited += given - asked
                span.elapsed += given - self.last_batch_at
                span.batches += 1
        self.last_batch_at = given


_clocks: "weakref.WeakKeyDictionary[Any, _Clock]" = weakref.WeakKeyDictionary()


_logged_epochs: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def timed(batches: Iterator[Any], trainer: Any, is_training: bool) -> Iterator[Any]:
    """`batches`, with the wait for each counted if it is one of training."""
    clock = _clocks.setdefault(trainer, _Clock())
    clock.last_batch_at = None
    # The Trainer holds the generator, which therefore must not hold the Trainer.
    return _timed(batches, clock, weakref.proxy(trainer)) if is_training else batches


def report_wait(trainer: Any, advice: Callable[[], list[str]]) -> None:
    """At the end of a fit: log the last steps, and warn if the wait was a large share."""
    if trainer is None or (clock := _clocks.pop(trainer, None)) is None:
        return
    _log(clock, trainer)
    waited, elapsed = clock.whole.waited, clock.whole.elapsed
    if (
        trainer.is_global_zero
        and clock.whole.batches >= FEWEST_BATCHES
        and waited > max(LEAST_SECONDS, HIGH_SHARE * elapsed)
    ):
        helps = " or ".join(advice()) or "more cores, or less work for each sample"
        share = f"{waited / elapsed:.0%}"
        log.warning("Data: training waited for batches %s of its time; try %s", share, helps)


def more_workers(num_workers: int, processes: int) -> list[str]:
    """The option that would use this machine's idle cores, if it has any."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    spare = min((cores or 1) // processes - 1, max(MOST_WORKERS, 2 * num_workers))
    return [f"num_workers={spare}"] if spare > num_workers else []


def _timed(batches: Iterator[Any], clock: _Clock, trainer: Any) -> Iterator[Any]:
    asked = perf_counter()
    for batch in batches:
        clock.add(asked, perf_counter())
        if clock.unlogged.batches >= trainer.log_every_n_steps:
            _log(clock, trainer)
        yield batch
        asked = perf_counter()


def _log(clock: _Clock, trainer: Any) -> None:
    span, clock.unlogged = clock.unlogged, _Span()
    if span.elapsed and trainer.log_every_n_steps and not trainer.fast_dev_run:
        for logger in trainer.loggers:
            logger.log_metrics({METRIC: span.waited / span.elapsed}, step=trainer.global_step)


def log_planned_shares(trainer: Any, loader: Any) -> None:
    """At a loader's first batch of an epoch of an indexed mixture: that epoch's, on all ranks."""
    quotas = getattr(loader.plan, "quotas", None)
    if quotas is None or (trainer is not None and not trainer.is_global_zero):
        return
    if _logged_epochs.get(quotas) != (epoch := loader.batch_info.step.epoch):
        _logged_epochs[quotas] = epoch
        log_shares(trainer, quotas.mixture, *quotas.counts(loader.plan.samples_of(epoch)))


def log_shares(
    trainer: Any, mixture: Mixture, samples: ArrayLike, tokens: ArrayLike | None = None
) -> None:
    """Log `mixture/<unit>/<source>`, from the samples and tokens that each source gave."""
    if trainer is not None and not trainer.is_global_zero:
        return
    metrics: dict[str, float] = {}
    for unit, given in (("samples", samples), ("tokens", tokens)):
        if given is None or not (counts := np.asarray(given)).any():
            continue
        shares = dict(zip(mixture.names, (counts / counts.sum()).tolist(), strict=True))
        metrics |= {f"mixture/{unit}/{name}": share for name, share in shares.items()}
        if unit == mixture.unit:
            listed = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
            log.info("Mixture: %s of %s %s", listed, f"{counts.sum():,}", unit)
    for logger in trainer.loggers if trainer is not None and metrics else ():
        logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, step=trainer.global_step)
