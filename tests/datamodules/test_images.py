import json

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torchvision.transforms import v2
from toys import make_trainer

import lightning_collate as lc


def test_only_training_batches_are_mixed_and_all_are_normalised():
    datamodule = lc.MixUpDataModule(image_size=16, batch_size=640)
    mixed, (y, partner, lam) = next(iter(datamodule.train_dataloader()))
    assert mixed.shape == (640, 3, 16, 16) and sorted(y) == sorted(partner) and 0 <= lam <= 1
    images, labels = next(iter(datamodule.val_dataloader()))
    assert labels.dtype == torch.int64 and images.dtype == torch.float32
    assert abs(images.mean()) < 0.2 and 0.7 < images.std() < 1.3


def test_the_size_follows_a_transform_that_fixes_it():
    datamodule = lc.MixUpDataModule(train_transforms=[v2.RandomResizedCrop(20)])
    for loader in (datamodule.train_dataloader(), datamodule.val_dataloader()):
        assert next(iter(loader))[0].shape[2:] == (20, 20)


def test_ready_pil_images_are_split_before_they_are_augmented():
    samples = [(Image.new("L", (6, 6), 10 * n), n % 2) for n in range(20)]
    datamodule = lc.MixUpDataModule(
        train_dataset=samples, val_fraction=0.2, train_transforms=[v2.RandomInvert(p=1)]
    )
    assert datamodule.data_info == {"num_classes": 2, "in_channels": 1}
    assert {int(image[0, 0, 0]) % 10 for image, _ in datamodule.datasets["val"]} == {0}
    assert {int(image[0, 0, 0]) % 10 for image, _ in datamodule.datasets["train"]} == {5}


def test_a_torchvision_dataset_is_read_by_name():
    arguments = {"size": 30, "image_size": [3, 8, 8], "num_classes": 3}
    datamodule = lc.MixUpDataModule(torchvision_dataset="FakeData", torchvision_arguments=arguments)
    assert sum(map(len, datamodule.datasets.values())) == 30 and len(datamodule.classes) == 3


def test_a_corrupt_image_is_named_or_on_request_skipped(tmp_path):
    for n in range(8):
        (tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(n).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := tmp_path / f"{'ab'[n % 2]}/{n}.jpg")
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(lc.InputError, match="7.jpg"):
        lc.MixUpDataModule(tmp_path).setup()
    datamodule = lc.MixUpDataModule(tmp_path, skip_corrupt=True)
    assert sum(map(len, datamodule.datasets.values())) == 7


@pytest.fixture
def coco(tmp_path):
    pixels = np.zeros((20, 300, 3), np.uint8)
    pixels[2:6, 257:261] = 255
    for name in "ab":
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    boxes = [
        ([257, 2, 4, 4], 0, 0),
        ([10, 10, 0, 5], 7, 0),
        ([0, 0, 9, 9], 7, 0),
        ([9, 0, 9, 9], 7, 1),
    ]
    content = {
        "images": [
            {"id": n, "file_name": f"{'ab'[n]}.png", "width": 300, "height": 20} for n in (0, 1)
        ],
        "categories": [{"id": 0, "name": "spot"}, {"id": 7, "name": "${x}"}],
        "annotations": [
            {"id": n, "image_id": 0, "bbox": box, "category_id": category, "iscrowd": crowd}
            for n, (box, category, crowd) in enumerate(boxes)
        ],
    }
    (tmp_path / "train.json").write_text(json.dumps(content))
    return {"path": tmp_path / "train.json", "val_path": tmp_path / "train.json"}


def test_detection_batches_keep_empty_images_and_crowds_for_evaluation_only(coco):
    datamodule = lc.DetectionDataModule(**coco)
    images, (full, empty) = next(iter(datamodule.val_dataloader()))
    assert images[0].dtype == torch.float32 and images[0].max() == 1
    assert full["labels"].tolist() == [1, 2, 2] and full["iscrowd"].tolist() == [0, 0, 1]
    assert empty["boxes"].shape == (0, 4) and empty["labels"].dtype == torch.int64
    assert datamodule.datasets["train"][0][1]["labels"].tolist() == [1, 2]


@pytest.mark.parametrize("sanitizer", [[], [v2.SanitizeBoundingBoxes()]])
def test_boxes_move_with_the_image_and_lost_ones_are_counted(coco, sanitizer):
    transforms = [v2.CenterCrop((20, 260)), v2.RandomHorizontalFlip(p=1), *sanitizer]
    datamodule = lc.DetectionDataModule(**coco, train_transforms=transforms, num_workers=1)
    batch = zip(*next(iter(datamodule.train_dataloader())), strict=True)
    [(image, target)] = [pair for pair in batch if len(pair[1]["boxes"])]
    [[left, top, right, bottom]] = target["boxes"].int().tolist()
    assert image[:, top:bottom, left:right].sum() == image.sum() == 48
    assert {len(target[name]) for name in ("labels", "area", "iscrowd", "difficult")} == {1}
    assert datamodule.dropped_boxes == 1


def test_images_are_grouped_by_aspect_ratio():
    nothing = {"boxes": [], "labels": []}
    shapes = [(2 * n, n) if n % 2 else (n, 2 * n) for n in range(4, 204)]
    samples = [(torch.zeros(3, *shape, dtype=torch.uint8), nothing) for shape in shapes]
    loader = lc.DetectionDataModule(train_dataset=samples).train_dataloader()
    kinds = [{image.shape[1] > image.shape[2] for image in images} for images, _ in loader]
    assert len(kinds) == 50 and sum(len(kind) > 1 for kind in kinds) <= 2


def test_a_users_class_cannot_be_the_background():
    samples = [(torch.zeros(3, 9, 9), {"boxes": [[1, 1, 4, 4]], "labels": [0]})]
    with pytest.raises(lc.InputError, match="sample 0.*0 is the background"):
        next(iter(lc.DetectionDataModule(train_dataset=samples).train_dataloader()))


@pytest.mark.parametrize("on_device", [False, True])
def test_boxes_stay_float32_under_half_precision(coco, on_device):
    class Probe(lc.Detector):
        def setup(self, stage):  # the Detector itself would switch to mixed precision
            pass

        def validation_step(self, batch):
            self.batch = batch

        def on_validation_epoch_end(self):
            pass

    datamodule = lc.DetectionDataModule(**coco, normalize_on_device=on_device)
    model = Probe(**datamodule.data_info)
    make_trainer(precision="bf16-true").validate(model, datamodule, verbose=False)
    images, targets = model.batch
    assert images[0].dtype == torch.bfloat16 and images[0].max() == 1
    assert targets[0]["boxes"].dtype == torch.float32 and targets[0]["boxes"][0, 0] == 257


def test_transforms_that_would_scale_training_and_evaluation_differently_are_refused():
    to_float = [v2.ToDtype(torch.float32, scale=True)]
    with pytest.raises(lc.InputError, match="normalised differently"):
        lc.MixUpDataModule(train_transforms=to_float).setup()
    both = lc.MixUpDataModule(train_transforms=to_float, eval_transforms=to_float)
    assert next(iter(both.val_dataloader()))[0].min() >= 0


def test_no_training_batch_of_one_is_left_for_batch_normalisation():
    loader = lc.MixUpDataModule(train_dataset=[(torch.rand(1, 4, 4), 0)] * 65).train_dataloader()
    assert sorted(len(images) for images, _ in loader) == [2, 63]


def test_detection_images_are_scaled_copies_whatever_their_types_and_sizes():
    nothing = {"boxes": [], "labels": []}
    originals = [
        torch.randint(256, (5, 7, 3), dtype=torch.uint8).permute(2, 0, 1),
        torch.rand(3, 4, 4),
        torch.randint(256, (3, 2, 9), dtype=torch.uint8),
    ]
    samples = [(image.clone(), nothing) for image in originals]
    [(images, _)] = lc.DetectionDataModule(val_dataset=samples, group=False).val_dataloader()
    for image, original, (sample, _) in zip(images, originals, samples, strict=True):
        assert torch.equal(image, original if original.is_floating_point() else original / 255)
        image.fill_(-1)
        assert torch.equal(sample, original)


def test_an_example_is_named_by_its_image_file(coco):
    assert lc.DetectionDataModule(**coco).describe_sample("val", 1) == ("b.png", [])
    name, label = lc.MixUpDataModule().describe_sample("val", 0)
    assert name.endswith(".png") and "/" not in name and label == "circle"


@pytest.mark.parametrize("side", [5, 150, 224])
@pytest.mark.parametrize("alpha", [0, 1])
def test_a_batch_of_any_size_is_the_plainly_normalised_and_mixed_stack(side, alpha):
    images = torch.randint(256, (5, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    mean, std = torch.rand(2, 3, 1, 1) + 0.1
    options = {"mean": mean.flatten().tolist(), "std": std.flatten().tolist(), "alpha": alpha}
    samples = list(zip(images, range(5), strict=True))
    collator = lc.MixUpDataModule(train_dataset=samples, **options).make_collator("train")
    plain = images.float() * (1 / (255 * std)) + -mean / std
    torch.manual_seed(0)
    expected = lc.MixupCollator(alpha).mix(plain.contiguous(), torch.arange(5))
    torch.manual_seed(0)
    torch.testing.assert_close(collator(samples), expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("options", [{}, {"soft_labels": True}, {"mix": False}])
def test_the_picture_names_each_images_files_and_its_own_shares(options):
    datamodule, figure = lc.MixUpDataModule(batch_size=1000, alpha=1, **options), Figure()
    datamodule.draw_samples(figure)
    titles, names = zip(*((a.get_title(), a.get_xlabel()) for a in figure.axes), strict=True)
    assert len(set(zip(titles, names, strict=True))) == 18  # Classes may share a name.
    assert all(name.endswith(".png") for name in names)
    shares = {title.split()[0] for title in titles}
    assert shares == {"100%"} if "mix" in options else len(shares) > 6


def test_a_drawing_with_no_confident_object_names_the_threshold():
    datamodule, figure = lc.DetectionDataModule(), Figure()
    found = {"boxes": torch.ones(1, 4), "labels": torch.tensor([1]), "scores": torch.tensor([0.2])}
    datamodule.draw_prediction(figure, "val", 0, found)
    said = "0 of 1 objects have a score of 0.5 or more; the highest is 0.20"
    assert datamodule.describe_drawn([found]) == figure.texts[0].get_text() == said
