"""Turns what earlier releases stored into today's formats, once, when it is loaded.

Each function takes plain values and returns new ones. No other module knows an earlier format.
A DataModule's migrated state may have three keys that today's states lack:

- `options`: DataModule options that give the behaviour which that run had by default.
- `schema_without`: keys to leave out of the schema, where the state holds none.
- `schema_digests`: entries of `data_identity()` that show the schema to be the same, likewise.
"""

from typing import Any

from lightning_collate.errors import InputError

State = dict[str, Any]

CHECKPOINT_FORMAT = 3
RUN_KEY = "lightning_collate"  # what the command line adds to a checkpoint


def migrate_checkpoint(checkpoint: State) -> State:
    """A whole checkpoint that the command line wrote."""
    run = dict(checkpoint[RUN_KEY])
    _require_known(run["format_version"])
    key = datamodule_key(checkpoint)
    state = migrate_state(checkpoint[key], run=run)
    run.pop("schema", None)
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
    if run.get("schema"):
        return state | {"schema": run["schema"]}
    names = ("the list of classes", "the vocabulary", "the tokenizer, template or separator")
    digests = {name: value for name, value in state.get("data", {}).items() if name in names}
    state["schema_digests"] = digests
    # In format 1, seq2seq put our SOS and EOS in place of a pretrained tokenizer's own.
    if "the vocabulary" in digests and not had_own_tokens:
        state["schema_without"] = ["own_special_tokens"]
    return state
