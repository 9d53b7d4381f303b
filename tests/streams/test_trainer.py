"""Streams under a Trainer, on one rank and on two."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch import Callback
from processes import on_ranks
from streamed import ByRankAndWorker, ByWorker, Counter, Plain, ids_of, length_of, streaming
from torch.utils.data import IterableDataset
from toys import Terminate, make_trainer

from lightning_collate import (
    CollateDataModule,
    ExactCheckpoint,
    GatherPredictions,
    InputError,
    MixupCollator,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(shard\\(s\\) for|skips forward|batch indices)")


def fit(datamodule, ckpt_path=None, **options):
    model = Counter()
    make_trainer(**options).fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
    return model


def trained_ids(model):
    return [number for _, _, ids, _ in model.trained for number in ids]


class SaveEverywhere(Callback):
    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def save(self, trainer, model, *_):
        if trainer.state.fn == "fit":
            trainer.save_checkpoint(path := self.folder / f"{len(self.saved)}.ckpt")
            self.saved[path] = len(model.trained)

    on_train_batch_end = on_train_epoch_end = on_validation_end = save


@pytest.mark.parametrize(
    ("steps", "options"),
    [(None, {"accumulate_grad_batches": 2}), (4, {"limit_train_batches": 3})],
    ids=["a pass an epoch", "steps"],
)
def test_a_checkpoint_from_any_hook_gives_the_unbroken_run(tmp_path, steps, options):
    def data():
        return streaming(Plain(20), Plain(6), steps_per_epoch=steps, window=8)

    saver, options = SaveEverywhere(tmp_path), options | {"max_epochs": 2}
    unbroken = fit(data(), callbacks=[saver], **options)
    assert sorted(trained_ids(unbroken)[:20]) == list(range(20))
    assert sorted(unbroken.evaluated) == sorted([*range(6)] * 2)
    for path, done in list(saver.saved.items())[:8]:
        torch.load(path, weights_only=True)
        resumed = fit(data(), path, **options)
        first = len(unbroken.trained) - len(resumed.trained)
        assert resumed.trained == unbroken.trained[first:] and first in (done, done - 1)
        assert resumed.weight == unbroken.weight


class Peek(Callback):
    def on_train_batch_end(self, trainer, *_):
        assert len(ids_of(trainer.datamodule.train_dataloader())) == 12
        assert len(ids_of(trainer.train_dataloader)) == 12


def test_reloading_peeking_and_a_second_fit_lose_nothing():
    datamodule, model = streaming(Plain(48), steps_per_epoch=3), Counter()
    trainer = make_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[Peek()])
    trainer.fit(model, datamodule=datamodule)
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, datamodule=datamodule)
    assert sorted(trained_ids(model)) == list(range(48))
    overfitted = trained_ids(fit(datamodule, max_epochs=2, overfit_batches=2))
    assert overfitted[:8] == overfitted[8:]


def test_predictions_come_in_input_order():
    datamodule = streaming(predict_dataset=ByWorker(21), num_workers=2)
    predictions = make_trainer().predict(Counter(), datamodule=datamodule)
    assert torch.cat(predictions).tolist() == list(range(21))


def tokens_of(ids):
    return sum(map(length_of, ids))


def two_ranks(folder, stop=None, ckpt_path=None):
    warnings.simplefilter("ignore")
    options = {
        "batch_size": 4,
        "group": False,
        "steps_per_epoch": 5,
        "num_workers": 2,
        "loss_counts": "tokens",
    }
    datamodule = streaming(ByWorker(400), Plain(13), **options)
    callbacks = [ExactCheckpoint(folder, monitor=None), *([Terminate(*stop)] if stop else [])]
    model = fit(datamodule, ckpt_path, max_epochs=2, accumulate_grad_batches=2, callbacks=callbacks)
    return model.trained, model.scales, model.evaluated, model.weight.item()


def test_two_ranks_share_a_stream_and_go_on_after_sigterm(tmp_path):
    unbroken = on_ranks(2, two_ranks, tmp_path / "a").succeeded().results
    trained, scales, evaluated, _ = zip(*unbroken, strict=True)
    ids = [number for of_rank in trained for step in of_rank for number in step[2]]
    assert len(ids) == len(set(ids)) and list(map(len, trained)) == [10, 10]
    assert sorted(evaluated[0] + evaluated[1]) == sorted([*range(13)] * 2)
    for window in ([0, 1], [2, 3], [4], [5, 6]):
        total = sum(tokens_of(of_rank[n][2]) for of_rank in trained for n in window)
        wanted = [4 * tokens_of(trained[1][n][2]) / total for n in window]
        assert [scales[1][n] for n in window] == pytest.approx(wanted)

    stopped = on_ranks(2, two_ranks, tmp_path / "b", (1, 1))
    assert stopped.codes == [143, 143], stopped.output
    last = tmp_path / "b/last.ckpt"
    resumed = on_ranks(2, two_ranks, tmp_path / "b", None, last).succeeded().results
    for whole, rest in zip(unbroken, resumed, strict=True):
        assert (rest[0], rest[3]) == (whole[0][7:], whole[3])
    with pytest.raises(InputError, match="the number of ranks changed from 2 to 1"):
        two_ranks(tmp_path / "b", None, last)


def evaluate_on_ranks():
    model, gather = Counter(), GatherPredictions()
    split = ByRankAndWorker(41)
    datamodule = streaming(Plain(9), [split, Plain(1, 41)], None, ByWorker(21), num_workers=0)
    with warnings.catch_warnings(record=True, action="always") as said:
        make_trainer().validate(model, datamodule=datamodule, verbose=False)
        make_trainer(callbacks=[gather]).predict(model, datamodule=datamodule)
        with pytest.raises(InputError, match="set steps_per_epoch"):
            fit(datamodule, max_epochs=1)
    return model.evaluated, list(map(int, gather.predictions)), [str(w.message) for w in said]


def test_two_ranks_evaluate_each_sample_once_and_end_together():
    evaluated, predictions, said = zip(*on_ranks(2, evaluate_on_ranks).succeeded().results)  # noqa: B905
    assert sorted(evaluated[0] + evaluated[1]) == list(range(42))
    assert predictions[0] == predictions[1] == list(range(21))
    for phrase in ("is not split again", "1 shard(s) for 2 readers", "filler batches"):
        assert any(phrase in message for message in said[0])


class Prefetching:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        batches = iter(self.loader)
        with ThreadPoolExecutor(1) as pool:
            while (batch := pool.submit(next, batches, None).result()) is not None:
                yield batch


def behind_a_thread():
    datamodule = streaming(ByWorker(400), steps_per_epoch=9)
    make_loader, model = datamodule.train_dataloader, Counter()
    datamodule.train_dataloader = lambda: Prefetching(make_loader())
    with pytest.raises(InputError, match="give the Trainer the loader itself"):
        make_trainer(max_epochs=1).fit(model, datamodule=datamodule)
    return model.trained


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_thread_that_reads_a_stream_ahead_is_refused_before_the_first_step(ranks):
    assert on_ranks(ranks, behind_a_thread).succeeded().results == [[]] * ranks


class Images(IterableDataset):
    reads = 0

    def __iter__(self):
        for number in range(10_000):
            Images.reads += 1
            yield torch.full((1, 2, 2), float(number)), number % 2


def test_a_collator_that_follows_the_epoch_makes_no_record_be_read_again():
    class Sink(Counter):
        def training_step(self, batch):
            self.trained.append(bool(batch[1][2] < 1))
            return self.weight * 0

    mixer, Images.reads = MixupCollator(alpha=1, off_epoch=15), 0
    options = {"collate_fn": mixer, "batch_size": 8, "steps_per_epoch": 4, "window": 256}
    datamodule, model = CollateDataModule.from_datasets(Images(), **options), Sink()
    make_trainer(max_epochs=20).fit(model, datamodule=datamodule)
    assert model.trained == [True] * 60 + [False] * 20
    assert Images.reads < 20 * 4 * 8 + 3 * 256
