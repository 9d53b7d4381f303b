"""Whether two runs are the same run: one `Identity`, one comparison, one list of what may change.

A sweep reads this module before any job starts, so torch is imported only where data is at hand.
"""

import ast
import copy
import functools
import json
import logging
import os
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict

from lightning_collate.app.config import Config
from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.errors import InputError, Setting
from lightning_collate.files import HIDDEN, file_digest, hide_secrets

log = logging.getLogger(__name__)

Digests = dict[str, Any]  # a part of the code or the data, as a message names it -> its digest


class Use(IntEnum):
    """What an earlier run is wanted for. Each use allows all that those above it allow."""

    SAME_JOB = 0  # Its result stands for a job of a sweep.
    CONTINUE = 1  # It trains on.
    EVALUATE = 2  # Its weights are tested, predict or are exported.


# The keys that may change, from which use on. The longest match decides.
MAY_CHANGE: dict[Use | None, tuple[str, ...]] = {
    Use.SAME_JOB: (
        "allow_changes",
        "checkpoint.every_minutes",
        "checkpoint.every_n_steps",
        "datamodule.cache_dir",
        "datamodule.multiprocessing_context",
        "datamodule.num_workers",
        "datamodule.pin_memory",
        "draw",
        "logger",
        "output_dir",
        "resume",
        "sweep",
        "trainer.enable_model_summary",
        "trainer.enable_progress_bar",
        "trainer.log_every_n_steps",
        "trainer.logger",
        "trust_checkpoint",
    ),
    Use.CONTINUE: (
        "",  # any other key; `ExactCheckpoint` itself refuses another monitor or mode
        "datamodule.data_checks",
        "datamodule.id_column",
        "model.attn_implementation",
        "model.gradient_checkpointing",
        "trainer.accelerator",
        "trainer.benchmark",
        "trainer.callbacks",
        "trainer.check_val_every_n_epoch",
        "trainer.default_root_dir",
        "trainer.detect_anomaly",
        "trainer.deterministic",
        "trainer.devices",
        "trainer.limit_test_batches",
        "trainer.limit_train_batches",
        "trainer.max_epochs",
        "trainer.max_steps",
        "trainer.max_time",
        "trainer.min_epochs",
        "trainer.min_steps",
        "trainer.num_nodes",
        "trainer.num_sanity_val_steps",
        "trainer.profiler",
        "trainer.strategy",
        "trainer.val_check_interval",
    ),
    Use.EVALUATE: (
        "callbacks.ema",
        "datamodule",
        "model.backbone_lr",
        "model.beam_size",
        "model.decay_epochs",
        "model.dropout",
        "model.dtype",
        "model.lr",
        "model.max_new_tokens",
        "model.min_size",
        "model.warmup_steps",
        "model.weight_decay",
        "model.weights",
        "seed",
        "trainer",
    ),
    None: ("model",),
}
# These say where the data lies, and may change if its digests show that it is the same.
DATA_LOCATIONS = tuple(
    f"datamodule.{name}" for name in ("path", "val_path", "test_path", "member", "checksum")
)
# The checkpoint's optimiser has these, so even `allow_changes` could not change them.
KEPT_BY_THE_OPTIMISER = tuple(
    f"model.{name}" for name in ("lr", "weight_decay", "backbone_lr", "freeze_backbone")
)
# Upgrading these is no change of the user's code.
LIBRARIES = (
    "albumentations",
    "datasets",
    "lightning",
    "lightning_collate",
    "peft",
    "timm",
    "torch",
    "torchmetrics",
    "torchvision",
    "transformers",
)
LARGEST_HASHED_BYTES = 256 * 2**20
TRAINING_DATA, FILE_AT, SHARDS_OF = "the training data", "the file at ", "the shards of "


@dataclass(frozen=True)
class Identity:
    """What decides the meaning of a run's weights and scores. It holds no secret.

    Attributes:
        config: The resolved config, by dotted key.
        code: Digests of the user's modules, and of the files that the model's options name.
        data: Digests of the data.
        chosen: The values of the keys that the config leaves to the model, such as the monitor.
        unknown: Keys of the config, with all beneath them, that an earlier release did not record.
        defaults: What an earlier release's configs had where ours have null. Its runs keep that.

    Of `code` and `data`, only the parts that both runs have are compared.
    """

    config: dict[str, Any]
    code: Digests = field(default_factory=dict)
    data: Digests = field(default_factory=dict)
    chosen: dict[str, Any] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)


class Change(NamedTuple):
    name: str  # by which `allow_changes` knows it: "code", "data" or a key
    text: str
    restore: Setting | None = None


def identity_of(composed: DictConfig) -> Identity:
    """The config of the job that `HydraConfig` describes. Where its folder lies does not count."""
    config = copy.deepcopy(composed)
    with open_dict(config):
        config.pop("hydra", None)
        config.output_dir = "<output_dir>"
        if config.ckpt_path == "last":
            config.ckpt_path = None
    folder = HydraConfig.get().runtime.output_dir
    text = json.dumps(flat(OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))
    return Identity(json.loads(text.replace(json.dumps(folder)[1:-1], "<folder>")))


def keep_defaults(config: Any, defaults: dict[str, Any]) -> None:
    """Gives a nested config an earlier run's `defaults`, where it leaves those keys at null."""
    for key, value in defaults.items():
        group, name = key.split(".")
        if name in (config[group] or ()) and config[group][name] is None:
            config[group][name] = value


def flat(config: Any) -> dict[str, Any]:
    """A config as `Identity` holds it.

    >>> flat({"model": {"sizes": [8, 4], "api_key": "abc"}, "resume": True})
    {'model.sizes.0': 8, 'model.sizes.1': 4, 'model.api_key': '***'}
    """

    def entries(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list) and value:
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from entries(item, f"{key}.{name}" if key else str(name))
        elif not _may_change(key, Use.SAME_JOB):
            yield key, value if value == value else "nan"  # NaN must equal itself here.

    return json.loads(json.dumps(dict(entries(hide_secrets(config), "")), default=str))


def changes(then: Identity, now: Identity, use: Use, allowed: Collection[str] = ()) -> list[Change]:
    """What has changed that may not change for this use, and that `allowed` does not name."""
    parts = then.data
    if use == Use.EVALUATE:  # An option that only says how samples are decoded may change then.
        parts = {
            part: each for part, each in parts.items() if f"datamodule.{part}" not in then.config
        }
    found = _changed_parts("data", parts, now.data)
    # Until the data has been read, a new location is given the benefit of the doubt.
    is_same_data = not found and (not now.data or _shows_content(now.data))
    for key in _changed_keys(then, now):
        change = _change_of(key, then.config, now.config)
        if use > Use.SAME_JOB and _is_under(key, DATA_LOCATIONS):
            if not is_same_data:
                found.append(change._replace(name="data"))
        elif not _may_change(key, use):
            found.append(change)
        elif use == Use.EVALUATE and key.startswith("datamodule.") and not is_same_data and found:
            found.append(change._replace(name="data"))  # It may be why the data differs.
    if use < Use.EVALUATE:
        found += _changed_parts("code", then.code, now.code)
    return [
        each for each in found if each.name not in allowed or each.name in KEPT_BY_THE_OPTIMISER
    ]


def require_same(
    then: Identity, now: Identity, use: Use, allowed: Collection[str], action: str, way_on: str
) -> None:
    """Refuses the `action`, as in "resume", if there is a change that `allowed` does not name."""
    refused = changes(then, now, use, allowed)
    if not refused:
        return
    named = "; ".join(change.text for change in refused[:5])
    settings = " ".join(str(change.restore) for change in refused if change.restore)
    restore = f"Restore that (`{settings}`)" if settings else "Restore that"
    message = f"cannot {action}: {named}. {restore}, or {way_on}"
    names = list(dict.fromkeys([*allowed, *(change.name for change in refused)]))
    if all(_may_be_harmless(change.name, use) for change in refused):
        allowing = Setting("allow_changes", names, of="")
        message += f". If the scores keep their meaning, set `{allowing}`"
    raise InputError(message)


def _changed_keys(then: Identity, now: Identity) -> Iterator[str]:
    for key in then.config | now.config:
        if _is_under(key, [*then.unknown, *now.unknown]):
            continue
        if key not in then.config:
            # An upgrade may have brought the key.
            is_as_then = key in then.defaults and now.config[key] in (None, then.defaults[key])
            if not (is_as_then or _is_our_default(key, now.config)):
                yield key
        elif key not in now.config:
            yield key
        else:
            # To state what the model had chosen is no change.
            before = then.config[key] if then.config[key] is not None else then.chosen.get(key)
            value = now.config[key] if now.config[key] is not None else then.defaults.get(key)
            before = then.defaults.get(key) if before is None else before
            if not any(_is_equal(value, each) for each in (then.config[key], before)):
                yield key


def _changed_parts(name: str, then: Digests, now: Digests) -> list[Change]:
    changed = [part for part in then if now.get(part, then[part]) != then[part]]
    return [Change(name, f"{part} changed") for part in changed]


def _change_of(key: str, then: dict[str, Any], now: dict[str, Any]) -> Change:
    def shown(values: dict[str, Any]) -> str:
        # An unset key takes its constructor's default, which need not be null.
        return json.dumps(values[key], ensure_ascii=False) if key in values else "unset"

    can_be_typed = key in then and key in now and " " not in key and HIDDEN not in shown(then)
    restore = Setting(key, then[key], of="") if can_be_typed else None
    return Change(key, f"{key} was {shown(then)} and is now {shown(now)}", restore)


def _is_equal(one: Any, other: Any) -> bool:
    # To the Trainer's limits and intervals, 1 is one batch and 1.0 is all of them.
    return one == other and (one != 1 or type(one) is type(other))


def _is_under(key: str, parents: Collection[str]) -> bool:
    return any(not parent or f"{key}.".startswith(f"{parent}.") for parent in parents)


def _may_change(key: str, use: Use) -> bool:
    matches = [
        (len(parent), first_use)
        for first_use, parents in MAY_CHANGE.items()
        for parent in parents
        if _is_under(key, [parent])
    ]
    first_use = max(matches, key=lambda match: match[0])[1]
    return first_use is not None and first_use <= use


def _may_be_harmless(name: str, use: Use) -> bool:
    """Whether to offer `allow_changes`: only the user knows what their own code and keys do."""
    if name == "data":
        return use == Use.EVALUATE
    is_ours = any(name in defaults for defaults in _our_configs())
    return name.startswith("trainer.") or not (is_ours or " " in name)


def _is_our_default(key: str, config: dict[str, Any]) -> bool:
    """Whether the value comes from one of our config files, which `config` has all keys of."""
    for defaults in _our_configs():
        is_chosen = all(any(_is_under(own, [wanted]) for own in config) for wanted in defaults)
        if key in defaults and is_chosen and _is_equal(config[key], defaults[key]):
            return True
    return False


@functools.cache
def _our_configs() -> list[dict[str, Any]]:
    configs = []
    for pattern in ("train.yaml", "trainer/*.yaml", "datamodule/*.yaml", "model/*.yaml"):
        for file in CONFIG_FOLDER.glob(pattern):
            values: Any = OmegaConf.to_container(OmegaConf.load(file))
            own = {key: value for key, value in values.items() if key not in ("defaults", "hydra")}
            configs.append(flat(own if file.parent == CONFIG_FOLDER else {file.parent.name: own}))
    return configs


def code_digests(config: dict[str, Any], digest_of: Callable[[str], str] = file_digest) -> Digests:
    """Of the user's modules behind each `_target_` of a flat config, and the model's files."""
    modules: dict[str, str] = {}
    digests: Digests = {}
    for key, value in config.items():
        if key.endswith("._target_"):
            for name in _defining_modules(value):
                _add_with_imports(name, modules)
        elif key.startswith("model.") and _is_hashable_file(value):
            digests[f"{FILE_AT}{key}"] = digest_of(value)
    return {f"the code of {name}": digest for name, digest in modules.items()} | digests


def _defining_modules(target: str) -> list[str]:
    try:
        found = get_object(target)
    except ImportError:  # It may be installed on the cluster's nodes only.
        return []
    definitions = found.__mro__ if isinstance(found, type) else [found]
    return [getattr(each, "__module__", "") for each in definitions]


def _add_with_imports(name: str, modules: dict[str, str]) -> None:
    """Imports are followed within the module's own package, and to any that is not installed."""
    package, file = name.partition(".")[0], _source_of(name)
    if name in modules or not file or package in LIBRARIES or package in sys.stdlib_module_names:
        return
    modules[name], imports = _read_module(name, file)
    installed = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    for other in imports:
        source = _source_of(other) or ""
        is_installed = source.startswith(installed) or "site-packages" in source
        if other.partition(".")[0] == package or not is_installed:
            _add_with_imports(other, modules)


def _source_of(name: str) -> str | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return file if _is_hashable_file(file) and str(file).endswith(".py") else None


@functools.cache  # A process goes on with the code that it imported, whatever is edited later.
def _read_module(name: str, file: str) -> tuple[str, list[str]]:
    """Its digest, and the names of the modules that it may import."""
    imports = []
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (sys.modules[name].__package__ or not node.level):
            relative = "." * node.level + (node.module or "")
            module = resolve_name(relative, sys.modules[name].__package__)
            imports += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return file_digest(file), imports


def data_digests(datamodule: Any, options: Config) -> Digests:
    """Of the splits that a DataModule, which was built from `options`, has set up."""
    from lightning_collate.datamodules.splits import StreamSplit

    splits, prepared = datamodule.splits, datamodule.prepared_data
    digests: Digests = {}
    for name, value in options.items():
        # A Dataset that loads its samples has no fingerprint, but its files may be at hand. And
        # `mode=test` reads a task's `test_path` alone, so its other digests do not compare.
        if (not prepared or name == "test_path") and _is_hashable_file(value):
            digests[f"{FILE_AT}datamodule.{name}"] = file_digest(value)
    if "train" in splits:
        digests |= datamodule.data_identity()
        if prepared:
            digests["the validation or test data"] = prepared.held_out_digest
    elif prepared:
        return digests
    for name, split in splits.items():
        if isinstance(split, StreamSplit):
            digests[f"{SHARDS_OF}the {name} split"] = split.identity()
        elif prepared and name in prepared.splits:
            digests[f"the size of the {name} split"] = len(prepared.rows(name))
        elif split.kind != "predict":
            digests[f"the {name} split"] = split.identity()
    return json.loads(json.dumps(digests, default=str))


def data_digests_without_trainer(datamodule: Any, options: Config) -> Digests:
    """Empty, with a warning, if the data needs a Trainer or lies on another machine."""
    try:
        datamodule.prepare_data()
        datamodule.setup("fit")
        return data_digests(datamodule, options)
    except Exception as error:  # A user's DataModule can raise anything.
        log.warning("Warning: cannot check that the finished jobs' data is unchanged: %s", error)
        return {}


def _shows_content(data: Digests) -> bool:
    """Of a Dataset that loads its own samples, only the length may be known."""
    has_fingerprint = not str(data.get(TRAINING_DATA)).endswith("None")
    return has_fingerprint or any(part.startswith((FILE_AT, SHARDS_OF)) for part in data)


def _is_hashable_file(value: Any) -> bool:
    is_file = isinstance(value, str) and os.path.isfile(value)
    return is_file and os.path.getsize(value) <= LARGEST_HASHED_BYTES
