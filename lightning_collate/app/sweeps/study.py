"""A search's Optuna study: where it lies, and which of its trials are this sweep's."""

import json
import uuid
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
from hydra.utils import instantiate
from omegaconf import DictConfig
from optuna.trial import FrozenTrial, TrialState

from lightning_collate import files
from lightning_collate.app.run_folder import set_aside_in
from lightning_collate.app.sweeps.jobs import SEARCH_ID_FILE, STUDY_FILE
from lightning_collate.errors import InputError

DIRECTIONS = {"min": "minimize", "max": "maximize"}


class Study:
    """Several sweeps may share a study of the user's, so each marks its trials with an id."""

    def __init__(self, config: DictConfig, folder: Path, sampler: Any, mode: str | None) -> None:
        self._sweeper, self._folder, self._sampler = config.hydra.sweeper, folder, sampler
        has_one = self._sweeper.storage or (folder / STUDY_FILE).exists()
        self._storage: Any = None
        if config.resume and has_one and (folder / SEARCH_ID_FILE).exists():
            self._ids = json.loads((folder / SEARCH_ID_FILE).read_text())
            self._open(mode)
            # A search in which nothing has worked has no history, and its fault may be mended.
            if any(trial.state != TrialState.FAIL for trial in self.trials):
                return
            self.close()
        if not self._sweeper.storage:
            set_aside_in(folder, [folder / STUDY_FILE])
        own = uuid.uuid4().hex
        default_name = f"search-{own}" if self._sweeper.storage else "search"
        self._ids = {"sweep": own, "study": self._sweeper.study_name or default_name}
        files.write_text(folder / SEARCH_ID_FILE, json.dumps(self._ids))
        self._open(mode)

    @property
    def mode(self) -> str:
        return self.optuna.direction.name.lower()[:3]

    @property
    def trials(self) -> list[FrozenTrial]:
        return [t for t in self.optuna.trials if t.user_attrs.get("sweep") == self._ids["sweep"]]

    def ask(self) -> optuna.Trial:
        trial = self.optuna.ask()
        trial.set_user_attr("sweep", self._ids["sweep"])
        return trial

    def reopen(self, number: int) -> optuna.Trial:
        return trial_in(self._storage, self.optuna, number)

    def address_of(self, trial: optuna.Trial) -> dict[str, Any]:
        return {"folder": str(self._folder), "study": self._ids["study"], "number": trial.number}

    def turn_to(self, mode: str) -> None:
        """The direction is known only once a model is built, and Optuna cannot change a study's."""
        trials = self.optuna.trials
        has_scores = any(t.state in (TrialState.COMPLETE, TrialState.PRUNED) for t in trials)
        if has_scores or len(trials) > len(self.trials):
            raise InputError(
                f"the study {self._ids['study']} would {DIRECTIONS[self.mode]} this score: choose "
                "another output_dir or hydra.sweeper.study_name"
            )
        optuna.delete_study(study_name=self._ids["study"], storage=self._storage)
        self._open(mode)
        self.optuna.add_trials(trials)

    def close(self) -> None:
        if engine := getattr(self._storage, "engine", None):
            engine.dispose()
        self._storage = None

    def _open(self, mode: str | None) -> None:
        self._storage = self._storage or open_storage(self._sweeper.storage, self._folder)
        options = {"study_name": self._ids["study"], "storage": self._storage}
        try:
            self.optuna = optuna.load_study(**options, sampler=self._sampler)
        except KeyError:
            direction: Any = DIRECTIONS[mode or "max"]
            self.optuna = optuna.create_study(**options, sampler=self._sampler, direction=direction)


def open_storage(chosen: Any, folder: Path) -> Any:
    """`chosen` is `hydra.sweeper.storage`: a URL, a config with a `_target_`, or `None`."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if isinstance(chosen, DictConfig | dict):
        return instantiate(chosen)
    own = f"sqlite:///file:{quote((folder / STUDY_FILE).as_posix())}?uri=true"
    return optuna.storages.RDBStorage(chosen or own)


def trial_in(storage: Any, study: optuna.Study, number: int) -> optuna.Trial:
    study_id = storage.get_study_id_from_name(study.study_name)
    return optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(study_id, number))


def tell(study: optuna.Study, number: int, state: TrialState, score: float | None) -> None:
    try:
        study.tell(number, score if state == TrialState.COMPLETE else None, state)
    except RuntimeError:
        # After its last point the grid sampler calls `stop`, which only `optimize` allows.
        if not isinstance(study.sampler, optuna.samplers.GridSampler):
            raise


def should_prune(job: dict[str, Any], settings: dict[str, Any], score: float, step: int) -> bool:
    """Reports a score of the job's trial to the study, and asks Optuna's median rule."""
    address = job["trial"]
    storage = open_storage(job["storage"], Path(address["folder"]))
    pruner = optuna.pruners.MedianPruner(
        n_startup_trials=settings["prune_after_trials"],
        n_warmup_steps=settings["prune_after_validations"],
    )
    study = optuna.load_study(study_name=address["study"], storage=storage, pruner=pruner)
    trial = trial_in(storage, study, address["number"])
    with warnings.catch_warnings():  # A resumed trial may repeat a validation.
        warnings.filterwarnings("ignore", "The reported value is ignored")
        trial.report(score, step)
    return trial.should_prune()
