"""Which score chooses a run's best checkpoint and a sweep's best job, and which way is better."""

import logging
import re
from typing import Any

from torchmetrics import Metric

from lightning_collate.app.building import Config
from lightning_collate.app.messages import contradiction
from lightning_collate.app.run_notes import tell_sweep
from lightning_collate.errors import InputError
from lightning_collate.training.monitor import mode_of as mode_by_name

log = logging.getLogger(__name__)


def monitored_score(config: Config, model: Any) -> tuple[str, str]:
    """The score's name, and `"min"` or `"max"`."""
    own = getattr(model, "monitor", "val/loss")
    searched = (config["job"]["trial"] or {}).get("mode")  # from hydra.sweeper.direction
    monitor, job = config["checkpoint"]["monitor"] or own, config["job"]
    if job["in_sweep"] and re.match(r"(?i)(before/)?test[/_]|.*[/_]test$", monitor):
        raise InputError(
            f"a sweep does not choose by a test score, such as {monitor}: set checkpoint.monitor= "
            "to a validation score"
        )
    mode = (
        config["checkpoint"]["mode"]
        or (getattr(model, "monitor_mode", None) if monitor == own else None)
        or _mode_of_metric(model, monitor)
        or mode_by_name(monitor)
        or searched
    )
    if mode is None:
        log.warning(
            "Warning: a higher %s is taken to be better; checkpoint.mode=min or max settles it.",
            monitor,
        )
    tell_sweep(config, monitor=monitor, mode=mode or "max")
    if searched not in (None, mode):
        raise InputError(contradiction(monitor, str(mode)))
    return monitor, mode or "max"


def _mode_of_metric(model: Any, monitor: str) -> str | None:
    """What the model's torchmetrics metric of that name says, such as `val_mae` for `val/mae`."""
    names = (monitor.replace("/", "_"), monitor.rpartition("/")[2])
    for path, module in model.named_modules():
        if isinstance(module, Metric) and path.rpartition(".")[2] in names:
            return {True: "max", False: "min", None: None}[module.higher_is_better]
    return None
