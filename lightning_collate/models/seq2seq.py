"""A translator: an attention GRU or a Transformer, scored by sacrebleu."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sacrebleu import BLEU, CHRF
from torch import Tensor, nn

from lightning_collate.core.arrays import on_host, to_device
from lightning_collate.core.kernels import row_positions
from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.core.sequences import Seq2SeqRows
from lightning_collate.errors import InputError, require_count
from lightning_collate.models import base
from lightning_collate.models.translation_networks import (
    AttentionGRU,
    Sentences,
    Transformer,
    beam_search,
)

HEADS = 4
CPU_LOGIT_ROWS = 512
HAN = re.compile("[\u3400-\u9fff]")
# Kana, Thai, Lao, Tibetan, Burmese and Khmer
UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]")


class Translator(base.ReferenceModel):
    """Translates token ids with a Transformer or an attention GRU, and scores BLEU and chrF.

    It trains on batches `((source (B, S), target (B, T)), target)`, or the Transformer on
    the shared rows of `Seq2SeqDataModule(row_length=...)`. The source, the target and the output
    layer share one embedding. `Seq2SeqDataModule.data_info` supplies the first four arguments.

    Args:
        vocab_size: The number of token ids.
        pad_id: The id of padding.
        sos_id: The id that the decoder starts from.
        eos_id: The id that ends a sentence.
        architecture: `"transformer"` or `"gru"`.
        hidden_size: The size of embeddings and states. A Transformer needs a multiple of
            `2 * heads`.
        layers: The encoder's layers.
        decoder_layers: The decoder's layers; by default as many.
        heads: The Transformer's attention heads.
        dropout: The dropout rate of the embeddings and of each block's output.
        label_smoothing: The share of each training target that is spread over all tokens.
        beam_size: The beams of `translate`; 1 is greedy. Validation during `fit` is always greedy.
        lr: AdamW's highest learning rate. The default is 0.001; the config's is 0.002.
        weight_decay: AdamW's weight decay, for all parameters but biases and norms.
        warmup_steps: Steps until the rate reaches `lr`. The default is 50, as is the config's.
        decay_epochs: Epochs over which the rate falls in a line to 1%. `None` keeps it level.

    Raises:
        InputError: If an option is out of range or names nothing known.
        TypeError: If an option does not exist. The message suggests the nearest.

    Example:
        >>> model = Translator(vocab_size=20, hidden_size=16).eval()
        >>> len(model.translate(torch.tensor([[5, 6, 2], [7, 2, 0]])))
        2
    """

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
        heads: int = HEADS,
        dropout: float = 0.1,
        label_smoothing: float = 0.0,
        beam_size: int = 4,
        lr: float = base.LR,
        weight_decay: float = base.WEIGHT_DECAY,
        warmup_steps: int = base.WARMUP_STEPS,
        decay_epochs: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, warmup_steps, decay_epochs)
        require_count(hidden_size=hidden_size, heads=heads, beam_size=beam_size)
        require_count(layers=layers, decoder_layers=decoder_layers)
        base.require_number(at_most=1, dropout=dropout, label_smoothing=label_smoothing)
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
        self.network = base.choice("architecture", architecture, networks)()
        if isinstance(self.network, AttentionGRU):
            base.warn_if_set("heads", heads, HEADS, "on the gru")
        self.loss = base.WeightedMean()
        self._outputs: list[tuple[int, tuple[int, list[int]]]] = []

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Logits `(real target tokens, vocabulary)`: no layer but attention sees padding."""
        hidden, _ = self._decoded(((source, target), target), may_start_with_sos=False)
        return F.linear(hidden, self.embedding.weight)

    def translate(self, source: Tensor, beam_size: int | None = None) -> list[list[int]]:
        """The ids of each row's translation, without EOS, for padded ids `(B, S)`."""
        return beam_search(
            self._next_token,
            self._encode(source),
            limits=3 * (source != self.pad_id).sum(dim=1) + 10,
            beam_size=beam_size or self.beam_size,
            sos_id=self.sos_id,
            eos_id=self.eos_id,
        )

    def training_step(self, batch: Any) -> Tensor:
        loss, tokens = self.token_loss(batch, self.label_smoothing)
        self.log_training_loss(loss, tokens)
        return self.scaled(loss) if self._counts_tokens() else loss

    def predict_step(self, batch: Any) -> list[list[int]]:
        return self.translate(batch[0][0])

    def on_train_start(self) -> None:
        if self.trainer.val_dataloaders:
            _source_of(self.trainer.val_dataloaders)  # refuses now, not after an epoch

    def evaluate(self, batch: Any, indices: list[int]) -> None:
        self.loss.update(*self.token_loss(batch, 0.0))
        outputs = self.translate(batch[0][0], 1 if self.trainer.state.fn == "fit" else None)
        self._outputs += [(i, (i, ids)) for i, ids in zip(indices, outputs, strict=True)]

    def scores(self, split: str) -> dict[str, Any]:
        # sacrebleu itself: torchmetrics' chrF is wrong once a sentence scores zero.
        indices, outputs = zip(*from_all_ranks(self._outputs), strict=True)
        self._outputs = []
        info = _source_of(getattr(self.trainer, f"{split}_dataloaders"))
        references = info["references"](list(indices))
        # A source with several rows is scored once, against all its translations.
        scored = [n for n, each in enumerate(references) if each]
        texts = info["decode"]([outputs[n] for n in scored])
        streams = list(zip_longest(*(references[n] for n in scored)))
        bleu = BLEU(tokenize=_tokenizer_for(streams[0]), force=True)
        return {
            "loss": self.loss,
            "bleu": bleu.corpus_score(texts, streams).score,
            "chrf": CHRF().corpus_score(texts, streams).score,
        }

    def token_loss(self, batch: Any, smoothing: float = 0.0) -> tuple[Tensor, int]:
        """The mean loss over the target tokens of padded pairs or shared rows, and their count."""
        hidden, labels = self._decoded(batch)
        # A CPU keeps a few rows of logits in its cache, and need not map fresh memory for them.
        rows = CPU_LOGIT_ROWS if hidden.is_cpu and not torch.compiler.is_compiling() else None
        parts = (
            zip(hidden.split(rows), labels.split(rows), strict=True) if rows else [(hidden, labels)]
        )
        options: Any = {"label_smoothing": smoothing, "reduction": "sum"}
        losses = [
            F.cross_entropy(F.linear(x, self.embedding.weight).float(), y, **options)
            for x, y in parts
        ]
        return torch.stack(losses).sum() / len(labels), len(labels)

    def _used_outside_forward(self) -> list[nn.Module]:
        parts = (each for each in self.network.modules() if hasattr(each, "remember"))
        return [self.embedding, self.network, *parts]

    def _counts_tokens(self) -> bool:
        """With `token_mean=False` each batch counts alike."""
        plan = getattr(self._trainer and self.trainer.train_dataloader, "plan", None)
        return plan is not None and plan.loss_counts is not None

    def _decoded(self, batch: Any, may_start_with_sos: bool = True) -> tuple[Tensor, Tensor]:
        """The decoder's outputs and the labels, of the real target tokens."""
        source, target, labels = self._without_padding(batch, may_start_with_sos)
        if isinstance(self.network, Transformer):
            x, y = self._embed(source.tokens), self._embed(target.tokens)
            hidden = self.network(x, y, source, target)
        elif isinstance(batch, Seq2SeqRows):
            raise InputError("a GRU cannot share rows: unset row_length, or use the transformer")
        else:
            hidden = self._by_gru(batch[0][0], source, target)
        return hidden, labels

    @torch.compiler.disable
    def _without_padding(
        self, batch: Any, may_start_with_sos: bool
    ) -> tuple[Sentences, Sentences, Tensor]:
        """The sources, the decoder's inputs, and the labels. The host finds them, so none waits."""
        if isinstance(batch, Seq2SeqRows):
            source, target, labels = batch.source, batch.target, batch.target
            sources, targets = (
                on_host(x).numpy() for x in (batch.source_segments, batch.target_segments)
            )
        else:
            (source, target), labels = batch
            rows = np.arange(len(source))[:, None]
            sources, targets = (
                np.where(on_host(x) != self.pad_id, rows, -1) for x in (source, labels)
            )
        count, ids = int(sources.max()) + 1, on_host(target).numpy()
        cells, positions, offsets = _real_cells(targets, count)
        # As BERT's and BART's do. The decoder is given its SOS, and must not learn to write it.
        starts = ids.ravel()[cells[positions == 0]]
        if may_start_with_sos and self.sos_id != self.eos_id and (starts == self.sos_id).all():
            targets = targets.copy()
            targets.flat[cells[positions == 0]] = -1
            cells, positions, offsets = _real_cells(targets, count)
        shifted = np.where(positions, ids.ravel()[cells - 1], self.sos_id)
        source_cells, source_positions, source_offsets = _real_cells(sources, count)
        tokens = on_host(source).numpy().ravel()[source_cells]
        arrays = (
            tokens,
            source_positions,
            shifted,
            positions,
            on_host(labels).numpy().ravel()[cells],
        )
        moved = to_device(np.concatenate(arrays), source.device).split(list(map(len, arrays)))
        return (
            Sentences(moved[0], moved[1], source_offsets),
            Sentences(moved[2], moved[3], offsets),
            moved[4],
        )

    def _by_gru(self, padded_source: Tensor, source: Sentences, target: Sentences) -> Tensor:
        assert isinstance(self.network, AttentionGRU)
        lengths = target.offsets.diff().numpy()
        real = np.arange(lengths.max()) < lengths[:, None]
        cells = to_device(np.flatnonzero(real), padded_source.device)
        shifted = target.tokens.new_full((real.size,), self.pad_id).index_copy(
            0, cells, target.tokens
        )
        y, mask = self._embed(shifted.view(real.shape)), padded_source != self.pad_id
        state = self.network.encode(self._embed(padded_source), mask, source.offsets.diff())
        return self.network.decode(y, state)[0].flatten(0, 1).index_select(0, cells)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens) * 2 * self.embedding.embedding_dim**0.5)

    def _encode(self, source: Tensor) -> list[Tensor]:
        return self.network.encode(self._embed(source), source != self.pad_id)

    def _next_token(self, tokens: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        hidden, state = self.network.decode(self._embed(tokens[:, None]), state)
        logits = F.linear(hidden[:, 0], self.embedding.weight).float()
        logits[:, [self.pad_id, self.sos_id]] = -torch.inf
        return logits.log_softmax(dim=1), state


def _real_cells(samples: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """From each cell's sample, or -1: the real cells, their positions, and the samples' offsets."""
    cells = np.flatnonzero(samples >= 0)
    lengths = np.bincount(samples.ravel()[cells], minlength=count)
    return cells, row_positions(lengths), torch.from_numpy(np.append(0, lengths.cumsum()))


def _tokenizer_for(texts: Sequence[str]) -> str:
    """sacrebleu's name for it. Its default parts words at spaces, which some scripts lack."""
    text = "".join(texts)
    han, others = len(HAN.findall(text)), len(UNSPACED.findall(text))
    if han + others < 0.1 * len(text) or not han + others:
        return "13a"
    return "zh" if others < 0.05 * han else "char"


def _source_of(loader: Any) -> Any:
    """How to decode this loader's samples, and their reference texts."""
    if not (hasattr(loader, "context") and "references" in loader.context.info):
        raise InputError("Translator is scored on one loader of a Seq2SeqDataModule")
    return loader.context.info
