"""The translator's two networks, a Transformer and an attention GRU, and their beam search."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_collate.core.attention import ragged_attention
from lightning_collate.core.sequences import pack_padded_sequence, unpacked
from lightning_collate.errors import InputError, Setting


class Sentences(NamedTuple):
    """One side of a batch, without its padding.

    Attributes:
        tokens: `(N,)`, the sentences end to end.
        positions: `(N,)`, from 0 in each sentence.
        offsets: `(B + 1,)`, on the CPU.
    """

    tokens: Tensor
    positions: Tensor
    offsets: Tensor


# Queries, keys and values `(*, heads, size)` -> what the queries have found.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
NextToken = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]


class Attention(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(size, size)
        self.key_and_value = nn.Linear(size, 2 * size)
        self.output = nn.Linear(size, size)

    def remember(self, x: Tensor) -> Tensor:
        """`(*, size)` -> keys and values `(*, 2, heads, size / heads)`."""
        return self.key_and_value(x).unflatten(-1, (2, self.heads, -1))

    def forward(self, x: Tensor, memory: Tensor, attend: Attend) -> Tensor:
        query = self.query(x).unflatten(-1, (self.heads, -1))
        return self.output(attend(query, *memory.unbind(-3)).flatten(-2))


class Layer(nn.Module):
    """A pre-norm layer, for flat tokens `(N, size)` or padded ones `(B, T, size)`."""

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

    def encode(self, x: Tensor, attend: Attend) -> Tensor:
        normed = self.norms[0](x)
        x = x + self.dropout(self.own(normed, self.own.remember(normed), attend))
        return x + self.dropout(self.feed_forward(self.norms[1](x)))

    def decode(
        self, x: Tensor, source: Tensor, own: Attend, cross: Attend, past: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the keys and values of all target tokens so far."""
        normed = self.norms[0](x)
        seen = self.own.remember(normed)
        seen = seen if past is None else torch.cat([past, seen], dim=1)
        x = x + self.dropout(self.own(normed, seen, own))
        x = x + self.dropout(self.cross(self.norms[1](x), source, cross))
        return x + self.dropout(self.feed_forward(self.norms[2](x))), seen


class Transformer(nn.Module):
    """It trains on real tokens alone, and decodes padded batches from cached keys and values."""

    def __init__(self, size: int, layers: int, decoder_layers: int, heads: int, dropout: float):
        super().__init__()
        if size % (2 * heads):
            raise InputError(
                f"{Setting('hidden_size', size, 'model')} must be a multiple of twice "
                f"{Setting('heads', of='model')}"
            )
        self.encoder: Any = nn.ModuleList(Layer(size, heads, dropout, False) for _ in range(layers))
        decoder = (Layer(size, heads, dropout, True) for _ in range(decoder_layers))
        self.decoder: Any = nn.ModuleList(decoder)
        self.encoder_norm = nn.LayerNorm(size)
        self.decoder_norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, y: Tensor, source: Sentences, target: Sentences) -> Tensor:
        """The decoder's output `(N, size)`, for the embedded tokens of both sides."""
        x = self._encoded(x, source.positions, partial(ragged_attention, offsets=source.offsets))
        own = partial(ragged_attention, offsets=target.offsets, causal=True)
        cross = partial(ragged_attention, offsets=target.offsets, key_offsets=source.offsets)
        y = y + _waves(y, target.positions)
        for layer in self.decoder:
            y, _ = layer.decode(y, layer.cross.remember(x), own, cross)
        return self.decoder_norm(y)

    def encode(self, source: Tensor, mask: Tensor) -> list[Tensor]:
        """The state: the mask, then for each layer the source's memory and the target's."""
        positions = torch.arange(source.shape[1], device=source.device)
        x = self._encoded(source, positions, partial(_attend_padded, mask=mask))
        memories = [layer.cross.remember(x) for layer in self.decoder]
        return [mask, *memories, *(memory[:, :0] for memory in memories)]

    def decode(self, token: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One more embedded token `(B, 1, size)`."""
        layers = len(self.decoder)
        mask, memories, pasts = state[0], state[1 : 1 + layers], state[1 + layers :]
        x = token + _waves(token, torch.full((1,), pasts[0].shape[1], device=token.device))
        cross = partial(_attend_padded, mask=mask)
        for n, layer in enumerate(self.decoder):
            x, pasts[n] = layer.decode(x, memories[n], _attend_padded, cross, pasts[n])
        return self.decoder_norm(x), [mask, *memories, *pasts]

    def _encoded(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = x + _waves(x, positions)
        for layer in self.encoder:
            x = layer.encode(x, attend)
        return self.encoder_norm(x)


def _attend_padded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    keys = None if mask is None else mask[:, None, None]
    return F.scaled_dot_product_attention(query, key, value, keys).transpose(1, 2)


def _waves(x: Tensor, positions: Tensor) -> Tensor:
    """The encodings `(T, size)` of these positions, for tokens like `x`."""
    size = x.shape[-1]
    # Not in the default dtype, which `bf16-true` changes: there, positions 256 and 257 are equal.
    steps = torch.arange(0, size, 2, device=x.device, dtype=torch.float32)
    angles = positions[:, None] * torch.exp(steps * (-math.log(1000) / size))
    return torch.cat([angles.sin(), angles.cos()], dim=1).to(x.dtype)


class AttentionGRU(nn.Module):
    def __init__(self, size: int, layers: int, decoder_layers: int, dropout: float) -> None:
        super().__init__()
        self.encoder = nn.GRU(size, size, layers, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(size, size, decoder_layers, batch_first=True)
        self.merge_directions = nn.Linear(2 * size, size)
        self.first_hidden = nn.Linear(2 * size, decoder_layers * size)
        self.query = nn.Linear(size, size)
        self.output = nn.Sequential(nn.Linear(2 * size, size), nn.LayerNorm(size))
        self.dropout = nn.Dropout(dropout)

    def encode(self, source: Tensor, mask: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
        """The state: the mask, the encoded source, and the decoder's `(B, layers, size)`."""
        lengths = mask.sum(1) if lengths is None else lengths
        packed = pack_padded_sequence(source, lengths, batch_first=True, enforce_sorted=False)
        encoded, last = self.encoder(packed)
        encoded = unpacked(packed, encoded.data, mask.shape[1])[0].transpose(0, 1)
        hidden = self.first_hidden(torch.cat([last[-2], last[-1]], dim=1)).tanh()
        memory = self.merge_directions(self.dropout(encoded))
        return [mask, memory, hidden.unflatten(1, (self.decoder.num_layers, -1))]

    def decode(self, target: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        mask, memory, hidden = state
        outputs, hidden = self.decoder(target, hidden.transpose(0, 1).contiguous())
        context = F.scaled_dot_product_attention(self.query(outputs), memory, memory, mask[:, None])
        combined = self.output(self.dropout(torch.cat([outputs, context], dim=2)))
        return combined, [mask, memory, hidden.transpose(0, 1)]


def beam_search(
    next_token: NextToken,
    state: list[Tensor],
    limits: Tensor,
    *,
    beam_size: int,
    sos_id: int,
    eos_id: int,
) -> list[list[int]]:
    """Each sentence's best tokens by mean log-probability, without EOS, at most `limits[i]`.

    `next_token(tokens (N,), state)` gives log-probabilities `(N, vocabulary)` and the next state,
    whose tensors are batch first. No step looks across sentences, so batch mates do not matter.
    """
    device = limits.device
    results: list[list[int]] = [[] for _ in limits]
    sentences = torch.arange(len(limits), device=device)
    tokens = torch.full((len(limits), 1, 1), sos_id, device=device)  # (sentences, beams, steps)
    scores = torch.zeros(len(limits), 1, device=device, dtype=torch.float32)
    ended = torch.zeros_like(scores, dtype=torch.bool)
    while len(sentences):
        count, beams, steps = tokens.shape
        choices, state = next_token(tokens[:, :, -1].flatten(), state)
        choices = choices.view(count, beams, -1)
        # A beam that has ended keeps its score and its place, by repeating EOS for free.
        choices = choices.masked_fill(ended[:, :, None], -torch.inf)
        choices[:, :, eos_id].masked_fill_(ended, 0)
        candidates = (scores[:, :, None] + choices).flatten(1)
        scores, best = candidates.topk(min(beam_size, candidates.shape[1]))
        parents = best // choices.shape[2] + beams * torch.arange(count, device=device)[:, None]
        chosen = best % choices.shape[2]
        tokens = torch.cat([tokens.flatten(0, 1)[parents], chosen[:, :, None]], dim=2)
        ended = (chosen == eos_id) | scores.isinf()

        done = ended.all(dim=1) | (limits[sentences] <= steps)
        if done.any():
            lengths = (tokens[done, :, 1:] != eos_id).sum(dim=2)
            winners = (scores[done] / (lengths + 1)).argmax(dim=1)
            finished = zip(sentences[done].tolist(), tokens[done], winners.tolist(), strict=True)
            for sentence, hypotheses, winner in finished:
                results[sentence] = [t for t in hypotheses[winner, 1:].tolist() if t != eos_id]
        sentences, tokens, scores, ended = (t[~done] for t in (sentences, tokens, scores, ended))
        state = [part[parents[~done].flatten()] for part in state]
    return results
