"""Real tokens a second of training on random steps: `python -m benchmarks.training_speed`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import lightning_collate as lc
from benchmarks.data import TATOEBA, find, pairs_name
from benchmarks.timing import Row, compare, markdown_table
from benchmarks.translators import OurTranslator, PaddedTranslator, PlainTransformer

SHAPE = {"hidden_size": 160, "layers": 2, "heads": 4, "dropout": 0.0}  # `experiment=tatoeba`'s
MICRO_BATCHES = 8
Steps = list[list[Any]]  # each optimiser step's batches


def rows(device: str = "cpu", steps: int = 12, batch_size: int = 96) -> list[Row]:
    path = find(TATOEBA)
    datamodule = lc.Seq2SeqDataModule(path, max_vocab_size=4000)
    torch.manual_seed(0)
    found = [
        *_ragged_attention(datamodule, device, steps, batch_size),
        _global_batches(datamodule, device, -(-steps // 6), batch_size * 2 // 3),
    ]
    return [
        row._replace(work=f"{row.work}, {pairs_name(path)}, 1,000 real tokens") for row in found
    ]


def _ragged_attention(datamodule: Any, device: str, steps: int, size: int) -> Iterator[Row]:
    ours, peer = (
        kind(datamodule.vocab_size, **SHAPE) for kind in (OurTranslator, PaddedTranslator)
    )
    peer.load_state_dict(ours.state_dict())
    sizes = datamodule.sizes_of("train")

    def batches(group: bool) -> Steps:
        """From all over the epoch's range of sizes."""
        epoch = lc.BatchPlan(sizes, batch_size=size, group=group)
        by_size = sorted(epoch, key=lambda rows: sizes[rows].max(axis=0).sum())
        chosen = [by_size[(2 * n + 1) * len(by_size) // (2 * steps)] for n in range(steps)]
        return [[_batch(datamodule, rows)] for rows in chosen]

    random = batches(group=False)
    torch.testing.assert_close(ours.loss(random[0][0]), peer.loss(random[0][0]))
    for name, theirs, reach in (("random", random, 1.85), ("grouped", batches(group=True), 0.95)):
        arms = (_training(*arm, datamodule, device) for arm in ((ours, random), (peer, theirs)))
        yield _per_token("`Translator`, random batches", f"padded, on {name} batches", *arms, reach)


def _global_batches(datamodule: Any, device: str, steps: int, size: int) -> Row:
    """Both arms take the same samples in each step, and so the same gradient."""
    model = PlainTransformer(datamodule.vocab_size, **SHAPE)
    sizes, count = datamodule.sizes_of("train"), steps * MICRO_BATCHES
    plan = lc.BatchPlan(sizes, global_batch_size=MICRO_BATCHES * size, batch_size=size)
    cut = list(plan)[:count]
    by_step = [cut[n : n + MICRO_BATCHES] for n in range(0, count, MICRO_BATCHES)]
    shuffle = np.random.default_rng(0).permutation
    shuffled = [np.split(shuffle(np.concatenate(step)), MICRO_BATCHES) for step in by_step]
    ours, theirs = (
        [[_batch(datamodule, rows) for rows in s] for s in arm] for arm in (by_step, shuffled)
    )
    gradients = []
    for arm in (ours, theirs):
        model.zero_grad()
        _accumulate(model, arm[0], lambda batch: batch)
        gradients.append(model.output.weight.grad.clone())
    torch.testing.assert_close(*gradients)
    arms = (_training(model, arm, datamodule, device) for arm in (ours, theirs))
    work = f"`nn.Transformer`, `global_batch_size` of {MICRO_BATCHES} x {size}"
    return _per_token(work, "a shuffled DataLoader", *arms, 2.2)


def _batch(datamodule: Any, rows: Any) -> Any:
    return lc.pad_batch(datamodule.datasets["train"].__getitems__(rows))


def _accumulate(model: Any, step: list[Any], move: Callable[[Any], Any]) -> None:
    counts = [int(batch.targets.count_nonzero()) for batch in step]
    for batch, count in zip(step, counts, strict=True):
        (model.loss(move(batch)) * (count / sum(counts))).backward()


def _training(
    model: Any, steps: Steps, datamodule: Any, device: str
) -> tuple[Callable[[], None], int]:
    """What takes these steps, and their real tokens."""
    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
    move = partial(datamodule.transfer_batch_to_device, device=device, dataloader_idx=0)

    def train() -> None:
        for step in steps:
            optimizer.zero_grad()
            _accumulate(model, step, move)
            optimizer.step()
        if device == "cuda":  # or only the queueing of the work would be timed
            torch.cuda.synchronize()

    sides = (side for step in steps for batch in step for side in batch.inputs)
    return train, sum(int(side.count_nonzero()) for side in sides)


def _per_token(work: str, peer_name: str, ours: Any, peer: Any, reach: float) -> Row:
    row = compare(work, peer_name, ours[0], peer[0], reach=reach, rounds=5)
    ratios = {key: getattr(row, key) * ours[1] / peer[1] for key in ("speedup", "low", "high")}
    return row._replace(**ratios, ours=1000 * row.ours / ours[1], peer=1000 * row.peer / peer[1])


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(markdown_table(rows()))
