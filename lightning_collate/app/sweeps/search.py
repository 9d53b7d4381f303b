"""`search=optuna`: asks Optuna for trials, has Hydra's launcher run them, and tells their ends."""

import itertools
import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import optuna
from omegaconf import OmegaConf
from optuna.trial import FrozenTrial, TrialState

from lightning_collate import files
from lightning_collate.app.identity import Use, changes
from lightning_collate.app.messages import reason_for, say
from lightning_collate.app.overrides import key_of
from lightning_collate.app.run_folder import lock_on
from lightning_collate.app.secrets import hidden_in_config
from lightning_collate.app.sweeps.jobs import (
    FAILED,
    FINISHED,
    PRUNED,
    Job,
    contradiction,
    update_job,
)
from lightning_collate.app.sweeps.report import REPLICATES
from lightning_collate.app.sweeps.space import Space
from lightning_collate.app.sweeps.study import DIRECTIONS, Study, tell
from lightning_collate.app.sweeps.sweep import Sweep
from lightning_collate.errors import InputError, require_count

RESULTS_FILE = "optimization_results.yaml"
STATES = {
    FINISHED: TrialState.COMPLETE,
    PRUNED: TrialState.PRUNED,
    FAILED: TrialState.FAIL,
}
STATUSES = {state: status for status, state in STATES.items()}


def search(sweep: Sweep, arguments: list[str]) -> None:
    config, sweeper = sweep.config, sweep.config.hydra.sweeper
    counts = {f"hydra.sweeper.{key}": sweeper[key] for key in ("n_trials", "n_jobs")}
    require_count(**counts, **{"sweep.stop_after_failures": config.sweep.stop_after_failures})
    require_count(0, **{f"sweep.{k}": v for k, v in config.sweep.items() if "prune_after" in k})
    space = Space(config, arguments)
    for key in set(map(key_of, space.options)) & set(REPLICATES):
        say(f"Warning: a search over {key} finds a lucky one; a grid gives the mean over them.")
    files.write_text(sweep.folder / "multirun.yaml", OmegaConf.to_yaml(sweep.hidden_config))
    mode = _typed_mode(sweeper.direction)
    with closing(Study(config, sweep.folder, space.sampler(), mode)) as study:
        Search(sweep, space, study, mode).run()


class Search:
    def __init__(self, sweep: Sweep, space: Space, study: Study, typed_mode: str | None) -> None:
        self._sweep, self._space, self._study, self._typed_mode = sweep, space, study, typed_mode
        self._sweeper = sweep.config.hydra.sweeper
        self._batch_size = self._sweeper.n_jobs

    def run(self) -> None:
        earlier = self._study.trials
        total = self._sweeper.n_trials
        if grid := self._space.grid:
            total = min(total, math.prod(map(len, grid.values())))
        stopped = self._recall(earlier)
        numbers = iter(range(len(earlier), total))
        (self._sweep.folder / RESULTS_FILE).unlink(missing_ok=True)
        try:
            while stopped:
                self._try(stopped[: self._batch_size])
                del stopped[: self._batch_size]
            while batch := list(itertools.islice(numbers, self._batch_size)):
                self._try([(number, self._ask(number)) for number in batch])
        finally:
            self._write_results()
        failures = self._failures(list(self._sweep.jobs.values()))
        if failures and (not self._sweeper.max_failure_rate or failures == len(self._sweep.jobs)):
            raise InputError(f"{failures} of {len(self._sweep.jobs)} trials failed")

    def _recall(self, earlier: list[FrozenTrial]) -> list[tuple[int, optuna.Trial]]:
        """Makes the ended trials jobs of this sweep, and returns those that were stopped."""
        matcher = self._sweep.matcher
        if not (earlier and matcher):
            return []
        ended = {n: trial for n, trial in enumerate(earlier) if trial.state in STATUSES}
        jobs = matcher.match([Job(n, self._space.overrides(t.params)) for n, t in ended.items()])
        if any(trial.state != TrialState.FAIL for trial in ended.values()):
            self._keep_direction(jobs)
        for job, trial in zip(jobs, ended.values(), strict=True):
            name = trial.user_attrs["folder"]
            other = next((each for each in matcher.unclaimed if each.name == name), None)
            is_changed = not job.name and trial.state != TrialState.FAIL
            if is_changed and other and other.identity and job.identity:
                found = [each.text for each in changes(other.identity, job.identity, Use.SAME_JOB)]
                raise InputError(
                    f"cannot resume: for trial {job.number} of this search, "
                    f"{'; '.join(found[:3])}. Restore that, or choose another output_dir"
                )
            # The study has the last word: a poor trial's folder may have been deleted.
            facts = {key: trial.user_attrs[key] for key in ("task", "monitor", "reason", "score")}
            self._sweep.jobs[job.number] = replace(
                job, name=name, status=STATUSES[trial.state], mode=self._study.mode, **facts
            )
            matcher.reserve(name)
        say(f"Resuming {self._sweep.folder}: {len(ended)} trial(s) have ended.")
        return [(n, self._study.reopen(t.number)) for n, t in enumerate(earlier) if n not in ended]

    def _keep_direction(self, earlier: list[Job]) -> None:
        """It is in no job's config, yet it may be all that says which score is better."""
        if self._typed_mode not in (None, self._study.mode):
            direction = DIRECTIONS[self._study.mode]
            raise InputError(
                f"cannot resume: this search was begun to {direction} its score. Set "
                f"hydra.sweeper.direction={direction}, or choose another output_dir"
            )
        if any(job.is_done and job.trial and job.trial["mode"] for job in earlier):
            self._typed_mode = self._study.mode

    def _ask(self, number: int) -> optuna.Trial:
        self._study.optuna.sampler = self._space.sampler(number)
        self._space.suggest(trial := self._study.ask())
        return trial

    def _try(self, batch: list[tuple[int, optuna.Trial]]) -> None:
        for _, trial in batch:  # one that was stopped may lack a value, or an option may be new
            self._space.suggest(trial)
        jobs = self._sweep.plan([Job(n, self._space.overrides(t.params)) for n, t in batch])
        for job, (_, trial) in zip(jobs, batch, strict=True):
            job.trial = self._study.address_of(trial) | {"mode": self._typed_mode}
        self._launch(jobs)
        ended = [self._sweep.jobs[job.number] for job in jobs]
        for job, place in zip(ended, [job.trial for job in jobs], strict=True):
            assert place is not None
            self._require_comparable(job)
            self._tell(self._study.reopen(place["number"]), job)
        self._stop_if_failing(ended)

    def _launch(self, jobs: list[Job]) -> None:
        """A launcher raises if a job's process dies, and does not say whose it was."""
        try:
            self._sweep.run(jobs)
            return
        except Exception as error:
            if not any(self._sweep.has_launched(self._sweep.jobs[job.number]) for job in jobs):
                raise
            reason = reason_for(error)
        for job in jobs:
            if name := self._sweep.jobs[job.number].name:
                with lock_on(self._sweep.folder / name):  # on a cluster, the others run on
                    self._sweep.read_records()
            now = self._sweep.jobs[job.number]
            if now.is_done or now.has_ended and self._sweep.has_launched(now):
                continue
            if len(jobs) > 1:
                self._launch([job])
            else:
                reason = f"its process died, as when it is killed for lack of memory ({reason})"
                update_job(self._sweep.folder / name, status=FAILED, reason=reason)
                self._sweep.read_records()

    def _require_comparable(self, job: Job) -> None:
        if not job.monitor:  # it failed before it had a model
            return
        if self._typed_mode not in (None, job.mode):
            raise InputError(contradiction(job.monitor, job.mode))
        for other in self._sweep.jobs.values():
            if other.monitor and (other.monitor, other.mode) != (job.monitor, job.mode):
                raise InputError(
                    f"a search cannot compare job {other.name}'s {other.monitor} ({other.mode}) "
                    f"with job {job.name}'s {job.monitor} ({job.mode}): use a grid"
                )
        if job.mode != self._study.mode:
            self._study.turn_to(job.mode)

    def _tell(self, trial: optuna.Trial, job: Job) -> None:
        facts = {key: getattr(job, key) for key in ("task", "monitor", "reason", "score")}
        for key, value in (facts | {"folder": job.name}).items():
            trial.set_user_attr(key, value)
        tell(self._study.optuna, trial.number, STATES[job.status], job.score)

    def _stop_if_failing(self, batch: list[Job]) -> None:
        jobs = list(self._sweep.jobs.values())
        first = self._sweep.config.sweep.stop_after_failures
        if first and self._failures(jobs) == len(jobs) >= first:
            raise InputError(f"the first {len(jobs)} trials all failed: {jobs[-1].reason}")
        # Its default of 0 would end a search at the first failure, so it must be asked for.
        rate, key = self._sweeper.max_failure_rate, "hydra.sweeper.max_failure_rate"
        is_set = rate or key in map(key_of, self._sweep.config.hydra.overrides.hydra)
        if is_set and self._failures(batch) / len(batch) > rate:
            raise InputError(f"more trials failed than {key}={rate} allows")

    @staticmethod
    def _failures(jobs: list[Job]) -> int:
        return sum(job.status == FAILED for job in jobs)

    def _write_results(self) -> None:
        """The table's first row, unless other sweeps have found a better one in a shared study."""
        sign = -1 if self._study.mode == "max" else 1
        scored = self._study.optuna.get_trials(states=[TrialState.COMPLETE])
        if best := min(scored, key=lambda t: (sign * t.values[0], t.number), default=None):
            results = {"name": "optuna", "best_params": best.params, "best_value": best.value}
            text = OmegaConf.to_yaml(hidden_in_config(results))
            files.write_text(self._sweep.folder / RESULTS_FILE, text)
            if best.number not in [trial.number for trial in self._study.trials]:
                say(f"The study's best trial, {best.number}, is another sweep's: {best.params}")


def _typed_mode(direction: Any) -> str | None:
    if OmegaConf.is_list(direction) and len(direction) == 1:
        direction = direction[0]
    name = getattr(direction, "name", direction)
    if name is not None and name not in DIRECTIONS.values():
        raise InputError(f"hydra.sweeper.direction must be minimize or maximize, not {name}")
    return name and name[:3]
