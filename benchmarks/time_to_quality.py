"""Random, grouped and shared-row batches in validation loss and time: `make bench-quality`.

Give model names as arguments to run only those. One thread; the arms of a seed take their steps in
turn in one process, and time is the process's CPU time, so a busy machine slows all arms alike.
Planning and collating are timed, and validation is not.
"""

import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import lightning_collate as lc
from benchmarks.data import TATOEBA, find
from benchmarks.translators import MODELS, PAD
from lightning_collate.core.sequences import pairs_in_rows

SEEDS = (0, 1, 2)
EPOCHS = 3
SHAPE = {"hidden_size": 64, "layers": 1, "heads": 2, "dropout": 0.0}
LR, WARMUP_STEPS = 0.006, 50
# 13 such rows hold as many tokens as 64 pairs.
ARMS: dict[str, dict[str, Any]] = {
    "random": {"batch_size": 64, "group": False},
    "grouped": {"batch_size": 64},
    "shared rows": {"batch_size": 13, "row_length": (64, 72)},
}


class Run:
    """One model's training on one kind of batches, with a rate that falls to 1% at the end."""

    def __init__(self, data: Any, model: str, arm: str, seed: int, epochs: int) -> None:
        torch.manual_seed(seed)
        self.data, self.epochs, self.seconds = data, epochs, 0.0
        self.model = MODELS[model](data.vocab_size, **SHAPE)
        self.steps = self._train(seed, ARMS[arm])
        self.step_count = 0

    def _train(self, seed: int, options: dict[str, Any]) -> Iterator[bool]:
        dataset = self.data.datasets["train"]
        plan = lc.BatchPlan(self.data.sample_sizes(dataset, "train"), seed=seed, **options)
        row_length = options.get("row_length")
        collator = partial(pairs_in_rows, row_length=row_length) if row_length else lc.pad_batch
        loader = lc.PlannedLoader(dataset, plan, collate_fn=collator)
        optimizer = torch.optim.AdamW(self.model.parameters(), LR, betas=(0.9, 0.98), fused=True)
        for batch in (batch for _ in range(self.epochs) for batch in loader):
            decay = max(0.01, 1 - self.step_count / (self.epochs * len(loader)))
            self.step_count += 1
            optimizer.param_groups[0]["lr"] = LR * min(1, self.step_count / WARMUP_STEPS) * decay
            optimizer.zero_grad()
            self.model.loss(batch).backward()
            optimizer.step()
            yield True

    def step(self) -> bool:
        start = time.process_time()
        went_on = next(self.steps, False)
        self.seconds += time.process_time() - start
        return went_on

    @torch.no_grad()
    def validation_loss(self) -> float:
        """The mean over all target tokens."""
        batches = list(self.data.val_dataloader())
        losses = [self.model.loss(batch).item() for batch in batches]
        return float(np.average(losses, weights=[int((b[1] != PAD).sum()) for b in batches]))


def train(data: Any, model: str, arms: list[str], epochs: int) -> dict[str, tuple[float, float]]:
    """Print each arm's row of the table, and give its mean loss and seconds."""
    runs = {arm: [Run(data, model, arm, seed, epochs) for seed in SEEDS] for arm in arms}
    for together in zip(*runs.values(), strict=True):
        while any([run.step() for run in together]):  # noqa: C419  (every run must step)
            pass
    means = {}
    for arm, seeds in runs.items():
        losses = [run.validation_loss() for run in seeds]
        means[arm] = loss, seconds = np.mean(losses), np.mean([run.seconds for run in seeds])
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(
            f"| `{model}` | {arm} | {epochs} | {seeds[0].step_count} | {loss:.3f} ({each}) "
            f"| {seconds:.1f} s |",
            flush=True,
        )
    return means


def compare(data: Any, model: str) -> list[str]:
    """An arm that ends behind the random run trains afresh for one more epoch.

    The epochs that it needs are interpolated between its two runs, and priced at its time for an
    epoch while all arms ran together.
    """
    first = train(data, model, list(ARMS), EPOCHS)
    goal, goal_seconds = first.pop("random")
    longer = train(data, model, [arm for arm in first if first[arm][0] > goal], EPOCHS + 1)
    lines = []
    for arm, (loss, seconds) in first.items():
        extra = (loss - goal) / (loss - longer[arm][0]) if arm in longer else 0
        needed = seconds / EPOCHS * (EPOCHS + extra)
        verdict = f"{needed:.1f} s, {goal_seconds / needed:.2f}x sooner"
        lines.append(
            f"{model}, {arm}: the random run's loss after {EPOCHS + extra:.2f} epochs, {verdict}"
            if 0 <= extra <= 1
            else f"{model}, {arm}: does not reach the random run's loss in {EPOCHS + 1} epochs"
        )
    return lines


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "enable_nested_tensor")
    # A fifth of the pairs and a small model, to fit one core.
    data = lc.Seq2SeqDataModule(
        find(TATOEBA), val_fraction=0.01, test_fraction=0.79, max_vocab_size=1500
    )
    print("| Model | Batches | Epochs | Steps | Validation loss (each seed) | Time |")
    print("|---|---|--:|--:|---|--:|")
    verdicts = [line for model in sys.argv[1:] or MODELS for line in compare(data, model)]
    print("", *verdicts, sep="\n")
