"""Turns what earlier releases stored into today's formats, once, when it is loaded.

No other module knows an earlier format.
A DataModule's migrated state may have three keys that today's states lack:

- `options`: DataModule options that give the behaviour which that run had by default.
- `schema_without`: keys to leave out of the schema, where the state holds none.
- `schema_digests`: entries of `data_identity()` that show the schema to be the same, likewise.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError

State = dict[str, Any]

CHECKPOINT_FORMAT = 3
RECORD_FORMAT = 2  # of `run.json` and a sweep's `job.json`
RUN_KEY = "lightning_collate"  # what the command line adds to a checkpoint
# These give the splits, classes and samples that a run had up to checkpoint format 2 and record
# format 1.
EARLIER_DATA_OPTIONS = {
    "keep_together": "equal",
    "shared_inputs": "keep",
    "label_spelling": "exact",
    "split_column": False,
    "group_column": False,
    "data_checks": "warn",
    "adapt_data": False,
    "count_tags": True,
}


def migrate_checkpoint(checkpoint: State, beside: Callable[[], State | None]) -> State:
    """A whole checkpoint that the command line wrote.

    Args:
        checkpoint: As it was loaded. Its DataModule migrates the rest of its own state.
        beside: Reads the identity in the `run.json` beside it, if there is one.
    """
    run = dict(checkpoint[RUN_KEY])
    _require_known(run["format_version"])
    if run["format_version"] == CHECKPOINT_FORMAT:
        return checkpoint
    key, schema = datamodule_key(checkpoint), run.pop("schema", None)
    state = checkpoint[key] | ({"schema": schema} if schema else {})
    run |= {"identity": _identity_of_checkpoint(run, beside()), "typed": []}
    return checkpoint | {key: state, RUN_KEY: run | {"format_version": CHECKPOINT_FORMAT}}


def datamodule_key(checkpoint: State) -> str:
    """Lightning files a DataModule's state under the name of its class."""
    for key, value in checkpoint.items():
        if isinstance(value, dict) and {"format_version", "batch_size"} <= value.keys():
            return key
    raise InputError("the checkpoint lacks the state of its DataModule")


def migrate_state(state: State, task: str | None = None, run: State | None = None) -> State:
    """A DataModule's state.

    Args:
        state: As its `state_dict` gave it.
        task: The name of our class that the DataModule is or extends, if that is known.
        run: What the command line added to the same checkpoint, if it did.
    """
    _require_known(state["format_version"])
    if state["format_version"] < 3:
        state = _with_schema(state, run or {})
        if task == "MixUpDataModule":
            state = _with_image_options(state)
        if task == "Seq2SeqDataModule" and not _has_loss_counts(state):
            state["options"] = {"token_mean": False}
        state["options"] = EARLIER_DATA_OPTIONS | state.get("options", {})
    return state | {"format_version": CHECKPOINT_FORMAT}


def _require_known(version: int) -> None:
    if version > CHECKPOINT_FORMAT:
        raise InputError(
            f"the checkpoint has format {version}, and this release reads up to "
            f"{CHECKPOINT_FORMAT}: upgrade lightning_collate"
        )


def _with_schema(state: State, run: State) -> State:
    """Up to format 2 only the command line stored the schema, and not in the state."""
    state = dict(state)
    had_own_tokens = state.pop("own_special_tokens", False)
    if schema := state.get("schema") or run.get("schema"):
        return state | {"schema": schema}
    names = ("the list of classes", "the vocabulary", "the tokenizer, template or separator")
    digests = {name: value for name, value in state.get("data", {}).items() if name in names}
    state["schema_digests"] = digests
    # In format 1, seq2seq put our SOS and EOS in place of a pretrained tokenizer's own.
    if "the vocabulary" in digests and not had_own_tokens:
        state["schema_without"] = ["own_special_tokens"]
    return state


def _has_loss_counts(state: State) -> bool:
    """Up to format 2, seq2seq counted tokens by default only in shared rows."""
    plan = state.get("plan", {})
    return bool(plan.get("the loss counts") or plan.get("row_length") or not plan)


def weighs_samples(checkpoint: State) -> bool:
    """Up to format 2, our classifiers and detector let each batch count alike."""
    return checkpoint.get("weighs_samples", False)


def _with_image_options(state: State) -> State:
    """Without `image_rules`, the run began before reduced decoding and the centre crop.

    Its schema, if it has one, lacks a crop, and so squashes as that run did. A format 2 state with
    no schema keeps its `preprocessing`: the schema's entries for size, crop, mean and std.
    """
    state = dict(state)
    if schema := state.get("schema"):
        state["schema"] = {name: value for name, value in schema.items() if name != "image_rules"}
    if state.pop("image_rules", None):
        return state
    options = {"reduced_decoding": False}
    if "data" in state:
        state["data"] = state["data"] | options
    if not (schema or state.get("preprocessing")):
        options |= {"eval_crop": False}
    return state | {"options": options}


def migrate_loader_state(
    state: State, is_alone: bool, epochs: dict[str, int], ready: int, trained: int, has_ended: bool
) -> State:
    """Format 1 counted a batch once it was fetched, and each cycle of a short loader as an epoch.

    Args:
        state: A training loader's, as Lightning saved it.
        is_alone: The Trainer has no other training loader.
        epochs: The Trainer's epoch counters.
        ready: The batches of this epoch that it had fetched.
        trained: Those that it had trained on.
        has_ended: They were the epoch's last.
    """
    saved = state["position"]
    if "batch" in state or not saved["done"]:
        return state
    if has_ended:
        return state | {"position": {"epoch": epochs["started"], "done": []}}
    *earlier, (ranks, steps) = saved["done"]
    if is_alone:
        epoch, steps = saved["epoch"], steps - (ready - trained)
    else:  # This also holds once the first loader has restated the counters.
        epoch = epochs["started"] - 1 if trained else epochs["processed"]
        earlier, steps = [], trained
    done = [*earlier, [ranks, steps]] if steps else earlier
    return state | {"position": {"epoch": epoch, "done": done}}


def migrate_detector_keys(network: Any, tensors: State, prefix: str, *_: Any) -> None:
    """A hook for loading. In format 1, `box_head` was the first layer of a Sequential."""
    head = f"{prefix}roi_heads.box_head."
    for name in network.roi_heads.box_head.state_dict():
        if f"{head}0.{name}" in tensors and head + name not in tensors:
            tensors[head + name] = tensors.pop(f"{head}0.{name}")


def image_origin(checkpoint: State) -> State | None:
    """What an image model's checkpoint says of its weights. Format 1 had only its schema."""
    if restored := checkpoint.get("hyper_parameters", {}).get("restored"):
        return restored
    if schema := checkpoint.get(RUN_KEY, {}).get("schema"):
        return {"preprocessing": {key: schema.get(key) for key in ("size", "mean", "std")}}
    return None


# The records of runs and sweeps


def migrate_run_record(record: State) -> State:
    """The `run.json` beside a run's checkpoints."""
    if _record_format(record) == RECORD_FORMAT:
        return record
    result = record.get("result")
    identity = _identity_in(record, result or {})
    return {"format_version": RECORD_FORMAT, "identity": identity, "result": result}


def migrate_job_record(record: State) -> State:
    """The `job.json` of a sweep's job."""
    if _record_format(record) == RECORD_FORMAT:
        return record
    identity = _identity_in(record, record) if record["config"] else None
    kept = {key: value for key, value in record.items() if key not in ("config", "code", "data")}
    mode = record["mode"] if record["monitor"] else ""
    return kept | {"format_version": RECORD_FORMAT, "identity": identity, "mode": mode}


def sweep_start_file(folder: Path) -> Path:
    """Format 1 left the jobs of an earlier sweep in place, and wrote here when the next began."""
    return folder / ".sweep.start"


def _identity_of_checkpoint(run: State, beside: State | None) -> State:
    """Up to format 2 a checkpoint held part of its run's identity, and `run.json` the rest."""
    data = {"the training data": run["training_data"]} if run.get("training_data") else {}
    # The checkpoint has absolute paths, where an identity has those that were typed.
    unknown = [f"datamodule.{name}" for name in ("path", "val_path", "test_path")]
    if beside is None or not data.items() <= beside["data"].items():
        unknown += ["trainer", "callbacks"]
        groups = ((group, run["config"][group] or {}) for group in ("datamodule", "model"))
        defaults = _changed_defaults({f"{g}.{k}": v for g, own in groups for k, v in own.items()})
        return {"config": run["config"], "data": data, "unknown": unknown, "defaults": defaults}
    rest = {k: v for k, v in beside["config"].items() if k.partition(".")[0] not in run["config"]}
    return beside | {"config": rest | run["config"], "unknown": [*beside["unknown"], *unknown]}


def _record_format(record: State) -> int:
    version = record.get("format_version", 1)
    if version > RECORD_FORMAT:
        raise InputError("a later release has written this folder: upgrade lightning_collate")
    return version


def _identity_in(record: State, ranking: State) -> State:
    """Format 1 kept a hash of each value with a secret, which says nothing once that is renewed."""
    config = record["config"]
    hashed = [key for key, value in config.items() if re.fullmatch("#[0-9a-f]{16}", str(value))]
    chosen = {}
    if ranking.get("monitor"):
        chosen = {"checkpoint.monitor": ranking["monitor"], "checkpoint.mode": ranking["mode"]}
    return {
        "config": {key: value for key, value in config.items() if key not in hashed},
        "code": record.get("code") or {},
        "data": record.get("data") or {},
        "chosen": chosen,
        "unknown": hashed,
        "defaults": _changed_defaults(config),
    }


def _changed_defaults(config: State) -> State:
    """What the configs of format 1 had, or meant, where today's have null."""
    grouping = {"group": True} if config.get("datamodule.group") is True else {}
    answers = {"model.max_new_tokens": 128} if config.get("model.max_new_tokens") == 128 else {}
    return {f"datamodule.{k}": v for k, v in (EARLIER_DATA_OPTIONS | grouping).items()} | answers
