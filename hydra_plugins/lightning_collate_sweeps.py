"""The launcher and the sweeper of lightning_collate's own app. Hydra takes plugins only from here.

Every Hydra app imports this module, so it loads nothing more until it is used.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper


class SweepLauncher(Launcher):
    """Wraps the launcher that was chosen, which gets the options."""

    def __init__(self, **_: Any) -> None:
        self.sweep: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from lightning_collate.app.sweeps.sweep import Sweep

        self.sweep = Sweep(config, hydra_context, task_function)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self.sweep.launch(job_overrides, initial_job_idx)


class OptunaSearch(Sweeper):
    """It reads its options from `hydra.sweeper` itself."""

    def __init__(self, **_: Any) -> None:
        self.launcher: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments: list[str]) -> None:
        from lightning_collate.app.sweeps.search import search

        search(self.launcher.sweep, arguments)
