"""A small random data set. It imports no Lightning, so that a spawned worker starts quickly."""

import random

import numpy as np
import torch

from lightning_collate import pad


class Noisy(torch.utils.data.Dataset):
    """Augments with all three global generators."""

    def __init__(self, count):
        self.lengths = [1 + (7 * index) % 23 for index in range(count)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        noise = [torch.rand(()).item(), np.random.rand(), random.random()]
        return {"index": index, "x": pad([1.0] * self.lengths[index]), "noise": torch.tensor(noise)}


def contents(batch):
    return batch["index"].tolist(), batch["noise"].tolist()
