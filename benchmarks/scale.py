"""Time and memory on much data: `make bench-scale`. Each measurement is a fresh process."""

import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import lightning_collate as lc
from benchmarks.data import TATOEBA, find

MB = 2**20


def measured(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds, and the most megabytes added that are not mapped files."""

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(private())

    seen, done = [private()], threading.Event()
    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        return call(), time.perf_counter() - start, (max(*seen, private()) - seen[0]) / MB
    finally:
        done.set()


def planning(sides: int, limit: dict[str, Any]) -> str:
    sizes = np.random.default_rng(0).lognormal(3, 0.7, (10**7, sides)).clip(1, 500).astype(np.int32)
    plan_class = lc.BatchPlan
    _, seconds, memory = measured(lambda: next(iter(plan_class(sizes, **limit))))
    return f"| {sides} | {limit} | {seconds:.1f} s | {memory:.0f} MB |"


def first_start(path: Path) -> str:
    datamodule = lc.Seq2SeqDataModule(path, cache_dir=path.parent)
    _, seconds, memory = measured(datamodule.prepare_data)
    samples = sum(map(len, datamodule.datasets.values()))
    return f"| {samples:,} | {seconds:.0f} s | {memory:.0f} MB "


def second_start(path: Path) -> str:
    datamodule = lc.Seq2SeqDataModule(path, cache_dir=path.parent, batch_size=128, group=True)
    _, opening, _ = measured(datamodule.prepare_data)
    batches = iter(datamodule.train_dataloader())
    next(batches)
    count, seconds, _ = measured(lambda: sum(1 for _ in islice(batches, 800)))
    return f"| {opening:.2f} s | {seconds / count * 1e6:.0f} µs "


def worker_memory(path: Path) -> str:
    """How much a worker's own memory grows from an epoch's 100th batch to its last."""
    datamodule = lc.Seq2SeqDataModule(
        path, cache_dir=path.parent, batch_size=128, num_workers=2, multiprocessing_context="fork"
    )
    loader = datamodule.train_dataloader()
    batches = iter(loader)

    def anonymous() -> np.ndarray:
        workers = map(psutil.Process, (p.pid for p in multiprocessing.active_children()))
        return np.array([sum(m.private_dirty for m in w.memory_maps()) for w in workers])

    list(islice(batches, min(100, len(loader) // 2)))
    before = anonymous()
    for _ in batches:
        pass
    store = loader.dataset.store
    size = sum(store.array(side).nbytes for side in ("input", "target"))
    return f"| {(anonymous() - before).max() / MB:.1f} of {size / MB:.0f} MB |"


def write_copies(path: Path, copies: int) -> None:
    """Each copy's sentences end in its number, so that they are distinct inputs."""
    datamodule = lc.Seq2SeqDataModule(find(TATOEBA), val_fraction=0, test_fraction=0)
    rows = list(range(len(datamodule.datasets["train"])))
    sources, targets = (
        datamodule.texts_of(f"{side}.text", "train", rows) or [] for side in ("input", "target")
    )
    with open(path, "w", encoding="utf-8") as file:
        file.write("source\ttarget\n")
        for copy in range(copies):
            file.writelines(f"{x} {copy}\t{y}\n" for x, y in zip(sources, targets, strict=True))
    time.sleep(2)  # a file written this instant would be hashed again at the second start


def _send(pipe: Any, function: Callable[..., Any], *arguments: Any) -> None:
    pipe.send(function(*arguments))


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_send, args=(there, function, *arguments)
    )
    process.start()
    there.close()
    result = here.recv()
    process.join()
    return result


if __name__ == "__main__":
    lc.Seq2SeqDataModule  # noqa: B018  (imported once, before the forks)
    print("| Sides | Limit | Planning 10 million lengths | Memory |\n|--:|---|--:|--:|")
    for sides in (1, 2):
        for limit in ({"batch_size": 128}, {"max_tokens": 4000}):
            print(in_a_process(planning, sides, limit), flush=True)
    print("\n| Pairs | First start | Memory | Second start | A batch | A worker's growth |")
    print("|--:|--:|--:|--:|--:|--:|")
    for copies in map(int, sys.argv[1:] or (1, 10, 100)):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "pairs.tsv")
            in_a_process(write_copies, file, copies)
            parts = (in_a_process(f, file) for f in (first_start, second_start, worker_memory))
            print("".join(parts), flush=True)
