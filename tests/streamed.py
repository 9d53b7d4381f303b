"""Streams of numbered samples, in each library's form, and ways to walk and train on them."""

import io
import json
import os
import random
import tarfile

import torch
from lightning.pytorch import LightningModule
from torch.utils.data import IterableDataset, get_worker_info

from lightning_collate import CollateDataModule, collate, pad

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
os.environ["HF_DATASETS_OFFLINE"] = "1"


def length_of(number):
    return 1 + (number * 7919) % 23


def sample_of(number):
    return {"id": number, "tokens": [1 + number % 5] * length_of(number)}


def wrapped(samples):
    batch = collate([{"id": s["id"], "tokens": pad(s["tokens"])} for s in samples])
    return batch | {"noise": torch.rand(())}


class Plain(IterableDataset):
    """It does not share itself out, and has no state."""

    def __init__(self, count, first=0):
        self.numbers = list(range(first, first + count))

    def __iter__(self):
        return map(sample_of, self.numbers)


class Shuffling(Plain):
    def __iter__(self):
        random.shuffle(self.numbers)
        return super().__iter__()


class ByWorker(Plain):
    def __iter__(self):
        info = get_worker_info()
        return map(sample_of, self.numbers[info.id :: info.num_workers] if info else self.numbers)


class ByRankAndWorker(ByWorker):
    def __init__(self, count):
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.numbers = list(range(count))[rank::ranks]


class Stateful(Plain):
    next, reads = 0, 0

    def __iter__(self):
        while self.next < len(self.numbers):
            self.next += 1
            Stateful.reads += 1
            yield sample_of(self.numbers[self.next - 1])

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Lagging(Stateful):
    """Its state is a sample behind."""

    def __iter__(self):
        while self.next < len(self.numbers):
            yield sample_of(self.numbers[self.next])
            self.next += 1


def shards_of(count, shards):
    return [range(n * count // shards, (n + 1) * count // shards) for n in range(shards)]


def write_json_lines(folder, count, shards):
    for number, ids in enumerate(shards_of(count, shards)):
        lines = (json.dumps(sample_of(n)) + "\n" for n in ids)
        (folder / f"part-{number}.jsonl").write_text("".join(lines))
    return [str(folder / f"part-{number}.jsonl") for number in range(shards)]


def write_tars(folder, count, shards):
    for number, ids in enumerate(shards_of(count, shards)):
        with tarfile.open(folder / f"part-{number}.tar", "w") as tar:
            for n in ids:
                member, data = tarfile.TarInfo(f"{n}.json"), json.dumps(sample_of(n)).encode()
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return [str(folder / f"part-{number}.tar") for number in range(shards)]


def write_chunks(folder, count, shards):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=-(-count // shards))
    for n in range(count):
        cache[n] = {"id": n, "text": "x" * length_of(n)}
    cache.done()
    cache.merge()
    return str(folder)


def hugging_face(files, **options):
    from datasets import load_dataset

    return load_dataset("json", data_files=files, split="train", streaming=True, **options)


def web_dataset(urls, **options):
    from webdataset import WebDataset

    return WebDataset(urls, shardshuffle=False, **options).decode().map(_json_of)


def lit_data(folder, **options):
    from litdata import StreamingDataset

    return StreamingDataset(folder, transform=_with_tokens, **options)


def _json_of(sample):
    return sample["json"]


def _with_tokens(item):
    return sample_of(item["id"])


def streaming(train=None, *others, **options):
    defaults = {"collate_fn": wrapped, "sizes": "tokens", "window": 16}
    defaults |= {} if "max_tokens" in options else {"batch_size": 4}
    return CollateDataModule.from_datasets(train, *others, **defaults | options)


def contents(batch):
    return batch["id"].tolist(), batch["noise"].item()


def ids_of(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def stored(state):
    """As it comes back from a checkpoint."""
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Counter(LightningModule):
    """Learns the mean token, and records what it is given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.trained, self.scales, self.evaluated, self.steps = [], [], [], 0

    def training_step(self, batch, batch_idx):
        info, tokens = self.trainer.datamodule.batch_info, batch["tokens"]
        self.trained.append((self.current_epoch, batch_idx, *contents(batch)))
        self.scales.append(info.loss_scale)
        return ((self.weight - tokens[tokens > 0]) ** 2).mean() * info.loss_scale

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        info = self.trainer.datamodule.batch_info
        assert len(info.indices) == len(batch["id"])
        self.all_gather(self.weight)  # would hang if the ranks did not end together
        self.evaluated += [] if info.is_filler else batch["id"].tolist()

    test_step = validation_step

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
