import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import toys  # noqa: F401
from PIL import Image
from processes import ROOT, cli
from tasks import QUICK, SMALL
from torchvision.ops import FrozenBatchNorm2d

import lightning_collate as lc

STORED = ROOT / "tests/stored/format1"
ELSEWHERE = """
import json, runpy, sys
sys.modules["lightning_collate"] = sys.modules["lightning"] = None  # importing them now fails
import onnxruntime, timm, torch, torchvision
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

torch.set_grad_enabled(False)
found = {}

described = json.load(open("classifier/model.json"))
steps = described["preprocessing"]
image = v2.Compose([
    v2.ToImage(),
    v2.Resize(steps["resize"][0], InterpolationMode(steps["interpolation"])),
    v2.CenterCrop(steps["size"]),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize(steps["mean"], steps["std"]),
])(Image.open("new.png"))[None]
network = timm.create_model("test_resnet", num_classes=len(described["classes"])).eval()
network.load_state_dict(torch.load("classifier/weights.pt"))
session = onnxruntime.InferenceSession("classifier/model.onnx")
onnx = torch.tensor(session.run(["logits"], {"images": image.numpy()})[0])
for name, logits in (("timm", network(image)), ("onnx", onnx)):
    found[name] = dict(zip(described["classes"], logits.softmax(1)[0].tolist()))

def detect(folder, network, file):
    [best] = network([v2.functional.to_image(Image.open(file)) / 255])
    name = json.load(open(f"{folder}/model.json"))["classes"][best["labels"][0]]
    found[folder] = [name, best["scores"][0].item(), best["boxes"][0].tolist()]

detect("small", runpy.run_path("small/network.py")["load_network"]("small"), sys.argv[1])
described = json.load(open("mobilenet/model.json"))
network = torchvision.models.get_model(described["architecture"], **described["arguments"])
network.load_state_dict(torch.load("mobilenet/weights.pt"))
detect("mobilenet", network.eval(), "new.png")
print(json.dumps(found))
"""


def export_classifier(folder):
    """Resumed with the pretrained weights gone, and exported with the data gone too."""
    rng = np.random.default_rng(0)
    for name in ["new", *(f"data/{c}/{n}" for c in ("bee", "cat", "étoile") for n in range(3))]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(48, 80, 3), dtype=np.uint8)).save(
            folder / f"{name}.png"
        )
    torch.save(timm.create_model("test_resnet").state_dict(), folder / "start.pt")
    model = ["model.architecture=timm/test_resnet.r160_in1k", f"model.weights={folder}/start.pt"]
    run = ["datamodule=mixup", f"datamodule.path={folder}/data", "trainer.max_epochs=2"]
    run += [*model, "model.lr=0.05", "logger=none", f"output_dir={folder}/run"]
    cli(*run, "trainer.max_steps=1").succeeded()
    (folder / "start.pt").unlink()
    cli(*run, "ckpt_path=last").succeeded()
    shutil.rmtree(folder / "data")
    checkpoint = folder / "run/checkpoints/last.ckpt"
    cli("mode=export", f"ckpt_path={checkpoint}", f"output_dir={folder}/classifier").succeeded()
    [ours] = lc.predict(checkpoint, [folder / "new.png"], accelerator="cpu", probabilities=True)
    return ours["probabilities"]


def export_torchvision_detector(folder):
    torch.manual_seed(0)
    name, restored = "fasterrcnn_mobilenet_v3_large_320_fpn", {"pretrained": "COCO_V1"}
    model = lc.Detector(num_classes=2, architecture=name, min_size=[32, 48], restored=restored)
    for norm in (m for m in model.modules() if isinstance(m, FrozenBatchNorm2d)):
        norm.eps = 0.0  # as in the ResNet detectors, which are too slow for a test
        norm.running_var.fill_(1e-5), norm.weight.fill_(6e-3)
    image = torch.from_numpy(np.array(Image.open(folder / "new.png"))).permute(2, 0, 1)
    rows = [(image, {"boxes": [[1, 1, 9, 9]], "labels": [1]})]
    model.export(folder / "mobilenet", lc.DetectionDataModule(train_dataset=rows))
    [found] = model.eval()([image / 255])
    return {"label": "1", "score": found["scores"][0].item(), "box": found["boxes"][0].tolist()}


def test_each_export_gives_our_predictions_in_a_process_without_us(tmp_path):
    probabilities = export_classifier(tmp_path)
    checkpoint, image = STORED / "detection.ckpt", STORED / "boxes/0.png"
    cli("mode=export", f"ckpt_path={checkpoint}", f"output_dir={tmp_path}/small").succeeded()
    boxes = {"small": lc.predict(checkpoint, [image], accelerator="cpu")[0][0]}
    boxes["mobilenet"] = export_torchvision_detector(tmp_path)

    command = [sys.executable, "-c", ELSEWHERE, image]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["timm"] == pytest.approx(probabilities, abs=1e-4) == found["onnx"]
    for name, ours in boxes.items():
        label, score, box = found[name]
        assert (label, score) == (ours["label"], pytest.approx(ours["score"], abs=1e-4))
        assert box == pytest.approx(ours["box"], abs=0.02)

    again = lc.ImageClassifier(
        num_classes=3, architecture="test_resnet", weights=tmp_path / "classifier"
    )
    assert again.image_preprocessing["size"] == [160, 160]


def test_a_first_release_classifier_says_what_to_export_without_its_data():
    stored = torch.load(STORED / "mixup.ckpt")["lightning_collate"]["schema"]
    datamodule = lc.MixUpDataModule("gone.npz")
    datamodule.use_schema(stored)
    steps = datamodule.image_preprocessing
    assert (steps["resize"], steps["keep_aspect"]) == (stored["size"], False)
    assert steps["mean"] == stored["mean"] and datamodule.classes == stored["classes"]


def test_a_detectors_export_says_that_its_images_were_shrunk(tmp_path):
    datamodule = lc.DetectionDataModule(STORED / "boxes", store_size=20)
    lc.Detector(**datamodule.data_info).export(tmp_path, datamodule)
    assert json.loads((tmp_path / "model.json").read_text())["preprocessing"]["store_size"] == 20


def test_a_model_without_the_hook_is_refused_by_name(tmp_path):
    outcome = cli("mode=export", f"ckpt_path={STORED}/rnn.ckpt", f"output_dir={tmp_path}")
    assert outcome.codes == [1] and "RNNClassifier has none" in outcome.output


@pytest.mark.parametrize("architecture", ["small_cnn", "squeezenet1_1"])
def test_each_kind_of_network_is_written_as_onnx(tmp_path, architecture):
    """A timm model is exported above. The export itself compares the file's logits."""
    datamodule = lc.MixUpDataModule(image_size=32)
    model = lc.ImageClassifier(**datamodule.data_info, architecture=architecture)
    assert model.export(tmp_path, datamodule)[-1].stat().st_size > 1000


def test_a_stored_network_with_published_weights_starts_no_download(tmp_path, monkeypatch):
    own = "+model.factory={_target_:torchvision.models.squeezenet1_1}"
    cli(*SMALL["rnn"], *QUICK, "model._target_=toys.WithFactory", own, f"output_dir={tmp_path}")
    checkpoint = torch.load(tmp_path / "checkpoints/best.ckpt")
    checkpoint["lightning_collate"]["config"]["model"]["factory"]["weights"] = "DEFAULT"
    torch.save(checkpoint, tmp_path / "a.ckpt")
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", pytest.fail)
    assert len(lc.predict(tmp_path / "a.ckpt", ["a"], accelerator="cpu")) == 1
