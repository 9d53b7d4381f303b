"""`sweep.png`: the score against each swept option."""

import math
from pathlib import Path
from typing import Any

from lightning_collate.app.commands import key_of
from lightning_collate.app.pictures import figure_at
from lightning_collate.app.sweeps.summary import Setting

LOG_SCALE_FROM = 20  # the ratio of an option's largest value to its smallest
LONGEST_LABEL = 24


def draw_sweep(settings: list[Setting], singles: list[Setting], path: Path) -> None:
    """A row a task and metric. Seeds and folds are error bars, unless nothing else varies."""
    shown = settings if any(setting.overrides for setting in settings) else singles
    keys = list(dict.fromkeys(key_of(each) for s in shown for each in s.overrides))
    contests = list(dict.fromkeys(setting.contest for setting in shown if setting.scored))
    path.unlink(missing_ok=True)
    if not (keys and contests):
        return
    with figure_at(path, max(5, 4 * len(keys)), 3.4 * len(contests)) as figure:
        grid = figure.subplots(len(contests), len(keys), sharey="row", squeeze=False)
        for row, contest in zip(grid, contests, strict=True):
            task, monitor, mode = contest
            own = [s for s in shown if s.contest == contest or not s.scored]
            better = "lower" if mode == "min" else "higher"
            row[0].set_ylabel(f"{task}: {monitor}\n({better} is better)")
            for axes, key in zip(row, keys, strict=True):
                _draw_option(axes, key, own, mode)
            row[-1].legend(fontsize="small")


def _draw_option(axes: Any, key: str, settings: list[Setting], mode: str) -> None:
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
