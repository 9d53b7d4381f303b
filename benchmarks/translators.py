"""The models whose training is timed, each with `loss(batch)` for padded pairs and shared rows."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lightning_collate as lc
from lightning_collate.core.sequences import Seq2SeqRows
from lightning_collate.models.translation_networks import _attend_padded, _waves

PAD, SOS = 0, 1


class PlainTransformer(nn.Module):
    """`nn.Transformer` as most people use it: padded positions get logits too."""

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        layers: int,
        heads: int,
        dropout: float,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        size, self.heads = hidden_size, heads
        self.tokens, self.positions = nn.Embedding(vocab_size, size), nn.Embedding(512, size)
        self.network = nn.Transformer(
            size, heads, layers, layers, 3 * size, dropout, batch_first=True, norm_first=norm_first
        )
        self.output = nn.Linear(size, vocab_size)

    def loss(self, batch: Any) -> Tensor:
        if isinstance(batch, Seq2SeqRows):
            hidden, labels = self._in_rows(batch), batch.target
        else:
            hidden, labels = self._padded(*batch[0]), batch[1]
        return F.cross_entropy(
            self.output(hidden).flatten(0, 1), labels.flatten(), ignore_index=PAD
        )

    def _padded(self, source: Tensor, target: Tensor) -> Tensor:
        x, y = (
            self.tokens(side) + self.positions.weight[: side.shape[1]]
            for side in (source, F.pad(target[:, :-1], (1, 0), value=SOS))
        )
        return self.network(
            x,
            y,
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(y.shape[1], y.device),
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )

    def _in_rows(self, rows: Seq2SeqRows) -> Tensor:
        def hidden(*segments: Tensor, causal: bool = False) -> Tensor:
            allowed = lc.segment_mask(*segments, causal=causal)
            return ~allowed.expand(-1, self.heads, -1, -1).flatten(0, 1)

        return self.network(
            self.tokens(rows.source) + self.positions(rows.source_positions),
            self.tokens(rows.decoder_input) + self.positions(rows.target_positions),
            src_mask=hidden(rows.source_segments),
            tgt_mask=hidden(rows.target_segments, causal=True),
            memory_mask=hidden(rows.target_segments, rows.source_segments),
            tgt_is_causal=False,
        )


class OurTranslator(nn.Module):
    """`Translator`, which runs on real tokens alone."""

    def __init__(self, vocab_size: int, **shape: Any) -> None:
        super().__init__()
        self.model = lc.Translator(vocab_size=vocab_size, **shape)

    def loss(self, batch: Any) -> Tensor:
        return self.model.token_loss(batch)[0]


MODELS: dict[str, Any] = {"Translator": OurTranslator, "nn.Transformer": PlainTransformer}


class PaddedTranslator(OurTranslator):
    """The same network as a padded Transformer: only its output layer skips the padding."""

    def loss(self, batch: Any) -> Tensor:
        model, ((source, target), labels) = self.model, batch
        network, real = model.network, labels != PAD
        mask, *memories = network.encode(model._embed(source), source != PAD)
        y = model._embed(F.pad(target[:, :-1], (1, 0), value=SOS))
        y = y + _waves(y, torch.arange(y.shape[1], device=y.device))
        for layer, memory in zip(network.decoder, memories, strict=False):
            y, _ = layer.decode(y, memory, _attend_causally, partial(_attend_padded, mask=mask))
        logits = F.linear(network.decoder_norm(y)[real], model.embedding.weight)
        return F.cross_entropy(logits.float(), labels[real])


def _attend_causally(*parts: Tensor) -> Tensor:
    by_head = (part.transpose(1, 2) for part in parts)
    return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)
