"""What exactness adds to a step that does nothing: `python -m benchmarks.overhead`."""

import logging
import statistics
import tempfile
import time
import warnings
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_collate as lc

BATCH_SIZE, WARM_UP, STRETCH = 32, 60, 50


class Empty(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.weight * 1

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.0)


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.process_time())


def seconds_a_step(is_ours: bool, device: str, steps: int) -> float:
    """Both arms stack the same samples, so they differ in the loader and the callback alone."""
    samples = list(torch.ones(steps * BATCH_SIZE, 4))
    with tempfile.TemporaryDirectory() as folder:
        if is_ours:
            loader: Any = lc.PlannedLoader(
                samples, lc.BatchPlan(len(samples), batch_size=BATCH_SIZE)
            )
            saver: Any = lc.ExactCheckpoint(folder, monitor=None)
        else:
            loader, saver = DataLoader(samples, BATCH_SIZE, shuffle=True), ModelCheckpoint(folder)
        quiet: Any = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        callbacks = [saver, watch := Stopwatch()]
        Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, **quiet).fit(
            Empty(), loader
        )
    # The quickest stretch is the least disturbed. Each is long enough to hold the periodic work.
    marks = watch.times[WARM_UP::STRETCH]
    return min(end - start for start, end in pairwise(marks)) / STRETCH


def table(device: str = "cpu", rounds: int = 21, steps: int = 500) -> str:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    pairs = [[seconds_a_step(ours, device, steps) for ours in (False, True)] for _ in range(rounds)]
    stock, ours = (1e6 * statistics.median(times) for times in zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles(b / a for a, b in pairs)
    return (
        "| A DataLoader and `ModelCheckpoint` | Ours | Ratio (quartiles) |\n|--:|--:|--:|\n"
        f"| {stock:.0f} µs | {ours:.0f} µs | {ratio:.2f}x ({low:.2f} to {high:.2f}) |"
    )


def reseeding_table(device: str, steps: int = 200) -> str:
    """cuDNN makes an RNN's dropout state anew after each seeding, as `ExactCheckpoint` does."""
    cell = torch.nn.GRU(64, 128, num_layers=2, dropout=0.2).to(device)
    inputs, found = torch.ones(40, 32, 64, device=device), []
    module = torch.get_device_module(device)
    for seeds in (False, False, True):  # The first warms up.
        start = time.perf_counter()
        for step in range(steps):
            if seeds:
                torch.manual_seed(step)
            cell(inputs)[0].sum().backward()
        module.synchronize()
        found.append(1e6 * (time.perf_counter() - start) / steps)
    return (
        "| A step of a GRU with dropout | Seeded before each |\n|--:|--:|\n"
        f"| {found[1]:.0f} µs | {found[2]:.0f} µs |"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(table())
