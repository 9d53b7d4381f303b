"""Tiny language models and data, and a way to show which tokens count."""

import torch
import transformers
from lightning import LightningModule, Trainer

import lightning_collate as lc

BYTES = 258  # a vocabulary with no merges: a token is a byte
PAIRS = [
    {"prompt": f"q{n}" + "x" * (n % 7), "completion": "ab"[n % 2] * (1 + n % 5)} for n in range(24)
]
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Yes"},
    {"role": "assistant", "content": "<think>hm</think>Yes"},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "No", "weight": 0},
    {"role": "user", "content": "So?"},
    {"role": "assistant", "content": " Quite "},
]
TINY = {"vocab_size": BYTES, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.2}
TINY |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu", "num_sanity_val_steps": 0}


def datamodule_of(data=PAIRS, **options):
    defaults = {"row_length": 32, "max_vocab_size": BYTES, "val_fraction": 0, "test_fraction": 0}
    return lc.LanguageModelDataModule(data, **defaults | options)


def tiny(family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | ATTENTION | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def written(datamodule, sample):
    """The text of a sample, with the tokens that count in brackets."""
    decode = datamodule.text_tokenizer.decode
    counts = (sample["labels"] != -100).tolist()
    marks = [
        "[" if now > before else "]" if now < before else ""
        for before, now in zip([False, *counts], [*counts, False], strict=True)
    ]
    tokens = [decode([token]) for token in sample["input_ids"].tolist()]
    return "".join(mark + token for mark, token in zip(marks, [*tokens, ""], strict=True))


class Theirs(LightningModule):
    def __init__(self, network, call=lambda batch: batch):
        super().__init__()
        self.network, self.call = network, call

    def training_step(self, batch):
        return self.network(**self.call(batch)).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, **options):
    trainer = Trainer(max_steps=1, **QUIET)
    trainer.fit(model, datamodule_of(**options))
    return trainer
