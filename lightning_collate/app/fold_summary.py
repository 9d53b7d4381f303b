"""The mean and spread of a sweep's scores over its folds."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lightning_collate.app.messages import table

FOLD = "datamodule.fold="


def summarise_folds(sweep_dir: Path, jobs: Iterable[dict[str, Any]]) -> list[str]:
    """Write `folds.json` and return its table, for the jobs that differ only in their fold.

    A job has its folder's `name`, its `overrides`, and a `score` if it finished.
    """
    settings: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for job in jobs:
        others = tuple(each for each in job["overrides"] if not each.lstrip("+").startswith(FOLD))
        if len(others) < len(job["overrides"]):
            settings.setdefault(others, []).append(job)
    settings = {others: group for others, group in sorted(settings.items()) if len(group) > 1}
    if not settings:
        return []
    common = set.intersection(*map(set, settings))
    summaries, rows = [], [["metric", "mean", "std", "folds", "overrides"]]
    for others, group in settings.items():
        own = [override for override in others if override not in common]
        files = [
            sweep_dir / job["name"] / "metrics.json" for job in group if job["score"] is not None
        ]
        runs = [json.loads(file.read_text()) for file in files]
        scores: dict[str, Any] = {}
        for name in runs[0] if runs else ():
            values = [run[name] for run in runs if isinstance(run.get(name), float)]
            if len(values) > 1:
                scores[name] = {"mean": fmean(values), "std": stdev(values), "folds": len(values)}
                mean, std = scores[name]["mean"], scores[name]["std"]
                rows.append([name, mean, std, f"{len(values)} of {len(group)}", " ".join(own)])
        summaries.append({"overrides": own, "scores": scores})
    (sweep_dir / "folds.json").write_text(json.dumps(summaries, indent=2) + "\n")
    return ["", *table(rows)]
