"""Lets a DataModule write predictions in its field's format, and draw them on their inputs."""

import logging
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_collate.app.pictures import figure_at
from lightning_collate.errors import InputError

log = logging.getLogger(__name__)

DRAWN = "drawn"


def check_draw(draw: Any, datamodule: Any, has_predictions: bool = True) -> None:
    if not isinstance(draw, int) or draw < 0:
        raise InputError(f"draw must be true, false or a number of images, not {draw!r}")
    if draw and not hasattr(datamodule, "draw_prediction"):
        raise InputError(f"draw has no effect: {type(datamodule).__name__} draws no predictions")
    if draw and not has_predictions:
        raise InputError("with a model of your own, draw has an effect only with mode=predict")


def save_results(
    datamodule: Any,
    split: str,
    predictions: Mapping[int, Any],
    truths: Mapping[int, Any] | None,
    output_dir: Path,
    draw: int,
) -> None:
    """`predictions` are by the samples' indices. `draw` is how many to draw, or true for all."""
    if predictions and hasattr(datamodule, "write_results"):
        files = datamodule.write_results(split, predictions, output_dir, truths)
        log.info("Wrote %s for the %s split", " and ".join(file.name for file in files), split)
    if not draw:
        return
    folder = output_dir / DRAWN
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("[0-9]" * 6 + "_*.png"):
        stale.unlink()
    chosen = list(islice(predictions, None if draw is True else draw))
    for index in chosen:
        name, _ = datamodule.describe_sample(split, index)
        stem = re.sub(r"[^\w.-]", "_", Path(name).stem)[:50]
        with figure_at(folder / f"{index:06}_{stem}.png", 8, 6) as figure:
            datamodule.draw_prediction(figure, split, index, predictions[index])
    log.info("Drew %d prediction(s) in %s", len(chosen), folder)
