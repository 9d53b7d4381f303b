"""Checks, before the first step, that a model suits our batches and keeps their samples apart."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_collate.datamodules.lm.collators import in_shared_rows
from lightning_collate.datamodules.lm.tokenizer import has_vocabulary
from lightning_collate.errors import InputError, Setting
from lightning_collate.extras import import_transformers
from lightning_collate.training.probing import evaluating

PROBE_LENGTH = 4
LEAK = 0.01  # of what a sample's own first token moves its output by. Less is rounding.


class Doubt(NamedTuple):
    """Why a model is not proved to keep the samples of a row apart."""

    reason: str
    is_leak: bool = False


def causal_models(model: nn.Module) -> list[Any]:
    """The outermost transformers or peft models in `model`, but for those that cannot generate."""
    found: list[Any] = []
    for module in model.modules():
        is_model = isinstance(module, import_transformers().PreTrainedModel) or hasattr(
            type(module), "peft_config"
        )
        if is_model and not any(module is inner for outer in found for inner in outer.modules()):
            found.append(module)
    return [module for module in found if module.can_generate()] or found


def require_own_tokenizer(
    network: Any, tokenizer: Any, is_trained: bool, on_fault: Callable[[str], None]
) -> None:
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
        on_fault(
            f"the model {name} gets the ids of a tokenizer that was trained on this data: set "
            f"{Setting('tokenizer')} to its own"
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


def doubt_about_rows(model: nn.Module, vocab_size: int) -> Doubt | None:
    """`None` if it is proved: changing one sample of a tiny row leaves its row mate as it was."""
    for network in causal_models(model) or [model]:
        name = type(network).__name__
        try:
            across, within = _probe(network, vocab_size)
        except Exception as error:  # a user's forward may take anything, and raise anything
            return Doubt(f"{name} fails on a tiny shared row ({error!r:.200})")
        if across > LEAK * within:
            return Doubt(f"{name} lets the samples of a shared row see each other", is_leak=True)
        if not within > 0:
            return Doubt(f"{name}'s output does not yet depend on earlier tokens")
    return None


class CallWatch:
    """Refuses a step that does not call its model on `batch` as that was probed."""

    def __init__(self, model: nn.Module, batch: dict[str, Any]) -> None:
        rows, width = batch["input_ids"].shape
        self._shapes = {(rows, width), (rows, width - 1)}  # a step may shift the ids itself
        self._batch: _WatchedBatch | None = None
        self._hooks = [
            module.register_forward_pre_hook(self._check, with_kwargs=True)
            for module in _pretrained_models(model)
        ]
        self._is_own_module = not self._hooks
        if self._is_own_module:
            embeddings = (each for each in model.modules() if isinstance(each, nn.Embedding))
            self._hooks = [each.register_forward_hook(self._await_backward) for each in embeddings]

    def watched(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch to give the step."""
        if not (self._is_own_module and self._hooks):
            return batch
        self._batch = _WatchedBatch(batch)
        return self._batch

    @torch.compiler.disable
    def _await_backward(self, module: Any, args: Any, output: Tensor) -> None:
        if output.requires_grad:
            self.stop()
            output.register_hook(self._require_boundaries)

    def _require_boundaries(self, gradient: Tensor) -> None:
        if self._batch is not None and not self._batch.is_told_apart:
            raise InputError(
                "the step never reads the batch's position_ids, so the samples of a shared row "
                f"would see each other. Pass them on, or set {Setting('row_length', None)} to pad"
            )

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


class _WatchedBatch(dict[str, Any]):
    is_told_apart = False  # Something that says where the samples end has been read.

    def __getitem__(self, key: str) -> Any:
        self.is_told_apart |= key == "position_ids" or key.startswith("cu_seq_lens")
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:  # With this, `**batch` reads through `__getitem__`.
        return super().__iter__()

    get, pop, items, values = Mapping.get, MutableMapping.pop, Mapping.items, Mapping.values  # type: ignore[assignment]


def _probe(network: nn.Module, vocab_size: int) -> tuple[float, float]:
    """How far a sample's output moves with its row mate, and with its own first token."""
    one, other, mate = (
        np.random.default_rng(0).permutation(vocab_size)[-3 * PROBE_LENGTH :].reshape(3, -1)
    )
    parameters = inspect.signature(network.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def output_of(first: np.ndarray, second: np.ndarray) -> Tensor:
        # Several rows, as in a real batch: some attention kernels keep samples apart only in one.
        samples = [{"input_ids": ids, "labels": ids} for ids in (first, second) * 2]
        batch = in_shared_rows(samples, 2 * PROBE_LENGTH, 0)
        del batch["labels"]
        batch = {key: value for key, value in batch.items() if takes_any or key in parameters}
        output = network(**move_data_to_device(batch, next(network.parameters()).device))
        output = output if isinstance(output, Tensor) else output[0]
        if output.ndim != 3 or output.shape[:2] != (2, 2 * PROBE_LENGTH):
            raise ValueError(f"it gave the shape {tuple(output.shape)}, not one vector a token")
        return output[:, PROBE_LENGTH + 1 :].float()

    # Calls of one shape round alike, so a model that keeps samples apart gives equal numbers.
    with evaluating(network):
        plain, across = output_of(one, mate), output_of(other, mate)
        within = output_of(one, np.append(other[:1], mate[1:]))
    return float((across - plain).abs().max()), float((within - plain).abs().max())


def _pretrained_models(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if isinstance(m, import_transformers().PreTrainedModel)]
