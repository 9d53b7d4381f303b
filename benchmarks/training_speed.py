"""Real tokens a second of Transformer training: `python -m benchmarks.training_speed`."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

import lightning_collate as lc
from benchmarks.data import TATOEBA, find, pairs_name
from benchmarks.timing import Row, compare, markdown_table
from benchmarks.translators import OurTranslator, PlainTransformer

BATCH_SIZE = 128
BATCHES = 12
SHAPE = {"hidden_size": 128, "layers": 2, "heads": 4, "dropout": 0.1}  # `Translator`'s own


def rows(device: str = "cpu", batches: int = BATCHES, batch_size: int = BATCH_SIZE) -> list[Row]:
    path = find(TATOEBA)
    datamodule = lc.Seq2SeqDataModule(path, batch_size=batch_size)
    torch.manual_seed(0)
    models: dict[str, Any] = {
        "Translator": OurTranslator(datamodule.vocab_size, **SHAPE),
        "nn.Transformer": PlainTransformer(datamodule.vocab_size, **SHAPE, norm_first=False),
    }
    trainings = {f"`{name}`": _trainer(model.to(device), device) for name, model in models.items()}
    return [
        row._replace(work=f"training {name} on {pairs_name(path)}, 1,000 real tokens")
        for name, train in trainings.items()
        for row in _against_peers(datamodule, train, batches)
    ]


def _trainer(model: Any, device: str) -> Callable[[list[Any]], None]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    on_gpu = device == "cuda"

    def train(batches: list[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            model.loss(move_data_to_device(batch, device) if on_gpu else batch).backward()
            optimizer.step()
        if on_gpu:  # or only the queueing of the work would be timed
            torch.cuda.synchronize()

    return train


def _against_peers(
    datamodule: Any, train: Callable[[list[Any]], None], count: int
) -> Iterator[Row]:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    dataset, batch_size = datamodule.datasets["train"], datamodule.batch_size
    lengths = datamodule.sample_sizes(dataset, "train").sum(axis=1)

    def workload(epoch: list[list[int]]) -> tuple[Any, int]:
        """Batches from all over the epoch's range of sizes, and their real tokens."""
        by_size = sorted(epoch, key=lambda rows: lengths[rows].max())
        chosen = [by_size[(2 * n + 1) * len(epoch) // (2 * count)] for n in range(count)]
        batches = [lc.pad_batch(dataset.__getitems__(rows)) for rows in chosen]
        return partial(train, batches), sum(int(lengths[rows].sum()) for rows in chosen)

    ours, our_tokens = workload(list(datamodule.train_dataloader().plan))
    peers = [
        ("random batches", random.Random(0).sample(range(len(dataset)), len(dataset)), 2.2),
        # Given both sides' length, the best that its one number a sample can say.
        ("transformers' grouping", LengthGroupedSampler(batch_size, lengths=lengths.tolist()), 1.5),
    ]
    for name, order, reach in peers:
        peer, tokens = workload(list(torch.utils.data.BatchSampler(order, batch_size, False)))
        row = compare("", name, ours, peer, reach=reach, rounds=3)
        ratios = {
            key: getattr(row, key) * our_tokens / tokens for key in ("speedup", "low", "high")
        }
        times = {"ours": 1000 * row.ours / our_tokens, "peer": 1000 * row.peer / tokens}
        yield row._replace(**ratios, **times)


if __name__ == "__main__":
    print(markdown_table(rows()))
