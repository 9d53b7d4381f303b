"""Command lines that train each task on its generated sample in a second or two."""

import lightning_collate as lc

CLASSES = {
    "rnn": "RNNDataModule",
    "seq2seq": "Seq2SeqDataModule",
    "mixup": "MixUpDataModule",
    "detection": "DetectionDataModule",
    "lm": "LanguageModelDataModule",
}
QUICK = ["trainer.max_epochs=1", "trainer.limit_train_batches=6", "logger=none"]
SMALL = {
    "rnn": ["datamodule=rnn", "model.hidden_size=8", "model.embedding_size=8", "model.layers=2"],
    "seq2seq": [
        "datamodule=seq2seq",
        "datamodule.max_tokens=300",
        "datamodule.val_fraction=0.003",
        "datamodule.test_fraction=0.003",
        "model.hidden_size=16",
        "model.layers=1",
        "model.beam_size=2",
    ],
    "mixup": [
        "datamodule=mixup",
        "datamodule.batch_size=8",
        "datamodule.image_size=16",
        "datamodule.val_fraction=0.02",
        "datamodule.test_fraction=0.02",
        "datamodule.train_transforms=[{_target_:torchvision.transforms.v2.RandomHorizontalFlip}]",
        "model.width=4",
    ],
    "detection": [
        "datamodule=detection",
        "datamodule.batch_size=2",
        "datamodule.val_fraction=0.03",
        "datamodule.test_fraction=0.03",
        "datamodule.train_transforms=[{_target_:torchvision.transforms.v2.RandomHorizontalFlip}]",
        "model.min_size=48",
    ],
}


def write_sample(task, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return getattr(lc, CLASSES[task])().write_sample(folder)
