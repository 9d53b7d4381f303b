"""pycocotools is the judge: of our masks, of our scores, and of the files that we write."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from processes import cli
from toys import make_trainer

import lightning_collate as lc

COCO = pytest.importorskip("pycocotools.coco").COCO
COCOeval = pytest.importorskip("pycocotools.cocoeval").COCOeval
KINDS = {"map": "bbox", "mask_map": "segm", "keypoint_map": "keypoints"}


def judged(truth_file, results_file, kind):
    truth = COCO(truth_file)
    truth.dataset.setdefault("info", {})
    evaluation = COCOeval(truth, truth.loadRes(str(results_file)), kind)
    evaluation.params.kpt_oks_sigmas = np.full(3, 1 / 3)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


class Oracle(lc.Detector):
    """Finds the objects that are there, but a little off, so that no score is 0 or 1."""

    def predict_step(self, batch):
        self.targets = iter(batch[1])
        return super().predict_step(batch)

    def forward(self, images):
        target = next(self.targets)
        count, noise = len(target["boxes"]), images[0].shape[1] / 50
        found = {
            "boxes": target["boxes"] + noise * torch.rand(count, 4),
            "scores": torch.rand(count),
        }
        found["masks"] = target["masks"].roll(2, dims=2)[:, None].float()
        if "keypoints" in target:
            found["keypoints"] = target["keypoints"] + 5 * noise * torch.randn(count, 3, 3)
        return [found | {"labels": target["labels"]}]


def assert_judged_alike(datamodule, truth_file, folder):
    torch.manual_seed(0)
    model = Oracle(num_classes=datamodule.num_classes)
    [scores] = make_trainer().validate(model, datamodule, verbose=False)
    results = model.class_results["val"]
    found, own_truth = datamodule.write_results("val", results.predictions, folder, results.truths)
    for name, kind in list(KINDS.items())[: 2 + datamodule.keypoints]:
        assert 0.02 < scores[f"val/{name}"] < 0.98
        for truth in (truth_file, own_truth):
            assert scores[f"val/{name}"] == pytest.approx(judged(truth, found, kind), abs=1e-6)


def test_masks_and_their_scores_equal_pycocotools_on_coco(real_data, tmp_path):
    datamodule = lc.DetectionDataModule(real_data / "coco_tiny", masks=True)
    for split in ("train", "val"):
        truth = COCO(file := real_data / f"coco_tiny/annotations/instances_{split}2017.json")
        for number, (_, target) in zip(truth.imgs, datamodule.splits[split].raw, strict=False):
            expected = list(map(truth.annToMask, truth.imgToAnns[number]))
            assert len(expected) == len(target["masks"])
            assert all(map(np.array_equal, expected, target["masks"]))
    assert_judged_alike(datamodule, file, tmp_path)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Generated scenes, whose second split has other ids, and one image that lies on its side."""
    root = tmp_path_factory.mktemp("scenes")
    source = lc.DetectionDataModule().write_sample(tmp_path_factory.mktemp("source"))
    for split, first, last, shift in ("train", 0, 12, 0), ("val", 12, 17, 100):
        document = json.loads((source / "instances.json").read_text())
        document["images"] = document["images"][first:last]
        document["annotations"] = [
            each | {key: each[key] + shift for key in ("image_id", "category_id")}
            for each in document["annotations"]
            if first < each["image_id"] <= last
        ]
        for each in document["images"] + document["categories"]:
            each["id"] += shift
        for folder in (split, "annotations"):
            (root / folder).mkdir(exist_ok=True)
        for image in document["images"]:
            shutil.copy(
                source / "images" / image["file_name"], file := root / split / image["file_name"]
            )
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(document))
    exif = Image.Exif()
    exif[274] = 6
    Image.open(file).save(file, exif=exif)
    return root


@pytest.mark.parametrize("store_size", [None, 48])
def test_results_are_in_the_ids_and_pixels_of_the_users_file(scenes, tmp_path, store_size):
    datamodule = lc.DetectionDataModule(scenes, masks=True, keypoints=True, store_size=store_size)
    assert_judged_alike(datamodule, scenes / "annotations/instances_val.json", tmp_path)
    # A model of the user's own answers in the pixels of its batch.
    datamodule.predict_on("train")
    image, target = datamodule.datasets["train"][0]
    [found] = datamodule.decode_predictions([target | {"scores": target["area"]}])
    stated = COCO(scenes / "annotations/instances_train.json").imgToAnns[1]
    assert [each["box"][:2] for each in found] == [each["bbox"][:2] for each in stated] != []
    assert min(image.shape[1:]) == 48 or store_size is None


def test_the_command_line_writes_and_draws_the_same_results_on_any_ranks(scenes, tmp_path):
    def run(name, *arguments, ranks=1):
        cli(*arguments, f"output_dir={tmp_path / name}", ranks=ranks).succeeded()
        return json.loads((tmp_path / name / "coco_results.json").read_text())

    data = ["datamodule=detection", f"datamodule.path={scenes}", "datamodule.batch_size=2"]
    data += ["datamodule.masks=true", "datamodule.keypoints=true"]
    model = ["model.min_size=48", "model.warmup_steps=1", "trainer.max_epochs=1", "logger=none"]
    trained = run("train", *data, *model)
    checkpoint = f"ckpt_path={tmp_path}/train/checkpoints/best.ckpt"
    assert run("test", "mode=test", checkpoint, "draw=1", ranks=2) == trained != []
    assert run("predict", "mode=predict", checkpoint, f"input={scenes}/val", "draw=1") == trained
    scores = json.loads((tmp_path / "test/metrics.json").read_text())
    for name, kind in KINDS.items():
        truth, found = (
            scenes / "annotations/instances_val.json",
            tmp_path / "test/coco_results.json",
        )
        assert scores[f"val/{name}"] == pytest.approx(judged(truth, found, kind), abs=1e-6)
    assert [file.name for file in tmp_path.glob("*/drawn/*")] == ["000000_013.png"] * 2


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["7", "012"], [7, 12]),
        (["7", "b"], ["7", "b"]),
        (["a/7", "b/7"], [0, 1]),
        (None, [113, 114]),
    ],
)
def test_inputs_are_known_by_their_coco_file_or_else_by_name(scenes, tmp_path, names, ids):
    inputs = [tmp_path / "some/new/images" / f"{name}.png" for name in names or ()]
    for file in inputs:
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(file)
    datamodule = lc.DetectionDataModule(cache_dir=tmp_path / "cache")
    schema = {"classes": ["circle"], "category_ids": {"circle": 1}, "labels": "several"}
    datamodule.use_schema(schema, inputs=inputs or str(scenes / "annotations/instances_val.json"))
    found = {"boxes": torch.ones(1, 4), "labels": torch.tensor([1]), "scores": torch.ones(1)}
    results, _ = datamodule.write_results("predict", {0: found, 1: found}, f"{tmp_path}/new")
    records = json.loads(results.read_text())
    assert [each["image_id"] for each in records] == ids
    assert records[0]["category_id"] == (1 if names else 101)
