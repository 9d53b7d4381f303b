"""Whole loaders against torch's DataLoader: `python -m benchmarks.loader_speed`."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import lightning_collate as lc
from benchmarks.by_hand import three_lines
from benchmarks.data import TATOEBA, find, pairs_name
from benchmarks.timing import Row, against_each, compare, markdown_table

ONE_WORKER: dict[str, Any] = {"num_workers": 1, "persistent_workers": True}


def rows() -> list[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the other core is the worker's
    try:
        return [*pairs(), *detection()]
    finally:
        torch.set_num_threads(threads)


def pad_pairs(batch: list[Any]) -> Any:
    x, y = (pad_sequence(list(side), batch_first=True) for side in zip(*batch, strict=True))
    return (x, y), y


def scatter_pairs(batch: list[Any]) -> Any:
    x, y = (three_lines(side)[0] for side in zip(*batch, strict=True))
    return (x, y), y


PEERS = {"DataLoader, `pad_sequence`": pad_pairs, "DataLoader, three lines": scatter_pairs}


def pairs() -> Iterator[Row]:
    """The peers are handed our batches of indices ready-made; our time includes planning them."""
    path = find(TATOEBA)
    ours = lc.Seq2SeqDataModule(path, batch_size=128, group=True).train_dataloader()
    yield from _compare(f"an epoch of the seq2seq loader, {pairs_name(path)}", ours, 8)

    ours = lc.Seq2SeqDataModule(path, batch_size=32, num_workers=1).test_dataloader()
    work = f"{len(ours)} batches of 32 pairs through one worker"
    yield from _compare(work, ours, 5, **ONE_WORKER)
    ours = lc.PlannedLoader(_as_list(ours), ours.plan, collate_fn=lc.pad_batch, **ONE_WORKER)
    yield from _compare(f"{work}, from a user's own list", ours, 1, **ONE_WORKER)


class Decoded(Dataset[Any]):
    """Images in memory. The usual Dataset turns them to float itself, in the worker."""

    def __init__(self, to_float: bool) -> None:
        random = torch.Generator().manual_seed(0)
        self.images = torch.randint(256, (64, 3, 480, 640), dtype=torch.uint8, generator=random)
        self.boxes = torch.tensor([[10.0, 20.0, 110.0, 220.0]]).repeat(12, 1)
        self.to_float = to_float

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        image = self.images[index].float().div_(255) if self.to_float else self.images[index]
        return image, {"boxes": self.boxes.clone(), "labels": torch.ones(12, dtype=torch.int64)}


def transposed(batch: list[Any]) -> Any:
    return tuple(zip(*batch, strict=True))


def detection() -> Iterator[Row]:
    datamodule = lc.DetectionDataModule(train_dataset=Decoded(False), batch_size=8, num_workers=1)
    ours = datamodule.train_dataloader()
    batches = list(ours.plan)
    peer = DataLoader(Decoded(True), batch_sampler=batches, collate_fn=transposed, **ONE_WORKER)
    outputs = []
    for (images, targets), expected in zip(ours, peer, strict=True):
        targets = [{key: target[key] for key in ("boxes", "labels")} for target in targets]
        assert_close((images, targets), expected, rtol=0, atol=0)
        outputs += images
    work = "detection, 8 batches of 8 decoded 480x640 images through one worker"
    calls = partial(_drain, ours), partial(_drain, peer)
    copy = partial(_copy, [image.numpy() for image in outputs])
    yield compare(work, "`tuple(zip(*batch))`", *calls, reach=3, copy=copy, rounds=9)


def _as_list(loader: Any) -> list[Any]:
    return [loader.dataset[index] for index in range(len(loader.dataset))]


def _compare(work: str, ours: Any, reach: float, **options: Any) -> Iterator[Row]:
    samples, indices, batches = _as_list(ours), list(ours.plan), list(ours)
    peers = {}
    for name, collate in PEERS.items():
        peer = DataLoader(samples, batch_sampler=indices, collate_fn=collate, **options)
        assert_close(batches, list(peer), rtol=0, atol=0)
        peers[name] = partial(_drain, peer)
    copy = partial(_copy, [side.numpy() for sides, _ in batches for side in sides])
    return against_each(work, partial(_drain, ours), peers, reach=reach, copy=copy, rounds=5)


def _drain(items: Iterable[Any]) -> None:
    deque(items, maxlen=0)


def _copy(arrays: list[Any]) -> None:
    _drain(array.copy() for array in arrays)


if __name__ == "__main__":
    print(markdown_table(rows()))
