"""Runs albumentations' transforms on our samples, with draws that the run's seed decides."""

import copy
import inspect
import random
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format, to_image

from lightning_collate.errors import InputError

BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
LOST = -1.0  # the x and y that albumentations gives to a point that a warp has lost


class Albumentations:
    """A transform for either image task, whose draws follow the DataModule's `seed`.

    albumentations keeps generators of its own, so by itself it gives other batches in each run,
    and after resuming. This seeds them from torch's, which the loader seeds for each sample.
    It is called like a torchvision transform: with an image, or an image and its target.

    Args:
        transforms: An albumentations transform, a list of them, or a `Compose`. Of that one's
            `bbox_params` only the filters count, such as `min_visibility`.

    Raises:
        InputError: If albumentations 2 is not installed, or a transform is not one of its.

    >>> A = __import__("pytest").importorskip("albumentations")
    >>> flip = Albumentations([A.HorizontalFlip(p=1)])
    >>> flip(torch.tensor([[[1, 2, 3]]], dtype=torch.uint8)).tolist()
    [[[3, 2, 1]]]
    """

    def __init__(self, transforms: Any) -> None:
        library, given = _library(), None
        if type(transforms) is library.Compose:
            given, transforms = transforms, transforms.transforms
        self.transforms = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
        if others := [each for each in self.transforms if not is_albumentations(each)]:
            raise InputError(f"Albumentations takes that library's transforms, not {others[0]}")
        stated = getattr(given.processors.get("bboxes") if given else None, "params", None)
        self._filters = {k: getattr(stated, k) for k in BOX_FILTERS if hasattr(stated, k)}
        self._options = {k: getattr(given, k) for k in ("p", "mask_interpolation") if given}
        self._pipelines: dict[tuple[str, ...], Any] = {}

    def __call__(self, image: Any, target: Mapping[str, Any] | None = None) -> Any:
        pixels = to_image(image).as_subclass(Tensor).permute(1, 2, 0).contiguous().numpy()
        inputs = {} if target is None else _inputs(target, pixels.shape[:2])
        pipeline = self._pipeline(tuple(inputs))
        seed = int(torch.randint(2**62, ()))
        pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        outputs = pipeline(image=pixels, **inputs)
        image = outputs["image"]  # a tensor after `ToTensorV2`
        image = to_image(image if isinstance(image, Tensor) else np.ascontiguousarray(image))
        return image if target is None else (image, _target(outputs, target, image.shape[1:]))

    def one_by_one(self) -> list["Albumentations"]:
        """An adapter for each transform, unless they are applied or skipped as one."""
        if self._options.get("p", 1) < 1:
            return [self]
        parts = [copy.copy(self) for _ in self.transforms]
        for part, transform in zip(parts, self.transforms, strict=True):
            part.transforms, part._pipelines = [transform], {}  # noqa: SLF001
        return parts

    def _pipeline(self, inputs: tuple[str, ...]) -> Any:
        if inputs not in self._pipelines:
            library, options = _library(), dict(self._options)
            if "bboxes" in inputs:
                options["bbox_params"] = library.BboxParams("pascal_voc", **self._filters)
            if "keypoints" in inputs:
                options["keypoint_params"] = library.KeypointParams("xy", remove_invisible=False)
            with warnings.catch_warnings():  # transforms of the colours move no boxes
                warnings.filterwarnings("ignore", "Got processor for")
                self._pipelines[inputs] = library.Compose(self.transforms, **options)
        return self._pipelines[inputs]


def seeded(transform: Any) -> Any:
    """One of albumentations' transforms in the adapter; any other as it is."""
    if is_albumentations(transform):
        return Albumentations(transform)
    if "albumentations" in sys.modules and not isinstance(transform, Albumentations):
        warn_if_unseeded(transform)
    return transform


def warn_if_unseeded(owner: Any) -> None:
    """Looks among what a function refers to, or a transform or Dataset holds."""
    if "albumentations" in sys.modules and _holds_albumentations(owner, depth=3):
        warnings.warn(
            f"{getattr(owner, '__name__', type(owner).__name__)} calls albumentations, whose draws "
            "neither follow `seed` nor resume: wrap it in lightning_collate.Albumentations",
            stacklevel=2,
        )


def _holds_albumentations(owner: Any, depth: int) -> bool:
    if is_albumentations(owner):
        return True
    if not depth or isinstance(owner, Albumentations | type) or inspect.ismodule(owner):
        return False
    held: list[Any] = []
    if inspect.isfunction(owner):
        with suppress(ValueError):  # it refers to a variable that is not set yet
            used = inspect.getclosurevars(owner)
            held = [*used.nonlocals.values(), *used.globals.values()]
    elif isinstance(owner, list | tuple):
        held = list(owner[:16])
    else:
        held = list(getattr(owner, "__dict__", {}).values())
    return any(_holds_albumentations(each, depth - 1) for each in held)


def _inputs(target: Mapping[str, Any], size: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Each box and point carries its number, as albumentations drops and repeats them."""
    if "keypoints" in target and "keypoints" not in _point_fields(target):
        raise InputError("Albumentations moves 'keypoints' only as torchvision's KeyPoints")
    boxes = target["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format="XYXY")
    corners = np.asarray(boxes, np.float32).reshape(-1, 4).clip(0, [*size[::-1]] * 2)
    has_area = (corners[:, 2:] > corners[:, :2]).all(axis=1)
    inputs = {"bboxes": _numbered(corners)[has_area]}
    if len(target.get("masks", ())):
        inputs["masks"] = np.asarray(target["masks"], np.uint8)
    points = [np.asarray(target[name]).reshape(-1, 2) for name in _point_fields(target)]
    if sum(map(len, points)):
        inputs["keypoints"] = _numbered(np.concatenate(points))
    return inputs


def _target(outputs: dict[str, Any], target: Mapping[str, Any], size: Any) -> dict[str, Any]:
    boxes = torch.tensor(np.asarray(outputs["bboxes"], np.float32).reshape(-1, 5))
    rows = boxes[:, 4].long()
    moved = {
        "boxes": tv_tensors.BoundingBoxes(boxes[:, :4], format="XYXY", canvas_size=tuple(size)),
        "labels": torch.as_tensor(target["labels"])[rows],
    }
    if "masks" in outputs:
        masks = torch.from_numpy(np.array(np.asarray(outputs["masks"]))).reshape(-1, *size)
        moved["masks"] = tv_tensors.Mask(masks[rows])
    elif "masks" in target:
        moved["masks"] = tv_tensors.Mask(torch.zeros(0, *size, dtype=torch.uint8))
    points = np.asarray(outputs.get("keypoints", ()), np.float32).reshape(-1, 3)
    counts = [target[name].numel() // 2 for name in _point_fields(target)]
    repeats_boxes = len(rows.unique()) < len(rows)
    if len(np.unique(points[:, 2])) < len(points) or (
        repeats_boxes and (counts or "masks" in target)
    ):
        raise InputError("a reflecting border repeats masks and keypoints: use a constant one")
    placed = torch.full((sum(counts), 2), LOST)  # a point that is dropped is not visible
    placed[points[:, 2].astype(np.int64)] = torch.tensor(points[:, :2])
    for name, own in zip(_point_fields(target), placed.split(counts or [0]), strict=False):
        own = own.nan_to_num(LOST).reshape(target[name].shape)[rows]
        moved[name] = tv_tensors.KeyPoints(own, canvas_size=tuple(size))
    return {**target, **moved}


def _point_fields(target: Mapping[str, Any]) -> list[str]:
    return [name for name, value in target.items() if isinstance(value, tv_tensors.KeyPoints)]


def _numbered(rows: np.ndarray) -> np.ndarray:
    return np.c_[rows, np.arange(len(rows))].astype(np.float32)


def is_albumentations(transform: Any, *classes: str) -> bool:
    """Whether it is of one of these classes of that library, or of any. It imports nothing."""
    library = sys.modules.get("albumentations")
    names = classes or ("BasicTransform", "BaseCompose")
    return bool(library) and isinstance(transform, tuple(getattr(library, n) for n in names))


def _library() -> Any:
    try:
        import albumentations
    except ImportError as error:
        raise InputError("Albumentations needs `pip install 'albumentations>=2'`") from error
    return albumentations
