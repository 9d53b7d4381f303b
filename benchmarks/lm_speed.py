"""Real tokens a second of fine-tuning distilgpt2 on GSM8K: `make bench-lm`.

It takes about nine minutes of one core. The time is the process's CPU time.
"""

import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening
from transformers.trainer_pt_utils import LengthGroupedSampler

import lightning_collate as lc
from benchmarks.data import GSM8K, find

WEIGHTS = "distilbert/distilgpt2"
ROWS, ROW_LENGTH, ROUNDS = 3, 512, 6


class Arm(NamedTuple):
    epoch: list[list[int]]
    collate: Callable[[list[Any]], Any]


def arms(datamodule: Any, lengths: Any) -> dict[str, Arm]:
    """Each has the same mean number of real tokens a step, to within one sample."""
    size = round(ROWS * ROW_LENGTH / lengths.mean())
    tokenizer = datamodule.text_tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    padding, flattening = DataCollatorForSeq2Seq(tokenizer), DataCollatorWithFlattening()

    def theirs(collator: Any) -> Callable[[list[Any]], Any]:
        def collate(samples: list[Any]) -> Any:
            lists = [{key: value.tolist() for key, value in each.items()} for each in samples]
            return {**collator(lists), "use_cache": False}

        return collate

    shuffled = random.Random(0).sample(range(len(lengths)), len(lengths))
    grouped = LengthGroupedSampler(size, lengths=lengths.tolist())
    return {
        "shared rows": Arm(list(datamodule.make_plan("train")), datamodule.make_collator("train")),
        "random batches, padded": Arm(list(BatchSampler(shuffled, size, True)), theirs(padding)),
        "transformers' grouping": Arm(list(BatchSampler(grouped, size, True)), theirs(padding)),
        "transformers' flattening": Arm(
            list(BatchSampler(shuffled, size, True)), theirs(flattening)
        ),
    }


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if (path := find(GSM8K)) is None:
        sys.exit("this benchmark needs GSM8K")
    datamodule = lc.LanguageModelDataModule(
        path,
        tokenizer=WEIGHTS,
        row_length=ROW_LENGTH,
        batch_size=ROWS,
        val_fraction=0,
        test_fraction=0,
    )
    model = lc.LanguageModel(**datamodule.data_info, weights=WEIGHTS)
    datamodule.check_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    dataset, lengths = datamodule.datasets["train"], datamodule.sizes_of("train").ravel()

    def step(arm: Arm, indices: list[int]) -> float:
        start = time.process_time()
        optimizer.zero_grad()
        model(**arm.collate([dataset[index] for index in indices])).loss.backward()
        optimizer.step()
        return time.process_time() - start

    def cells(arm: Arm, indices: list[int]) -> int:
        return arm.collate([dataset[index] for index in indices])["input_ids"].numel()

    every = arms(datamodule, lengths)
    names, timed, padding = list(every), {name: [] for name in every}, {}
    chosen = {}
    for name, arm in every.items():
        # The timed batches are spread evenly over the epoch's range of sizes.
        by_size = sorted((cells(arm, indices), indices) for indices in arm.epoch)
        chosen[name] = [by_size[(2 * n + 1) * len(by_size) // (2 * ROUNDS)] for n in range(ROUNDS)]
        real = sum(lengths[indices].sum() for _, indices in by_size)
        padding[name] = 1 - real / sum(size for size, _ in by_size)
    step(every["shared rows"], [0])  # the optimiser's state is allocated here
    for turn in range(ROUNDS):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            size, indices = chosen[name][turn]
            timed[name].append((size, step(every[name], indices)))

    print(
        "| Batches | Padding in an epoch | Cells a second | Real tokens a second | Our speed-up |"
    )
    print("|---|--:|--:|--:|--:|")
    speeds = {}
    for name in names:
        sizes, seconds = map(sum, zip(*timed[name], strict=True))
        speeds[name] = sizes / seconds * (1 - padding[name])
        figures = f"{padding[name]:.1%} | {sizes / seconds:.0f} | {speeds[name]:.0f}"
        print(f"| {name} | {figures} | {speeds['shared rows'] / speeds[name]:.2f}x |")


if __name__ == "__main__":
    main()
