"""Attention over samples that lie end to end, each of which attends to itself alone."""

import inspect
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_collate.core.arrays import on_host, to_device
from lightning_collate.errors import InputError

# What padding a token, and making one more call, cost beside one pair of a query and a key.
TOKEN_COST, CALL_COST = 12, 3_000
HEAD_SIZE_MULTIPLE, LARGEST_HEAD_SIZE = 8, 256  # of torch's variable-length kernel


def ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention within each sample, at about the sum of their squared lengths.

    In half precision on CUDA it uses torch's variable-length kernel. Elsewhere it pads samples of
    similar length together for SDPA.

    Args:
        query: `(N, heads, size)`, the samples end to end, as `chain` lays them.
        key: `(M, heads, size)`. It may have fewer heads, which groups of query heads then share.
        value: `(M, heads, value size)`.
        offsets: `(B + 1,)`, as from `track_offsets`. Keep it on the CPU, or reading it waits for
            the device.
        key_offsets: The same for the keys of cross-attention.
        causal: A sample's query `i` sees its keys up to `i`.
        scale: By default one over the root of `size`.
        dropout: The dropout rate of the attention weights.

    Returns:
        `(N, heads, value size)`. The queries of a sample with no keys get zeros.

    Raises:
        InputError: If the tensors are not flat, or the offsets do not rise from 0 to their length.

    Examples:
        >>> x = torch.tensor([1.0, 3.0, 7.0]).view(3, 1, 1)
        >>> ragged_attention(0 * x, x, x, torch.tensor([0, 2, 3])).flatten().tolist()
        [2.0, 2.0, 7.0]
    """
    if not query.ndim == key.ndim == value.ndim == 3:
        raise InputError(f"query, key and value must be (N, heads, size), not {tuple(query.shape)}")
    key_offsets = offsets if key_offsets is None else key_offsets
    if not torch.compiler.is_compiling() or dropout:
        return _attend(
            query, key, value, offsets, key_offsets, causal=causal, scale=scale, dropout=dropout
        )
    if query.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    return _operator(query, key, value, offsets, key_offsets, causal, scale)


# The calls depend on the lengths. As one operator, they neither break a graph nor recompile it.
@torch.library.custom_op("lightning_collate::ragged_attention", mutates_args=())
def _operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    key_offsets: Tensor,
    causal: bool,
    scale: float | None,
) -> Tensor:
    return _attend(
        query, key, value, offsets, key_offsets, causal=causal, scale=scale, dropout=0.0
    ).contiguous()


@torch.library.custom_op("lightning_collate::ragged_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor, inputs: list[Tensor], causal: bool, scale: float | None
) -> list[Tensor]:
    """Attends again, since an operator can keep no graph of its own."""
    with torch.inference_mode(False), torch.enable_grad():  # An operator runs below autograd.
        tensors = [each.detach().requires_grad_() for each in inputs[:3]]
        output = _attend(*tensors, *inputs[3:], causal=causal, scale=scale, dropout=0.0)
        found = torch.autograd.grad(output, tensors, gradient, materialize_grads=True)
    return [each.contiguous() for each in found]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, list(ctx.saved_tensors), *ctx.options), None, None, None, None


_operator.register_autograd(_backward, setup_context=_keep_inputs)
_operator.register_fake(
    lambda query, _, value, *rest: query.new_empty(*query.shape[:2], value.shape[2])
)
_gradients.register_fake(lambda _, inputs, *rest: [x.new_empty(x.shape) for x in inputs[:3]])


@torch.compiler.disable
def _attend(query: Tensor, key: Tensor, value: Tensor, *offsets: Tensor, **options: Any) -> Tensor:
    own, keys = (np.asarray(on_host(torch.as_tensor(each)), np.int64).tobytes() for each in offsets)
    lengths = _lengths(own, keys, len(query), len(key))
    if not (len(query) and len(key)):
        return query[..., :1] * value.new_zeros(value.shape[2])
    if _has_kernel(query, key, value, lengths, options):
        return _by_kernel(query, key, value, lengths, options["causal"], options["scale"])
    layout = _layout(own, keys, options["causal"], query.device, torch.is_inference_mode_enabled())
    return _by_size_classes(query, key, value, layout, **options)


def _lengths(offsets: bytes, key_offsets: bytes, *totals: int) -> np.ndarray:
    """`(2, B)`, of the queries and of the keys."""
    both = [np.frombuffer(each, np.int64) for each in (offsets, key_offsets)]
    for each, total in zip(both, totals, strict=False):
        is_whole = len(each) == len(both[0]) > 0 and (each[0], each[-1]) == (0, total)
        if not is_whole or (each[1:] < each[:-1]).any():
            raise InputError(
                f"offsets must rise from 0 to {total}, with one more entry than there are samples, "
                f"as track_offsets gives them; these are {np.array2string(each, threshold=8)}"
            )
    return np.diff(both)


def _has_kernel(
    query: Tensor, key: Tensor, value: Tensor, lengths: np.ndarray, options: Any
) -> bool:
    if not query.is_cuda or _kernel() is None or options["dropout"]:
        return False
    size, dtypes = query.shape[2], {query.dtype, key.dtype, value.dtype}
    is_half = torch.is_autocast_enabled("cuda") or dtypes in ({torch.float16}, {torch.bfloat16})
    fits = size == value.shape[2] <= LARGEST_HEAD_SIZE and not size % HEAD_SIZE_MULTIPLE
    # The kernel aligns a causal mask with the last key, and SDPA with the first.
    is_alike = not options["causal"] or np.array_equal(*lengths)
    is_supported = torch.cuda.get_device_capability(query.device) >= (8, 0)
    return is_half and fits and is_alike and is_supported and bool(lengths.all())


@lru_cache(maxsize=1)
def _kernel() -> Any:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    is_recent = {"window_size", "scale"} <= inspect.signature(varlen_attn).parameters.keys()
    return varlen_attn if is_recent else None


def _by_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: np.ndarray,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
    if (shared := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(shared, dim=1) for x in (key, value))
    offsets = to_device(np.pad(lengths, ((0, 0), (1, 0))).cumsum(1, np.int32), query.device)
    longest, window = lengths.max(axis=1).tolist(), (-1, 0 if causal else -1)
    return _kernel()(query, key, value, *offsets, *longest, scale=scale, window_size=window)


class _Layout(NamedTuple):
    """Samples in classes of similar size, each class padded to its longest.

    Attributes:
        shapes: Each class's samples, queries and keys.
        masks: Each class's real keys, or `None` where no query could see a padded one.
        queries: Where each padded query comes from; `None` if they lie so already.
        keys: The same for the keys.
        back: Where each real query lies among the padded ones.
    """

    shapes: list[tuple[int, int, int]]
    masks: list[Tensor | None]
    queries: Tensor | None
    keys: Tensor | None
    back: Tensor | None


@lru_cache(maxsize=8)  # Each layer of a model asks for the same few.
def _layout(
    offsets: bytes, key_offsets: bytes, causal: bool, device: torch.device, _is_inference: bool
) -> _Layout:
    lengths = _lengths(offsets, key_offsets)
    starts = lengths.cumsum(axis=1) - lengths
    classes = _size_classes(lengths, np.argsort(lengths.max(axis=0), kind="stable"))
    if len(classes) * 2 > lengths.shape[1] and lengths.all():  # Then no copy is worth making.
        alone = [(1, queries, keys) for queries, keys in lengths.T.tolist()]
        return _Layout(alone, [None] * len(alone), None, None, None)
    masks: list[Tensor | None] = []
    shapes, sources, back, taken = [], [], np.empty(lengths[0].sum(), np.int64), 0
    for members in classes:
        own = lengths[:, members, None]
        steps = [np.arange(max(1, side.max())) for side in own]
        real = [steps[side] < own[side] for side in (0, 1)]
        # Padding repeats a value of its own sample, so that not even a NaN crosses over.
        places = [starts[side, members, None] + steps[side] * real[side] for side in (0, 1)]
        back[places[0][real[0]]] = taken + np.flatnonzero(real[0])
        taken += real[0].size
        shapes.append((len(members), len(steps[0]), len(steps[1])))
        sources.append(places)
        mask = real[1][:, None, None]
        if mask.all() or causal and (own[0] <= own[1]).all():
            masks.append(None)
        else:
            allowed = mask & (steps[1] <= steps[0][:, None]) if causal else mask
            masks.append(to_device(allowed, device))
    queries, keys = (
        to_device(np.concatenate([each[side].ravel() for each in sources]).clip(max=last), device)
        for side, last in enumerate(lengths.sum(axis=1) - 1)
    )
    return _Layout(shapes, masks, queries, keys, to_device(back, device))


def _size_classes(lengths: np.ndarray, members: np.ndarray) -> list[np.ndarray]:
    """Cuts samples that are sorted by size in two, for as long as that saves more than a call."""

    def running_costs(order: np.ndarray) -> np.ndarray:
        queries, keys = np.maximum.accumulate(lengths[:, order], axis=1)
        return np.arange(1, len(order) + 1) * (queries * keys + TOKEN_COST * (queries + keys))

    before, after = running_costs(members), running_costs(members[::-1])[::-1]
    savings = before[-1] - before[:-1] - after[1:]
    if not len(savings) or savings.max() <= CALL_COST:
        return [members]
    parts = np.split(members, [savings.argmax() + 1])
    return [each for part in parts for each in _size_classes(lengths, part)]


def _by_size_classes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: _Layout,
    causal: bool,
    scale: float | None,
    dropout: float,
) -> Tensor:
    def classes(flat: Tensor, sources: Tensor | None, side: int) -> list[Tensor]:
        padded = flat if sources is None else flat.index_select(0, sources)
        sizes = [(shape[0], shape[side]) for shape in layout.shapes]
        parts = padded.split([samples * length for samples, length in sizes])
        return [x.unflatten(0, size).transpose(1, 2) for x, size in zip(parts, sizes, strict=True)]

    keys, values = (classes(each, layout.keys, 2) for each in (key, value))
    options = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    outputs = [
        F.scaled_dot_product_attention(q, k, v, mask, dropout, causal and mask is None, **options)  # type: ignore[arg-type]
        for q, k, v, mask in zip(
            classes(query, layout.queries, 1), keys, values, layout.masks, strict=True
        )
    ]
    flat = torch.cat([each.transpose(1, 2).flatten(0, 1) for each in outputs])
    return flat if layout.back is None else flat.index_select(0, layout.back)
