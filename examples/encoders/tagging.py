"""Tag entities with a pretrained encoder. It reads CoNLL files, and predicts on plain lines.

lightning-collate -cd examples/encoders datamodule=tagging model=tagging datamodule.path=conll
"""

from functools import cached_property
from itertools import groupby

import torch
from lightning import LightningModule
from torchmetrics import SumMetric
from transformers import AutoModelForTokenClassification, AutoTokenizer

from lightning_collate import Collator, InputError, Record, TaskDataModule, split_of

IGNORED = -100


class TaggedWords(TaskDataModule):
    def __init__(self, encoder, **options):
        super().__init__(**options)
        self.encoder = encoder

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.encoder, add_prefix_space=True)

    def read_records(self, path, notes):
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            lines = enumerate(file.read_text(encoding=self.encoding).splitlines(), 1)
            for is_filled, block in groupby(lines, lambda line: bool(line[1].strip())):
                numbers, rows = zip(*((n, line.split()) for n, line in block), strict=True)
                if is_filled and rows[0][0] != "-DOCSTART-":
                    text, tags = " ".join(row[0] for row in rows), [row[-1] for row in rows]
                    yield Record(text, tags, f"{file}:{numbers[0]}", split_of(file.name))

    def read_inputs(self, inputs, notes):
        lines = inputs if isinstance(inputs, list) else inputs.read_text().splitlines()
        return (Record(line, where=f"line {n}") for n, line in enumerate(lines, 1) if line.strip())

    def encode_records(self, records, schema, notes):
        """A word's tag goes on its first subword. A word to predict on has any tag."""
        numbers = {name: number for number, name in enumerate(schema["classes"])}
        encoded = self.tokenizer([r.input.split() for r in records], is_split_into_words=True)
        targets = []
        for row, record in enumerate(records):
            words, tags = encoded.word_ids(row), record.target
            if len(words) > self.tokenizer.model_max_length:
                raise InputError(f"{record.where} is too long for {self.encoder}: split it")
            targets.append([IGNORED] * len(words))
            for word in set(words) - {None}:
                targets[-1][words.index(word)] = numbers[tags[word]] if tags else 0
        return {"input": encoded["input_ids"], "target": targets}

    def make_collator(self, split):
        ids = {"value": self.tokenizer.pad_token_id, "mask": 2}
        return Collator({0: ids, 1: {"value": IGNORED}})

    @property
    def data_info(self):
        return {"classes": self.classes}


def entities(tags):
    """The kind, start and end of each entity, as conlleval counts them."""
    found = []
    for place, tag in enumerate(tags):
        if tag[0] == "I" and found and found[-1][::2] == (tag[2:], place):
            found[-1] = (*found[-1][:2], place + 1)
        elif tag != "O":
            found.append((tag[2:], place, place + 1))
    return set(found)


class Tagger(LightningModule):
    monitor = "val/f1"

    def __init__(self, encoder, classes, lr):
        super().__init__()
        self.classes, self.lr = classes, lr
        load = AutoModelForTokenClassification.from_pretrained
        self.network = load(encoder, num_labels=len(classes)).train()
        # Counts add up over ranks, and their ratios do not.
        self.right, self.named = SumMetric(), SumMetric()

    def training_step(self, batch):
        ids, tags, mask = batch
        return self.network(ids, mask, labels=tags).loss

    def predict_step(self, batch):
        ids, tags, mask = batch
        best = self.network(ids, mask).logits.argmax(-1)
        return [row[own != IGNORED] for row, own in zip(best, tags, strict=True)]

    def validation_step(self, batch):
        if self.trainer.datamodule.batch_info.is_filler:
            return
        for found, tags in zip(self.predict_step(batch), batch[1], strict=True):
            rows = found, tags[tags != IGNORED]
            ours, true = (entities([self.classes[n] for n in row.tolist()]) for row in rows)
            self.right.update(len(ours & true))
            self.named.update(len(ours) + len(true))

    def on_validation_epoch_end(self):
        split = "test" if self.trainer.testing else "val"
        self.log(f"{split}/f1", 2 * self.right.compute() / self.named.compute().clamp(min=1))
        self.right.reset()
        self.named.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
