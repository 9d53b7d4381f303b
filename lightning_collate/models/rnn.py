"""A recurrent classifier on packed sequences."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_collate.models.base import Classifier, choice


class RNNClassifier(Classifier):
    """Reads token ids if given `vocab_size`, else series of `feature_size` channels."""

    def __init__(
        self,
        *,
        num_classes: int,
        vocab_size: int | None = None,
        feature_size: int | None = None,
        cell: str = "gru",
        embedding_size: int = 64,
        hidden_size: int = 128,
        layers: int = 1,
        bidirectional: bool = True,
        dropout: float = 0.2,
        label_smoothing: float = 0.0,
        **optimizer: Any,
    ) -> None:
        super().__init__(num_classes, label_smoothing, **optimizer)
        self.embedding = nn.Embedding(vocab_size, embedding_size) if vocab_size else None
        if self.embedding is not None:  # small, so that a token never trained on says little
            nn.init.normal_(self.embedding.weight, std=0.3)
        self.dropout = nn.Dropout(dropout)
        self.rnn = choice("cell", cell, {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM})(
            embedding_size if vocab_size else feature_size,
            hidden_size,
            layers,
            dropout=dropout if layers > 1 else 0,
            bidirectional=bidirectional,
        )
        self.head = nn.Linear(2 * hidden_size * (1 + bidirectional), num_classes)

    def forward(self, sequences: PackedSequence) -> Tensor:
        data = sequences.data
        data = data.reshape(len(data), -1) if self.embedding is None else self.embedding(data)
        inputs = sequences._replace(data=self.dropout(data.to(self.head.weight.dtype)))
        states, lengths = pad_packed_sequence(self.rnn(inputs)[0])
        lengths = lengths.to(states.device)[:, None]
        padding = torch.arange(len(states), device=states.device)[:, None, None] >= lengths
        pooled = [states.sum(dim=0) / lengths, states.masked_fill(padding, -torch.inf).amax(dim=0)]
        return self.head(self.dropout(torch.cat(pooled, dim=1)))
