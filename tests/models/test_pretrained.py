import json
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from toys import make_trainer

import lightning_collate as lc

TINY = "timm/test_resnet.r160_in1k"  # 160 pixels, a mean and std of 0.5
PIXELS = np.random.default_rng(0).integers(256, size=(4, 9, 14, 3), dtype=np.uint8)
ROWS = [(Image.fromarray(pixels), n % 2) for n, pixels in enumerate(PIXELS)]
DIFFER = "differ from what the weights had|seem not to be normalised"


@pytest.fixture
def weights(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "tiny.pth")
    return tmp_path / "tiny.pth"


def data(rows=ROWS, **options):
    return lc.MixUpDataModule(train_dataset=rows, val_dataset=rows, **options)


def classifier(weights, **options):
    return lc.ImageClassifier(num_classes=2, architecture=TINY, weights=weights, **options)


@contextmanager
def no_mismatch():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*({DIFFER})")
        yield


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_images_follow_the_weights_and_then_the_checkpoint(weights, tmp_path, mode):
    rows = [(image.convert(mode), label) for image, label in ROWS]
    model, datamodule, trainer = classifier(weights), data(rows), make_trainer(max_epochs=1)
    datamodule.setup()
    with no_mismatch():
        trainer.fit(model, datamodule)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    weights.unlink()
    loaded, other = lc.ImageClassifier.load_from_checkpoint(tmp_path / "a.ckpt"), data(rows)
    other.follow_model(loaded)
    timms = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    for each in (datamodule, other):
        image = next(iter(each.val_dataloader()))[0][0]
        torch.testing.assert_close(image, timms(rows[0][0].convert("RGB")), rtol=0, atol=0.02)
    assert torch.equal(loaded.eval()(image[None]), model.eval()(image[None]))


FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.mark.parametrize(
    ("options", "size", "found"),
    [
        ({"image_size": 32}, 32, r"size \[32, 32\], not \[160, 160\]"),
        ({"train_transforms": [v2.RandomResizedCrop(32)]}, 32, "size"),
        ({"eval_transforms": [v2.Resize(40), v2.CenterCrop(32)]}, 32, "size"),
        ({"eval_crop": 0.5}, 160, "a crop of 0.50, not 0.95"),
        ({"mean": 0.1}, 160, r"mean \[0.1\], not \[0.5"),
        ({"train_transforms": FLOATS, "eval_transforms": FLOATS}, 160, r"mean \[0.0\]"),
        ({"rows": [(torch.rand(3, 9, 9), n % 2) for n in range(4)]}, 160, "seem not"),
    ],
)
def test_what_the_user_sets_wins_with_a_warning(weights, options, size, found):
    datamodule = data(**options)
    with pytest.warns(UserWarning, match=found):
        make_trainer().validate(classifier(weights), datamodule, verbose=False)
    assert next(iter(datamodule.train_dataloader()))[0].shape[2:] == (size, size)


def test_loaders_that_cannot_follow_get_a_warning_whose_advice_works(weights):
    def validate(model, loader):
        make_trainer().validate(model, loader, verbose=False)

    with pytest.warns(UserWarning, match="mean.*call datamodule.follow_model"):
        validate(classifier(weights), data(image_size=160).val_dataloader())
    with pytest.warns(UserWarning, match="seem not to be normalised"):
        validate(classifier(weights), DataLoader([(torch.rand(3, 160, 160), 0)]))
    model, datamodule = classifier(weights), data()
    with no_mismatch():
        datamodule.follow_model(model)
        validate(model, datamodule.val_dataloader())
        validate(classifier(weights), DataLoader([(torch.rand(3, 160, 160) * 2 - 1, 0)]))


def test_a_frozen_backbone_keeps_its_statistics_and_a_slow_one_its_rate(weights):
    start, moved = torch.load(weights), {}
    for name, options in {
        "frozen": {"freeze_backbone": True},
        "slow": {"backbone_lr": 1e-5},
    }.items():
        model = classifier(weights, lr=0.01, warmup_steps=0, weight_decay=0, **options)
        head = model.network.fc.bias.detach().clone()
        make_trainer(max_steps=1).fit(model, data())
        now = model.network.state_dict()
        moved[name] = {k: (now[k] - v).abs().max() for k, v in start.items() if k[:3] != "fc."}
        # Adam's first step is as long as the rate.
        assert (now["fc.bias"] - head).abs().max() == pytest.approx(0.01, rel=0.01)
    assert not any(moved["frozen"].values())
    assert moved["slow"]["conv1.0.weight"] == pytest.approx(1e-5, rel=0.02)


def test_local_weights_load_from_the_usual_files(weights, tmp_path):
    tensors, hub = torch.load(weights), tmp_path / "hub"
    torch.save({"state_dict": {f"module.{k}": v for k, v in tensors.items()}}, tmp_path / "ddp.pt")
    hub.mkdir()
    save_file(tensors, hub / "model.safetensors")
    config = {"pretrained_cfg": {"input_size": [3, 64, 64], "crop_pct": 0.5, "mean": [0.1] * 3}}
    (hub / "config.json").write_text(json.dumps(config))
    for path, resize in ((tmp_path / "ddp.pt", 168), (hub, 128)):
        model = classifier(path)
        assert torch.equal(model.network.conv1[0].weight, tensors["conv1.0.weight"])
        assert model.image_preprocessing["resize"] == [resize] * 2
    with pytest.warns(UserWarning, match="does not say how its images were prepared"):
        lc.ImageClassifier(num_classes=2, architecture="test_resnet", weights=weights)
    detector = lc.Detector(num_classes=2, architecture=TINY, weights=hub, freeze_backbone=True)
    assert torch.equal(detector.network.backbone.body.conv1[0].weight, tensors["conv1.0.weight"])
    assert detector.network.transform.image_mean == [0.1] * 3
    frozen = {name for name, p in detector.network.named_parameters() if not p.requires_grad}
    assert frozen == {name for name, _ in detector.network.named_parameters() if ".body." in name}


def test_weights_and_names_that_do_not_fit_are_refused(weights, tmp_path):
    tensors = torch.load(weights)
    torch.save(tensors | {"layer9.weight": torch.ones(1)}, tmp_path / "deeper.pt")
    torch.save(dict(list(tensors.items())[1:]), tmp_path / "cut.pt")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pt")
    for options, message in [
        ({"weights": tmp_path / "deeper.pt"}, "left over, such as layer9"),
        ({"weights": tmp_path / "cut.pt"}, "missing, such as conv1"),
        ({"weights": tmp_path / "module.pt"}, "more than tensors"),
        ({"weights": "gone.pth"}, "not a local file"),
        ({"architecture": "timm/resnet18.a9"}, "a1_in1k"),
        ({"architecture": "resnet18.a1_in1k", "weights": "a2_in1k"}, "names a1_in1k"),
        ({"architecture": "timm/resnet18x"}, "did you mean"),
        ({"weights": weights, "backbone_lr": 0}, "freeze_backbone"),
    ]:
        with pytest.raises(lc.InputError, match=message):
            lc.ImageClassifier(**{"num_classes": 2, "architecture": TINY} | options)
    with pytest.raises(lc.InputError, match=r"only images of \[160, 160\]"):
        lc.ImageClassifier(num_classes=2, architecture="test_vit")(torch.rand(1, 3, 32, 32))


def test_a_detector_takes_a_backbone_and_its_scale_from_a_classifiers_checkpoint(weights, tmp_path):
    model, trainer = classifier(weights), make_trainer(max_steps=1)
    with pytest.warns(UserWarning, match=DIFFER):
        trainer.fit(model, data(mean=0.1, image_size=32))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    detector = lc.Detector(num_classes=2, architecture="test_resnet", weights=tmp_path / "a.ckpt")
    assert detector.network.transform.image_mean == [0.1]
    assert torch.equal(detector.network.backbone.body.bn1.bias, model.network.bn1.bias)


def test_sync_batchnorm_is_refused_where_it_would_drop_timms_activations():
    model = lc.ImageClassifier(num_classes=2, architecture="test_efficientnet")
    with pytest.raises(lc.InputError, match="sync_batchnorm"):
        make_trainer(max_steps=1).fit(torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), data())


def structure(network):
    layers = {name: (type(m), getattr(m, "eps", None)) for name, m in network.named_modules()}
    trained = {n: p.requires_grad for n, p in network.named_parameters() if "AuxLogits" not in n}
    return layers, trained, getattr(network, "transform_input", None)


@pytest.mark.parametrize(
    ("name", "weights", "options"),
    [
        ("googlenet", "IMAGENET1K_V1", {}),
        ("inception_v3", "IMAGENET1K_V1", {}),
        ("fasterrcnn_resnet50_fpn", "COCO_V1", {}),
        ("fasterrcnn_resnet50_fpn_v2", "COCO_V1", {}),
        ("fasterrcnn_mobilenet_v3_large_fpn", "COCO_V1", {}),
        ("maskrcnn_resnet50_fpn", "COCO_V1", {"masks": True}),
        ("keypointrcnn_resnet50_fpn", "COCO_V1", {"num_keypoints": 17}),
    ],
)
def test_a_pretrained_network_is_built_as_torchvision_builds_it(
    monkeypatch, name, weights, options
):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
    kind = lc.Detector if "rcnn" in name else lc.ImageClassifier
    with torch.device("meta"):
        theirs = torchvision.models.get_model(name, weights=weights)
        ours = kind(num_classes=2, architecture=name, restored={"pretrained": weights}, **options)
        assert structure(ours.network) == structure(theirs)
        if name in ("googlenet", "fasterrcnn_resnet50_fpn"):
            ours.on_load_checkpoint({})  # an older one, whose network was built with no weights
            plain = {"weights_backbone": None} if "rcnn" in name else {"init_weights": False}
            assert structure(ours.network) == structure(torchvision.models.get_model(name, **plain))


@pytest.mark.hub
def test_real_weights_tell_flowers_apart_with_no_training(real_data):
    model = lc.ImageClassifier(num_classes=1000, architecture="timm/resnet18.a1_in1k").eval()
    datamodule = lc.MixUpDataModule(real_data / "flower_photos", val_fraction=0.4)
    datamodule.follow_model(model)
    images, labels = next(iter(datamodule.val_dataloader()))
    daisies = images[labels == datamodule.classes.index("daisy")]
    assert model(daisies).argmax(dim=1).mode().values == 985  # ImageNet's daisy


def test_every_parameter_of_googlenet_gets_a_gradient_as_ddp_needs():
    model = lc.ImageClassifier(num_classes=2, architecture="googlenet")
    model(torch.rand(2, 3, 32, 32)).sum().backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == []


def test_a_frozen_backbone_with_random_weights_is_refused():
    datamodule = lc.MixUpDataModule(train_dataset=ROWS)
    model = lc.ImageClassifier(**datamodule.data_info, width=4, freeze_backbone=True)
    with pytest.raises(lc.InputError, match="frozen backbone has random weights"):
        make_trainer(max_steps=1).fit(model, datamodule)
    assert model.global_step == 0
