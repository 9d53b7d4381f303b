"""The runs and loaders that `record.py` ran on a release, and that the tests run again.

All of it uses documented names only, and paths within a copy of `data/`, which is generated.
"""

import hashlib
import json
import math
import os
import shutil
import signal
import sys
import tarfile
from collections.abc import Mapping
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import Strategy
from torch.utils.data import IterableDataset
from torchvision.transforms import v2

import lightning_collate as lc

HERE = Path(__file__).parent
FOLDER = "<the folder>"  # in a stored file, this stands for the working folder

# Dropout is off, because its draws depend on the processor.
FAST = "model.lr=0.02 model.warmup_steps=1"
RNN = "datamodule=rnn model.hidden_size=8 model.embedding_size=8 model.dropout=0"
SMALL_RNN = f"{RNN} datamodule.path=texts.jsonl datamodule.batch_size=16 model.warmup_steps=1"
COMMANDS = {
    "rnn": f"{SMALL_RNN} model.lr=0.02 model.decay_epochs=5 trainer.max_epochs=5",
    "seq2seq": f"datamodule=seq2seq datamodule.path=pairs.tsv datamodule.tokenizer=words {FAST} "
    "datamodule.max_tokens=200 model.hidden_size=16 model.layers=1 model.heads=2 model.dropout=0 "
    "model.decay_epochs=30 trainer.max_epochs=30",
    "lm": "datamodule=lm datamodule.path=prompts.jsonl datamodule.max_vocab_size=300 "
    "datamodule.row_length=32 datamodule.max_length=32 model.hidden_size=16 model.layers=1 "
    f"model.heads=2 model.max_new_tokens=6 {FAST} model.decay_epochs=30 trainer.max_epochs=30",
    "mixup": "datamodule=mixup datamodule.path=images.npz datamodule.batch_size=16 model.width=2 "
    f"model.dropout=0 datamodule.cutmix_alpha=1.0 {FAST} trainer.max_epochs=6 "
    "datamodule.train_transforms=[{_target_:torchvision.transforms.v2.RandomHorizontalFlip}]",
    "detection": "datamodule=detection datamodule.path=boxes datamodule.batch_size=2 "
    "datamodule.test_fraction=0.1 model.min_size=48 model.lr=0.005 trainer.max_epochs=40",
    "stream": f"{RNN} {FAST} datamodule.path=texts.jsonl datamodule.streaming=true "
    "datamodule.batch_size=8 datamodule.steps_per_epoch=10 datamodule.window=32 "
    "trainer.max_epochs=4",
    "grid": f"-m {SMALL_RNN} model.lr=0.003,0.03,0.01 trainer.max_epochs=2 logger=none",
    "search": f"-m {SMALL_RNN} search=optuna model.weight_decay=0.01 hydra.sweeper.n_trials=3 "
    "trainer.max_epochs=2 logger=none",
}
PROMPTS = ["one two", "four", "three one"]
TEXTS = ["very good one", "bad two", "very very plain"]
INPUTS = {
    "rnn": TEXTS,
    "stream": TEXTS,
    "seq2seq": PROMPTS,
    "lm": PROMPTS,
    "mixup": [np.full((8, 8, 3), 30 + 180 * row, np.uint8) for row in np.eye(3, dtype=int)],
    "detection": ["boxes/0.png", "boxes/1.png"],
}


def lay_out(folder, archive=None):
    """Copies the data into `folder`, and unpacks a stopped run there, as `out`."""
    shutil.copytree(HERE / "data", folder, dirs_exist_ok=True)
    shutil.copytree(HERE / "format1/boxes", folder / "boxes")
    if archive:
        with tarfile.open(archive) as stored:
            stored.extractall(folder, filter="data")
        replace_path(folder / "out", FOLDER, str(folder))


def replace_path(folder, old, new):
    """In the text files beneath `folder`, and in the data path that a checkpoint holds."""
    for file in folder.rglob("*"):
        if file.suffix in (".yaml", ".json", ".txt", ".csv"):
            file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
        elif file.suffix == ".ckpt" and "lightning_collate" in (checkpoint := torch.load(file)):
            options = checkpoint["lightning_collate"]["config"]["datamodule"]
            options["path"] = options["path"].replace(old, new)
            torch.save(checkpoint, file)


def summary(batch):
    """A digest of the structure, shapes and integers, followed by one number for all the floats."""
    exact, floats = [], [torch.zeros(1)]

    def walk(value):
        if isinstance(value, Mapping):
            # The release's batches had no offsets for FlashAttention.
            value = {k: v for k, v in value.items() if not k.startswith(("cu_seq", "max_length_"))}
            exact.append(sorted(value))
            for key in sorted(value):
                walk(value[key])
        elif isinstance(value, tuple | list):
            exact.append(len(value))
            for item in value:
                walk(item)
        elif isinstance(value, float):
            floats.append(torch.tensor([value]))
        elif not isinstance(value, torch.Tensor):
            exact.append(value)
        elif value.is_floating_point() or value.dtype == torch.uint8:
            exact.append((str(value.dtype), list(value.shape)))
            scale = 1 if value.is_floating_point() else 1 / 64
            floats.append(value.flatten() * scale)
        else:
            exact.append((str(value.dtype), list(value.shape), value.tolist()))

    walk(batch)
    values = torch.cat([each.double() for each in floats])
    # Each place has its own weight, so that moving a value changes the sum.
    weighted = values @ torch.arange(len(values)).double().square().cos() / math.sqrt(len(values))
    return [hashlib.sha256(repr(exact).encode()).hexdigest()[:10], round(weighted.item(), 4)]


def head_of(checkpoint):
    """The first values of the last weight matrix."""
    tensors = torch.load(checkpoint, weights_only=True)["state_dict"]
    *_, last = (tensor for tensor in tensors.values() if tensor.ndim == 2)
    return [round(value, 6) for value in last.flatten()[:24].tolist()]


@contextmanager
def watching(stop_at=None):
    """Gives the summaries of the training batches. Sends SIGTERM during batch number `stop_at`."""
    seen, training_step = [], Strategy.training_step

    def watched(strategy, batch, *arguments):
        seen.append(summary(batch))
        if len(seen) == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return training_step(strategy, batch, *arguments)

    with patch.object(Strategy, "training_step", watched):
        yield seen


def command_line(folder, arguments, stop_at=None):
    """Runs `train.py` in this process and in `folder`, and gives the training batches."""
    from lightning_collate.app.main import main

    os.chdir(folder)
    sys.argv = ["train.py", *arguments, "trainer.accelerator=cpu"]
    with watching(stop_at) as seen:
        main()
    return seen


def scores_in(folder):
    scores = json.loads(Path(folder, "metrics.json").read_text())
    return {name: round(score, 5) for name, score in scores.items() if "/" in name}


class Regression(LightningModule):
    """A user's own model. It draws noise, so its weights depend on how each step is seeded."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        means = batch["ids"].float().mean(1, keepdim=True) / 100
        return (self.layer(means + torch.rand(len(means), 4)) - means).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


class Rows(IterableDataset):
    def __iter__(self):
        return ({"ids": [n] * (1 + n % 7)} for n in range(90))


class Jittered:
    """A Dataset with an augmentation."""

    lengths = tuple(1 + n % 7 for n in range(60))

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return {"ids": lc.pad(index + torch.randint(3, (self.lengths[index],)))}


def bare_loader():
    return lc.PlannedLoader(Jittered(), lc.BatchPlan(Jittered.lengths, batch_size=8))


def crops():
    return [v2.RandomResizedCrop(6, scale=(0.5, 1)), v2.RandomHorizontalFlip()]


def _task():
    data = lc.RNNDataModule("texts.jsonl", batch_size=16)
    return lc.RNNClassifier(**data.data_info, hidden_size=8, embedding_size=8, dropout=0), data


def _mixup():
    data = lc.MixUpDataModule("images.npz", batch_size=16, train_transforms=crops())
    return lc.ImageClassifier(**data.data_info, width=2, dropout=0), data


def _iterable():
    options = {"sizes": "ids", "max_tokens": 30, "window": 32, "steps_per_epoch": 9}
    collator = lc.Collator({"ids": "pad"})
    return Regression(), lc.CollateDataModule.from_datasets(Rows(), collate_fn=collator, **options)


PROGRAMS = {
    "trainer_task": _task,
    "trainer_mixup": _mixup,
    "trainer_iterable": _iterable,
    "trainer_loader": lambda: (Regression(), bare_loader()),
}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def fit(name, ckpt_path=None, stop_at=None):
    """Trains a program with a plain Trainer in the working folder, and gives the batches."""
    seed_everything(3, verbose=False)
    model, data = PROGRAMS[name]()
    saver = lc.ExactCheckpoint("out/checkpoints")
    trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **QUIET)
    with watching(stop_at) as seen:
        trainer.fit(model, data, ckpt_path=ckpt_path)
    return seen


def scores_of(name, ckpt_path):
    """What a plain Trainer's `test` gives."""
    seed_everything(3, verbose=False)
    trainer = Trainer(accelerator="cpu", **QUIET)
    [scores] = trainer.test(*PROGRAMS[name](), ckpt_path=ckpt_path, verbose=False)
    return {key: round(score, 5) for key, score in scores.items()}


def _rnn(path="texts.jsonl", **options):
    return lambda: lc.RNNDataModule(path, **options)


def _seq2seq(path="pairs.tsv", **options):
    return lambda: lc.Seq2SeqDataModule(path, **options)


def _lm(path="prompts.jsonl", **options):
    return lambda: lc.LanguageModelDataModule(path, **options)


def _images(**options):
    return lambda: lc.MixUpDataModule("images.npz", **options)


def _boxes(**options):
    return lambda: lc.DetectionDataModule("boxes", **options)


DATAMODULES = {
    "rnn": _rnn(),
    "rnn max_tokens": _rnn(max_tokens=150, tokenizer="chars", max_length=12, seed=5),
    "rnn balanced": _rnn(balance_classes=True, group=False, split_seed=2),
    "rnn fold": _rnn(folds=3, fold=1, largest_first=True),
    "rnn stream": _rnn(streaming=True, batch_size=16, steps_per_epoch=4, window=32),
    "seq2seq": _seq2seq(),
    "seq2seq max_tokens": _seq2seq(max_tokens=400, pad_multiple=4, tokenizer="words"),
    "seq2seq rows": _seq2seq(row_length=32, batch_size=4),
    "seq2seq stream": _seq2seq(
        "prompts.jsonl", source="prompt", target="completion", streaming=True, max_tokens=300
    ),
    "lm": _lm(),
    "lm short rows": _lm(row_length=48),
    "lm padded": _lm(row_length=None, max_tokens=300),
    "lm stream": _lm(row_length=48, streaming=True, steps_per_epoch=3),
    "lm chat": _lm(row_length=256, as_chat=True, chat_template="plain"),
    "lm text": _lm("texts.jsonl", row_length=32, text_column="text"),
    "mixup": _images(),
    "mixup crops": _images(batch_size=32, train_transforms=crops(), seed=1),
    "mixup soft": _images(batch_size=32, cutmix_alpha=1.0, per_sample=True, soft_labels=True),
    "detection": _boxes(),
    "detection flips": _boxes(batch_size=3, train_transforms=[v2.RandomHorizontalFlip()]),
    "detection padded": _boxes(batch_size=3, padded=True, min_size=[32, 40]),
}
ON_TWO_RANKS = ("rnn", "rnn stream", "seq2seq max_tokens", "lm short rows", "mixup", "detection")


def batches_of(name):
    """The summaries of two epochs of training, and of validation and test."""
    data = DATAMODULES[name]()
    data.group = data.group is not False  # as was the default
    data.keep_together, data.shared_inputs = "equal", "keep"  # likewise
    loader, found = data.train_dataloader(), {}
    for epoch in range(2):
        if "stream" not in name:  # a stream goes on where it was
            loader.set_epoch(epoch)
        found[f"epoch {epoch}"] = [summary(batch) for batch in loader]
    for split in ("val", "test"):
        found[split] = [summary(batch) for batch in getattr(data, f"{split}_dataloader")()]
    return found


def batches_of_a_rank(folder):
    os.chdir(folder)
    torch.distributed.init_process_group("gloo")
    return {name: batches_of(name) for name in ON_TWO_RANKS}
