"""A translator: an attention GRU or a Transformer, scored by sacrebleu."""

from typing import Any

import torch
import torch.nn.functional as F
from sacrebleu import BLEU, CHRF
from torch import Tensor, nn

from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError
from lightning_collate.models.attention_gru import AttentionGRU
from lightning_collate.models.base import ReferenceModel, WeightedMean, choice
from lightning_collate.models.decoding import beam_search
from lightning_collate.models.transformer import Transformer


class Translator(ReferenceModel):
    """One embedding serves the source, the target and the output. Fitting validates greedily."""

    monitor = "val/bleu"

    def __init__(
        self,
        *,
        vocab_size: int,
        pad_id: int = 0,
        sos_id: int = 1,
        eos_id: int = 2,
        architecture: str = "transformer",
        hidden_size: int = 128,
        layers: int = 2,
        decoder_layers: int | None = None,
        heads: int = 4,
        dropout: float = 0.1,
        label_smoothing: float = 0.0,
        beam_size: int = 4,
        **optimizer: Any,
    ) -> None:
        super().__init__(**optimizer)
        if beam_size < 1:
            raise InputError(f"model.beam_size must be 1 (greedy) or more, not {beam_size}")
        self.pad_id, self.sos_id, self.eos_id = pad_id, sos_id, eos_id
        self.label_smoothing = label_smoothing
        self.beam_size = beam_size
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        nn.init.normal_(self.embedding.weight, std=0.5 * hidden_size**-0.5)
        self.dropout = nn.Dropout(dropout)
        shape = (hidden_size, layers, decoder_layers or layers)
        networks = {
            "transformer": lambda: Transformer(*shape, heads, dropout),
            "gru": lambda: AttentionGRU(*shape, dropout),
        }
        self.network = choice("architecture", architecture, networks)()
        self.loss = WeightedMean()
        self._outputs: list[tuple[int, tuple[int, list[int]]]] = []

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Logits `(real target tokens, vocabulary)`: padding is left out of the costliest layer."""
        shifted = F.pad(target[:, :-1], (1, 0), value=self.sos_id)
        hidden, _ = self.network.decode(self._embed(shifted), self._encode(source))
        return F.linear(hidden[target != self.pad_id], self.embedding.weight)

    def translate(self, source: Tensor, beam_size: int | None = None) -> list[list[int]]:
        return beam_search(
            self._next_token,
            self._encode(source),
            limits=3 * (source != self.pad_id).sum(dim=1) + 10,
            beam_size=beam_size or self.beam_size,
            sos_id=self.sos_id,
            eos_id=self.eos_id,
        )

    def training_step(self, batch: Any) -> Tensor:
        loss, tokens = self._token_loss(batch, self.label_smoothing)
        self.log_training_loss(loss, tokens)
        return loss

    def predict_step(self, batch: Any) -> list[list[int]]:
        return self.translate(batch[0][0])

    def evaluate(self, batch: Any, indices: list[int]) -> None:
        self.loss.update(*self._token_loss(batch, 0.0))
        outputs = self.translate(batch[0][0], 1 if self.trainer.state.fn == "fit" else None)
        self._outputs += [(i, (i, ids)) for i, ids in zip(indices, outputs, strict=True)]

    def scores(self, split: str) -> dict[str, Any]:
        # sacrebleu itself: torchmetrics' chrF is wrong once a sentence scores zero.
        indices, outputs = zip(*from_all_ranks(self._outputs), strict=True)
        self._outputs = []
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        texts, references = datamodule.decode(outputs), datamodule.references(split, list(indices))
        return {
            "loss": self.loss,
            "bleu": BLEU(force=True).corpus_score(texts, [references]).score,
            "chrf": CHRF().corpus_score(texts, [references]).score,
        }

    def _token_loss(self, batch: Any, smoothing: float) -> tuple[Tensor, int]:
        (source, target), labels = batch
        labels = labels[labels != self.pad_id]
        logits = self(source, target).float()
        return F.cross_entropy(logits, labels, label_smoothing=smoothing), len(labels)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens) * 2 * self.embedding.embedding_dim**0.5)

    def _encode(self, source: Tensor) -> list[Tensor]:
        return self.network.encode(self._embed(source), source != self.pad_id)

    def _next_token(self, tokens: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        hidden, state = self.network.decode(self._embed(tokens[:, None]), state)
        logits = F.linear(hidden[:, 0], self.embedding.weight).float()
        logits[:, [self.pad_id, self.sos_id]] = -torch.inf
        return logits.log_softmax(dim=1), state
