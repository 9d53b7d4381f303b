"""How well and how fast global batches are cut, and their loss curves: `make bench-global`."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer, seed_everything
from matplotlib.figure import Figure

import lightning_collate as lc
from benchmarks.data import GSM8K, SMS, TATOEBA, find
from lightning_collate.loading.steps import Position

RANKS, STEPS = 8, 100
PICTURE = Path("runs/bench/ranks.png")


def against_rebalancing(sizes: np.ndarray, batch_size: int) -> float:
    """The cells of the peer's slowest rank over ours, on the same steps."""
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    size = RANKS * batch_size
    shards = [{"rank": rank, "world_size": RANKS} for rank in range(RANKS)]
    plans = [lc.BatchPlan(sizes, global_batch_size=size, **shard) for shard in shards]
    ours = list(zip(*plans, strict=True))[: min(STEPS, len(sizes) // size)]
    drawn = sizes[np.concatenate([part for step in ours for part in step])]
    lengths = drawn.sum(axis=1).tolist()
    peers = (BatchRebalanceSampler(lengths, size, RANKS, 1, False, rank=n) for n in range(RANKS))

    def slowest(steps: Any, widths: np.ndarray) -> int:
        return sum(max(len(p) * widths[p].max(axis=0).sum() for p in step) for step in steps)

    return slowest(zip(*peers, strict=True), drawn) / slowest(ours, sizes)


def planning_seconds(sizes: np.ndarray, batch_size: int) -> float:
    """A million samples, with 64 micro-batches a step."""
    many = sizes[np.random.default_rng(0).integers(len(sizes), size=10**6)]
    options = {"global_batch_size": 64 * batch_size, "batch_size": batch_size}
    start = time.perf_counter()
    lc.BatchPlan(many, rank=0, world_size=RANKS, **options).steps(Position())
    return time.perf_counter() - start


def table() -> str:
    data = {
        "Tatoeba": (lc.Seq2SeqDataModule(find(TATOEBA), max_vocab_size=4000), 64),
        "GSM8K": (lc.LanguageModelDataModule(find(GSM8K), row_length=None), 8),
        "SMS spam": (lc.RNNDataModule(find(SMS)), 32),
    }
    lines = ["| Data | Samples a rank | The peer's slowest rank over ours | Planning 1M samples |"]
    lines.append("|---|--:|--:|--:|")
    for name, (datamodule, size) in data.items():
        sizes = datamodule.sizes_of("train")
        gain, seconds = against_rebalancing(sizes, size), planning_seconds(sizes, size)
        name = name if datamodule.path else f"generated, in place of {name}"
        lines.append(f"| {name} | {size} | {gain:.2f}x | {seconds:.1f} s |")
    return "\n".join(lines)


class Losses(Callback):
    """Saves the validation loss after every few optimiser steps."""

    def __init__(self, file: Path) -> None:
        self.file, self.points = file, []

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        step = trainer.global_step
        if trainer.is_global_zero and step and step % 5 == 0 and step not in dict(self.points):
            held_out = trainer.datamodule.datasets["val"].__getitems__(range(100))
            with torch.no_grad():
                self.points.append((step, float(model.token_loss(lc.pad_batch(held_out))[0])))
            np.save(self.file, self.points)


def curve(ranks: int, folder: str) -> np.ndarray:
    seed_everything(0, verbose=False)
    options = {"max_vocab_size": 4000, "global_batch_size": 128, "batch_size": 32}
    datamodule = lc.Seq2SeqDataModule(find(TATOEBA), **options)
    model = lc.Translator(**datamodule.data_info, hidden_size=64, layers=1, dropout=0.0, lr=0.005)
    Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_spawn" if ranks > 1 else "auto",
        max_steps=STEPS,
        limit_val_batches=0,
        callbacks=[Losses(file := Path(folder, f"{ranks}.npy"))],
        barebones=True,
    ).fit(model, datamodule)
    return np.load(file)


def draw_curves() -> float:
    """Returns the largest difference between the runs' losses."""
    with tempfile.TemporaryDirectory() as folder:
        curves = {ranks: curve(ranks, folder) for ranks in (1, 2, 4)}
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="optimiser step", ylabel="validation loss")
    for (ranks, points), style in zip(curves.items(), ("-", "o", "+"), strict=True):
        axes.plot(*points.T, style, label=f"devices={ranks}", fillstyle="none", markersize=9)
    axes.legend()
    PICTURE.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PICTURE, dpi=100)
    return float(np.ptp([points[:, 1] for points in curves.values()], axis=0).max())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(table())
    print(f"The losses on 1, 2 and 4 ranks differ by {draw_curves():.1e} at most: {PICTURE}")
