"""A tagging task, as a user would write it."""

import random

import torch
from lightning import LightningModule

from lightning_collate import Record, TaskDataModule

WORDS = ["a", "ox", "cat", "goat", "horse", "donkey"]


def write_tagged(file):
    draw = random.Random(0)
    rows = [draw.choices(WORDS, k=1 + n % 6) for n in range(60)]
    lines = [" ".join(f"{w}/{'LONG' if len(w) > 3 else 'SHORT'}" for w in row) for row in rows]
    file.write_text("\n".join([*lines, "untagged"]) + "\n")
    return file


class Tagged(TaskDataModule):
    def read_records(self, path, notes):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if not all("/" in word for word in line.split()):
                notes.drop("a word has no tag", f"{path}:{number}")
                continue
            words, tags = zip(*(word.rsplit("/", 1) for word in line.split()), strict=True)
            yield Record(list(words), list(tags), f"{path}:{number}")

    def fit_schema(self, records):
        words = sorted({word for record in records for word in record.input})
        return {"words": words, "vocab_size": len(words) + 1}

    def encode_records(self, records, schema, notes):
        ids = {word: n for n, word in enumerate(schema["words"], 1)}
        return {"input": [[ids[word] for word in record.input] for record in records]}


class Tagger(LightningModule):
    def __init__(self, vocab_size, num_classes):
        super().__init__()
        self.scores = torch.nn.Embedding(vocab_size, num_classes)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.scores(batch[0]).transpose(1, 2), batch[1])

    def predict_step(self, batch):
        return [self.scores(ids[ids > 0]).argmax(dim=1) for ids in batch[0]]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.5)
