"""A task of your own: spoken digits, in WAV files called <digit>_<speaker>_<take>.wav.

lightning-collate --config-dir examples/speech datamodule=speech model=speech datamodule.path=...
"""

import re
import wave
from pathlib import Path

import numpy as np
import torch
from lightning import LightningModule
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_collate import InputError, Record, TaskDataModule, pad_and_pack

BANDS = 32


def spectrogram(file):
    """Log energies `(frames, BANDS)`, every 16 ms."""
    try:
        with wave.open(str(file)) as audio:
            if audio.getparams()[:3] != (1, 2, 8000):
                raise wave.Error("it is not mono, 16 bits and 8 kHz")
            samples = np.frombuffer(audio.readframes(audio.getnframes()), "<i2")
    except (wave.Error, EOFError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    sound, window = torch.tensor(samples / 2**15).float(), torch.hann_window(256)
    spectrum = torch.stft(sound, 256, 128, window=window, pad_mode="constant", return_complex=True)
    energies = spectrum[1:].abs().square().T.reshape(-1, BANDS, 4).sum(dim=2).add(1e-8).log()
    return (energies - energies.mean()) / 3


class SpokenDigits(TaskDataModule):
    def read_inputs(self, inputs, notes):
        for path in map(Path, inputs if isinstance(inputs, list) else [inputs]):
            for file in sorted(path.rglob("*.*")) if path.is_dir() else [path]:
                if file.suffix.lower() == ".wav":
                    yield Record(file, where=str(file))
                else:
                    notes.drop("not a WAV file", str(file))

    def read_records(self, path, notes):
        for record in self.read_inputs(path, notes):
            if not (name := re.fullmatch(r"(\d)_.+_(\d+)", record.input.stem)):
                raise InputError(f"{record.where} is not called <digit>_<speaker>_<take>.wav")
            yield record._replace(target=name[1], split="test" if int(name[2]) < 5 else "train")

    def encode_records(self, records, schema, notes):
        return {"input": [spectrogram(record.input) for record in records]}

    def make_collator(self, split):
        return pad_and_pack

    def draw_samples(self, figure):
        train = self.datasets["train"]
        for number, axes in enumerate(figure.subplots(2, 5).flat):
            frames, label = train[number * len(train) // 10]
            axes.imshow(frames.T, origin="lower", aspect="auto")
            axes.set(title=self.classes[label], xlabel="frame")


class DigitGRU(LightningModule):
    monitor = "val/accuracy"

    def __init__(self, num_classes, hidden_size, lr):
        super().__init__()
        self.lr = lr
        self.gru = nn.GRU(BANDS, hidden_size, bidirectional=True)
        self.head = nn.Linear(2 * hidden_size, num_classes)
        self.accuracy = MulticlassAccuracy(num_classes, average="micro")

    def forward(self, sequences):
        return self.head(self.gru(sequences)[1].transpose(0, 1).flatten(1))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch.sequences), batch.labels, label_smoothing=0.1)

    def validation_step(self, batch, batch_idx, split="val"):
        if not self.trainer.datamodule.batch_info.is_filler:
            self.accuracy.update(self.predict_step(batch), batch.labels)
        self.log(f"{split}/accuracy", self.accuracy, batch_size=len(batch.labels))

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx, "test")

    def predict_step(self, batch):
        return self(batch.sequences).argmax(dim=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
