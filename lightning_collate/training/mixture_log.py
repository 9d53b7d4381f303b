"""Reports the shares that a mixture's sources had."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from lightning_collate.loading.mixture import Mixture

log = logging.getLogger(__name__)
_logged_epochs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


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
