import copy
import warnings

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from toys import make_trainer

import lightning_collate as lc


def scene(number, count=3):
    """Object `n` is a square of the colour `n`, and each of its fields says so."""
    image, masks = torch.zeros(3, 32, 48, dtype=torch.uint8), torch.zeros(count, 32, 48).byte()
    ids = 10 * (number + 1) + torch.arange(count)
    boxes = torch.tensor([[2.0 + 15 * n, 4, 12 + 15 * n, 14] for n in range(count)]).reshape(-1, 4)
    for mask, colour, (left, top, right, bottom) in zip(masks, ids, boxes.int(), strict=True):
        image[:, top:bottom, left:right], mask[top:bottom, left:right] = colour, 1
    points = torch.tensor([[5.0, 2, 2], [3, 5, 2], [7, 5, 1], [0, 0, 0]]).repeat(count, 1, 1)
    points[:, :3, :2] += boxes[:, None, :2]  # the top, left and right; the last is not labelled
    target = {
        "boxes": boxes,
        "labels": ids % 7 + 1,
        "track": ids,
        "names": list(map(str, ids.tolist())),
    }
    return image, target | {"masks": masks, "keypoints": points, "camera": torch.ones(3)}


def samples_of(*transforms, without=(), **options):
    scenes = [scene(n, count) for n, count in enumerate([3, 2, 3, 0, 3, 1])]
    scenes = [(image, {k: v for k, v in t.items() if k not in without}) for image, t in scenes]
    options = {"keypoint_flip": [0, 2, 1, 3], "batch_size": 6, "group": False} | options
    datamodule = lc.DetectionDataModule(
        train_dataset=scenes, train_transforms=transforms, **options
    )
    return list(zip(*next(iter(datamodule.train_dataloader())), strict=True)), datamodule


def assert_aligned(samples):
    assert any(len(target["boxes"]) for _, target in samples)
    for image, target in samples:
        pixels, ids = (image[0] * 255).round(), target["track"].tolist()
        assert target["camera"].tolist() == [1, 1, 1] and type(target["labels"]) is torch.Tensor
        assert target["labels"].tolist() == [n % 7 + 1 for n in ids]
        assert list(target["names"]) == list(map(str, ids)) and len(target["area"]) == len(ids)
        for row, (left, top, right, bottom) in enumerate(target["boxes"].round().int().tolist()):
            assert (pixels[top:bottom, left:right] == ids[row]).all()
            if "masks" in target:
                assert torch.equal(target["masks"][row].bool(), pixels == ids[row])
            if "keypoints" in target:
                points = target["keypoints"][row]
                for x, y, visibility in points.int().tolist():
                    assert pixels[y, x] == ids[row] if visibility else (x, y) == (0, 0)
                assert points[1, 0] < points[2, 0] or not points[1:3, 2].all()


def reverse(image, target):
    return image, {"boxes": target["boxes"].flip(0), "labels": target["labels"].flip(0)}


def odd_classes(image, target):
    target = copy.deepcopy(target)
    keep = target["labels"] % 2 == 1
    target["boxes"], target["labels"] = target["boxes"][keep], target["labels"][keep]
    return image, target


def several_fields(image, target):
    keep = torch.rand(len(target["boxes"])) < 0.7
    names = ("boxes", "labels", "track", "masks", "keypoints", "keypoint_visibility")
    return image, {name: target[name][keep] for name in names}


def through_lists(image, target):
    return image, {name: target[name].tolist()[1:] for name in ("boxes", "labels")}


FLIP, CROP = v2.RandomHorizontalFlip(p=1), v2.RandomCrop((32, 20))
PIPELINES = {
    "crop": [CROP, FLIP],
    "sanitizer": [CROP, v2.SanitizeBoundingBoxes(), FLIP],
    "nested sanitizer": [v2.RandomApply([FLIP, CROP, v2.SanitizeBoundingBoxes()], p=1)],
    "crop then pad": [CROP, v2.Pad(30)],
    "another box format": [v2.ConvertBoundingBoxFormat("CXCYWH"), reverse, FLIP],
    "filter": [odd_classes, FLIP],
    "filter of several fields": [several_fields],
    "filter through lists": [through_lists, FLIP, FLIP],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_every_field_stays_with_its_box(name):
    without = ["keypoints"] if name == "nested sanitizer" else []
    samples, datamodule = samples_of(*PIPELINES[name], without=without)
    assert_aligned(samples)
    assert datamodule.dropped_boxes == 12 - sum(len(target["boxes"]) for _, target in samples)


def beside(image, target, draw_sample):
    other_image, other = draw_sample()
    assert isinstance(image, tv_tensors.Image) and type(other["boxes"]) is tv_tensors.BoundingBoxes
    assert target["labels"].tolist() == (target["track"] % 7 + 1).tolist()
    boxes = torch.cat([target["boxes"], other["boxes"] + torch.tensor([48, 0, 48, 0])])
    labels = torch.cat([target["labels"], other["labels"]])
    return torch.cat([image, other_image], dim=2), {"boxes": boxes, "labels": labels}


def test_objects_of_a_second_sample_bring_their_fields_in_any_process():
    alone, _ = samples_of(beside, FLIP, without=("masks", "keypoints"))
    assert_aligned(alone)
    assert sum(len(target["boxes"]) for _, target in alone) > 12
    in_a_worker, _ = samples_of(beside, FLIP, without=("masks", "keypoints"), num_workers=1)
    assert all(torch.equal(a[0], b[0]) for a, b in zip(alone, in_a_worker, strict=True))


def add_a_box(image, target):
    image[:, 20:, :9] = 255
    target["boxes"] = torch.cat([target["boxes"], torch.tensor([[0.0, 20, 9, 32]])])
    target["labels"] = torch.cat([target["labels"], torch.tensor([2])])
    return image, target


def test_an_added_box_keeps_its_class_and_the_dataset_is_left_as_it_was():
    loader = lc.DetectionDataModule(train_transforms=[add_a_box]).train_dataloader()
    for target in next(iter(loader)).targets:
        assert target["labels"][-1] == 2 and target["area"][-1] == 108
        assert (
            target["iscrowd"].tolist() == target["difficult"].tolist() == [0] * len(target["area"])
        )
    _, datamodule = samples_of(add_a_box, without=("masks", "keypoints", "track", "names"))
    assert torch.equal(datamodule.splits["train"].raw[0][0], scene(0)[0])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (add_a_box, "add_a_box: it added a box but no row to 'track'"),
        (beside, "no row to 'masks'"),
        (lambda image, target: image, r"must return \(image, target\)"),
        (lambda image, target: (image[:, 1:], target), "'masks' has the shape"),
        (lambda image, target: (image, target | {"labels": target["labels"] * 0}), "background"),
    ],
)
def test_a_transform_that_would_leave_a_wrong_target_is_refused(transform, message):
    with pytest.raises(lc.InputError, match=message):
        samples_of(transform)


def test_wrong_targets_are_refused_and_a_second_resize_is_named():
    def flip_boxes_only(image, target):
        return FLIP(image, {name: target[name] for name in ("boxes", "labels")})

    with pytest.raises(lc.InputError, match="leaves 'masks' as it was"):
        samples_of(flip_boxes_only, without=["keypoints"])
    with pytest.raises(lc.InputError, match="set keypoint_flip"):
        samples_of(FLIP, keypoint_flip=None)
    with pytest.warns(UserWarning, match="set multi_scale=True"):
        samples_of(lambda image, target: v2.Resize(16)(image, target))


def test_nested_transforms_that_cannot_be_checked_are_refused():
    with pytest.raises(lc.InputError, match="move the image but not its boxes"):
        samples_of(v2.RandomApply([v2.ToPureTensor(), FLIP]), without=["keypoints"])
    with pytest.raises(lc.InputError, match="RandomApply moves keypoints several times"):
        samples_of(v2.RandomApply([CROP, v2.Pad(9)]))
    with warnings.catch_warnings(action="error"):
        samples_of(v2.RandomChoice([CROP, v2.Pad(9)]), v2.RandomApply([FLIP, v2.ToPureTensor()]))
        samples_of(v2.RandomApply([CROP, v2.Pad(9)]), without=["keypoints"])


def test_images_that_only_training_would_rescale_are_refused():
    scaled = v2.ToDtype(torch.float32, scale=True)
    for transforms in [v2.ToDtype(torch.float32)], [scaled, v2.Normalize([0.5] * 3, [0.5] * 3)]:
        with pytest.raises(lc.InputError, match="not from 0 to 1"):
            samples_of(*transforms)
    with warnings.catch_warnings(action="error"):
        samples_of(scaled, v2.Resize(50, v2.InterpolationMode.BICUBIC))


def test_a_ready_target_must_have_what_the_options_promise():
    empty = torch.zeros(3, 8, 9), {"boxes": [], "labels": [], "masks": []}
    assert lc.DetectionDataModule(val_dataset=[empty], masks=True).datasets["val"][0][1][
        "masks"
    ].shape == (0, 8, 9)
    with pytest.raises(lc.InputError, match="keypoints=True, the target needs 'keypoints'"):
        samples_of(without=["keypoints"], keypoints=True)


@pytest.mark.parametrize(
    ("stated", "classes"),
    [
        (["cat", "dog"], ["cat", "dog"]),
        (["__background__", "cat", "dog"], ["cat", "dog"]),
        (["nothing", "cat", "dog"], ["1", "2"]),
    ],
)
def test_a_ready_dataset_keeps_its_class_names_and_its_images_without_objects(stated, classes):
    image = torch.zeros(3, 8, 9)
    targets = [{"image_id": 7}, {"boxes": [[1, 1, 4, 4]], "labels": [2], "masks": image[:1]}]
    rows = type("Rows", (list,), {"classes": stated})((image, target) for target in targets)
    datamodule = lc.DetectionDataModule(train_dataset=rows, masks=True, train_transforms=[FLIP])
    assert datamodule.classes == classes
    assert [len(target["masks"]) for _, target in datamodule.datasets["train"]] == [0, 1]
    misnamed = lc.DetectionDataModule(train_dataset=[(image, {"image_id": 7, "bbox": []})])
    with pytest.raises(lc.InputError, match="needs 'boxes' and 'labels'"):
        lc.Detector(**misnamed.data_info)


def test_masks_leave_a_worker_small_and_arrive_whole(monkeypatch):
    assert_aligned(samples_of(FLIP, num_workers=1)[0])
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: True)
    datamodule = lc.DetectionDataModule(masks=True)
    sample = next(each for each in datamodule.datasets["val"] if len(each[1]["masks"]))
    [target] = datamodule.make_collator("val").collate([sample]).targets
    assert sum(part.nbytes for part in target["masks"][:2]) < sample[1]["masks"].nbytes / 8


@pytest.mark.parametrize(
    ("transforms", "min_size"),
    [
        ([v2.RandomShortestSize([32, 64])], 64),
        ([v2.RandomChoice([v2.Resize(32), v2.Resize(64)])], 64),
        ([], [64, 32]),
    ],
)
def test_the_network_trains_at_several_scales_and_is_scored_at_one(transforms, min_size):
    scenes = [(image, {k: t[k] for k in ("boxes", "labels")}) for image, t in map(scene, range(8))]
    datamodule = lc.DetectionDataModule(
        train_dataset=scenes, val_dataset=scenes[:1], train_transforms=transforms
    )
    model, sides = lc.Detector(num_classes=8, min_size=min_size), {True: set(), False: set()}
    model.network.transform.register_forward_hook(
        lambda module, _, out: sides[module.training].update(map(min, out[0].image_sizes))
    )
    make_trainer(max_epochs=1).fit(model, datamodule)
    assert sides == {True: {32, 64}, False: {64}}


class Jitter:
    """A resize of a user's own."""

    def __call__(self, *inputs):
        return v2.Resize(int(torch.randint(16, 32, ())))(*inputs)


@pytest.mark.parametrize(
    ("transform", "chooses"),
    [
        (Jitter(), True),
        (v2.ScaleJitter((32, 32)), True),
        (v2.RandomShortestSize(32), True),
        (v2.RandomApply([v2.RandomResize(16, 32)], p=0.01), True),
        (v2.Resize(32), False),
        (v2.RandomResizedCrop(32), False),
        (v2.RandomZoomOut(fill=(123, 117, 104), p=1), False),
        (v2.RandomRotation(30, expand=True, fill=100), False),
        (v2.RandomChoice([v2.Resize(32), FLIP]), False),
        (v2.RandomIoUCrop(), False),
        (type("RandomResize", (v2.Identity,), {})(), False),
    ],
)
def test_what_a_transform_does_tells_whether_it_chooses_the_scale(transform, chooses):
    samples, _ = samples_of(transform, without=("masks", "keypoints"))
    assert {"keep_size" in target for _, target in samples} == {chooses}


@pytest.fixture
def A():
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        return pytest.importorskip("albumentations")


def test_albumentations_moves_every_field_and_follows_the_seed(A):
    def run(**options):
        pipeline = A.Compose([A.RandomCrop(32, 20), A.HorizontalFlip()], seed=7)
        return samples_of(lc.Albumentations(pipeline), **options)[0]

    runs = run(seed=1), run(seed=1, num_workers=1), run(seed=2)
    assert_aligned(runs[0])
    first, again, other = (torch.stack([image for image, _ in samples]) for samples in runs)
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.filterwarnings("error:Got processor")
@pytest.mark.parametrize("after", ["clamp", "warp", "pad"])
def test_keypoints_keep_their_sides_and_stay_lost_whatever_follows_a_flip(A, after):
    flip, pad = A.HorizontalFlip(p=1), A.PadIfNeeded(64, 64)
    pipelines = {
        "clamp": [FLIP, CROP, v2.ClampKeyPoints()],
        "warp": [lc.Albumentations([flip, A.GridDistortion(distort_limit=0, p=1)])],
        "pad": [lc.Albumentations([flip, A.RandomCrop(32, 20), pad, A.Blur(p=0)])],
    }
    samples, _ = samples_of(*pipelines[after], without=["masks"])
    points = torch.cat([target["keypoints"] for _, target in samples])
    left, right = points[points[:, 1:3, 2].all(dim=1), 1:3, 0].T
    assert len(left) and (left < right).all()
    if after != "warp":  # it moves the edges of a box by a pixel
        assert_aligned(samples)


def test_albumentations_serves_classification_and_is_noticed_without_the_adapter(A):
    rows = [(torch.randint(256, (1, 8, 8)).byte(), n % 2) for n in range(4)]

    def batch(transform, seed):
        options = {"train_transforms": [transform], "seed": seed}
        return next(iter(lc.MixUpDataModule(train_dataset=rows, **options).train_dataloader()))[0]

    assert np.array_equal(
        batch(A.GaussNoise(p=1), 1), batch(lc.Albumentations(A.GaussNoise(p=1)), 1)
    )
    noise = A.GaussNoise(p=1)
    with pytest.warns(UserWarning, match="lightning_collate.Albumentations"):
        batch(lambda image: noise(image=image[0].numpy())["image"], 1)
