"""With `resume`: which folder each job has had, or gets. A job is known by its resolved config."""

import itertools
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from lightning_collate.app.commands import setting_in
from lightning_collate.app.identity import changes_between, identity_of
from lightning_collate.app.sweeps.records import Job, jobs_in, last_start
from lightning_collate.errors import InputError


class Matcher:
    def __init__(self, config: DictConfig, context: HydraContext, folder: Path) -> None:
        self._config, self._context, self._folder = config, context, folder
        held, start = jobs_in(folder), last_start(folder)
        # A sweep without `resume` was to train these anew, as after a change to the code.
        self.superseded = [job for job in held if job.sweep < start]
        self.unclaimed = [job for job in held if job.sweep >= start]
        self._names = {job.name for job in held if job.config}  # without one, it never began
        self._digests: dict[str, Any] = {}

    def match(self, jobs: list[Job]) -> list[Job]:
        """The jobs with their `config`; those that the folder holds, with their record too."""
        composed = [self._compose(job) for job in jobs]
        jobs = [replace(j, config=_identity(c)) for j, c in zip(jobs, composed, strict=True)]
        # Two jobs may have one config, so those with the same overrides too are paired first.
        for is_strict, (place, job) in itertools.product((True, False), enumerate(jobs)):
            if not jobs[place].name and (earlier := self._claim(job, is_strict)):
                self._check_data_and_code(earlier, composed[place])
                jobs[place] = replace(earlier, number=job.number, overrides=job.overrides)
        return jobs

    def name(self, job: Job) -> str:
        """A folder that no other job has used: that of its own number, if it is free."""
        composed = self._compose(job)
        own = _subdir(composed, job.number)
        is_numbered = own != _subdir(composed, job.number + 1)
        others = (
            _subdir(composed, number) if is_numbered else f"{own}.{number + 1}"
            for number in itertools.count()
        )
        name = next(filter(self._is_free, itertools.chain([own], others)))
        self.reserve(name)
        return name

    def reserve(self, name: str) -> None:
        self._names.add(name)

    def _is_free(self, name: str) -> bool:
        # Hydra makes `.hydra` before the job has a record.
        used = (path.name != ".hydra" for path in (self._folder / name).glob("*"))
        return name not in self._names and not any(used)

    def _claim(self, job: Job, is_strict: bool) -> Job | None:
        assert job.config is not None
        found = [
            earlier
            for earlier in self.unclaimed
            if earlier.config is not None
            and not changes_between(earlier.config, job.config)
            and (not is_strict or setting_in(earlier.overrides) == setting_in(job.overrides))
        ]
        best = min(found, key=lambda e: (e.number != job.number, not e.is_done), default=None)
        if best:
            self.unclaimed.remove(best)
        return best

    def _compose(self, job: Job) -> DictConfig:
        composed = self._context.config_loader.load_sweep_config(self._config, job.overrides)
        if Path(composed.hydra.sweep.dir).absolute() != self._folder:
            raise InputError("resume=true needs one output_dir for all the jobs of a sweep")
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = job.number
            subdir = str(composed.hydra.sweep.subdir)
            composed.hydra.runtime.output_dir = str(self._folder / subdir)
        return composed

    def _check_data_and_code(self, earlier: Job, composed: DictConfig) -> None:
        """Here, so that a finished job needs no place in a cluster's queue to find out."""
        if earlier.data is None:
            return
        from lightning.pytorch import seed_everything

        from lightning_collate.app.building import build_datamodule
        from lightning_collate.app.code_digests import warn_of_changed_code
        from lightning_collate.app.data_digests import digests_without_trainer, require_same_data

        with _as_the_job(composed):
            options: Any = OmegaConf.to_container(composed.datamodule, resolve=True)
            seed = composed.seed
        if (key := json.dumps([options, seed], default=str)) not in self._digests:
            logging.getLogger("lightning_collate").setLevel(logging.WARNING)  # each job reports
            seed_everything(seed, verbose=False)
            self._digests[key] = digests_without_trainer(build_datamodule(options), options)
        require_same_data(earlier.data, self._digests[key], f"job {earlier.name}")
        warn_of_changed_code(earlier.code, earlier.config or {}, self._file_digest)

    @cached_property
    def _file_digest(self) -> Callable[[Path], str]:
        """The jobs of a sweep mostly name the same weights, which are then read once."""
        from lightning_collate.files import file_digest

        return cache(file_digest)


def _identity(composed: DictConfig) -> dict[str, Any]:
    with _as_the_job(composed):
        return identity_of(composed)


def _subdir(composed: DictConfig, number: int) -> str:
    with read_write(composed.hydra):
        composed.hydra.job.id = composed.hydra.job.num = number
    with _as_the_job(composed):
        return Path(str(composed.hydra.sweep.subdir)).as_posix()


@contextmanager
def _as_the_job(composed: DictConfig) -> Iterator[None]:
    """Lets `${hydra:...}` resolve as it will in the job."""
    earlier = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(composed)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = earlier
