"""Real tokens a second of Transformer training: `python -m benchmarks.training_speed`."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lightning_collate as lc
from benchmarks.data import TATOEBA, find, pairs_name
from benchmarks.timing import Row, compare, markdown_table

BATCH_SIZE = 128
BATCHES = 12


class PlainTransformer(nn.Module):
    """As most people write one, in `Translator`'s size: padded positions get logits too."""

    def __init__(self, vocab_size: int, size: int = 128) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, size), nn.Embedding(512, size)
        self.network = nn.Transformer(size, 4, 2, 2, 3 * size, batch_first=True)
        self.output = nn.Linear(size, vocab_size)

    def loss(self, batch: Any) -> Tensor:
        (source, target), labels = batch
        x, y = (
            self.tokens(side) + self.positions.weight[: side.shape[1]]
            for side in (source, F.pad(target[:, :-1], (1, 0), value=1))
        )
        hidden = self.network(
            x,
            y,
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(y.shape[1]),
            src_key_padding_mask=source == 0,
            memory_key_padding_mask=source == 0,
        )
        return F.cross_entropy(self.output(hidden).flatten(0, 1), labels.flatten(), ignore_index=0)


def rows() -> list[Row]:
    path = find(TATOEBA)
    datamodule = lc.Seq2SeqDataModule(path, batch_size=BATCH_SIZE)
    torch.manual_seed(0)
    translator = lc.Translator(**datamodule.data_info)
    plain = PlainTransformer(datamodule.vocab_size)
    trainings = {
        "`Translator`": _trainer(translator, lambda batch: translator._token_loss(batch, 0.0)[0]),
        "`nn.Transformer`": _trainer(plain, plain.loss),
    }
    return [
        row._replace(work=f"training {name} on {pairs_name(path)}, 1,000 real tokens")
        for name, train in trainings.items()
        for row in _against_peers(datamodule, train)
    ]


def _trainer(model: nn.Module, loss: Callable[[Any], Tensor]) -> Callable[[list[Any]], None]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(batches: list[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()

    return train


def _against_peers(datamodule: Any, train: Callable[[list[Any]], None]) -> Iterator[Row]:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    dataset = datamodule.datasets["train"]
    lengths = datamodule.sample_sizes(dataset, "train").sum(axis=1)

    def workload(epoch: list[list[int]]) -> tuple[Any, int]:
        """Batches from all over the epoch's range of sizes, and their real tokens."""
        by_size = sorted(epoch, key=lambda rows: lengths[rows].max())
        chosen = [by_size[(2 * n + 1) * len(epoch) // (2 * BATCHES)] for n in range(BATCHES)]
        batches = [lc.pad_batch(dataset.__getitems__(rows)) for rows in chosen]
        return partial(train, batches), sum(int(lengths[rows].sum()) for rows in chosen)

    ours, our_tokens = workload(list(datamodule.train_dataloader().plan))
    peers = [
        ("random batches", random.Random(0).sample(range(len(dataset)), len(dataset)), 2.2),
        # Given both sides' length, the best that its one number a sample can say.
        ("transformers' grouping", LengthGroupedSampler(BATCH_SIZE, lengths=lengths.tolist()), 1.5),
    ]
    for name, order, reach in peers:
        peer, tokens = workload(list(torch.utils.data.BatchSampler(order, BATCH_SIZE, False)))
        row = compare("", name, ours, peer, reach=reach, rounds=3)
        ratios = {
            key: getattr(row, key) * our_tokens / tokens for key in ("speedup", "low", "high")
        }
        times = {"ours": 1000 * row.ours / our_tokens, "peer": 1000 * row.peer / tokens}
        yield row._replace(**ratios, **times)


if __name__ == "__main__":
    print(markdown_table(rows()))
