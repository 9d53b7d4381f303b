"""Classify sentence pairs from a table with a pretrained encoder, in its own pair encoding.

lightning-collate -cd examples/encoders datamodule=pairs model=pairs datamodule.path=nli.csv
"""

from functools import cached_property

import torch
from lightning import LightningModule
from torchmetrics import MeanMetric
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_collate import Collator, Record, TaskDataModule, read_table


class SentencePairs(TaskDataModule):
    def __init__(self, encoder, first, second, label, max_length, **options):
        super().__init__(**options)
        self.encoder, self.max_length = encoder, max_length
        self.first, self.second, self.label = first, second, label

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.encoder)

    def read_records(self, path, notes):
        for row, where in read_table(path, [self.first, self.second, self.label], notes):
            if all(row.values()):
                yield Record([row[self.first], row[self.second]], row[self.label], where)
            else:
                notes.drop("blank cell", where)

    def read_inputs(self, inputs, notes):
        rows = read_table(inputs, [self.first, self.second], notes)
        return (Record(list(row.values()), where=where) for row, where in rows)

    def encode_records(self, records, schema, notes):
        # The longer sentence is cut first, so both stay.
        options = {"truncation": True, "max_length": self.max_length, "return_token_type_ids": True}
        encoded = self.tokenizer([record.input for record in records], **options)
        notes.count("cut {} pair(s)", sum(bool(each.overflowing) for each in encoded.encodings))
        return {"input": encoded["input_ids"], "token_type_ids": encoded["token_type_ids"]}

    def make_collator(self, split):
        return Collator({0: {"value": self.tokenizer.pad_token_id, "mask": 3}, 1: "pad"})


class PairClassifier(LightningModule):
    monitor = "val/accuracy"

    def __init__(self, encoder, num_classes, lr):
        super().__init__()
        load = AutoModelForSequenceClassification.from_pretrained
        self.network, self.lr = load(encoder, num_labels=num_classes).train(), lr
        self.accuracy = MeanMetric()

    def forward(self, batch):
        ids, types, labels, mask = batch
        return self.network(ids, mask, token_type_ids=types, labels=labels)

    def training_step(self, batch):
        return self(batch).loss

    def predict_step(self, batch):
        return self(batch).logits.argmax(-1)

    def validation_step(self, batch):
        if not self.trainer.datamodule.batch_info.is_filler:
            self.accuracy.update(self.predict_step(batch) == batch[2])
        split = "test" if self.trainer.testing else "val"
        self.log(f"{split}/accuracy", self.accuracy, batch_size=len(batch[2]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
