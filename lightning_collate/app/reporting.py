"""What a run ends with: its scores, and a few predictions."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_collate.app.messages import say, table
from lightning_collate.storage.prepare import spread
from lightning_collate.training.predictions import GatherPredictions

EXAMPLES = 4
CONFIDENT = 0.5


def report_metrics(metrics: dict[str, float], output_dir: Path, warnings: list[str]) -> None:
    """`warnings` are about the data. Whoever reads the scores must see them too."""
    finite: dict[str, Any] = {
        name: value if math.isfinite(value) else None for name, value in metrics.items()
    }
    finite |= {"warnings": warnings} if warnings else {}
    (output_dir / "metrics.json").write_text(json.dumps(finite, indent=2) + "\n")
    by_name: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        split, _, name = key.rpartition("/")
        by_name.setdefault(name, {})[split] = value
    splits = list(dict.fromkeys(split for values in by_name.values() for split in values))
    rows = [[name, *(values.get(s, "") for s in splits)] for name, values in by_name.items()]
    say("", *table([["", *splits], *rows]), "")
    if warnings:
        say(
            f"These scores come with {len(warnings)} warning(s) about the data: see metrics.json",
            "",
        )


def report_examples(trainer: Trainer, model: Any, datamodule: Any) -> None:
    split = "test" if "test" in datamodule.datasets else "val"
    if split not in datamodule.datasets:
        return
    indices = spread(range(len(datamodule.dataset_of(split))), EXAMPLES)
    datamodule.predict_on(split, indices)
    gather = GatherPredictions()
    trainer.callbacks.append(gather)  # type: ignore[attr-defined]
    trainer.predict(model, datamodule=datamodule, return_predictions=False)
    if trainer.is_global_zero:
        answers = datamodule.decode_predictions(gather.predictions)
        for index, answer in zip(indices, answers, strict=False):
            shown = map(_brief, (*datamodule.describe_sample(split, index), answer))
            say(*table(list(zip(("input", "expected", "predicted"), shown, strict=True))), "")


def _brief(answer: Any) -> str:
    if isinstance(answer, list) and all(isinstance(box, dict) for box in answer):
        counts = Counter(box["label"] for box in answer if box.get("score", 1) >= CONFIDENT)
        answer = ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"
    return str(answer) if len(str(answer)) <= 100 else f"{answer!s:.97}..."
