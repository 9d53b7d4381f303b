"""What a checkpoint holds so as to be enough by itself, and how a run is rebuilt from it."""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

import lightning_collate
from lightning_collate.app.building import Config, build_datamodule, build_model, takes_option
from lightning_collate.migrations import CHECKPOINT_FORMAT
from lightning_collate.datamodules.base import require_known_format
from lightning_collate.errors import InputError
from lightning_collate.models.base import ReferenceModel
from lightning_collate.readers.files.fetch import needs_download
from lightning_collate.storage.cache import default_cache_dir
from lightning_collate.training.checkpoint_files import Location, intact, located

KEY = "lightning_collate"
PATH_OPTIONS = ("path", "val_path", "test_path")


class StoreRun(Callback):
    """Adds the config and what was fitted to the data to each checkpoint, as primitives."""

    def __init__(self, config: Config, datamodule: Any) -> None:
        stored = copy.deepcopy({key: config[key] for key in ("datamodule", "model", "seed")})
        for option in PATH_OPTIONS:
            location = stored["datamodule"].get(option)
            if location is not None:
                stored["datamodule"][option] = _absolute(location)
        self.datamodule, schema = datamodule, datamodule.data_schema
        self.stored = {
            "format_version": CHECKPOINT_FORMAT,
            "config": stored,
            "data_info": getattr(datamodule, "data_info", {}),
            "schema": schema,
            "training_data": schema and datamodule.data_identity()["the training data"],
        }

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The schema may have followed the model, or a checkpoint, since the run was set up.
        checkpoint[KEY] = self.stored | {"schema": self.datamodule.data_schema}
        # Objects there would stop the file loading safely, and the stored config rebuilds them.
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in checkpoint:
                checkpoint[key] = {k: v for k, v in checkpoint[key].items() if _is_plain(v)}


def read_checkpoint(path: str | Location | None) -> dict[str, Any]:
    if path is None:
        raise InputError("set ckpt_path= to a checkpoint, such as runs/a/checkpoints/best.ckpt")
    if not located(path).is_file():
        raise InputError(f"ckpt_path: {path} is not a file")
    with intact(located(path)) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise nearly anything
            raise InputError(
                f"ckpt_path: {path} is damaged, or holds more than tensors and plain values"
            ) from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError(f"ckpt_path: {path} was not written by lightning-collate or train.py")
    try:  # through JSON: a loaded mapping could carry attributes that fool the checks below
        checkpoint[KEY] = json.loads(json.dumps(checkpoint[KEY]))
    except (TypeError, ValueError) as error:
        raise InputError(f"ckpt_path: the config in {path} is not plain values") from error
    require_known_format(checkpoint[KEY]["format_version"])
    return checkpoint


def changes_in(config: Config) -> dict[str, Config]:
    """The datamodule and model options that were typed on the command line."""
    changes: dict[str, Config] = {"datamodule": {}, "model": {}}
    for group, key, *_ in (f"{path}.".split(".") for path in config["overridden"]):
        if group in changes and key in config[group]:
            changes[group][key] = config[group][key]
    return changes


def rebuild(
    checkpoint: dict[str, Any], changes: dict[str, Config], config: Config
) -> tuple[Any, Any]:
    """The DataModule, still to be given its schema, and the trained model."""
    stored = checkpoint[KEY]["config"]
    for group, base in (("datamodule", LightningDataModule), ("model", LightningModule)):
        if not config["trust_checkpoint"]:
            _require_harmless(stored[group], base, (config.get(group) or {}).get("_target_"))
    # Where files are written is for this machine's user to say.
    stored["datamodule"].pop("cache_dir", None)
    datamodule = build_datamodule(stored["datamodule"] | changes.get("datamodule", {}))
    if hasattr(datamodule, "use_schema") and not checkpoint[KEY]["schema"]:
        raise InputError("the checkpoint lacks the vocabulary and classes of its data")
    data_info = checkpoint[KEY]["data_info"]
    model_options = stored["model"] | changes.get("model", {})
    data_info.pop("restored", None)
    if takes_option(model_options, "restored"):
        data_info |= _restored(checkpoint)
    elif issubclass(_imported(model_options["_target_"]) or object, ReferenceModel):
        for options in (model_options, data_info):
            options.pop("weights", None)  # no download: the checkpoint has them all
    model = build_model(model_options, data_info)
    load_weights(model, checkpoint)
    return datamodule, model


def model_to_train(config: Config, datamodule: Any, checkpoint: dict[str, Any] | None) -> Any:
    """A run that continues from `checkpoint` does not read its pretrained weights again."""
    options, offered = config.get("model"), getattr(datamodule, "data_info", {})
    then = checkpoint[KEY]["config"]["model"] if checkpoint else {}
    if checkpoint and options and options.get("architecture") == then.get("architecture"):
        offered = offered | _restored(checkpoint)
    return build_model(options, offered)


def forbid_stored_downloads(stored: Config, typed: Config) -> None:
    """What only the checkpoint names is read if it is here already, and never fetched."""
    options = stored | typed
    cache_dir = Path(typed.get("cache_dir") or default_cache_dir()).expanduser()
    for option in ("test_path",) if options.get("test_path") else PATH_OPTIONS:
        location = options.get(option)
        if option not in typed and any(needs_download(n, cache_dir) for n in _texts_in(location)):
            raise InputError(
                f"the checkpoint names {location}: to fetch it, set datamodule.{option}="
            )
    arguments = options.get("torchvision_arguments") or {}
    if "root" in arguments and not ("torchvision_arguments" in typed or options.get("test_path")):
        raise _untrusted(f"torchvision.datasets with root={arguments['root']}")
    if options.get("torchvision_dataset") and "torchvision_dataset" not in typed:
        typed["torchvision_arguments"] = arguments | {"download": False}


def load_weights(model: LightningModule, checkpoint: dict[str, Any]) -> None:
    if isinstance(model, ReferenceModel):  # the checkpoint may say how the network is built
        model.on_load_checkpoint(checkpoint)
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        first = " ".join(str(error).split()[:40])
        raise InputError(f"the checkpoint is of another model or other data: {first}") from error


def _restored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {"restored": checkpoint.get("hyper_parameters", {}).get("restored") or {}}


def _texts_in(location: Any) -> list[str]:
    items = list(location.values()) if isinstance(location, dict) else location
    return (
        [t for item in items for t in _texts_in(item)] if isinstance(items, list) else [str(items)]
    )


def _absolute(location: Any) -> Any:
    if isinstance(location, dict) and isinstance(sources := location.get("sources"), dict):
        return location | {"sources": {name: _absolute(path) for name, path in sources.items()}}
    if isinstance(location, list):
        return list(map(_absolute, location))
    is_local = isinstance(location, str) and "://" not in location
    return str(Path(location).expanduser().absolute()) if is_local else location


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (str, int, float, bool, type(None), torch.Tensor)


def _require_harmless(options: Config, base: type, chosen: str | None) -> None:
    """A class is harmless if it is imported already, or the user has `chosen` it too."""
    found = _imported(options.get("_target_"))
    is_ours_or_users = found is not None and not found.__module__.startswith("lightning.")
    is_chosen = chosen is not None and chosen == options.get("_target_")
    if not (is_chosen or is_ours_or_users and issubclass(found, base)):  # type: ignore[arg-type]
        raise _untrusted(options.get("_target_"))
    for value in options.values():
        _require_only_torchvision(value, within_target=False)


def _require_only_torchvision(value: Any, within_target: bool) -> None:
    if isinstance(value, dict):
        if "_target_" in value and not _is_torchvision(value["_target_"]):
            raise _untrusted(value["_target_"])
        for item in value.values():
            _require_only_torchvision(item, within_target or "_target_" in value)
    elif isinstance(value, list | tuple):
        for item in value:
            _require_only_torchvision(item, within_target)
    elif within_target and isinstance(value, str) and "${" in value:  # Hydra would resolve it
        raise _untrusted(value)


def _is_torchvision(target: Any) -> bool:
    import torchvision.transforms.v2

    module, _, name = str(target).rpartition(".")
    if module == "torchvision.models":
        return name in torchvision.models.list_models(torchvision.models)
    found = _imported(target)
    return found is not None and found.__module__.startswith("torchvision.transforms.")


def _imported(target: Any) -> type | None:
    """The class of that name, if finding it imports nothing but this package."""
    module, _, name = str(target).rpartition(".")
    if module == "lightning_collate":
        found = getattr(lightning_collate, name, None)
    else:
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


def _untrusted(target: Any) -> InputError:
    return InputError(
        f"the checkpoint asks to call {target!r}, which is not an imported DataModule or model, "
        "or torchvision's; if you trust it, set trust_checkpoint=true"
    )
