"""What the detection DataModule does with a model's answers: decode, write and draw them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import Subset

from lightning_collate import InputError
from lightning_collate.coco_records import Objects, in_original_pixels, with_encoded_masks
from lightning_collate.datamodules.detection import results
from lightning_collate.datamodules.detection.pictures import draw_found
from lightning_collate.datamodules.detection.stored import StoredAnnotatedImages
from lightning_collate.datamodules.images.base import ImageDataModule, as_image

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DetectionPredictions(ImageDataModule):
    """A prediction is a dict of `boxes`, `labels` and `scores`; perhaps `masks` and `keypoints`.

    It is in the pixels of the batch's image or, if it has a `canvas_size`, of the image's file.
    For a `padded` batch it is in those of `orig_size`, and its labels count from 0.
    """

    padded: bool

    def decode_predictions(self, predictions: Sequence[Any]) -> list[Any]:
        found = (self._original("predict", index, each) for index, each in enumerate(predictions))
        return [[self._named(each, row) for row in range(len(each["labels"]))] for each in found]

    def write_results(
        self,
        split: str,
        predictions: Mapping[int, Any],
        folder: str | Path,
        truths: Mapping[int, Any] | None = None,
    ) -> list[Path]:
        """Write `coco_results.json` for these samples of a split, and return the files written.

        Beside it goes a COCO file of their images: with `truths`, the objects that were scored.
        """
        found = [self._original(split, index, each) for index, each in predictions.items()]
        dataset, indices = self._resolved(split, list(predictions))
        if isinstance(dataset, StoredAnnotatedImages):
            images, stated = (
                results.stored_images(dataset, indices),
                dataset.category_ids(indices[0]),
            )
            if dataset.split == "predict" and not stated:
                images, stated = results.with_listed_ids(images)
        else:
            images, stated = [_ready_image(*dataset[index]) for index in indices], {}
        ids = results.complete_ids(self.classes, stated, self.data_schema.get("category_ids", {}))
        scored = [truths[index] for index in predictions] if truths else None
        Path(folder).mkdir(parents=True, exist_ok=True)
        return results.write_coco(Path(folder), images, ids, found, scored)

    def draw_prediction(self, figure: "Figure", split: str, index: int, prediction: Any) -> None:
        """Fill the figure with a sample's image, and the objects with a score of 0.5 or more."""
        dataset, [own] = self._resolved(split, [index])
        image, target = dataset[own]
        image = as_image(image)
        size = [int(side) for side in target.get("original_size", image.shape[1:])]
        draw_found(figure, image, size, self._original(split, index, prediction), self.classes)

    def _resolved(self, split: str, indices: list[int]) -> tuple[Any, list[int]]:
        dataset = self._unwrapped(split)
        while isinstance(dataset, Subset):
            indices = [int(dataset.indices[n]) for n in indices]
            dataset = dataset.dataset
        return dataset, indices

    def _original(self, split: str, index: int, found: Any) -> Objects:
        if not (isinstance(found, Mapping) and {"boxes", "labels", "scores"} <= set(found)):
            raise InputError("predict_step must give each image a dict of boxes, labels and scores")
        first = 0 if self.padded else 1  # as in the batch
        found = {**found, "labels": found["labels"] + 1 - first}
        if not all(1 <= label <= len(self.classes) for label in found["labels"].tolist()):
            last = first + len(self.classes) - 1
            raise InputError(f"predicted labels must be from {first} to {last}, as in the batch")
        if "canvas_size" not in found and self.store_size and not self.padded:
            if split not in self.raw_datasets or index >= len(self._unwrapped(split)):
                raise InputError("with store_size, these must be the predict split's predictions")
            dataset, [own] = self._resolved(split, [index])
            image, target = dataset[own]
            found["canvas_size"] = target["original_size"]
            return in_original_pixels(found, image.shape[1:], target["original_size"])
        return with_encoded_masks(found)

    def _named(self, found: Objects, row: int) -> dict[str, Any]:
        name, ids = self.classes[found["labels"][row] - 1], self.data_schema.get("category_ids", {})
        box = [round(x, 2) for x in found["boxes"][row].tolist()]
        named = {"label": name, "score": round(float(found["scores"][row]), 4), "box": box}
        named |= {"category_id": ids[name]} if name in ids else {}
        if "masks" in found:
            named["mask"] = found["masks"][row]
        if "keypoints" in found:
            named["keypoints"] = found["keypoints"][row].double().round(decimals=2).tolist()
        return named


def _ready_image(image: Any, target: Any) -> results.Image:
    stated = target.get("image_id")
    stated = stated.item() if hasattr(stated, "item") else stated
    return results.Image(stated, "", list(as_image(image).shape[1:]))
