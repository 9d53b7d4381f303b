"""A pre-norm encoder-decoder Transformer that decodes from cached keys and values."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_collate.core.rows import segment_mask
from lightning_collate.core.sequences import Seq2SeqRows
from lightning_collate.errors import InputError


class Attention(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(size, size)
        self.key_and_value = nn.Linear(size, 2 * size)
        self.output = nn.Linear(size, size)

    def remember(self, x: Tensor) -> Tensor:
        """`(B, T, size)` -> keys and values `(B, T, 2, heads, size / heads)`."""
        return self.key_and_value(x).unflatten(2, (2, self.heads, -1))

    def forward(
        self, x: Tensor, memory: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        query = self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key, value = memory.permute(2, 0, 3, 1, 4)
        if mask is not None and mask.ndim == 2:  # of the keys alone
            mask = mask[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
        return self.output(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float, decodes: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(2 + decodes))
        self.own = Attention(size, heads)
        if decodes:
            self.cross = Attention(size, heads)
        self.feed_forward = nn.Sequential(
            nn.Linear(size, 3 * size), nn.ReLU(inplace=True), nn.Linear(3 * size, size)
        )
        self.dropout = nn.Dropout(dropout)

    def encode(self, x: Tensor, mask: Tensor) -> Tensor:
        normed = self.norms[0](x)
        x = x + self.dropout(self.own(normed, self.own.remember(normed), mask))
        return x + self.dropout(self.feed_forward(self.norms[1](x)))

    def decode(
        self, x: Tensor, past: Tensor, source: Tensor, mask: Tensor, own_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """A whole target if `past` is empty, else one more token."""
        normed = self.norms[0](x)
        seen = self.own.remember(normed)
        seen = torch.cat([past, seen], dim=1) if past.shape[1] else seen
        x = x + self.dropout(
            self.own(normed, seen, own_mask, causal=own_mask is None and x.shape[1] > 1)
        )
        x = x + self.dropout(self.cross(self.norms[1](x), source, mask))
        return x + self.dropout(self.feed_forward(self.norms[2](x))), seen


class Transformer(nn.Module):
    def __init__(self, size: int, layers: int, decoder_layers: int, heads: int, dropout: float):
        super().__init__()
        if size % (2 * heads):
            raise InputError(f"model.hidden_size={size} must be a multiple of twice model.heads")
        self.encoder = nn.ModuleList(Layer(size, heads, dropout, False) for _ in range(layers))
        decoder = (Layer(size, heads, dropout, True) for _ in range(decoder_layers))
        self.decoder = nn.ModuleList(decoder)
        self.encoder_norm = nn.LayerNorm(size)
        self.decoder_norm = nn.LayerNorm(size)

    def encode(self, source: Tensor, mask: Tensor) -> list[Tensor]:
        """The state: the mask, then for each layer the source's memory and the target's."""
        x = source + _waves(source)
        for layer in self.encoder:
            x = layer.encode(x, mask)  # type: ignore[operator]
        x = self.encoder_norm(x)
        memories = [layer.cross.remember(x) for layer in self.decoder]  # type: ignore[operator, union-attr]
        return [mask, *memories, *(memory[:, :0] for memory in memories)]

    def decode(self, target: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        layers = len(self.decoder)
        mask, memories, pasts = state[0], state[1 : 1 + layers], state[1 + layers :]
        x = target + _waves(target, start=pasts[0].shape[1])
        for n, layer in enumerate(self.decoder):
            x, pasts[n] = layer.decode(x, pasts[n], memories[n], mask)  # type: ignore[operator]
        return self.decoder_norm(x), [mask, *memories, *pasts]

    def in_rows(self, source: Tensor, target: Tensor, rows: Seq2SeqRows) -> Tensor:
        """The decoder's output for the embedded `rows`: each pair's is as if it ran alone."""
        sources, targets = rows.source_segments, rows.target_segments
        x, mask = source + _waves(source)[rows.source_positions], segment_mask(sources)
        for layer in self.encoder:
            x = layer.encode(x, mask)  # type: ignore[operator]
        x, y = self.encoder_norm(x), target + _waves(target)[rows.target_positions]
        masks = segment_mask(targets, sources), segment_mask(targets, causal=True)
        for layer in self.decoder:
            y, _ = layer.decode(y, y[:, :0], layer.cross.remember(x), *masks)  # type: ignore[operator, union-attr]
        return self.decoder_norm(y)


def _waves(x: Tensor, start: int = 0) -> Tensor:
    """The encodings `(T, size)` of the positions of `x`."""
    _, length, size = x.shape
    # Not in the default dtype, which `bf16-true` changes: there, positions 256 and 257 are equal.
    steps = torch.arange(0, size, 2, device=x.device, dtype=torch.float32)
    rates = torch.exp(steps * (-math.log(1000) / size))
    angles = torch.arange(start, start + length, device=x.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1).to(x.dtype)
