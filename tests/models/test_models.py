import pytest
import torch
import torchvision
from toys import make_trainer

import lightning_collate as lc


@pytest.mark.parametrize("cell", ["rnn", "GRU", "lstm"])
@pytest.mark.parametrize("options", [{"layers": 2}, {"bidirectional": False}])
def test_a_sequence_gets_the_same_logits_alone_or_packed(cell, options):
    model = lc.RNNClassifier(num_classes=3, feature_size=2, cell=cell, **options).eval()
    samples = [(torch.randn(n, 2), 0) for n in (2, 5, 3)]
    alone = torch.cat([model(lc.pad_and_pack([sample])[0]) for sample in samples])
    torch.testing.assert_close(model(lc.pad_and_pack(samples)[0]), alone)


@pytest.mark.filterwarnings("error:.*infer the `batch_size`")
def test_epoch_losses_weigh_samples_not_batches():
    samples = [(torch.randn(n, 2), n % 2) for n in (2, 5, 3, 9)]
    datamodule = lc.RNNDataModule(train_dataset=samples, val_dataset=samples, batch_size=3)
    model = lc.RNNClassifier(**datamodule.data_info, dropout=0, lr=1e-30)
    packed, labels = lc.pad_and_pack(samples)
    expected = torch.nn.functional.cross_entropy(model(packed), labels).item()
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model, datamodule)
    for name in ("train/loss", "val/loss"):
        assert trainer.callback_metrics[name].item() == pytest.approx(expected)


def test_a_torchvision_classifier_takes_grey_images_and_pretrained_weights(monkeypatch):
    published = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published
    )
    model = lc.ImageClassifier(num_classes=5, architecture="resnet18", weights="DEFAULT")
    assert model(torch.rand(2, 1, 28, 28)).shape == (2, 5)
    assert torch.equal(model.network.conv1.weight, published["conv1.weight"])


@pytest.mark.parametrize("architecture", ["small", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_a_batch_with_no_objects_has_a_finite_loss(architecture):
    samples = [(torch.rand(3, 64, 80), {"boxes": [], "labels": []})] * 2
    model = lc.Detector(num_classes=3, architecture=architecture, min_size=64)
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, lc.DetectionDataModule(train_dataset=samples))
    assert trainer.callback_metrics["train/loss"].isfinite()


@pytest.mark.parametrize(
    ("flag", "found", "expected"),
    [
        (None, [], 0.5),
        ("difficult", [], 1),
        ("difficult", [[20, 20, 60, 60]], 1),
        ("difficult", [[22, 22, 28, 28]], 0.5),  # inside a difficult box is not a match
        ("iscrowd", [[22, 22, 28, 28], [40, 40, 50, 50]], 1),  # inside a crowd is ignored
    ],
)
def test_crowds_and_difficult_objects_count_as_coco_and_voc_say(flag, found, expected):
    class Fixed(lc.Detector):
        def forward(self, images):
            boxes = torch.tensor([*found, [0, 0, 10, 10]]).float()
            scores = torch.linspace(0.9, 0.5, len(boxes))
            return [{"boxes": boxes, "labels": torch.ones(len(boxes)).long(), "scores": scores}]

    target = {"boxes": [[0, 0, 10, 10], [20, 20, 60, 60]], "labels": [1, 1]}
    target |= {flag: torch.tensor([0, 1])} if flag else {}
    datamodule = lc.DetectionDataModule(val_dataset=[(torch.zeros(3, 64, 64), target)])
    [scores] = make_trainer().validate(Fixed(num_classes=2), datamodule, verbose=False)
    assert scores["val/map_50"] == pytest.approx(expected, abs=0.01)
