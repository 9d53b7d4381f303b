"""What a run ends with: its scores, and a few predictions."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import Subset

from lightning_collate.app.messages import say, table
from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.storage.prepare import spread
from lightning_collate.training.predictions import GatherPredictions

EXAMPLES = 4
CONFIDENT = 0.5


def report_metrics(metrics: dict[str, float], output_dir: Path) -> None:
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    (output_dir / "metrics.json").write_text(json.dumps(finite, indent=2) + "\n")
    by_name: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        split, _, name = key.rpartition("/")
        by_name.setdefault(name, {})[split] = value
    splits = list(dict.fromkeys(split for values in by_name.values() for split in values))
    rows = [[name, *(values.get(s, "") for s in splits)] for name, values in by_name.items()]
    say("", *table([["", *splits], *rows]), "")


def report_examples(trainer: Trainer, model: Any, datamodule: TaskDataModule) -> None:
    split = "test" if "test" in datamodule.datasets else "val"
    if split not in datamodule.datasets:
        return
    indices = spread(np.arange(len(datamodule.datasets[split])), EXAMPLES)
    datamodule._predict_on(Subset(datamodule._loaded[split], indices))
    gather = GatherPredictions()
    trainer.callbacks.append(gather)  # type: ignore[attr-defined]
    trainer.predict(model, datamodule=datamodule, return_predictions=False)
    if trainer.is_global_zero:
        for index, prediction in zip(indices, gather.predictions, strict=False):
            given, expected = datamodule._example(split, index)
            predicted = _brief(datamodule._in_users_terms(prediction))
            rows = [
                ["input", _brief(given)],
                ["expected", _brief(expected)],
                ["predicted", predicted],
            ]
            say(*table(rows), "")


def _brief(answer: Any) -> str:
    if isinstance(answer, list):
        counts = Counter(box["label"] for box in answer if box.get("score", 1) >= CONFIDENT)
        answer = ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"
    return answer if len(answer) <= 100 else f"{answer[:97]}..."
