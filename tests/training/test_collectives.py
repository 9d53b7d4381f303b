"""Exactness costs no collective on the group that carries the gradients."""

import torch
import torch.distributed as dist
import twins
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import on_ranks
from streamed import ByWorker, Counter, streaming
from toys import make_trainer

from lightning_collate import ExactCheckpoint

STEPS = 12


class Count(Callback):
    """gloo numbers the collectives of each group."""

    def __init__(self):
        self.numbers = []

    def on_train_batch_start(self, *_):
        self.numbers.append(dist.group.WORLD._get_sequence_number_for_group())


def _collectives(folder):
    def counted(model, saver, *data):
        trainer = make_trainer(max_steps=STEPS, callbacks=[count := Count(), saver])
        trainer.fit(model, *data)
        return count.numbers[-1] - count.numbers[3]

    rows = torch.utils.data.DataLoader(twins.samples(90), 3, collate_fn=twins.lc.collate)
    stream = streaming(ByWorker(400), steps_per_epoch=20, loss_counts="tokens")
    return (
        counted(twins.Toy(), ModelCheckpoint(folder / "stock"), rows),
        counted(twins.Toy(), ExactCheckpoint(folder / "ours", monitor=None), twins.ours(90)),
        counted(Counter(), ExactCheckpoint(folder / "stream", monitor=None), stream),
    )


def test_a_step_makes_no_more_than_with_a_stock_loader(tmp_path):
    for stock, ours, stream in on_ranks(2, _collectives, tmp_path).succeeded().results:
        assert stock >= STEPS - 4 and ours <= stock and stream <= stock
