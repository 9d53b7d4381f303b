"""A recurrent classifier on packed sequences."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_collate.core.sequences import unpacked
from lightning_collate.errors import InputError, require_count
from lightning_collate.models import base

EMBEDDING_SIZE = 64


class RNNClassifier(base.Classifier):
    """Classifies packed sequences of token ids or of real vectors, from their pooled RNN states.

    `forward` takes a `PackedSequence` of ids `(T,)` or series `(T, feature_size)`, and gives logits
    `(B, num_classes)`. `RNNDataModule.data_info` supplies the first three arguments.

    Args:
        num_classes: The number of classes.
        vocab_size: The number of token ids, for text. Give this or `feature_size`.
        feature_size: The channels of a step, for series.
        cell: `"rnn"`, `"gru"` or `"lstm"`.
        embedding_size: The size of a token's embedding. Series have none.
        hidden_size: The size of the state, in each direction.
        layers: The number of stacked cells.
        bidirectional: Whether each sequence is also read backwards.
        dropout: The dropout rate of the inputs, between layers, and of the pooled states.
        label_smoothing: The share of each training target that is spread over all classes.
        multi_label: Targets are a 0 or 1 for each class. The DataModule's `data_info` supplies it.
        lr: AdamW's highest learning rate. The default is 0.001; the config's is 0.003.
        weight_decay: AdamW's weight decay, for all parameters but biases and norms.
        warmup_steps: Steps until the rate reaches `lr`. The default is 50; the config's is 20.
        decay_epochs: Epochs over which the rate falls in a line to 1%. `None` keeps it level.

    Raises:
        InputError: If an option is out of range or names nothing known.
        TypeError: If an option does not exist. The message suggests the nearest.

    Example:
        >>> from lightning_collate import pad_and_pack
        >>> packed, _ = pad_and_pack([(torch.rand(5, 2), 0), (torch.rand(3, 2), 1)])
        >>> RNNClassifier(num_classes=4, feature_size=2)(packed).shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        *,
        num_classes: int,
        vocab_size: int | None = None,
        feature_size: int | None = None,
        cell: str = "gru",
        embedding_size: int = EMBEDDING_SIZE,
        hidden_size: int = 128,
        layers: int = 1,
        bidirectional: bool = True,
        dropout: float = 0.2,
        label_smoothing: float = 0.0,
        multi_label: bool = False,
        lr: float = base.LR,
        weight_decay: float = base.WEIGHT_DECAY,
        warmup_steps: int = base.WARMUP_STEPS,
        decay_epochs: float | None = None,
    ) -> None:
        super().__init__(label_smoothing, multi_label, lr, weight_decay, warmup_steps, decay_epochs)
        require_count(embedding_size=embedding_size, hidden_size=hidden_size, layers=layers)
        base.require_number(at_most=1, dropout=dropout)
        if not vocab_size and not feature_size:
            raise InputError("RNNClassifier needs vocab_size for text, or feature_size for series")
        if not vocab_size:
            base.warn_if_set("embedding_size", embedding_size, EMBEDDING_SIZE, "on series")
        self.embedding = nn.Embedding(vocab_size, embedding_size) if vocab_size else None
        if self.embedding is not None:  # small, so that a token unseen in training matters little
            nn.init.normal_(self.embedding.weight, std=0.3)
        self.dropout = nn.Dropout(dropout)
        self.rnn = base.choice("cell", cell, {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM})(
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
        states, real = self._states(sequences, self.dropout(data.to(self.head.weight.dtype)))
        mean = (base.widened(states).sum(dim=0) / real.sum(dim=0)[:, None]).to(states.dtype)
        pooled = [mean, states.masked_fill(~real[..., None], -torch.inf).amax(dim=0)]
        return self.head(self.dropout(torch.cat(pooled, dim=1)))

    @torch.compiler.disable  # It traces no RNN, and loses a PackedSequence between graphs.
    def _states(self, sequences: PackedSequence, data: Tensor) -> tuple[Tensor, Tensor]:
        return unpacked(sequences, self.rnn(sequences._replace(data=data))[0].data)
