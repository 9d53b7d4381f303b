"""Reads weights from a local file, and copies pretrained tensors into a network."""

import json
import logging
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_collate.errors import InputError
from lightning_collate.extras import import_extra
from lightning_collate.models.published import timm_preprocessing

log = logging.getLogger(__name__)

SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".tar")
NAMES_IN_A_FOLDER = ("weights.pt", "model.safetensors", "pytorch_model.bin")
NESTED_UNDER = ("state_dict", "model", "model_state_dict")
WRAPPERS = ("module.", "_orig_mod.", "network.", "model.")  # DDP's, torch.compile's, Lightning's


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
            f"model.weights: {weights} is not a local file, or a folder with one of "
            f"{', '.join(NAMES_IN_A_FOLDER)}; a timm model's name goes in model.architecture"
        )
    content = _load(path)
    nested = (content[key] for key in NESTED_UNDER if isinstance(content.get(key), Mapping))
    tensors = next(nested, content)
    if not tensors or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise InputError(f"model.weights: {path} holds no state_dict")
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
        raise InputError(f"model.weights: {source} does not fit the network: {error}") from error
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]
    kinds = {"have another shape": misfits, "are missing": missing, "are left over": unexpected}
    for fault, keys in kinds.items():
        if wrong := [key for key in keys if not key.startswith(heads)]:
            raise InputError(
                f"model.weights: {source} is not of this model.architecture: {len(wrong)} "
                f"tensor(s) {fault}, such as {wrong[0]}"
            )
    new = [head.rstrip("._") for head in heads if any(key.startswith(head) for key in missing)]
    log.info("Model: starts from %s%s", source, f", with a new {', '.join(new)}" if new else "")


def _origin(path: Path, content: Any) -> Any:
    """What a checkpoint or an export of ours says of its weights."""
    if path.name == "weights.pt" and "pretrained" in (exported := _json_beside(path, "model.json")):
        return exported
    if restored := content.get("hyper_parameters", {}).get("restored"):
        return restored
    if schema := content.get("lightning_collate", {}).get("schema"):  # of the first release
        return {"preprocessing": {key: schema.get(key) for key in ("size", "mean", "std")}}
    return None


def _load(path: Path) -> Any:
    is_safetensors = path.suffix == ".safetensors"
    safetensors = import_extra("safetensors.torch", "timm", str(path)) if is_safetensors else None
    try:
        if safetensors:
            return safetensors.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(
            f"model.weights: {path} is damaged, or holds more than tensors and plain values: "
            "write it with torch.save(network.state_dict(), ...)"
        ) from error
    return content if isinstance(content, Mapping) else {}


def _json_beside(path: Path, name: str) -> dict[str, Any]:
    file = path.with_name(name)
    try:
        content = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"model.weights: {file} is not JSON: {error}") from error
    return content if isinstance(content, dict) else {}
