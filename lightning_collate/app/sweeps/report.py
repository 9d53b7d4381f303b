"""What a sweep ends with: its tables and picture, its failures, and the best command."""

from pathlib import Path
from typing import Any

from lightning_collate.app.commands import key_of
from lightning_collate.app.messages import say, table
from lightning_collate.app.spreadsheets import write_csv
from lightning_collate.app.sweeps import records
from lightning_collate.app.sweeps.records import Job
from lightning_collate.app.sweeps.summary import Setting, ranked_settings
from lightning_collate.app.sweeps.sweep import Sweep


def report_sweep(sweep: Sweep) -> None:
    jobs = list(sweep.jobs.values())
    if not jobs:
        return
    singles = ranked_settings(jobs, join_replicates=False)
    # A search's best is the trial that Optuna names.
    settings = singles if sweep.is_search else ranked_settings(jobs, join_replicates=True)
    winners = _winners(settings)
    lines = _job_table(singles)
    if len(settings) < len(singles):
        lines += ["", *_setting_table(settings)]
        for winner in winners:
            lines += ["", *_score_table(winner)]
    (sweep.folder / "sweep.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    _write_rows(sweep.folder / "sweep.csv", settings)
    _write_rows(sweep.folder / "jobs.csv", singles)
    say("", *lines)
    is_final = all(job.has_ended for job in jobs)
    for winner in winners:
        say("", _best_line(winner, is_final), f"  {sweep.command_for(winner.example)}")
    for name in sorted({job.monitor for job in jobs if job.is_done and job.score is None} - {""}):
        say("", f"Warning: jobs that logged no {name} are not ranked; checkpoint.monitor= chooses.")
    if pair := _trained_on_other_data(jobs):
        names = " and ".join(map(_name, pair))
        say("", f"Warning: the data changed between jobs {names}, so their scores do not compare.")
    if failed := [job for job in jobs if job.status == records.FAILED]:
        say("", f"{len(failed)} of {len(jobs)} jobs failed:")
        say(*(f"  job {_name(job)}: {job.reason}" for job in failed))

    from lightning_collate.app.sweeps.picture import draw_sweep  # matplotlib is slow to import

    draw_sweep(settings, singles, sweep.folder / "sweep.png")


def _name(job: Job) -> str:
    return job.name or str(job.number)


def _or(value: Any, otherwise: str = "") -> Any:
    return otherwise if value is None else value


def _winners(settings: list[Setting]) -> list[Setting]:
    first: dict[Any, Setting] = {}
    for setting in settings:
        if setting.is_whole:
            first.setdefault(setting.contest, setting)
    return list(first.values())


def _trained_on_other_data(jobs: list[Job]) -> tuple[Job, Job] | None:
    """Two jobs that asked for the same data, and did not get the same."""
    first: dict[str, Job] = {}
    for job in jobs:
        if job.is_done and job.data and job.config:
            asked = [
                e for e in job.config.items() if e[0].startswith("datamodule.") or e[0] == "seed"
            ]
            if (other := first.setdefault(repr(asked), job)).data != job.data:
                return other, job
    return None


def _job_table(singles: list[Setting]) -> list[str]:
    rows: list[list[Any]] = [["job", "task", "metric", "score", "overrides"]]
    for single in singles:
        job, overrides = single.example, " ".join(single.overrides)
        if job.status == records.FINISHED:
            rows.append([_name(job), job.task, job.monitor, _or(job.score, "none"), overrides])
        elif job.status == records.PRUNED:
            rows.append([_name(job), "pruned", job.monitor, job.score, overrides])
        else:
            rows.append([_name(job), "unfinished", job.status, "none", overrides])
    return table(rows)


def _setting_table(settings: list[Setting]) -> list[str]:
    rows: list[list[Any]] = [["jobs", "metric", "mean", "std", "runs", "overrides"]]
    for setting in settings:
        names, scores = ",".join(map(_name, setting.jobs)), [_or(s, "none") for s in setting.score]
        runs = f"{len(setting.scored)} of {len(setting.jobs)}"
        rows.append([names, setting.example.monitor, *scores, runs, " ".join(setting.overrides)])
    return table(rows)


def _score_table(setting: Setting) -> list[str]:
    rows = [[n, *(_or(each, "none") for each in setting.metric(n))] for n in setting.metric_names]
    return table([[f"best: jobs {','.join(map(_name, setting.jobs))}", "mean", "std"], *rows])


def _write_rows(path: Path, settings: list[Setting]) -> None:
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


def _best_line(setting: Setting, is_final: bool) -> str:
    job, (mean, spread) = setting.example, setting.score
    order = "lowest" if job.mode == "min" else "highest"
    score = f"{mean:.4f}" if spread is None else f"{mean:.4f} (std {spread:.4f})"
    jobs = f"job{'s' * (len(setting.jobs) > 1)} {','.join(map(_name, setting.jobs))}"
    return (
        f"Best{' so far' * (not is_final)}: {jobs}, with the {order} {job.monitor}, {score}. "
        f"To train job {_name(job)} again:"
    )
