"""What a checkpoint holds so as to be enough by itself, and how a run is rebuilt from it."""

from __future__ import annotations

import copy
import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

import lightning_collate
from lightning_collate.app.building import build_datamodule, build_model, takes_option, typed_in
from lightning_collate.app.config import Config
from lightning_collate.app.file_formats import write_json
from lightning_collate.app.identity import Digests, Identity, Use, flat, require_same
from lightning_collate.app.loggers import runs_of
from lightning_collate.app.run_folder import RunFolder
from lightning_collate.datamodules.base import take_options
from lightning_collate.datamodules.subclassing import our_class
from lightning_collate.datamodules.task import restore_for_evaluation
from lightning_collate.errors import InputError
from lightning_collate.files import HIDDEN, AnyPath, as_path, hide_secrets
from lightning_collate.migrations import (
    CHECKPOINT_FORMAT,
    RECORD_FORMAT,
    RUN_KEY,
    datamodule_key,
    migrate_checkpoint,
    migrate_run_record,
    migrate_state,
)
from lightning_collate.models.base import ReferenceModel
from lightning_collate.readers.files.fetch import needs_download
from lightning_collate.storage.cache import default_cache_dir
from lightning_collate.training.checkpoint_files import intact

log = logging.getLogger(__name__)

RUN_RECORD = "run.json"
PATH_OPTIONS = ("path", "val_path", "test_path")


class StoreRun(Callback):
    """Adds the config and the run's identity to each checkpoint, as plain values.

    Attributes:
        identity: Complete once the data is set up.
    """

    def __init__(self, config: Config, datamodule: Any, identity: Identity) -> None:
        stored = copy.deepcopy({key: config[key] for key in ("datamodule", "model", "seed")})
        for option in PATH_OPTIONS:
            location = stored["datamodule"].get(option)
            if location is not None:
                stored["datamodule"][option] = _absolute(location)
        self.identity, self._config = identity, config
        self._stored = {
            "format_version": CHECKPOINT_FORMAT,
            "config": hide_secrets(stored),
            "typed": typed_in(config),
            "data_info": getattr(datamodule, "data_info", {}),
        }

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        runs = runs_of(trainer.loggers, self._config) if trainer.is_global_zero else {}
        checkpoint[RUN_KEY] = self._stored | {"identity": asdict(self.identity), "loggers": runs}
        # Objects there would stop the file loading safely, and the stored config rebuilds them.
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in checkpoint:
                plain = {k: v for k, v in checkpoint[key].items() if _is_plain(v)}
                checkpoint[key] = hide_secrets(plain)


def read_record(folder: AnyPath) -> dict[str, Any] | None:
    """The `identity` of the run whose checkpoints lie here and, once it has ended, its `result`."""
    file = folder / RUN_RECORD
    try:
        return migrate_run_record(json.loads(file.read_text()))
    except (FileNotFoundError, PermissionError):
        return None
    except (json.JSONDecodeError, KeyError) as error:
        raise InputError(f"{file} is damaged: delete it to go on") from error


def write_record(folder: AnyPath, identity: Identity, result: dict[str, Any] | None) -> None:
    record = {"format_version": RECORD_FORMAT, "identity": asdict(identity), "result": result}
    write_json(folder / RUN_RECORD, record)


def read_checkpoint(name: str | AnyPath | None) -> dict[str, Any]:
    """In today's format."""
    if name is None:
        raise InputError("set ckpt_path= to a checkpoint, such as runs/a/checkpoints/best.ckpt")
    path, name = as_path(name), hide_secrets(str(name))
    if not path.is_file():
        raise InputError(f"ckpt_path: {name} is not a file")
    with intact(path) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise nearly anything
            raise InputError(
                f"ckpt_path: {name} is damaged, or holds more than tensors and plain values"
            ) from error
    if not isinstance(checkpoint, dict) or RUN_KEY not in checkpoint:
        raise InputError(f"ckpt_path: {name} was not written by lightning-collate or train.py")
    try:  # through JSON: a loaded mapping could carry attributes that fool the checks below
        checkpoint[RUN_KEY] = json.loads(json.dumps(checkpoint[RUN_KEY]))
    except (TypeError, ValueError) as error:
        raise InputError(f"ckpt_path: the config in {name} is not plain values") from error
    return migrate_checkpoint(checkpoint, lambda: (read_record(path.parent) or {}).get("identity"))


def identity_in(checkpoint: dict[str, Any]) -> Identity:
    stored = checkpoint[RUN_KEY]["identity"]
    return Identity(**stored | {"config": flat(stored["config"])})


def schema_in(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    return checkpoint[datamodule_key(checkpoint)].get("schema")


def changes_in(config: Config) -> dict[str, Config]:
    """The datamodule and model options that were typed on the command line."""
    return {
        group: {name: config[group][name] for name in typed_in(config, group)}
        for group in ("datamodule", "model")
    }


def require_same_to_evaluate(
    checkpoint: dict[str, Any], changes: dict[str, Config], config: Config, data: Digests
) -> None:
    """Refuses typed `changes`, or `data`, that would change what the weights or a score mean."""
    then = identity_in(checkpoint)
    replaced = [f"{group}.{name}." for group in changes for name in changes[group]]
    kept = {key: v for key, v in then.config.items() if not f"{key}.".startswith((*replaced,))}
    now = Identity(
        kept | flat({group: changes[group] for group in changes if changes[group]}), data=data
    )
    way_on = "set datamodule.test_path= to test on a whole file" if data else "train a new model"
    allowed = config.get("allow_changes", ())
    require_same(then, now, Use.EVALUATE, allowed, "use this checkpoint", way_on)


def rebuild(
    checkpoint: dict[str, Any], changes: dict[str, Config], config: Config
) -> tuple[Any, Any]:
    """The DataModule, which has its schema and has read nothing, and the trained model."""
    run = checkpoint[RUN_KEY]
    stored = {group: _without_secrets(run["config"][group]) for group in ("datamodule", "model")}
    for group, base in (("datamodule", LightningDataModule), ("model", LightningModule)):
        if not config["trust_checkpoint"]:
            _require_harmless(stored[group], base, (config.get(group) or {}).get("_target_"))
    require_same_to_evaluate(checkpoint, changes, config, {})
    # Where files are written is for this machine's user to say.
    stored["datamodule"].pop("cache_dir", None)
    typed = changes.get("datamodule", {})
    datamodule = build_datamodule(stored["datamodule"] | typed, [*run["typed"], *typed])
    state = migrate_state(
        checkpoint[datamodule_key(checkpoint)], our_class(type(datamodule)).__name__
    )
    take_options(datamodule, state.get("options", {}))
    if hasattr(datamodule, "use_schema"):
        if not schema_in(checkpoint):
            raise InputError("the checkpoint lacks the vocabulary and classes of its data")
        restore_for_evaluation(datamodule, state["schema"])
    data_info = run["data_info"]
    model_options = _without_downloads(stored["model"]) | changes.get("model", {})
    data_info.pop("restored", None)
    # Such a name can make transformers fetch a kernel and run it.
    if "attn_implementation" not in changes.get("model", {}) and not config["trust_checkpoint"]:
        model_options.pop("attn_implementation", None)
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
    offered = getattr(datamodule, "data_info", {})
    return build_model(config.get("model"), offered | (_restored(checkpoint) if checkpoint else {}))


def export(config: Config) -> None:
    """`mode=export`: a checkpoint's model, as files that load without this package."""
    datamodule, model = rebuild(read_checkpoint(config["ckpt_path"]), changes_in(config), config)
    if not callable(getattr(model, "export", None)):
        raise InputError(
            f"mode=export needs a model with an export(folder, datamodule) method, and "
            f"{type(model).__name__} has none"
        )
    with RunFolder(config).writing(replaces=["model.onnx"]) as folder:
        model.export(folder, datamodule)
        names = ", ".join(sorted(file.name for file in folder.iterdir()))
    log.info("Wrote %s to %s", names or "nothing", config["output_dir"])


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
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
    except RuntimeError as error:
        first = " ".join(str(error).split()[:40])
        raise InputError(f"the checkpoint is of another model or other data: {first}") from error


def _without_secrets(options: Config) -> Config:
    """A secret was not stored, so its option is left to the user or to its default."""
    return {name: value for name, value in options.items() if value != HIDDEN}


def _without_downloads(value: Any) -> Any:
    """A torchvision model in a config is built as for its weights, which the checkpoint has."""
    if isinstance(value, list):
        return list(map(_without_downloads, value))
    if not isinstance(value, dict):
        return value
    options = {key: _without_downloads(item) for key, item in value.items()}
    module, _, name = str(options.get("_target_")).rpartition(".")
    if module != "torchvision.models":
        return options
    weights, is_pretrained = options.pop("weights", None), options.pop("pretrained", False)
    if not (weights or is_pretrained):
        return options
    from lightning_collate.models.pretrained import TorchvisionModel

    *_, arguments = TorchvisionModel(name).blueprint(weights or "IMAGENET1K_V1", classes=1000)
    return arguments | options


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
