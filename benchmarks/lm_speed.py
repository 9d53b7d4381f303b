"""Real tokens a second of fine-tuning distilgpt2 on GSM8K: `make bench-lm`."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import lightning_collate as lc
from benchmarks.data import GSM8K, find
from lightning_collate.datamodules.lm.collators import padded
from lightning_collate.models.ragged_transformers import NAME, in_one_row

WEIGHTS = "distilbert/distilgpt2"
ROWS, ROW_LENGTH, ROUNDS = 2, 512, 6


class Arm(NamedTuple):
    epoch: list[list[int]]
    collate: Callable[[list[Any]], Any]
    attention: str
    loss: Callable[[Any], torch.Tensor]


def arms(datamodule: Any, model: Any, lengths: Any) -> dict[str, Arm]:
    """Each has the same mean number of real tokens a step, to within one sample."""
    size = round(ROWS * ROW_LENGTH / lengths.mean())
    rows = list(datamodule.make_plan("train")), datamodule.make_collator("train")

    def in_padded(**options: Any) -> tuple[Any, Any]:
        plan = lc.BatchPlan(lengths, batch_size=size, **options)
        return list(plan), lambda samples: padded(samples, model.pad_id)

    def plain(batch: Any) -> torch.Tensor:
        return model(**batch).loss

    return {
        "Fully sorted, padded": Arm(*in_padded(randomness=0), "sdpa", plain),
        "Random, padded": Arm(*in_padded(group=False), "sdpa", plain),
        "Shared rows, with transformers' mask": Arm(*rows, "sdpa", plain),
        "Shared rows, with ragged attention": Arm(*rows, NAME, plain),
        "The same, with logits only for labels": Arm(*rows, NAME, lambda b: plain(in_one_row(b))),
    }


def table(device: str = "cpu") -> str:
    torch.manual_seed(0)
    options = {"row_length": ROW_LENGTH, "batch_size": ROWS, "val_fraction": 0, "test_fraction": 0}
    datamodule = lc.LanguageModelDataModule(find(GSM8K), tokenizer=WEIGHTS, **options)
    model = lc.LanguageModel(**datamodule.data_info, weights=WEIGHTS).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    dataset, lengths = datamodule.datasets["train"], datamodule.sizes_of("train").ravel()

    def seconds(arm: Arm, indices: list[int]) -> float:
        model.network.set_attn_implementation(arm.attention)
        start = time.perf_counter()
        batch = arm.collate([dataset[index] for index in indices])
        optimizer.zero_grad()
        with torch.autocast(device, enabled=device == "cuda"):
            loss = arm.loss(datamodule.transfer_batch_to_device(batch, device, 0))
        loss.backward()
        optimizer.step()
        loss.item()  # It waits for a GPU.
        return time.perf_counter() - start

    every = arms(datamodule, model, lengths)
    names, totals = list(every), {name: [0, 0.0] for name in every}
    seconds(every[names[0]], [0])  # The optimiser's state is allocated here.
    for turn in range(ROUNDS):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            # The timed batches are spread evenly over the epoch's range of sizes.
            by_size = sorted(every[name].epoch, key=lambda indices: lengths[indices].max())
            indices = by_size[(2 * turn + 1) * len(by_size) // (2 * ROUNDS)]
            totals[name][0] += lengths[indices].sum()
            totals[name][1] += seconds(every[name], indices)
    speeds = {name: tokens / took for name, (tokens, took) in totals.items()}
    lines = ["| Batches | Real tokens a second | Of fully sorted |", "|---|--:|--:|"]
    lines += [f"| {n} | {speeds[n]:.0f} | {speeds[n] / speeds[names[0]]:.2f}x |" for n in names]
    return "\n".join(lines)


if __name__ == "__main__":
    if find(GSM8K) is None:
        sys.exit("this benchmark needs GSM8K")
    torch.set_num_threads(1)
    print(table())
