"""Says in plain values what is done to an image outside training, for a model and its export."""

from typing import Any

from lightning_collate.datamodules.mixup import sizing
from lightning_collate.datamodules.mixup.sizing import name_of
from lightning_collate.storage.prepared import Schema

TO_FLOAT = ("ToDtype", "ToTensor", "ConvertImageDtype", "Normalize")
CONVERSIONS = (*TO_FLOAT, "ToImage", "PILToTensor", "ToPureTensor")


def described(schema: Schema, steps: list[Any]) -> dict[str, Any]:
    """The effect of the user's `steps` and then ours. A mean and std that are unknown are `None`.

    `transforms` names the steps if the other entries cannot express them.
    """
    size, crop = schema["size"], schema.get("crop")
    if sizing.sizes_images(steps):
        crop = sizing.matching_crop(steps, size, schema["median_size"], None)
        crop = crop or sizing.centre_crop(size, False, sizing.interpolation_of(steps))
    scale: Any = {key: schema[key] for key in ("mean", "std")}
    if schema.get("is_float") or _make_floats(steps):
        scale = normalization(steps) or dict.fromkeys(scale)
    facts = {"size": size} | (crop or sizing.centre_crop(size, keep_aspect=False)) | scale
    if not _only_crop_and_convert(steps, size):
        facts["transforms"] = list(map(_shown, steps))
    return facts | {"channels": schema["channels"]}


def _make_floats(steps: list[Any]) -> bool:
    return any(name_of(step) in TO_FLOAT and "uint8" not in str(vars(step)) for step in steps)


def normalization(steps: list[Any]) -> dict[str, list[float]] | None:
    """The mean and std of float images after `steps`, from 0 to 1, if that can be told."""
    names = list(map(name_of, steps))
    is_scaled = "ToTensor" in names or "ConvertImageDtype" in names
    if not (is_scaled or any(getattr(step, "scale", None) is True for step in steps)):
        return None
    found = [step for step in steps if name_of(step) == "Normalize"]
    if len(found) == 1:
        return {key: [float(x) for x in getattr(found[0], key)] for key in ("mean", "std")}
    is_plain = _are_torchvisions(steps) and not found and "Lambda" not in names
    return {"mean": [0.0], "std": [1.0]} if is_plain else None


def _only_crop_and_convert(steps: list[Any], size: list[int]) -> bool:
    others = [step for step in steps if name_of(step) not in CONVERSIONS]
    if not _are_torchvisions(steps) or any(getattr(step, "max_size", None) for step in others):
        return False
    if list(map(name_of, others)) not in ([], ["Resize"], ["Resize", "CenterCrop"]):
        return False
    return not others or sizing.size_of(others[-1]) == size


def _are_torchvisions(steps: list[Any]) -> bool:
    return all(type(step).__module__.startswith("torchvision.") for step in steps)


def _shown(step: Any) -> str:
    """Its `repr`, unless that holds an address, which differs between runs."""
    return getattr(step, "__name__", name_of(step)) if " at 0x" in repr(step) else repr(step)
