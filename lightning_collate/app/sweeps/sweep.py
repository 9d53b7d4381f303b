"""Stands between Hydra's sweeper and its launcher: it skips finished jobs, and sees how all end."""

import copy
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from lightning_collate import files
from lightning_collate.app.config import allow_own_modules, refuse_idle_options
from lightning_collate.app.identity import Use, changes
from lightning_collate.app.messages import (
    continuing_command,
    say,
    say_command,
    single_run_command,
    typed_for_hydra,
)
from lightning_collate.app.overrides import key_of, override, setting_in
from lightning_collate.app.run_folder import is_in_use, set_aside_in
from lightning_collate.app.secrets import hide_in_place, names_folders_after_secrets
from lightning_collate.app.signals import prepare_workers, stoppable, stopping_workers
from lightning_collate.app.sweeps.jobs import (
    RUNNING,
    SEARCH_ID_FILE,
    STOPPED,
    STUDY_FILE,
    WAITING,
    Job,
    RecordedTask,
    jobs_in,
    read_job,
)
from lightning_collate.app.sweeps.matching import Matcher
from lightning_collate.app.sweeps.report import REPORTS, report_sweep
from lightning_collate.errors import InputError
from lightning_collate.migrations import sweep_start_file

PLUGINS = "hydra_plugins.lightning_collate_sweeps"
OPTUNA_SWEEPER = "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"
SECONDS_FOR_A_KILLED_SWEEP = 1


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
        self.folder = Path(config.hydra.sweep.dir).absolute()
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
        # The sweeper saves the config that it was given, and a launcher may pickle it.
        self.config, self.hidden_config = copy.deepcopy(config), config
        hide_in_place(config)
        self._lock = files.Lock(self.folder / ".sweep.lock")
        self._take_folder()
        # It also names the folders that Hydra would name after overrides, with their secrets.
        needs_names = config.resume or names_folders_after_secrets(self.config)
        self.matcher = Matcher(self.config, context, self.folder) if needs_names else None
        self._task.defaults = self.matcher.defaults if self.matcher else {}
        Sweep.current = self

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """What a launcher does, for any sweeper."""
        jobs = self.plan([Job(n, list(each)) for n, each in enumerate(batch, start=first)])
        if self.config.resume:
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
            [*job.overrides, override("hydra.sweep.subdir", job.name)]
            if self.matcher
            else job.overrides
            for job in due
        ]
        self._task.jobs = {
            number: Job(job.number, job.overrides, trial=job.trial)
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
            has_died = job.status == RUNNING and not is_in_use(self.folder / job.name)
            self.jobs[job.number] = replace(job, status=STOPPED) if has_died else job

    def has_launched(self, job: Job) -> bool:
        return job.sweep == self._task.started

    def say_plan(self, jobs: list[Job]) -> None:
        assert self.matcher is not None
        counts = Counter("done" if job.is_done else job.status != WAITING for job in jobs)
        say(
            f"Resuming {self.folder}: {counts['done']} job(s) finished, {counts[True]} to "
            f"continue, {counts[False]} to start."
        )
        others = [job.identity for job in self.matcher.unclaimed if job.is_done and job.identity]
        new = next((job.identity for job in jobs if job.status == WAITING), None)
        if others and new:
            nearest = min((changes(other, new, Use.SAME_JOB) for other in others), key=len)
            say(
                f"{len(others)} finished job(s) there have other configs, and are left as they "
                f"are: {'; '.join(change.text for change in nearest[:3])}"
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
        running = [job for job in self._launched() if job.status == RUNNING]
        return any(is_in_use(self.folder / job.name) for job in running)

    def _take_folder(self) -> None:
        if not self._lock.acquire(SECONDS_FOR_A_KILLED_SWEEP):
            raise InputError(
                f"a sweep is running in {self.folder}: wait for it, or choose another output_dir"
            )
        held, earlier = jobs_in(self.folder), [*REPORTS, "multirun.yaml"]
        is_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0))  # Its jobs go on by themselves.
        if self.config.resume or self.config.ckpt_path == "last" or is_requeued:
            start = sweep_start_file(self.folder)
            began = float(start.read_text()) if start.exists() else 0
            held = [job for job in held if job.sweep < began]
            earlier = earlier if held or not self.config.resume else []
        elif self.config.mode == "train":
            earlier += [STUDY_FILE, SEARCH_ID_FILE]
        else:
            held = []
        if running := [job.name for job in held if is_in_use(self.folder / job.name)]:
            raise InputError(
                f"job {running[0]} is still running in {self.folder}: set resume=true to wait for "
                "it, or choose another output_dir"
            )
        earlier += [job.name for job in held if job.name != "."]
        set_aside_in(self.folder, [self.folder / name for name in earlier])
        files.remove(sweep_start_file(self.folder))


def _earlier_return(job: Job) -> JobReturn:
    finished = JobReturn(overrides=job.overrides, status=JobStatus.COMPLETED)
    finished.return_value = job.score
    return finished


@contextmanager
def ending_sweep() -> Iterator[None]:
    """However a sweep ends, it leaves its results, and says how to go on."""
    try:
        # Between jobs too, as while the data is checked or a trial is drawn.
        with stoppable(lambda: _end_sweep(was_stopped=True)):
            yield
        for failed in Sweep.current.held_back if Sweep.current else ():
            _ = failed.return_value  # raises its error
    finally:
        _end_sweep(was_stopped=False)


def _end_sweep(was_stopped: bool) -> None:
    if sweep := Sweep.current:
        try:
            if jobs := list(sweep.jobs.values()):
                report_sweep(jobs, sweep.folder, sweep.is_search, sweep.command_for)
            _say_how_to_continue(sweep, was_stopped)
        finally:
            sweep.end()


def _say_how_to_continue(sweep: Sweep, was_stopped: bool) -> None:
    statuses = [job.status for job in sweep.jobs.values()]
    if running := statuses.count(RUNNING):
        say("", f"{running} job(s) are still running. The sweep waits for them when it continues.")
    is_cut_short = not all(job.has_ended for job in sweep.jobs.values())
    if (was_stopped or is_cut_short) and sweep.config.mode == "train":
        say_command("The sweep has stopped. To continue it:", sweep.command)
