"""Grouped against random batches, in validation score and time: `make bench-quality`.

Each run has one thread, and two run at a time. Validation is not timed. Numbers as arguments add
runs with that `randomness`.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything

import lightning_collate as lc
from benchmarks.data import SURNAMES, TATOEBA, find
from lightning_collate.app.quiet import quiet_frameworks

SEEDS = (0, 1, 2)
Curve = list[tuple[float, float]]  # seconds of training, score


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.curve: Curve = []
        self.seconds = self.since = 0.0

    def on_train_start(self, *_: Any) -> None:
        self.since = time.perf_counter()

    def on_validation_start(self, *_: Any) -> None:
        self.seconds += time.perf_counter() - self.since

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        self.curve.append((self.seconds, trainer.callback_metrics[model.monitor].item()))
        self.since = time.perf_counter()


def tatoeba(options: dict[str, Any], epochs: int) -> tuple[Any, Any]:
    """A fifth of the pairs and a small model, to fit two cores."""
    datamodule = lc.Seq2SeqDataModule(
        find(TATOEBA), val_fraction=0.01, test_fraction=0.79, max_vocab_size=1500, **options
    )
    shape: dict[str, Any] = {"hidden_size": 64, "layers": 1, "heads": 2, "dropout": 0.0}
    return datamodule, lc.Translator(**datamodule.data_info, **shape, lr=0.006, decay_epochs=epochs)


def surnames(options: dict[str, Any], epochs: int) -> tuple[Any, Any]:
    datamodule = lc.RNNDataModule(find(SURNAMES), tokenizer="chars", **options)
    model = lc.RNNClassifier(**datamodule.data_info, hidden_size=64, lr=0.005, decay_epochs=epochs)
    return datamodule, model


def run(task: Any, epochs: int, seed: int, options: dict[str, Any]) -> Curve:
    torch.set_num_threads(1)
    seed_everything(seed, verbose=False)
    datamodule, model = task(options, epochs)
    stopwatch = Stopwatch()
    with quiet_frameworks():
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            num_sanity_val_steps=0,
            callbacks=[stopwatch],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, datamodule)
    return stopwatch.curve


def report(task: str, name: str, curves: list[Curve]) -> None:
    """The mean curve, as score (seconds) after each epoch, and each seed's last score."""
    means = [map(statistics.mean, zip(*epoch, strict=True)) for epoch in zip(*curves, strict=True)]
    points = ", ".join(f"{score:.4g} ({seconds:.1f} s)" for seconds, score in means)
    print(
        f"| {task} | {name} | {points} | {', '.join(f'{c[-1][1]:.4g}' for c in curves)} |",
        flush=True,
    )


if __name__ == "__main__":
    kinds: dict[str, Any] = {"grouped": {}, "random": {"group": False}}
    kinds |= {f"randomness={value}": {"randomness": float(value)} for value in sys.argv[1:]}
    arms = [
        (task, epochs, name) for task, epochs in ((surnames, 6), (tatoeba, 3)) for name in kinds
    ]
    arms.append((tatoeba, 4, "grouped"))  # what fits into the time of three random epochs
    print("| Data | Batches | Mean score (training time) after each epoch | Last score a seed |")
    print("|---|---|---|---|")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        pending = [
            [pool.submit(run, task, epochs, seed, kinds[name]) for seed in SEEDS]
            for task, epochs, name in arms
        ]
        for (task, _, name), jobs in zip(arms, pending, strict=True):
            report(task.__name__, name, [job.result() for job in jobs])
