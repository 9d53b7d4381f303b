"""Stands between Hydra's sweeper and its launcher: it skips finished jobs, and sees how all end."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock, Timeout
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from lightning_collate.app.commands import (
    continuing_command,
    key_of,
    setting_in,
    single_run_command,
    text_override,
    typed_for_hydra,
)
from lightning_collate.app.identity import changes_between
from lightning_collate.app.messages import say
from lightning_collate.app.own_modules import allow_own_modules
from lightning_collate.app.sweeps import records
from lightning_collate.app.sweeps.job import RecordedTask
from lightning_collate.app.sweeps.matching import Matcher
from lightning_collate.app.sweeps.records import Job, is_locked, jobs_in, read_job
from lightning_collate.app.sweeps.signals import prepare_workers, stopping_workers
from lightning_collate.app.unread_keys import refuse_idle_options
from lightning_collate.errors import InputError

PLUGINS = "hydra_plugins.lightning_collate_sweeps"
OPTUNA_SWEEPER = "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"
SECONDS_FOR_A_KILLED_SWEEP = 10  # its DataLoader workers hold its lock until they notice


class WatchSweep(Callback):
    """Puts our plugins in place. Hydra has no hook between a sweeper and its launcher."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        Sweep.launcher_target = config.hydra.launcher["_target_"]
        config.hydra.launcher["_target_"] = f"{PLUGINS}.SweepLauncher"
        if config.hydra.sweeper["_target_"] == OPTUNA_SWEEPER:
            config.hydra.sweeper["_target_"] = f"{PLUGINS}.OptunaSearch"


class Sweep:
    launcher_target: ClassVar[str]
    # Hydra skips `on_multirun_end` when a job fails, so `main` ends the sweep.
    current: ClassVar["Sweep | None"] = None

    def __init__(self, config: DictConfig, context: HydraContext, function: Any) -> None:
        self.is_search = config.hydra.sweeper["_target_"] == f"{PLUGINS}.OptunaSearch"
        refuse_idle_options(config, self.is_search)
        allow_own_modules(config.hydra)
        self.config, self.folder = config, Path(config.hydra.sweep.dir).absolute()
        self.command = continuing_command(
            "hydra.sweep.dir", str(config.hydra.sweep.dir), str(config.output_dir)
        )
        self._loader = context.config_loader
        self.jobs: dict[int, Job] = {}
        self.held_back: list[JobReturn] = []  # failures that the sweeper is not told of
        self._task = RecordedTask(function, time.time())
        config.hydra.launcher["_target_"] = self.launcher_target
        self._launcher = Plugins.instance().instantiate_launcher(context, self._task, config)
        prepare_workers(self._launcher)
        self._lock = FileLock(self.folder / ".sweep.lock")
        self._take_folder()
        self.matcher = Matcher(config, context, self.folder) if config.resume else None
        Sweep.current = self

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """What a launcher does, for any sweeper."""
        jobs = self.plan([Job(n, list(each)) for n, each in enumerate(batch, start=first)])
        if self.matcher:
            self.say_plan(jobs)
        returns = self.run(jobs)
        if self.config.hydra.sweeper.get("max_batch_size"):  # Hydra would launch no further batch
            self.held_back += [r for r in returns.values() if r.status == JobStatus.FAILED]
            returns = {n: r for n, r in returns.items() if r.status != JobStatus.FAILED}
        return [returns.get(job.number) or _earlier_return(job) for job in jobs]

    def plan(self, jobs: list[Job]) -> list[Job]:
        """With `resume`, each gets its folder and what is recorded there."""
        if matcher := self.matcher:
            jobs = [replace(job, name=job.name or matcher.name(job)) for job in matcher.match(jobs)]
        return jobs

    def run(self, jobs: list[Job]) -> dict[int, JobReturn]:
        """Launches those that are not done. `self.jobs` has their records afterwards."""
        self.jobs |= {job.number: job for job in jobs}
        due = [job for job in jobs if not job.is_done]
        if not due:
            return {}
        batch = [
            [*job.overrides, text_override("hydra.sweep.subdir", job.name)]
            if self.matcher
            else job.overrides
            for job in due
        ]
        self._task.jobs = {
            number: Job(job.number, job.overrides, trial=job.trial, config=job.config)
            for number, job in enumerate(due, start=due[0].number)
        }
        try:
            with stopping_workers(self._is_running):
                returns = self._launcher.launch(batch, initial_job_idx=due[0].number)
        finally:
            self.read_records()
        for job, each in zip(due, returns, strict=True):
            # Where `output_dir` is swept, a job lies outside the sweep's folder.
            folder = Path(each.hydra_cfg.hydra.runtime.output_dir)  # type: ignore[union-attr]
            if not self.jobs[job.number].name and (record := read_job(folder)):
                self.jobs[job.number] = replace(record, name=os.path.relpath(folder, self.folder))
        return {job.number: each for job, each in zip(due, returns, strict=True)}

    def read_records(self) -> None:
        for job in self._launched():
            has_died = job.status == records.RUNNING and not is_locked(self.folder / job.name)
            self.jobs[job.number] = replace(job, status=records.STOPPED) if has_died else job

    def has_launched(self, job: Job) -> bool:
        return job.sweep == self._task.started

    def say_plan(self, jobs: list[Job]) -> None:
        assert self.matcher is not None
        counts = Counter("done" if job.is_done else job.status != records.WAITING for job in jobs)
        say(
            f"Resuming {self.folder}: {counts['done']} job(s) finished, {counts[True]} to "
            f"continue, {counts[False]} to start."
        )
        if counts[False] and (older := sum(job.is_done for job in self.matcher.superseded)):
            say(
                f"{older} finished job(s) there are older than the last sweep without resume=true, "
                f"and do not count. To use them, delete {self.folder / records.START_FILE}"
            )
        others = [job for job in self.matcher.unclaimed if job.is_done and job.config]
        if others and counts[False]:
            new = next(job.config or {} for job in jobs if job.status == records.WAITING)
            changes = min((changes_between(job.config or {}, new) for job in others), key=len)
            say(
                f"{len(others)} finished job(s) there have other configs, and are left as they "
                f"are: {'; '.join(list(changes.values())[:3])}"
            )

    def command_for(self, job: Job) -> str:
        """The command that trains this job again, as a single run."""
        overrides = [each for each in setting_in(job.overrides) if each != "search=optuna"]
        if job.trial and job.trial["mode"] and "checkpoint.mode" not in map(key_of, overrides):
            overrides.append(f"checkpoint.mode={job.mode}")  # the direction may be all that says so
        overrides += typed_for_hydra()
        with suppress(HydraException):  # the configs may have been edited meanwhile
            name = self.config.hydra.job.config_name
            alone = self._loader.load_configuration(name, overrides, RunMode.RUN)
            # A config of the user's may ask for the sweep.
            overrides += ["hydra.mode=RUN"] * (alone.hydra.mode == RunMode.MULTIRUN)
            overrides += ["sweep.prune=false"] * bool(alone.sweep.prune)
        return single_run_command(overrides)

    def end(self) -> None:
        Sweep.current = None
        self._lock.release()

    def _launched(self) -> list[Job]:
        return list(filter(self.has_launched, jobs_in(self.folder)))

    def _is_running(self) -> bool:
        running = [job for job in self._launched() if job.status == records.RUNNING]
        return any(is_locked(self.folder / job.name) for job in running)

    def _take_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            self._lock.acquire(timeout=SECONDS_FOR_A_KILLED_SWEEP if self.config.resume else 0)
        if self.config.resume and not self._lock.is_locked:
            raise InputError(f"a sweep is still running in {self.folder}: stop it first")
        if (
            self.config.mode == "train"
            and not self.config.resume
            and self.config.ckpt_path != "last"
        ):
            records.note_start(self.folder, self._task.started)


def _earlier_return(job: Job) -> JobReturn:
    finished = JobReturn(overrides=job.overrides, status=JobStatus.COMPLETED)
    finished.return_value = job.score
    return finished
