"""Finds the ways in which a user's transforms make evaluation unlike training by mistake."""

from collections.abc import Iterator
from typing import Any

from lightning_collate.datamodules.mixup.describing import normalization
from lightning_collate.datamodules.mixup.sizing import name_of, sizes_images


def mismatches(training: list[Any], evaluation: list[Any]) -> Iterator[str]:
    """Each is all the steps that an image goes through, with those of its Dataset."""
    scales = normalization(training), normalization(evaluation)
    if None not in scales and scales[0] != scales[1]:
        yield f"training normalises with {scales[0]}, but evaluation with {scales[1]}"
    if _letterboxes(training) and not (_pads(evaluation) or sizes_images(evaluation)):
        yield "training pads the images, but evaluation squashes them: pad in eval_transforms too"
    if random := [name for name in map(name_of, evaluation) if name.startswith("Random")]:
        yield (
            f"held-out images go through {random[0]} too, which changes their scores: give "
            "augmentations as train_transforms, and not to a Dataset that is split"
        )


def _letterboxes(steps: list[Any]) -> bool:
    return any(name_of(step) == "LongestMaxSize" for step in steps) and (
        _pads(steps) and not sizes_images(steps)
    )


def _pads(steps: list[Any]) -> bool:
    return any("Pad" in name_of(step) for step in steps)
