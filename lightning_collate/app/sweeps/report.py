"""What a sweep ends with: its jobs ranked, in tables and a picture, and the best command."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lightning_collate import files
from lightning_collate.app.file_formats import figure_at, write_csv
from lightning_collate.app.messages import say, say_command, table
from lightning_collate.app.overrides import key_of, setting_in
from lightning_collate.app.secrets import hidden_in_config
from lightning_collate.app.sweeps.jobs import FAILED, FINISHED, PRUNED, Job

REPLICATES = ("seed", "datamodule.seed", "datamodule.split_seed", "datamodule.fold")
REPORTS = ("sweep.txt", "sweep.csv", "jobs.csv", "sweep.png", "optimization_results.yaml")
LOG_SCALE_FROM = 20  # the ratio of an option's largest value to its smallest
LONGEST_LABEL = 24


@dataclass
class JobGroup:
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
    def comparison_key(self) -> tuple[str, str, str]:
        """Scores are compared only among settings for which this is the same."""
        return self.example.task, self.example.monitor, self.example.mode


def ranked_settings(jobs: list[Job], *, join_replicates: bool) -> list[JobGroup]:
    """Best first within each task and metric. One that lacks a score comes after the whole ones."""
    common = set.intersection(*(set(setting_in(job.overrides)) for job in jobs))
    settings: dict[Any, JobGroup] = {}
    for job in sorted(jobs, key=lambda job: job.number):
        own = [each for each in setting_in(job.overrides) if each not in common]
        if join_replicates:
            own = [each for each in own if key_of(each) not in REPLICATES]
        key = tuple(own) if join_replicates else job.number
        settings.setdefault(key, JobGroup(hidden_in_config(own), [])).jobs.append(job)
    return sorted(settings.values(), key=_rank)


def _rank(setting: JobGroup) -> tuple[Any, ...]:
    mean, sign = setting.score[0], -1 if setting.example.mode == "max" else 1
    if mean is None:
        return (True,)
    return False, setting.comparison_key, not setting.is_whole, sign * mean


def _mean_and_spread(values: list[Any]) -> tuple[float | None, float | None]:
    """The spread is the sample standard deviation."""
    if not values or not all(map(math.isfinite, values)):
        return None, None
    return fmean(values), stdev(values) if len(values) > 1 else None


def report_sweep(
    jobs: list[Job], folder: Path, is_search: bool, command_for: Callable[[Job], str]
) -> None:
    singles = ranked_settings(jobs, join_replicates=False)
    # A search's best is the trial that Optuna names.
    settings = singles if is_search else ranked_settings(jobs, join_replicates=True)
    winners = _winners(settings)
    lines = _job_table(singles)
    if len(settings) < len(singles):
        lines += ["", *_setting_table(settings)]
        for winner in winners:
            lines += ["", *_score_table(winner)]
    files.write_text(folder / "sweep.txt", "\n".join(lines) + "\n")
    _write_rows(folder / "sweep.csv", settings)
    _write_rows(folder / "jobs.csv", singles)
    say("", *lines)
    is_final = all(job.has_ended for job in jobs)
    for winner in winners:
        say_command(_best_line(winner, is_final), command_for(winner.example))
    for name in sorted({job.monitor for job in jobs if job.is_done and job.score is None} - {""}):
        say("", f"Warning: jobs that logged no {name} are not ranked; checkpoint.monitor= chooses.")
    if pair := _trained_on_other_data(jobs):
        names = " and ".join(map(_name, pair))
        say("", f"Warning: the data changed between jobs {names}, so their scores do not compare.")
    if failed := [job for job in jobs if job.status == FAILED]:
        say("", f"{len(failed)} of {len(jobs)} jobs failed:")
        say(*(f"  job {_name(job)}: {job.reason}" for job in failed))
    draw_sweep(settings, singles, folder / "sweep.png")


def _name(job: Job) -> str:
    return job.name or str(job.number)


def _or(value: Any, otherwise: str = "") -> Any:
    return otherwise if value is None else value


def _winners(settings: list[JobGroup]) -> list[JobGroup]:
    first: dict[Any, JobGroup] = {}
    for setting in settings:
        if setting.is_whole:
            first.setdefault(setting.comparison_key, setting)
    return list(first.values())


def _trained_on_other_data(jobs: list[Job]) -> tuple[Job, Job] | None:
    """Two jobs that asked for the same data, and did not get the same."""
    first: dict[str, Job] = {}
    for job in jobs:
        if job.is_done and job.identity and job.identity.data:
            config = job.identity.config
            asked = [each for each in config.items() if each[0].startswith(("datamodule.", "seed"))]
            other = first.setdefault(repr(asked), job)
            if other.identity and other.identity.data != job.identity.data:
                return other, job
    return None


def _job_table(singles: list[JobGroup]) -> list[str]:
    rows: list[list[Any]] = [["job", "task", "metric", "score", "overrides"]]
    for single in singles:
        job, overrides = single.example, " ".join(single.overrides)
        if job.status == FINISHED:
            rows.append([_name(job), job.task, job.monitor, _or(job.score, "none"), overrides])
        elif job.status == PRUNED:
            rows.append([_name(job), "pruned", job.monitor, job.score, overrides])
        else:
            rows.append([_name(job), "unfinished", job.status, "none", overrides])
    return table(rows)


def _setting_table(settings: list[JobGroup]) -> list[str]:
    rows: list[list[Any]] = [["jobs", "metric", "mean", "std", "runs", "overrides"]]
    for setting in settings:
        names, scores = ",".join(map(_name, setting.jobs)), [_or(s, "none") for s in setting.score]
        runs = f"{len(setting.scored)} of {len(setting.jobs)}"
        rows.append([names, setting.example.monitor, *scores, runs, " ".join(setting.overrides)])
    return table(rows)


def _score_table(setting: JobGroup) -> list[str]:
    rows = [[n, *(_or(each, "none") for each in setting.metric(n))] for n in setting.metric_names]
    return table([[f"best: jobs {','.join(map(_name, setting.jobs))}", "mean", "std"], *rows])


def _write_rows(path: Path, settings: list[JobGroup]) -> None:
    keys = list(dict.fromkeys(key_of(each) for s in settings for each in s.overrides))
    names = list(dict.fromkeys(name for setting in settings for name in setting.metric_names))
    header = ["job", "status", "task", "metric", "score", "std", "runs", *keys]
    header += [f"{name}{ending}" for name in names for ending in ("", " std")]
    rows = []
    for setting in settings:
        job = setting.example
        values = {key_of(each): each.partition("=")[2] for each in setting.overrides}
        row: list[Any] = [" ".join(map(_name, setting.jobs)), setting.status, job.task, job.monitor]
        row += [*setting.score, len(setting.scored), *map(values.get, keys)]
        row += [value for name in names for value in setting.metric(name)]
        row += ["; ".join(dict.fromkeys(each.reason for each in setting.jobs if each.reason))]
        rows.append(list(map(_or, row)))
    write_csv(path, [*header, "reason"], rows)


def _best_line(setting: JobGroup, is_final: bool) -> str:
    job, (mean, spread) = setting.example, setting.score
    order = "lowest" if job.mode == "min" else "highest"
    score = f"{mean:.4f}" if spread is None else f"{mean:.4f} (std {spread:.4f})"
    jobs = f"job{'s' * (len(setting.jobs) > 1)} {','.join(map(_name, setting.jobs))}"
    return (
        f"Best{' so far' * (not is_final)}: {jobs}, with the {order} {job.monitor}, {score}. "
        f"To train job {_name(job)} again:"
    )


def draw_sweep(settings: list[JobGroup], singles: list[JobGroup], path: Path) -> None:
    """A row a task and metric. Seeds and folds are error bars, unless nothing else varies."""
    shown = settings if any(setting.overrides for setting in settings) else singles
    keys = list(dict.fromkeys(key_of(each) for s in shown for each in s.overrides))
    comparison_keys = list(
        dict.fromkeys(setting.comparison_key for setting in shown if setting.scored)
    )
    if not (keys and comparison_keys):
        return
    with figure_at(path, max(5, 4 * len(keys)), 3.4 * len(comparison_keys)) as figure:
        grid = figure.subplots(len(comparison_keys), len(keys), sharey="row", squeeze=False)
        for row, comparison_key in zip(grid, comparison_keys, strict=True):
            task, monitor, mode = comparison_key
            own = [s for s in shown if s.comparison_key == comparison_key or not s.scored]
            better = "lower" if mode == "min" else "higher"
            row[0].set_ylabel(f"{task}: {monitor}\n({better} is better)")
            for axes, key in zip(row, keys, strict=True):
                _draw_option(axes, key, own, mode)
            row[-1].legend(fontsize="small")


def _draw_option(axes: Any, key: str, settings: list[JobGroup], mode: str) -> None:
    """`settings` are ranked, so the first whole one is the best."""
    values = [
        next((each.partition("=")[2] for each in s.overrides if key_of(each) == key), "unset")
        for s in settings
    ]
    best = next((setting for setting in settings if setting.is_whole), None)
    labelled = set()
    for place, setting in zip(_places(axes, values), settings, strict=True):
        mean, spread = setting.score
        kind = "best" if setting is best else setting.status
        kind += ", no score" * (mean is None)
        style = {"label": None if kind in labelled else kind}
        labelled.add(kind)
        if mean is None:  # beyond the worst score, so that it is not taken for the best
            edge = 0.97 if mode == "min" else 0.03
            axes.plot(place, edge, "xC3", transform=axes.get_xaxis_transform(), **style)
        else:
            marker = "*C1" if setting is best else "oC0" if setting.is_whole else ".C7"
            size = 12 if setting is best else 5
            axes.errorbar(place, mean, spread, fmt=marker, markersize=size, capsize=3, **style)
    axes.set_xlabel(key)
    axes.margins(y=0.1)


def _places(axes: Any, values: list[str]) -> list[float]:
    """Numbers lie on a scale, and anything else side by side."""
    try:
        numbers = list(map(float, values))
    except ValueError:
        numbers = [math.nan]
    if all(map(math.isfinite, numbers)):
        if min(numbers) > 0 and max(numbers) / min(numbers) >= LOG_SCALE_FROM:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")  # the default is a formula, which is not parsed
            axes.xaxis.set_minor_formatter("")
        return numbers
    names = sorted(set(values))
    labels = [n if len(n) <= LONGEST_LABEL else f"...{n[3 - LONGEST_LABEL :]}" for n in names]
    axes.set_xticks(range(len(names)), labels, rotation=20)
    return [names.index(value) for value in values]
