"""With `resume`: which folder each job has had, or gets. A job is known by its resolved config."""

import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from lightning_collate.app.identity import (
    Digests,
    Identity,
    Use,
    changes,
    code_digests,
    data_digests_without_trainer,
    identity_of,
    keep_defaults,
    require_same,
)
from lightning_collate.app.overrides import key_of, setting_in
from lightning_collate.app.secrets import hide_in_override_dirname
from lightning_collate.app.sweeps.jobs import FAILED, Job, jobs_in
from lightning_collate.errors import InputError
from lightning_collate.files import file_digest


class Matcher:
    def __init__(self, config: DictConfig, context: HydraContext, folder: Path) -> None:
        self._config, self._context, self._folder = config, context, folder
        self.unclaimed = jobs_in(folder)
        self._names = {job.name for job in self.unclaimed if job.identity}  # Others never began.
        identities = (job.identity for job in self.unclaimed if job.identity)
        self.defaults = {key: value for each in identities for key, value in each.defaults.items()}
        self._digests: dict[str, Digests] = {}
        self._file_digest = cache(file_digest)  # The jobs mostly name the same weights.

    def match(self, jobs: list[Job]) -> list[Job]:
        """The jobs with their `identity`; those that the folder holds, with their record too."""
        composed = [self._compose(job) for job in jobs]
        jobs = [replace(j, identity=_identity(c)) for j, c in zip(jobs, composed, strict=True)]
        # Two jobs may have one config, so those with the same overrides too are paired first.
        for is_strict, (place, job) in itertools.product((True, False), enumerate(jobs)):
            if not jobs[place].name and (earlier := self._claim(job, is_strict)):
                self._check_data_and_code(earlier, job, composed[place])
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
        # A job takes its lock in `.hydra` before it has a record.
        used = (path.name != ".hydra" for path in (self._folder / name).glob("*"))
        return name not in self._names and not any(used)

    def _claim(self, job: Job, is_strict: bool) -> Job | None:
        assert job.identity is not None
        found = [
            earlier
            for earlier in self.unclaimed
            if earlier.identity is not None
            and not changes(earlier.identity, job.identity, Use.SAME_JOB)
            and (not is_strict or setting_in(earlier.overrides) == setting_in(job.overrides))
        ]
        best = min(found, key=lambda e: (e.number != job.number, not e.is_done), default=None)
        if best:
            self.unclaimed.remove(best)
        return best

    def _compose(self, job: Job) -> DictConfig:
        composed = self._context.config_loader.load_sweep_config(self._config, job.overrides)
        hide_in_override_dirname(composed)
        keep_defaults(composed, self.defaults)
        if Path(composed.hydra.sweep.dir).absolute() != self._folder:
            raise InputError("resume=true needs one output_dir for all the jobs of a sweep")
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = job.number
            subdir = str(composed.hydra.sweep.subdir)
            composed.hydra.runtime.output_dir = str(self._folder / subdir)
        return composed

    def _check_data_and_code(self, earlier: Job, job: Job, composed: DictConfig) -> None:
        """Here, so that a finished job needs no place in a cluster's queue to find out."""
        if not (earlier.identity and earlier.identity.data and job.identity):
            return
        now = replace(job.identity, data=self._data_digests(composed))
        if earlier.status != FAILED:  # It has no score, and starts anew once its code is mended.
            now = replace(now, code=code_digests(now.config, self._file_digest))
        action, way_on = f"resume job {earlier.name}", "train all jobs anew, without resume=true"
        allowed = list(composed.allow_changes)
        require_same(earlier.identity, now, Use.SAME_JOB, allowed, action, way_on)

    def _data_digests(self, composed: DictConfig) -> Digests:
        from lightning.pytorch import seed_everything

        from lightning_collate.app.building import build_datamodule, typed_in

        with _as_the_job(composed):
            options: Any = OmegaConf.to_container(composed.datamodule, resolve=True)
            seed = composed.seed
        overrides: Any = OmegaConf.to_container(composed.hydra.overrides.task)
        typed = typed_in({"datamodule": options, "overridden": map(key_of, overrides)})
        if (key := json.dumps([options, seed], default=str)) not in self._digests:
            logging.getLogger("lightning_collate").setLevel(logging.WARNING)  # Each job reports.
            seed_everything(seed, verbose=False)
            datamodule = build_datamodule(options, typed)
            self._digests[key] = data_digests_without_trainer(datamodule, options)
        return self._digests[key]


def _identity(composed: DictConfig) -> Identity:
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
