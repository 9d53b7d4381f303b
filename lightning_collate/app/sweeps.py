"""The table that a sweep ends with."""

import json
import time
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from lightning_collate.app.fold_summary import summarise_folds
from lightning_collate.app.messages import say, table

SCORE_FILE = ".hydra/score.json"


class SweepTable(Callback):
    # Hydra skips `on_multirun_end` when a job fails, so `main` prints the table.
    _running: ClassVar[tuple[Path, float] | None] = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        SweepTable._running = Path(config.hydra.sweep.dir), time.time() - 2

    @classmethod
    def print_if_swept(cls) -> None:
        if cls._running is None:
            return
        (folder, started), cls._running = cls._running, None
        files = [f for f in folder.glob("*/.hydra/overrides.yaml") if f.stat().st_mtime >= started]
        jobs = sorted((_job(file.parents[1], started) for file in files), key=_ranking)
        if not jobs:
            return
        common = set.intersection(*(set(job["overrides"]) for job in jobs))
        rows = [["job", "task", "metric", "score", "overrides"]]
        for job in jobs:
            own = " ".join(override for override in job["overrides"] if override not in common)
            score = "none" if job["score"] is None else job["score"]
            rows.append([job["name"], job["task"], job["monitor"], score, own])
        lines = table(rows) + summarise_folds(folder, jobs)
        (folder / "sweep.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        say("", *lines)


def record_score(output_dir: Path, task: str, monitor: str, mode: str, score: Any) -> None:
    file = output_dir / SCORE_FILE
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"task": task, "monitor": monitor, "mode": mode, "score": score}))


def _job(folder: Path, started: float) -> dict[str, Any]:
    file = folder / SCORE_FILE
    job = {"task": "unfinished", "monitor": "", "mode": "max", "score": None}
    if file.is_file() and file.stat().st_mtime >= started:
        job = json.loads(file.read_text())
    overrides = OmegaConf.to_container(OmegaConf.load(folder / ".hydra/overrides.yaml"))
    return job | {"name": folder.name, "overrides": overrides}


def _ranking(job: dict[str, Any]) -> tuple[Any, ...]:
    sign = -1 if job["mode"] == "max" else 1
    score = job["score"]
    return score is None, job["task"], job["monitor"], sign * (score or 0), job["name"].zfill(9)
