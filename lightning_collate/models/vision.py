"""What the image models share: a pretrained start, a slower backbone, and the export."""

import copy
import inspect
import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_collate.errors import InputError, Setting
from lightning_collate.extras import import_extra
from lightning_collate.models import networks
from lightning_collate.models.base import ReferenceModel

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class Blueprint(NamedTuple):
    """The arguments of `networks.build_network`."""

    library: str
    architecture: str
    arguments: dict[str, Any]


class VisionModel(ReferenceModel):
    """Pretrained weights also decide how a network is built, and which images it expects.

    A checkpoint keeps both as the option `restored`, with which no weights are read again.
    """

    network: Any
    blueprint: Blueprint
    pretrained: str | None = None  # the name of the weights that the network is built for
    image_preprocessing: dict[str, Any] | None = None
    backbone_lr: float | None = None
    _random_start: Tensor | None = None

    def backbone_parameters(self) -> list[nn.Parameter]:
        raise NotImplementedError

    def build_for(self, pretrained: str | None) -> None:
        """Make `network` what these weights need, without loading them."""
        raise NotImplementedError

    def set_up_backbone(self, freeze_backbone: bool, backbone_lr: float | None) -> None:
        if not isinstance(freeze_backbone, bool):
            raise InputError(
                f"{Setting('freeze_backbone', of='model')} must be true or false, not "
                f"{freeze_backbone!r}"
            )
        if backbone_lr is not None and not (
            isinstance(backbone_lr, int | float) and backbone_lr > 0
        ):
            raise InputError(
                f"{Setting('backbone_lr', of='model')} must be a number above 0, not "
                f"{backbone_lr!r}; {Setting('freeze_backbone', True, of='model')} stops the "
                "backbone from training"
            )
        if freeze_backbone and backbone_lr is not None:
            raise InputError(
                f"a frozen backbone has no rate: unset {Setting('backbone_lr', of='model')}"
            )
        self.freeze_backbone, self.backbone_lr = freeze_backbone, backbone_lr

    def finish_network(self, keep_statistics: bool = False) -> None:
        """Freezes it. A frozen BatchNorm keeps its statistics; with `keep_statistics`, all do."""
        for parameter in self.backbone_parameters() if self.freeze_backbone else ():
            parameter.requires_grad_(False)
        layers = self.network.named_modules()
        norms = ((name, layer) for name, layer in layers if isinstance(layer, BATCH_NORMS))
        self._norms_that_activate = [name for name, norm in norms if hasattr(norm, "act")]
        if hook := vars(self).pop("_statistics_hook", None):
            hook.remove()
        if keep_statistics or self.freeze_backbone:
            keep = _keep_all_statistics if keep_statistics else _keep_frozen_statistics
            self._statistics_hook = self.network.register_forward_pre_hook(keep)

    def on_fit_start(self) -> None:
        layers = dict(self.network.named_modules())
        for name in self._norms_that_activate:
            if type(layers.get(name)) is nn.SyncBatchNorm:
                raise InputError(
                    f"sync_batchnorm drops the activation inside timm's layer {name}: unset it"
                )

    def remember_random_start(self) -> None:
        """For a network without pretrained weights. The user may yet load some."""
        self._random_start = self._frozen_values() if self.freeze_backbone else None

    def on_train_start(self) -> None:
        start = self._random_start
        if start is None or self.trainer.ckpt_path:
            return
        if torch.allclose(start, self._frozen_values(), rtol=0.01, atol=1e-4):
            raise InputError(
                f"the frozen backbone has random weights: set {Setting('weights', of='model')}, "
                f"or {Setting('freeze_backbone', False, of='model')}"
            )

    def _frozen_values(self) -> Tensor:
        frozen = next(each for each in self.network.parameters() if not each.requires_grad)
        return frozen.detach().flatten()[:64].float().cpu().clone()

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups = super().parameter_groups()
        if self.backbone_lr is None:
            return groups
        slow = set(self.backbone_parameters())
        return [
            group | {"params": [p for p in group["params"] if (p in slow) == is_slow], "lr": lr}
            for is_slow, lr in ((False, self.lr), (True, self.backbone_lr))
            for group in groups
        ]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        options = checkpoint.setdefault("hyper_parameters", {})
        options["restored"] = self._origin()
        if isinstance(options.get("weights"), Path):  # it would stop the file loading safely
            options["weights"] = str(options["weights"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        restored = checkpoint.get("hyper_parameters", {}).get("restored") or {}
        self.image_preprocessing = restored.get("preprocessing")
        self.hparams["restored"] = None  # or a new model of these options would stay random
        if restored.get("pretrained") != self.pretrained:
            with torch.random.fork_rng(devices=[]):  # the new layers' draws are overwritten
                self.build_for(restored.get("pretrained"))

    def write_export(
        self, folder: Path, blueprint: Blueprint, facts: Mapping[str, Any]
    ) -> list[Path]:
        """Writes `weights.pt`, `model.json` and `network.py`."""
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            plain = networks.build_network(*blueprint)
        try:
            plain.load_state_dict(self.plain_tensors(plain))
        except RuntimeError as error:
            raise InputError(
                f"{type(self).__name__}.network is no longer a plain {blueprint.architecture}, so "
                f"it needs an export() of its own: {' '.join(str(error).split()[:40])}"
            ) from error
        folder.mkdir(parents=True, exist_ok=True)
        files = [folder / name for name in ("weights.pt", "model.json", "network.py")]
        source = inspect.getsource(networks)
        if files[2].exists() and "def load_network(" not in files[2].read_text(errors="replace"):
            raise InputError(f"{files[2]} is not from an export: choose another folder")
        torch.save(plain.state_dict(), files[0])
        described = blueprint._asdict() | {"pretrained": self.pretrained} | dict(facts)
        files[1].write_text(json.dumps(described, indent=2) + "\n", encoding="utf-8")
        files[2].write_text(source, encoding="utf-8")
        return files

    def plain_tensors(self, plain: nn.Module) -> dict[str, Tensor]:
        """The state with which `plain`, built with no weights, computes what `network` does."""
        return self.network.state_dict()

    def _origin(self) -> dict[str, Any]:
        return {"pretrained": self.pretrained, "preprocessing": self.image_preprocessing}


def refuse_weights(architecture: str, weights: str) -> None:
    raise InputError(
        f"{Setting('weights', weights, of='model')} is no file, and {architecture} has no "
        f"published weights: set {Setting('architecture', of='model')} to a torchvision or timm "
        "model"
    )


# Hooks, since `train()` is called by users' loops but not by Lightning.
def _keep_all_statistics(network: nn.Module, inputs: Any) -> None:
    for module in network.modules():
        if isinstance(module, BATCH_NORMS):
            module.training = False


def _keep_frozen_statistics(network: nn.Module, inputs: Any) -> None:
    for module in network.modules():
        if isinstance(module, BATCH_NORMS):
            module.training &= any(p.requires_grad for p in module.parameters())


def write_onnx(model: nn.Module, shape: tuple[int, ...], path: Path) -> None:
    """The file takes `images`, any number of this `shape`, and gives `logits`."""
    needed_by = f"weights.pt is written, but {path.name}"
    *_, runtime = (import_extra(name, "onnx", needed_by) for name in ("onnxscript", "onnxruntime"))
    model = copy.deepcopy(model).cpu().float().eval()
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                (images[:2],),
                path,
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                external_data=False,
                verbose=False,
            )
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        [logits] = session.run(None, {"images": images.numpy()})
        with torch.no_grad():
            expected = model(images)
        tolerance = 1e-3 * max(1, float(expected.abs().max()))
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=tolerance)
    except Exception as error:  # the exporter and the runtime each have many kinds
        path.unlink(missing_ok=True)
        reason = " ".join(str(error.__cause__ or error).split()[:60])
        raise InputError(f"{needed_by} could not be: {reason}") from error
    finally:
        exporter.setLevel(level)
