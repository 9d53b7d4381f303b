"""Real tokens a second of Transformer training: `python -m benchmarks.training_speed`."""

import random
from functools import partial
from typing import Any

import torch

import lightning_collate as lc
from benchmarks.data import TATOEBA, find, pairs_name
from benchmarks.timing import Row, compare, markdown_table

BATCH_SIZE = 128
BATCHES = 16


def rows() -> list[Row]:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    path = find(TATOEBA)
    datamodule = lc.Seq2SeqDataModule(path, batch_size=BATCH_SIZE)
    dataset = datamodule.datasets["train"]
    lengths = datamodule.sample_sizes(dataset, "train").sum(axis=1)
    torch.manual_seed(0)
    model = lc.Translator(**datamodule.data_info)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(batches: list[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            model._token_loss(batch, 0.0)[0].backward()
            optimizer.step()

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
    results = []
    for name, order, reach in peers:
        peer, tokens = workload(list(torch.utils.data.BatchSampler(order, BATCH_SIZE, False)))
        work = f"Transformer training on {pairs_name(path)}, 1,000 real tokens"
        row = compare(work, name, ours, peer, reach=reach, rounds=4)
        ratios = {
            key: getattr(row, key) * our_tokens / tokens for key in ("speedup", "low", "high")
        }
        times = {"ours": 1000 * row.ours / our_tokens, "peer": 1000 * row.peer / tokens}
        results.append(row._replace(**ratios, **times))
    return results


if __name__ == "__main__":
    print(markdown_table(rows()))
