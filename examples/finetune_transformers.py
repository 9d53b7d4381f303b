"""Fine-tune a small pretrained encoder under a token budget, on generated reviews.

It needs `pip install transformers datasets`, and downloads the model (90 MB).
"""

from itertools import product

import torch
from datasets import Dataset
from lightning import LightningModule, Trainer, seed_everything
from torchmetrics.classification import BinaryAccuracy
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_collate import CollateDataModule, Collator

NAME = "sentence-transformers/all-MiniLM-L6-v2"
OPENINGS = ["", "Well, ", "To be honest, ", "After thinking it over for a week or two, "]
THINGS = ["the film", "this book", "our dinner", "the hotel by the old harbour", "the concert"]
VERDICTS = {0: ["dull", "awful", "a waste of time"], 1: ["great", "lovely", "a real delight"]}


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = AutoModelForSequenceClassification.from_pretrained(NAME).train()
        self.accuracy = BinaryAccuracy()

    def training_step(self, batch):
        return self.network(**batch).loss

    def validation_step(self, batch):
        self.accuracy.update(self.network(**batch).logits.argmax(dim=1), batch["labels"])
        self.log("val/accuracy", self.accuracy, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


if __name__ == "__main__":
    seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    reviews = Dataset.from_list(
        [
            {"input_ids": tokenizer(f"{opening}{thing} was {verdict}.").input_ids, "labels": label}
            for label, verdicts in VERDICTS.items()
            for opening, thing, verdict in product(OPENINGS, THINGS, verdicts)
        ]
    )
    padding = {"value": tokenizer.pad_token_id, "multiple": 8, "mask": "attention_mask"}
    datamodule = CollateDataModule.from_datasets(
        reviews, collate_fn=Collator({"input_ids": padding}), max_tokens=192, val_fraction=0.2
    )
    trainer = Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), datamodule)
    print(f"accuracy {trainer.callback_metrics['val/accuracy']:.2f}")
