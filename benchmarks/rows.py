"""How full and how fast rows are packed, and set-up on a table: `python -m benchmarks.rows`."""

import json
import time
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer
from trl import pack_dataset

import lightning_collate as lc
from benchmarks.data import GSM8K, find

MILLION = 10**6


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return call(), time.process_time() - start


def table_of(lengths: np.ndarray) -> datasets.Dataset:
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))
    return datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="benchmark")


def trl_fill(lengths: np.ndarray, row_length: int, at_once: int) -> tuple[float, float]:
    table, options = table_of(lengths), {"batch_size": at_once}
    rows, seconds = timed(lambda: pack_dataset(table, row_length, "bfd", options))
    return lengths.sum() / (len(rows) * row_length), seconds


def gsm8k_lengths() -> np.ndarray:
    if not (path := find(GSM8K)):
        return np.random.default_rng(0).lognormal(5, 0.33, 7473).clip(50, 435).astype(int)
    records = map(json.loads, path.read_text("utf-8").splitlines())
    texts = [f"{record['question']}\n{record['answer']}" for record in records]
    tokenizer = Tokenizer.from_pretrained("distilbert/distilgpt2")
    return np.array([len(encoding) + 1 for encoding in tokenizer.encode_batch(texts)])


def fill(lengths: np.ndarray, row_length: int) -> str:
    plan = lc.BatchPlan(lengths, row_length=row_length, batch_size=1)
    epochs = []
    for epoch in (0, 1):
        plan.set_epoch(epoch)
        epochs.append({frozenset(row) for row in plan})
    again = len(epochs[0] & epochs[1]) / len(plan)
    ours = min(1 - plan.padding(epoch) for epoch in range(3))
    theirs = " | ".join(f"{trl_fill(lengths, row_length, n)[0]:.1%}" for n in (1000, len(lengths)))
    return f"| {row_length} | {ours:.1%} | {theirs} | {again:.2%} |"


def speed(lengths: np.ndarray, row_length: int) -> str:
    plan = lc.BatchPlan(lengths, row_length=row_length, batch_size=8)
    _, first = timed(lambda: list(plan))
    plan.set_epoch(1)
    _, later = timed(lambda: list(plan))
    return f"| {row_length} | {1 - plan.padding():.3%} | {first:.2f} s | {later:.2f} s |"


def set_up(table: datasets.Dataset) -> float:
    columns = {"sizes": "input_ids", "loss_counts": "input_ids", "labels": "class"}
    datamodule = lc.CollateDataModule.from_datasets(
        table, **columns, balance_classes=True, max_tokens=4096, collate_fn=list
    )
    return timed(lambda: len(datamodule.train_dataloader()))[1]


if __name__ == "__main__":
    datasets.disable_progress_bars()
    print("| Row length | Ours | TRL | TRL, all at once | Rows that recur |\n|--:|--:|--:|--:|--:|")
    print(*(fill(gsm8k_lengths(), length) for length in (512, 1024)), sep="\n")
    random = np.random.default_rng(0)
    print("\n| Row length | Fill | First epoch | A later one |\n|--:|--:|--:|--:|")
    for length in (512, 2048, 8192):
        lengths = random.lognormal(np.log(length / 12), 1, MILLION).clip(1, length)
        print(speed(lengths.astype(int), length))
    table = table_of(random.integers(1, 60, MILLION)).add_column("class", np.arange(MILLION) % 7)
    print(f"\nSet-up on a table: {set_up(table):.1f} s; shuffled: {set_up(table.shuffle(0)):.1f} s")
