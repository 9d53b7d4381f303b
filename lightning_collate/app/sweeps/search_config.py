"""`hydra/sweeper=optuna` and its samplers, under the keys that Hydra's own Optuna sweeper has."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from lightning_collate.app.sweeps.sweep import PLUGINS

# Each sampler's class, and its arguments. One that is left at null is not passed.
TPE = """consider_prior prior_weight consider_magic_clip consider_endpoints n_startup_trials
    n_ei_candidates multivariate warn_independent_sampling"""
CMAES = """x0 sigma0 independent_sampler warn_independent_sampling consider_pruned_trials
    restart_strategy inc_popsize use_separable_cma source_trials"""
NSGAII = "population_size mutation_prob crossover_prob swapping_prob constraints_func"
SAMPLERS = {
    "tpe": ("TPESampler", TPE),
    "motpe": ("TPESampler", TPE),  # Optuna has merged the two
    "random": ("RandomSampler", ""),
    "cmaes": ("CmaEsSampler", CMAES),
    "nsgaii": ("NSGAIISampler", NSGAII),
    "grid": ("GridSampler", ""),
}


@dataclass
class SearchConfig:
    _target_: str = f"{PLUGINS}.OptunaSearch"
    _recursive_: bool = False  # the search builds the sampler and the storage itself
    defaults: list[Any] = field(default_factory=lambda: [{"sampler": "tpe"}])
    sampler: Any = MISSING
    direction: Any = None
    storage: Any = None
    study_name: str | None = None
    n_trials: int = 20
    n_jobs: int = 2
    max_failure_rate: float = 0.0
    params: dict[str, str] | None = None
    search_space: dict[str, Any] | None = None
    custom_search_space: str | None = None


def offer_search_configs() -> None:
    """Where hydra-optuna-sweeper is installed, its configs serve, and `WatchSweep` takes over."""
    if not find_spec("optuna") or find_spec("hydra_plugins.hydra_optuna_sweeper"):
        return
    store = ConfigStore.instance()
    store.store(group="hydra/sweeper", name="optuna", node=SearchConfig)
    for name, (kind, arguments) in SAMPLERS.items():
        node = dict.fromkeys(["seed", *arguments.split()]) | {"_target_": f"optuna.samplers.{kind}"}
        store.store(group="hydra/sweeper/sampler", name=name, node=node)
