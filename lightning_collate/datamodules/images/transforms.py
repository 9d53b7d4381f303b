"""Takes a user's transform apart, and learns what its steps do by running them on probe images.

So torchvision's two versions, timm, albumentations and a user's own code are all read alike.
"""

import random
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_collate.datamodules.images.albumentations_adapter import (
    Albumentations,
    is_albumentations,
)
from lightning_collate.loading.seeding import globals_restored, seed_globals

# A step gets the smallest probe that it accepts, as a crop refuses an image below its size.
PROBE_SIDES = (24, 320, 960, 2880)
DRAWS = 8  # of a random step, which may leave most images as they are
DARK, LIGHT = 64, 192


def as_image(image: Any) -> Tensor:
    """A plain `(C, H, W)` tensor, of a tensor, a PIL image or an `(H, W, C)` array."""
    tensor = image if isinstance(image, Tensor) else v2.functional.to_image(image)
    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    return tensor if tensor.ndim > 2 else tensor[None]


def parts_of(transform: Any) -> list[Any] | None:
    """What a list or a container such as `Compose` or `RandomApply` holds; `None` for a step."""
    inner = getattr(transform, "transforms", transform)
    is_container = isinstance(inner, list | tuple | nn.Sequential | nn.ModuleList)
    return list(inner) if is_container else None


def is_compose(transform: Any) -> bool:
    """Whether calling its parts in turn does exactly what it does. A subclass may do anything."""
    return type(transform) is v2.Compose


def is_sequence(transform: Any) -> bool:
    """Whether it is any library's container that applies all of its parts, in order."""
    if is_albumentations(transform, "Compose", "Sequential"):
        return bool(transform.p >= 1)
    kinds = list | tuple | v1.Compose | v2.Compose | nn.Sequential | Albumentations
    return isinstance(transform, kinds)


def flatten(transform: Any, opens: Callable[[Any], bool] | None = None) -> list[Any]:
    """The steps inside all containers, or inside those for which `opens` is true.

    >>> flip = v2.RandomApply([v2.RandomHorizontalFlip()])
    >>> flatten(v2.Compose([v2.Compose([flip])]), is_compose) == [flip]
    True
    """
    parts = parts_of(transform)
    if parts is None or (opens and not opens(transform)):
        return [] if transform is None else [transform]
    return [step for part in parts for step in flatten(part, opens)]


class Geometry(Enum):
    """What a step does to an image's size, and to how much of it is seen."""

    KEEPS = auto()  # the scale, as a flip or a change of colour does
    PADS = auto()
    RESIZES = auto()  # the short side to a fixed length, and keeps the aspect ratio
    RESCALES = auto()  # by any other rule
    SQUASHES = auto()  # the whole image to a fixed size
    CROPS = auto()  # a fixed number of the image's own pixels
    CROPS_AND_RESIZES = auto()  # some part of the image to a fixed size


class Effect(NamedTuple):
    """What one step was seen to do. `size` is its output's, or twice the short side of a resize."""

    step: Any
    geometry: Geometry = Geometry.KEEPS
    size: Sequence[int] = ()
    is_random: bool = False

    @property
    def crops(self) -> bool:
        return self.geometry in (Geometry.CROPS, Geometry.CROPS_AND_RESIZES)

    @property
    def fixes_size(self) -> bool:
        return self.crops or self.geometry is Geometry.SQUASHES


@dataclass(frozen=True)
class Trial:
    """Runs steps on probes, in a form that they accept, and leaves no trace in the generators."""

    steps: Sequence[Any]
    form: Callable[[Tensor], Any]
    side: int

    def __call__(self, probe: Tensor, seed: int = 0) -> Tensor:
        with globals_restored():
            return self._run(probe, seed)

    def draws_numbers(self, probe: Tensor) -> bool:
        with globals_restored():
            seed_globals(0)
            untouched = _next_numbers()
            self._run(probe, 0)
            return _next_numbers() != untouched

    def _run(self, probe: Tensor, seed: int) -> Tensor:
        seed_globals(seed)
        image = self.form(probe.clone())
        with warnings.catch_warnings(action="ignore"):
            for step in self.steps:
                image = (Albumentations(step) if is_albumentations(step) else step)(image)
        return as_image(image)


def trial_of(
    steps: Sequence[Any], channels: int, sides: Sequence[int] = PROBE_SIDES
) -> Trial | None:
    """`None` if the steps fail on uint8 tensors, PIL images and floats of each of these sides."""
    for side in sides:
        for form in (as_image, v2.functional.to_pil_image, _as_floats):
            trial = Trial(steps, form, side)
            # A real fault shows later, on the user's own images.
            with suppress(Exception):
                # Code for `(H, W, C)` arrays may accept a tensor, and take its width for channels.
                if len(trial(flat_probe(channels, side, side))) in (1, 3, channels):
                    return trial
    return None


def effect_of(step: Any, channels: int, sides: Sequence[int] = PROBE_SIDES) -> Effect:
    """A step that accepts no probe counts as one that keeps the image's geometry.

    >>> effect = effect_of(lambda image: image[:, :8, :6], channels=3)
    >>> effect.geometry.name, effect.size, effect.is_random
    ('CROPS', [8, 6], False)
    """
    if trial := trial_of([step], channels, sides):
        with suppress(Exception):  # It may accept one size alone.
            return _observed(step, trial, channels)
    return Effect(step)


def normalization_of(steps: Sequence[Any], channels: int) -> dict[str, list[float]] | None:
    """The mean and std, from 0 to 1, of steps that scale each channel to floats; else `None`."""
    trial = trial_of(steps, channels)
    if trial is None:
        return None
    images = [trial(flat_probe(channels, trial.side, trial.side, n)) for n in (0, 102, 255)]
    if not images[0].is_floating_point():
        return None
    black, grey, white = (x[:, x.shape[1] // 2, x.shape[2] // 2].double() for x in images)
    if (white <= black).any() or not torch.allclose(grey, black.lerp(white, 0.4), atol=1e-3):
        return None
    std = 1 / (white - black)
    # Rounding gives back the numbers that the user wrote. Adding 0 turns -0.0 into 0.0.
    pairs = (torch.stack([-black * std, std], dim=1).round(decimals=6) + 0).tolist()
    if all(pair == pairs[0] for pair in pairs):
        pairs = pairs[:1]
    return {"mean": [pair[0] for pair in pairs], "std": [pair[1] for pair in pairs]}


def flat_probe(channels: int, height: int, width: int, level: int = DARK) -> Tensor:
    return torch.full((channels, height, width), level, dtype=torch.uint8)


def noise_probe(channels: int, height: int, width: int) -> Tensor:
    pixels = np.random.default_rng(0).integers(256, size=(channels, height, width), dtype=np.uint8)
    return torch.from_numpy(pixels)


def _checkered_probe(channels: int, height: int, width: int) -> Tensor:
    probe = flat_probe(channels, height, width)
    probe[:, ::2, ::2] = probe[:, 1::2, 1::2] = LIGHT
    return probe


def _observed(step: Any, trial: Trial, channels: int) -> Effect:
    # Nearly square, so that no bound on the long side comes into play.
    wide = channels, trial.side, trial.side * 9 // 8
    tall = channels, trial.side * 13 // 8, trial.side * 5 // 4
    is_random = _is_random(step, trial, noise_probe(*wide))
    effect = partial(Effect, step, is_random=is_random)
    for seed in range(DRAWS if is_random else 1):
        of_wide = trial(_checkered_probe(*wide), seed)
        if of_wide.shape[1:] != wide[1:]:
            break
    of_tall = trial(_checkered_probe(*tall), seed)
    size, other_size = list(of_wide.shape[1:]), list(of_tall.shape[1:])
    if (size, other_size) == (list(wide[1:]), list(tall[1:])):
        return effect(Geometry.KEEPS)
    seeds = range(seed, seed + (3 if is_random else 1))
    if size == other_size and (geometry := _fixed_size_geometry(trial, channels, size, seeds)):
        return effect(geometry, size)
    if not _is_flat(trial(flat_probe(*wide), seed)):
        return effect(Geometry.PADS)
    if _is_checkered(of_wide) and _is_checkered(of_tall):
        return effect(Geometry.KEEPS)
    if size[0] == other_size[1]:
        return effect(Geometry.RESIZES, [size[0]] * 2)
    return effect(Geometry.RESCALES)


def _is_random(step: Any, trial: Trial, probe: Tensor) -> bool:
    if not (is_albumentations(step) or isinstance(step, Albumentations)):
        return trial.draws_numbers(probe)
    # The adapter draws a seed for any transform, so only the results tell.
    first = trial(probe)
    return any(not torch.equal(first, trial(probe, seed)) for seed in range(1, DRAWS))


def _fixed_size_geometry(
    trial: Trial, channels: int, size: list[int], seeds: range
) -> Geometry | None:
    """For a step that gave small probes one size. `None` if larger ones get another."""
    height, width = (max(side, trial.side) for side in size)
    wide = _checkered_probe(channels, height * 5 // 4, width * 7 // 2)
    images = [trial(wide, seed) for seed in seeds]
    if list(images[0].shape[1:]) != size:
        return None
    # Padding that repeats the edge spoils the pattern there.
    centres = [v2.functional.center_crop(each, [max(2, n // 2) for n in size]) for each in images]
    if any(map(_is_checkered, images + centres)):
        return Geometry.CROPS
    tall = _checkered_probe(channels, height * 7 // 2, width * 5 // 4)
    sides = ((probe, axis, seed) for seed in seeds for probe, axis in ((wide, 2), (tall, 1)))
    is_whole = all(_sees_both_ends(trial, *each) for each in sides)
    return Geometry.SQUASHES if is_whole else Geometry.CROPS_AND_RESIZES


def _sees_both_ends(trial: Trial, probe: Tensor, axis: int, seed: int) -> bool:
    """Whether the result depends on the first and on the last sixth of this axis."""
    result, length = trial(probe, seed), probe.shape[axis] // 6
    for start in (0, -length):
        marked = probe.clone()
        marked.narrow(axis, start, length).fill_(255)
        if torch.equal(trial(marked, seed), result):
            return False
    return True


def _is_checkered(image: Tensor) -> bool:
    """Whether the probe's pixels are still there one for one, beside any padding."""
    pixels = image[0].float().numpy()
    is_kept = (pixels == DARK) | (pixels == LIGHT)
    pairs = is_kept[1:, 1:] & is_kept[1:, :-1] & is_kept[:-1, 1:]
    differ = (pixels[1:, 1:] != pixels[1:, :-1]) & (pixels[1:, 1:] != pixels[:-1, 1:])
    return bool(pairs.mean() > 0.25 and differ[pairs].mean() > 0.97)


def _is_flat(image: Tensor) -> bool:
    pixels = image.float().flatten(1)
    return torch.allclose(pixels.amin(dim=1), pixels.amax(dim=1), rtol=0.05, atol=1e-3)


def _as_floats(probe: Tensor) -> Tensor:
    return probe / 255


def _next_numbers() -> tuple[float, ...]:
    return float(torch.rand(())), float(np.random.rand()), random.random()
