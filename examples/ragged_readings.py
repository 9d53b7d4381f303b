"""`collate` and the wrappers in a plain DataLoader, on generated sensor readings."""

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_collate import collate, keep, pad, track_lengths, track_mask


class Readings(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        readings = pad(torch.randn(2 + 3 * index, 4))  # (steps, sensors)
        return {
            "readings": readings,
            "mask": track_mask(readings),
            "lengths": track_lengths(readings),
            "notes": keep({"station": f"station {index}"}),
            "label": index % 2,
        }


if __name__ == "__main__":
    for batch in DataLoader(Readings(), batch_size=3, collate_fn=collate):
        means = batch["readings"].sum(dim=1) / batch["lengths"][:, None]
        print(tuple(batch["readings"].shape), batch["mask"].sum(dim=1).tolist(), tuple(means.shape))
