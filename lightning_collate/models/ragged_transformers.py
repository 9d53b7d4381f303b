"""Gives a transformers causal model `ragged_attention`, and runs it on real tokens alone."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_collate.core.arrays import on_host, to_device
from lightning_collate.core.attention import ragged_attention
from lightning_collate.core.kernels import row_positions
from lightning_collate.extras import import_transformers
from lightning_collate.training.probing import evaluating

NAME = "lightning_collate_ragged"
IGNORED = -100
# A model with any of these in its config, or in a call of its attention, needs more than we do.
CONFIG_NEEDS = ("sliding_window", "attention_chunk_size", "attn_logit_softcapping", "alibi")
CALL_NEEDS = ("sliding_window", "softcap", "s_aux", "position_bias", "head_mask")


def use_ragged_attention(model: nn.Module) -> bool:
    """Lets the samples of shared rows cost what each would alone, in a transformers causal model.

    Padded batches and generation go on through SDPA. The change is tried on a tiny batch first.

    Args:
        model: A transformers model, or a module that holds one. Call it as `model(**batch)`.

    Returns:
        Whether it took. A model whose attention needs more than ours does, such as a sliding
        window, a soft cap or sinks, keeps its own.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> use_ragged_attention(LlamaForCausalLM(config))
        True
    """
    transformers = import_transformers()
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, _mask)
    network: Any = next(
        (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)), None
    )
    if network is None or not _is_plain(network.config):
        return False
    own = _implementation_of(network)
    try:
        with evaluating(network), warnings.catch_warnings(action="ignore"):
            is_same = _gives_the_same(network)
    except Exception:  # A model may refuse the name, or what a call passes, in any way.
        is_same = False
    if not is_same:
        network.set_attn_implementation(own)
    return is_same


def takes_one_row(network: Any) -> bool:
    """Whether a model with ragged attention gives a batch's own loss for `in_one_row` of it."""
    ids = torch.arange(1, 9, device=network.device).view(2, 4) % network.config.vocab_size
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    try:
        with evaluating(network), warnings.catch_warnings(action="ignore"):
            losses = network(**batch).loss, network(**in_one_row(batch)).loss
    except Exception:  # It may refuse one of the arguments in any way.
        return False
    return torch.allclose(*losses, rtol=max(1e-4, 2 * torch.finfo(network.dtype).eps))


def in_one_row(batch: dict[str, Any]) -> dict[str, Any]:
    """Shared rows or padded samples -> one row with no padding, and logits only for labels."""
    device, labels = batch["input_ids"].device, on_host(batch["labels"]).numpy()
    if "attention_mask" in batch:
        real = on_host(batch["attention_mask"]).numpy().astype(bool)
        cells, positions = np.flatnonzero(real), row_positions(real.sum(axis=1))
    else:
        everywhere = on_host(batch["position_ids"]).numpy().ravel()
        # Padding is at position 0, and has no position 1 after it.
        cells = np.flatnonzero(everywhere + np.append(everywhere[1:], 0))
        positions = everywhere[cells]
    following = np.append(np.where(positions, labels.ravel()[cells], IGNORED)[1:], IGNORED)
    counted = np.flatnonzero(following != IGNORED)
    arrays = cells, positions, counted, following[counted]
    moved = to_device(np.concatenate(arrays), device).split(list(map(len, arrays)))
    bounds = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    offsets, longest = to_device(bounds, device), int(np.diff(bounds).max())
    return {
        "input_ids": batch["input_ids"].flatten()[moved[0]][None],
        "position_ids": moved[1][None],
        "logits_to_keep": moved[2],
        "use_cache": False,
        # A ready mask spares transformers a search for the samples, which waits for the device.
        "attention_mask": torch.empty((1, 1, 0, 0), dtype=torch.bool, device=device),
        **dict.fromkeys(("labels", "shift_labels"), moved[3][None]),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets),
        **dict.fromkeys(("max_length_q", "max_length_k"), longest),
    }


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: `(B, heads, T, size)` in, and `(B, T, heads, size)` out."""
    if needed := [name for name in CALL_NEEDS if options.get(name) is not None]:
        raise NotImplementedError(f"ragged attention has no {needed[0]}")
    offsets, (rows, _, length, _) = options.get("cu_seq_lens_q"), query.shape
    positions: Any = options.get("position_ids")
    attention_mask = attention_mask if attention_mask is None or attention_mask.numel() else None
    if (
        attention_mask is not None
        or length != key.shape[2]
        or offsets is None
        and positions is None
    ):
        sdpa = import_transformers().AttentionInterface()["sdpa"]
        return sdpa(module, query, key, value, attention_mask, **options)
    if offsets is None:
        steps = on_host(positions).expand(rows, length)
        is_start = steps.diff(prepend=steps[:, :1]) != 1
        offsets = torch.from_numpy(np.append(np.flatnonzero(is_start), rows * length))
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    settings: Any = {"scale": options.get("scaling"), "dropout": options.get("dropout", 0.0)}
    attended = ragged_attention(query, key, value, offsets, causal=True, **settings)
    return attended.unflatten(0, (rows, length)), None


def _mask(**options: Any) -> Tensor | None:
    """Without padding or a cache, the offsets say all that a mask would."""
    queries = options.get("q_length") or len(options["cache_position"])  # transformers 5, or 4
    if options.get("attention_mask") is None and queries == options["kv_length"]:
        return None
    return import_transformers().AttentionMaskInterface()["sdpa"](**options)


def _is_plain(config: Any) -> bool:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    is_composite = config.get_text_config() is not config or config.is_encoder_decoder
    is_windowed = any(getattr(config, name, None) for name in CONFIG_NEEDS)
    return not (kinds or is_composite or is_windowed)


def _gives_the_same(network: Any) -> bool:
    """Changes the attention, and compares two samples in one row with each as it was alone."""
    ids = torch.arange(1, 10, device=network.device)[None] % network.config.vocab_size
    alone = torch.cat([network(input_ids=part)[0] for part in ids.split([4, 5], dim=1)], dim=1)
    network.set_attn_implementation(NAME)
    positions = torch.as_tensor(row_positions(np.array([4, 5])), device=network.device)[None]
    row = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    tolerance = max(1e-4, 8 * torch.finfo(alone.dtype).eps) * float(alone.abs().max())
    # A row mate that changes must change nothing at all, however small its weight is yet.
    other = network(**row | {"input_ids": torch.cat([ids[:, :4].flip(1), ids[:, 4:]], dim=1)})[0]
    together = network(**row)[0]
    is_apart = (other - together)[:, 4:].abs().max() <= tolerance / 100
    is_close = (together - alone).abs().max() <= tolerance
    return _implementation_of(network) == NAME and bool(is_apart and is_close)


def _implementation_of(network: Any) -> str:
    return network.config._attn_implementation  # noqa: SLF001
