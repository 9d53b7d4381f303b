"""Pretrained image weights: those that torchvision and timm publish, and local files."""

import json
import logging
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn

from lightning_collate.errors import InputError, Setting, did_you_mean
from lightning_collate.extras import import_extra
from lightning_collate.migrations import image_origin

log = logging.getLogger(__name__)

SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".tar")
NAMES_IN_A_FOLDER = ("weights.pt", "model.safetensors", "pytorch_model.bin")
NESTED_UNDER = ("state_dict", "model", "model_state_dict")
WRAPPERS = ("module.", "_orig_mod.", "network.", "model.")  # DDP's, torch.compile's, Lightning's


class TorchvisionModel:
    library = "torchvision"
    tag = None

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def _weights(self) -> Any:
        return torchvision.models.get_model_weights(self.name).__members__

    def weights_named(self, weights: str) -> str:
        """The lasting name: a later torchvision may have another `DEFAULT`."""
        if weights not in self._weights:
            known = ", ".join(self._weights)
            raise InputError(
                f"{Setting('weights', of='model')} must be a file or one of {known}, not "
                f"{weights!r}"
            )
        return self._weights[weights].name

    def default_weights(self) -> str | None:
        return self.weights_named("DEFAULT")

    def weights_in(self, file: Path, stated: str | None) -> str | None:
        """Those `stated`, or those that are downloaded under this file's name."""
        if stated in self._weights:
            return stated
        return next(
            (w.name for w in self._weights.values() if w.url.endswith(f"/{file.name}")), None
        )

    def download(self, weights: str) -> Mapping[str, Tensor]:
        with _downloading(self.name):
            return torchvision.models.get_model(self.name, weights=weights).state_dict()

    def preprocessing(self, weights: str) -> dict[str, Any]:
        preset = self._weights[self.weights_named(weights)].transforms()
        return {
            "size": preset.crop_size * 2,
            "resize": preset.resize_size * 2,
            "keep_aspect": True,
            "interpolation": preset.interpolation.value,
            "mean": list(preset.mean),
            "std": list(preset.std),
        }

    def blueprint(self, weights: str | None, classes: int) -> tuple[str, str, dict[str, Any]]:
        """With the arguments that torchvision's builder sets when it is given these weights."""
        arguments: dict[str, Any] = {"num_classes": classes}
        if weights and self.name in ("googlenet", "inception_v3"):
            has_side_outputs = self.name == "inception_v3"
            arguments |= {"transform_input": True, "aux_logits": has_side_outputs}
            arguments |= {"init_weights": False}
        if weights and self.name.startswith("vit_"):
            arguments["image_size"] = self.preprocessing(weights)["size"][0]
        return self.library, self.name, arguments

    def fixed_size(self, weights: str | None) -> list[int] | None:
        if not self.name.startswith(("vit_", "maxvit_")):
            return None
        return self.preprocessing(weights)["size"] if weights else [224, 224]


class TimmModel:
    library = "timm"

    def __init__(self, name: str, tag: str | None) -> None:
        self.name, self.tag = (
            name,
            tag and self._lasting(name, tag, f"{Setting('architecture', of='model')}'s tag"),
        )

    def weights_named(self, weights: str) -> str:
        tag = self.tag if weights == "DEFAULT" and self.tag else weights
        tag = self._lasting(self.name, tag, f"{Setting('weights', of='model')}")
        if self.tag not in (None, tag):
            raise InputError(
                f"{Setting('weights', of='model')} is {tag}, but "
                f"{Setting('architecture', of='model')} names {self.tag}"
            )
        return tag

    def default_weights(self) -> str | None:
        return self._config(None).get("tag") if _timm().list_pretrained(f"{self.name}.*") else None

    def weights_in(self, file: Path, stated: str | None) -> str | None:
        return self.tag or (stated if _timm().list_pretrained(f"{self.name}.{stated}") else None)

    def download(self, weights: str) -> Mapping[str, Tensor]:
        with _downloading(self.tagged(weights)):
            return _timm().create_model(self.tagged(weights), pretrained=True).state_dict()

    def preprocessing(self, weights: str | None) -> dict[str, Any]:
        return timm_preprocessing(self._config(weights))

    def blueprint(self, weights: str | None, classes: int) -> tuple[str, str, dict[str, Any]]:
        return self.library, self.tagged(weights), {"num_classes": classes}

    def fixed_size(self, weights: str | None) -> list[int] | None:
        config = self._config(weights)
        return list(config["input_size"][1:]) if config["fixed_input_size"] else None

    def tagged(self, weights: str | None) -> str:
        return f"{self.name}.{self.weights_named(weights)}" if weights else self.name

    def _config(self, weights: str | None) -> dict[str, Any]:
        found = _timm().get_pretrained_cfg(self.tagged(weights)) or _timm().models.PretrainedCfg()
        return found.to_dict()

    @staticmethod
    def _lasting(name: str, tag: str, option: str) -> str:
        tags = [each.partition(".")[2] for each in _timm().list_pretrained(f"{name}.*")]
        if tag == "DEFAULT" and tags:
            return _timm().get_pretrained_cfg(name).tag
        if tag not in tags:
            known = ", ".join(["DEFAULT", *tags]) if tags else "none"
            raise InputError(f"{option} is {tag!r}; timm's weights for {name} are: {known}")
        return tag


def find_model(architecture: str, torchvisions: list[str], own: str) -> Any:
    """A name that both libraries have is torchvision's, unless it starts with `timm/`."""
    if architecture in torchvisions:
        return TorchvisionModel(architecture)
    given = str(architecture)
    name, _, tag = given.removeprefix("hf-hub:").removeprefix("hf_hub:").partition(".")
    says_timm, name = name.startswith("timm/") or bool(tag), name.removeprefix("timm/")
    timms = _timm().list_models() if says_timm or find_spec("timm") else []
    if name in timms:
        return TimmModel(name, tag or None)
    usual = next(each for each in torchvisions if "resnet50" in each)
    raise InputError(
        f"{Setting('architecture', of='model')} must be {own}, a torchvision model such as "
        f"{usual}, or with the timm extra one such as timm/resnet18.a1_in1k, not {architecture!r}"
        + did_you_mean(name, [*torchvisions, *(f"timm/{each}" for each in timms)])
    )


def timm_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    """As `timm.data.create_transform` evaluates, given a `pretrained_cfg`."""
    resolved = _timm().data.resolve_data_config(pretrained_cfg=dict(config))
    if resolved["crop_mode"] == "border" or resolved["crop_pct"] > 1:
        warnings.warn("timm pads images for these weights, where we crop them", stacklevel=2)
    size = list(resolved["input_size"][1:])
    return {
        "size": size,
        "resize": [math.floor(side / min(1, resolved["crop_pct"])) for side in size],
        "keep_aspect": resolved["crop_mode"] != "squash",
        "interpolation": resolved["interpolation"],
        "mean": list(resolved["mean"]),
        "std": list(resolved["std"]),
    }


def _timm() -> Any:
    return import_extra("timm", "timm", "a timm model")


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each HTTP client has errors of its own
        raise InputError(
            f"cannot download the weights of {name}: {' '.join(str(error).split())}. "
            f"{Setting('weights', of='model')} may name a local file"
        ) from error


class WeightFile(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    pretrained: str | None  # the published weights that these began as, if the file is ours
    preprocessing: dict[str, Any] | None  # if the file, or one beside it, says
    is_ours: bool  # a checkpoint or an export


def is_path(weights: str) -> bool:
    return weights.endswith(SUFFIXES) or "/" in weights or Path(weights).exists()


def read_weights(weights: str) -> WeightFile:
    path = Path(weights).expanduser()
    if path.is_dir():
        path = next((path / name for name in NAMES_IN_A_FOLDER if (path / name).is_file()), path)
    if not path.is_file():
        raise InputError(
            f"{Setting('weights', of='model')}: {weights} is not a local file, or a folder with "
            f"one of {', '.join(NAMES_IN_A_FOLDER)}; a timm model's name goes in "
            f"{Setting('architecture', of='model')}"
        )
    content = _load(path)
    nested = (content[key] for key in NESTED_UNDER if isinstance(content.get(key), Mapping))
    tensors = next(nested, content)
    if not tensors or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise InputError(f"{Setting('weights', of='model')}: {path} holds no state_dict")
    while wrapper := next((w for w in WRAPPERS if all(k.startswith(w) for k in tensors)), None):
        tensors = {key.removeprefix(wrapper): value for key, value in tensors.items()}
    origin = _origin(path, content)
    expected = {
        k: v for k, v in ((origin or {}).get("preprocessing") or {}).items() if v is not None
    }
    if origin is None and (config := _json_beside(path, "config.json").get("pretrained_cfg")):
        expected = timm_preprocessing(config)
    pretrained = origin and origin.get("pretrained")
    return WeightFile(path, tensors, pretrained, expected or None, origin is not None)


def warn_of_assumption(file: WeightFile, architecture: str) -> None:
    warnings.warn(
        f"{file.path} does not say how its images were prepared: where you set nothing else, "
        f"the size, mean and std of the default weights of {architecture} are assumed",
        stacklevel=2,
    )


def load_fitting(
    network: nn.Module, tensors: Mapping[str, Tensor], heads: tuple[str, ...], source: str
) -> None:
    """Copies in the tensors. All must fit, but those whose names start with one of `heads`."""
    own: Any = network.state_dict()
    shapes = {key: tensor.shape for key, tensor in own.items()}
    # torchvision's published DenseNets name their layers as in `norm.1`.
    old_name = r"(denselayer\d+\.(?:norm|conv))\.([12])"
    tensors = {re.sub(old_name, r"\1\2", key): tensor for key, tensor in tensors.items()}
    misfits = [
        key for key, tensor in tensors.items() if shapes.get(key, tensor.shape) != tensor.shape
    ]
    fitting = {key: tensor for key, tensor in tensors.items() if key not in misfits}
    if fitting.keys() <= shapes.keys():
        # MNASNet needs the layers' versions, which a state_dict carries. Other layers need to
        # see none in order to rename the keys of older files.
        own.clear()
        own.update(fitting)
        fitting = own
    try:
        missing, unexpected = network.load_state_dict(fitting, strict=False)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{Setting('weights', of='model')}: {source} does not fit the network: {error}"
        ) from error
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]
    kinds = {"have another shape": misfits, "are missing": missing, "are left over": unexpected}
    for fault, keys in kinds.items():
        if wrong := [key for key in keys if not key.startswith(heads)]:
            raise InputError(
                f"{Setting('weights', of='model')}: {source} is not of this "
                f"{Setting('architecture', of='model')}: {len(wrong)} tensor(s) {fault}, such as "
                f"{wrong[0]}"
            )
    new = [head.rstrip("._") for head in heads if any(key.startswith(head) for key in missing)]
    log.info("Model: starts from %s%s", source, f", with a new {', '.join(new)}" if new else "")


def _origin(path: Path, content: Any) -> Any:
    """What a checkpoint or an export of ours says of its weights."""
    if path.name == "weights.pt" and "pretrained" in (exported := _json_beside(path, "model.json")):
        return exported
    return image_origin(content)


def _load(path: Path) -> Any:
    is_safetensors = path.suffix == ".safetensors"
    safetensors = import_extra("safetensors.torch", "timm", str(path)) if is_safetensors else None
    try:
        if safetensors:
            return safetensors.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(
            f"{Setting('weights', of='model')}: {path} is damaged, or holds more than tensors and "
            "plain values: write it with torch.save(network.state_dict(), ...)"
        ) from error
    return content if isinstance(content, Mapping) else {}


def _json_beside(path: Path, name: str) -> dict[str, Any]:
    file = path.with_name(name)
    try:
        content = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
    except ValueError as error:
        raise InputError(
            f"{Setting('weights', of='model')}: {file} is not JSON: {error}"
        ) from error
    return content if isinstance(content, dict) else {}
