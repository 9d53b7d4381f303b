import pytest
import torch
from lightning import LightningModule
from torchvision.transforms import v2
from toys import make_trainer

import lightning_collate as lc


def scenes():
    torch.manual_seed(0)
    for number, size in enumerate([(30, 47), (50, 31), (21, 90)]):
        boxes = torch.tensor([[2.5, 3, 20, 18], [1, 1, 9, 9], [0, 0, 21, 21]])[: 3 - number]
        target = {"boxes": boxes, "labels": torch.tensor([2, 1, 1])[: len(boxes)]}
        target |= {"iscrowd": torch.tensor([0, 0, 1])[: len(boxes)]}
        yield torch.randint(256, (3, *size)).byte(), target | {"image_id": torch.tensor(number)}


def as_coco(target):
    objects = zip(*(target[name].tolist() for name in ("boxes", "labels", "iscrowd")), strict=True)
    annotations = [
        {"bbox": [x, y, right - x, bottom - y], "category_id": label - 1, "iscrowd": crowd}
        | {"area": (right - x) * (bottom - y)}
        for (x, y, right, bottom), label, crowd in objects
    ]
    return {"image_id": int(target["image_id"]), "annotations": annotations}


@pytest.mark.parametrize("relative_to", [None, "image"])
def test_the_padded_batch_equals_that_of_transformers_processor(relative_to):
    transformers = pytest.importorskip("transformers", "5", reason="4 resizes with Pillow")
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 40, "longest_edge": 100})
    images, targets = zip(*scenes(), strict=True)
    annotations = list(map(as_coco, targets))
    expected = processor(list(images), annotations=annotations, return_tensors="pt")
    if relative_to == "image":
        pairs = zip(images, annotations, strict=True)
        expected["labels"] = [processor(*pair, return_tensors="pt")["labels"][0] for pair in pairs]
    options = {"min_size": [20, 40], "max_size": 100, "boxes_relative_to": relative_to}
    datamodule = lc.DetectionDataModule(
        val_dataset=list(scenes()), padded=True, group=False, **options
    )
    [batch] = datamodule.val_dataloader()
    torch.testing.assert_close(batch, {**expected, "labels": list(map(dict, expected["labels"]))})


@pytest.mark.parametrize("on_device", [False, True])
def test_padded_masks_fit_their_boxes_which_stay_float32(on_device):
    class Probe(LightningModule):
        def validation_step(self, batch):
            self.batch = batch

    options = {"padded": True, "masks": True, "min_size": 80, "normalize_on_device": on_device}
    trainer = make_trainer(precision="bf16-true", limit_val_batches=1)
    trainer.validate(model := Probe(), lc.DetectionDataModule(**options), verbose=False)
    assert model.batch["pixel_values"].dtype == torch.bfloat16
    for labels in model.batch["labels"]:
        assert labels["boxes"].dtype == torch.float32 and "dropped_boxes" not in labels
        assert labels["masks"].shape[1:] == model.batch["pixel_mask"].shape[1:]
        for mask, box in zip(labels["masks"], labels["boxes"], strict=True):
            x, y = (box[:2] * labels["size"].flip(0)).int()
            assert mask[y, x] and mask.sum() <= 1.1 * box[2:].prod() * mask.numel()


def test_padded_training_draws_sizes_unless_the_transforms_do():
    def sides(**options):
        datamodule = lc.DetectionDataModule(
            train_dataset=list(scenes()) * 4, padded=True, **options
        )
        masks = (mask for batch in datamodule.train_dataloader() for mask in batch["pixel_mask"])
        return {int(min(mask[0].sum(), mask[:, 0].sum())) for mask in masks}

    assert sides(min_size=[20, 40]) == {20, 40}
    assert sides(min_size=40, train_transforms=[v2.RandomResize(16, 18)]) == {16, 17}


@pytest.mark.parametrize(("padded", "name"), [(True, "2"), (False, "1")])
def test_predicted_labels_count_as_those_of_the_batch(padded, name):
    datamodule = lc.DetectionDataModule(val_dataset=list(scenes()), padded=padded)
    found = {"boxes": torch.ones(1, 4), "labels": torch.tensor([1]), "scores": torch.ones(1)}
    assert datamodule.decode_predictions([found])[0][0]["label"] == name
    with pytest.raises(lc.InputError, match="labels must be from"):
        datamodule.decode_predictions([found | {"labels": torch.tensor([2 * padded])}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": 40}, "only with padded=True"),
        ({"padded": True, "max_size": 40}, "set min_size too"),
        ({"padded": True, "std": [1, 0, 1]}, "std must be"),
        ({"padded": True, "train_transforms": [v2.Normalize([0], [1])]}, "not Normalize"),
        ({"keypoint_flip": [1, 1]}, "counterpart"),
    ],
)
def test_an_option_without_sense_is_refused(options, message):
    with pytest.raises(lc.InputError, match=message):
        lc.DetectionDataModule(**options)
