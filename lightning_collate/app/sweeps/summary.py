"""Ranks a sweep's jobs, and joins those that differ only in their seed or fold."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from lightning_collate.app.commands import key_of, setting_in
from lightning_collate.app.sweeps.records import FINISHED, Job

REPLICATES = ("seed", "datamodule.seed", "datamodule.split_seed", "datamodule.fold")


@dataclass
class Setting:
    """Jobs that repeat one setting. `overrides` are those in which it differs from the others."""

    overrides: list[str]
    jobs: list[Job]

    @property
    def scored(self) -> list[Job]:
        return [job for job in self.jobs if job.score is not None and job.is_done]

    @property
    def example(self) -> Job:
        return (self.scored or self.jobs)[0]

    @property
    def is_whole(self) -> bool:
        return all(job.status == FINISHED and job.score is not None for job in self.jobs)

    @property
    def status(self) -> str:
        return ", ".join(dict.fromkeys(job.status for job in self.jobs))

    @property
    def score(self) -> tuple[float | None, float | None]:
        return _mean_and_spread([job.score for job in self.scored])

    def metric(self, name: str) -> tuple[float | None, float | None]:
        return _mean_and_spread([job.metrics[name] for job in self.scored if name in job.metrics])

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for job in self.scored for name in job.metrics))

    @property
    def contest(self) -> tuple[str, str, str]:
        """Scores are compared only among settings for which this is the same."""
        return self.example.task, self.example.monitor, self.example.mode


def ranked_settings(jobs: list[Job], *, join_replicates: bool) -> list[Setting]:
    """Best first within each task and metric. One that lacks a score comes after the whole ones."""
    common = set.intersection(*(set(setting_in(job.overrides)) for job in jobs))
    settings: dict[Any, Setting] = {}
    for job in sorted(jobs, key=lambda job: job.number):
        own = [each for each in setting_in(job.overrides) if each not in common]
        if join_replicates:
            own = [each for each in own if key_of(each) not in REPLICATES]
        key = tuple(own) if join_replicates else job.number
        settings.setdefault(key, Setting(own, [])).jobs.append(job)
    return sorted(settings.values(), key=_rank)


def _rank(setting: Setting) -> tuple[Any, ...]:
    mean, sign = setting.score[0], -1 if setting.example.mode == "max" else 1
    if mean is None:
        return (True,)
    return False, setting.contest, not setting.is_whole, sign * mean


def _mean_and_spread(values: list[Any]) -> tuple[float | None, float | None]:
    """The spread is the sample standard deviation."""
    if not values or not all(map(math.isfinite, values)):
        return None, None
    return fmean(values), stdev(values) if len(values) > 1 else None
