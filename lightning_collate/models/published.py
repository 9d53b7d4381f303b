"""The classifiers and weights that torchvision and timm publish, and the images they expect."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torchvision
from torch import Tensor

from lightning_collate.errors import InputError, did_you_mean
from lightning_collate.extras import import_extra


class TorchvisionModel:
    library = "torchvision"
    tag = None

    def __init__(self, name: str) -> None:
        self.name = name
        self._weights: Any = torchvision.models.get_model_weights(name).__members__

    def weights_named(self, weights: str) -> str:
        """The lasting name: a later torchvision may have another `DEFAULT`."""
        if weights not in self._weights:
            known = ", ".join(self._weights)
            raise InputError(f"model.weights must be a file or one of {known}, not {weights!r}")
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
        self.name, self.tag = name, tag and self._lasting(name, tag, "model.architecture's tag")

    def weights_named(self, weights: str) -> str:
        tag = self.tag if weights == "DEFAULT" and self.tag else weights
        tag = self._lasting(self.name, tag, "model.weights")
        if self.tag not in (None, tag):
            raise InputError(f"model.weights is {tag}, but model.architecture names {self.tag}")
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
        f"model.architecture must be {own}, a torchvision model such as {usual}, or with "
        f"the timm extra one such as timm/resnet18.a1_in1k, not {architecture!r}"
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
            "model.weights may name a local file"
        ) from error
