"""Checks, before the first step, that a model suits our batches and keeps their samples apart."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_collate.datamodules.lm.collators import in_shared_rows
from lightning_collate.datamodules.lm.tokenizer import has_vocabulary
from lightning_collate.errors import InputError, Setting
from lightning_collate.extras import import_transformers

PROBE_LENGTH = 4


def causal_models(model: nn.Module) -> list[Any]:
    """The outermost transformers models in `model`, but for those that cannot generate."""
    found: list[Any] = []
    for module in _pretrained_models(model):
        if not any(module is inner for outer in found for inner in outer.modules()):
            found.append(module)
    return [module for module in found if module.can_generate()] or found


def require_own_tokenizer(network: Any, tokenizer: Any, is_trained: bool) -> None:
    """A pretrained model trains without complaint on another tokenizer's ids, and learns junk."""
    name, own = network.name_or_path, None
    with suppress(Exception):  # it may have no tokenizer files here
        own = name and import_transformers().AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    if own and has_vocabulary(own):
        if not own.get_vocab().items() <= tokenizer.get_vocab().items():
            raise InputError(f"the model {name} has another tokenizer: set tokenizer={name}")
    elif name and is_trained:
        warnings.warn(
            f"the model {name} gets the ids of a tokenizer that was trained on this data. If it "
            f"is pretrained, set tokenizer={name}",
            stacklevel=2,
        )
    embedded = getattr(network.config.get_text_config(), "vocab_size", len(tokenizer))
    if embedded < len(tokenizer):
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, and the model {embedded}")


def require_room(network: Any, longest: int, has: str = "has") -> None:
    context = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if context and 0 < context < longest:
        raise InputError(
            f"a sample {has} {longest} tokens, and the model takes {context}: set max_length="
            f"{context} to split it"
        )


def require_no_leak(network: nn.Module, vocab_size: int) -> None:
    """Change one sample of a tiny row, and see whether the output for its row mate changes."""
    name = type(network).__name__
    try:
        across, within, noise = _probe(network, vocab_size)
    except Exception as error:  # a user's forward may take anything, and raise anything
        return _warn_unchecked(f"{name}(**batch) failed on a tiny row ({error!r:.200})")
    if across > noise:
        raise InputError(
            f"{name} lets the samples of a shared row see each other: changing one moved the "
            f"next one's output by {across:.2g}. Use a model that restarts attention where "
            f"position_ids restart, or set {Setting('row_length', None)} to pad instead"
        )
    if not within > noise:
        _warn_unchecked(f"{name}'s output does not yet depend on earlier tokens")
    return None


class CallWatch:
    """Refuses a step that hands `batch` to a transformers model in a way that leaks."""

    def __init__(self, model: nn.Module, batch: dict[str, Any]) -> None:
        rows, width = batch["input_ids"].shape
        self._shapes = {(rows, width), (rows, width - 1)}  # a step may shift the ids itself
        self._hooks = [
            module.register_forward_pre_hook(self._check, with_kwargs=True)
            for module in _pretrained_models(model)
        ]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @torch.compiler.disable
    def _check(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        inputs = given.get("input_ids")
        inputs = given.get("inputs_embeds") if inputs is None else inputs
        if inputs is None or tuple(inputs.shape[:2]) not in self._shapes:
            return
        self.stop()
        mask, caches = given.get("attention_mask"), given.get("use_cache")
        if mask is not None and getattr(mask, "ndim", 4) == 4:
            return  # such a mask is used as it is, and can keep samples apart
        faults = {
            "without position_ids": given.get("position_ids") is None,
            "with an attention_mask": mask is not None,
            "without use_cache=False": (
                getattr(module.config, "use_cache", False) if caches is None else caches
            ),
        }
        if found := [fault for fault, is_so in faults.items() if is_so]:
            raise InputError(
                f"{type(module).__name__} was called {' and '.join(found)}, so the samples of a "
                "shared row would see each other. Call it as model(**batch), or set "
                f"{Setting('row_length', None)} to pad instead"
            )


def _probe(network: nn.Module, vocab_size: int) -> tuple[float, float, float]:
    """How far a sample's output moves with its row mate, with its own start, and by rounding."""
    one, other, mate = (
        np.random.default_rng(0).permutation(vocab_size)[-3 * PROBE_LENGTH :].reshape(3, -1)
    )
    changed = np.append(other[:1], mate[1:])
    # Several rows, as in a real batch: some attention kernels keep samples apart only in one.
    samples = [{"input_ids": ids, "labels": ids} for ids in (one, mate, other, mate, one, changed)]
    batch = in_shared_rows(samples, 2 * PROBE_LENGTH, 0)
    del batch["labels"]
    parameters = inspect.signature(network.forward).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        batch = {key: value for key, value in batch.items() if key in parameters}
    with _evaluating(network), torch.no_grad():
        output = network(**move_data_to_device(batch, next(network.parameters()).device))
    output = output if isinstance(output, Tensor) else output[0]
    if output.ndim != 3 or output.shape[:2] != (3, 2 * PROBE_LENGTH):
        raise ValueError(f"it gave the shape {tuple(output.shape)}, not one vector a token")
    precision = max(1e-5, 2 * torch.finfo(output.dtype).eps)
    mates = output[:, PROBE_LENGTH:].float()
    across, within = mates[0] - mates[1], mates[0, 1:] - mates[2, 1:]
    return (
        float(across.abs().max()),
        float(within.abs().max()),
        precision * float(mates.abs().max()),
    )


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _pretrained_models(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if isinstance(m, import_transformers().PreTrainedModel)]


def _warn_unchecked(reason: str) -> None:
    warnings.warn(
        f"could not check that the model keeps the samples of a row apart: {reason}. It must "
        f"restart attention where position_ids restart; else set {Setting('row_length', None)} to "
        "pad instead",
        stacklevel=3,
    )
