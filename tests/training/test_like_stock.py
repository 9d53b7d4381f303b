"""Whatever works with a stock DataLoader works with ours: the same steps, hooks and results."""

import inspect
from datetime import timedelta

import pytest
import torch
import twins
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from toys import make_trainer
from twins import Toy, Trace, ours, stock, weights

import lightning_collate as lc

FLAGS = [
    {"accumulate_grad_batches": 2},
    {"benchmark": False, "deterministic": False, "detect_anomaly": True, "inference_mode": False},
    {"check_val_every_n_epoch": 2},
    {"check_val_every_n_epoch": None, "val_check_interval": 7},
    {"enable_checkpointing": True, "enable_progress_bar": True, "enable_model_summary": True},
    {"fast_dev_run": 2},
    {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    {"limit_train_batches": 2, "limit_val_batches": 1, "limit_test_batches": 1},
    {"limit_train_batches": 0.5, "limit_val_batches": 0.7, "limit_predict_batches": 0.7},
    {"limit_train_batches": 0},
    {"limit_val_batches": 0},
    {"logger": "csv", "log_every_n_steps": 1, "enable_autolog_hparams": False},
    {"max_steps": 7},
    {"max_epochs": -1, "max_steps": 12},
    {"max_time": timedelta(0), "min_steps": 3},
    {"max_time": timedelta(0), "min_epochs": 2},
    {"num_sanity_val_steps": 2},
    {"num_sanity_val_steps": -1},
    {"precision": "64-true"},
    {"precision": "bf16-mixed"},
    {"precision": "bf16-true"},
    {"profiler": "simple"},
    {"reload_dataloaders_every_n_epochs": 1},
    {"reload_dataloaders_every_n_epochs": 2},
    {"use_distributed_sampler": False},
    {"val_check_interval": 2},
    {"val_check_interval": 0.5},
    {"val_check_interval": timedelta(hours=1)},
]
OTHER_FLAGS = {
    "tested below": "barebones overfit_batches callbacks",
    "tested on several ranks": "devices num_nodes strategy",
    "no loader is involved": "accelerator plugins default_root_dir model_registry sync_batchnorm "
    "suggest_integrations",
}


CALLBACKS = {
    "BackboneFinetuning": lambda: callbacks.BackboneFinetuning(1),
    "DeviceStatsMonitor": lambda: callbacks.DeviceStatsMonitor(cpu_stats=True),
    "EarlyStopping": lambda: callbacks.EarlyStopping("score", patience=1),
    "EMAWeightAveraging": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 3}),
    "LambdaCallback": lambda: callbacks.LambdaCallback(on_train_start=lambda *_: None),
    "LearningRateFinder": lambda: callbacks.LearningRateFinder(1e-3, 0.1, 25, update_attr=False),
    "LearningRateMonitor": lambda: callbacks.LearningRateMonitor(),
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(every_n_train_steps=2, save_last=True),
    "ModelPruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
    "ModelSummary": lambda: callbacks.ModelSummary(),
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("."),
    "RichModelSummary": lambda: callbacks.RichModelSummary(),
    "RichProgressBar": lambda: callbacks.RichProgressBar(),
    "SpikeDetection": lambda: callbacks.SpikeDetection(warmup=100),
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.01, 2, 1),
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(lambda batch: 3),
    "Timer": lambda: callbacks.Timer(timedelta(0), interval="epoch"),
    "TQDMProgressBar": lambda: callbacks.TQDMProgressBar(),
    "WeightAveraging": lambda: callbacks.WeightAveraging(),
}
OTHER_CALLBACKS = {
    "base classes": "BaseFinetuning Callback Checkpoint ProgressBar",
    "tested in test_resuming.py and test_trainer.py": "BatchSizeFinder BasePredictionWriter",
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcome(route, module=Toy, callback=None, stages=(), **flags):
    trace, model = Trace(), module()
    if flags.get("logger"):
        flags["logger"] = CSVLogger(".")
    listed = [trace, *([callback()] if callback else [])]
    trainer = make_trainer(**{"max_epochs": 3, "callbacks": listed} | flags)
    make = stock if route == "stock" else ours
    data = {"datamodule": twins.datamodule()} if route == "datamodule" else {}
    loaders = [] if data else [make(14), make(7, training=False)]
    trainer.fit(model, *loaders, **data)
    results = [getattr(trainer, stage)(model, *loaders[1:], **data) for stage in stages]
    return model.seen, trace.hooks, weights(model), trainer.num_training_batches, results


def assert_like_stock(**options):
    expected = outcome("stock", **options)
    assert outcome("loader", **options) == expected
    assert outcome("datamodule", **options) == expected


@pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: ",".join(flags))
def test_a_trainer_flag(flags):
    assert_like_stock(stages=("validate", "test"), **flags)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback(name):
    flags = {"logger": "csv", "enable_checkpointing": "Checkpoint" in name}
    flags |= {"enable_progress_bar": "Bar" in name, "log_every_n_steps": 100}
    assert_like_stock(callback=CALLBACKS[name], **flags)


def test_no_flag_or_callback_of_lightning_is_left_out():
    flags = {name for case in FLAGS for name in case} | set(" ".join(OTHER_FLAGS.values()).split())
    assert set(inspect.signature(Trainer).parameters) <= flags
    assert set(callbacks.__all__) <= {*CALLBACKS, *" ".join(OTHER_CALLBACKS.values()).split()}


class Manual(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Fetching(Toy):
    def training_step(self, dataloader_iter):
        batches = [next(dataloader_iter)[0]]
        batches += [] if dataloader_iter.done else [next(dataloader_iter)[0]]
        return super().training_step(batches, self.global_step)


class Skipping(Toy):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 2) else None

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch, batch_idx)


class Stopping(Toy):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_step == 7


@pytest.mark.parametrize(
    "module",
    [Manual, Fetching, Skipping, Stopping]
    + [lambda s=each: Toy(s) for each in (twins.plateau, twins.one_cycle, twins.each_epoch)],
)
def test_a_kind_of_module(module):
    assert_like_stock(module=module)


@pytest.mark.parametrize("hook", [n for n in dir(callbacks.Callback) if n.startswith("on_")])
def test_walking_the_loaders_in_any_hook_gives_whole_epochs_and_moves_nothing(hook):
    datamodule, walked = twins.datamodule(), []

    def walk(trainer, *_, **__):
        before = datamodule.batch_info
        for loader in filter(None, [datamodule.train_dataloader(), trainer.train_dataloader]):
            next(iter(loader))
            walked.append(sorted(n for batch in loader for n in batch["index"].tolist()))
        assert datamodule.batch_info is before

    walker, model = callbacks.Callback(), Toy()
    setattr(walker, hook, walk)
    make_trainer(max_epochs=2, callbacks=[walker], num_sanity_val_steps=1).fit(model, datamodule)
    epochs = [list(twins.plan(14)), list(_epoch(twins.plan(14), 1))]
    assert [indices for _, _, [indices] in model.seen] == sum(epochs, [])
    assert all(rows == list(range(14)) for rows in walked)


def _epoch(plan, number):
    plan.set_epoch(number)
    return plan


def test_walking_a_loader_whose_workers_are_busy():
    class Walking(Toy):
        def on_train_batch_end(self, *_):
            assert sum(len(batch["index"]) for batch in self.trainer.train_dataloader) == 14

    model, expected = Walking(), Toy()
    make_trainer(max_epochs=2).fit(model, twins.datamodule(num_workers=1))
    make_trainer(max_epochs=2).fit(expected, stock(14))
    assert model.seen == expected.seen


class Endless(IterableDataset):
    def __iter__(self):
        return iter(twins.samples(18))


def unsized():
    return DataLoader(Endless(), batch_size=3, collate_fn=lc.collate)


CONTAINERS = {
    "list": lambda make: [make(14), make(15)],
    "dict": lambda make: {"a": make(14), "b": {"c": stock(15)}},
    **{
        mode: lambda make, mode=mode: CombinedLoader({"a": make(14), "b": make(6)}, mode)
        for mode in ("min_size", "max_size")
    },
    "unsized": lambda make: CombinedLoader([unsized(), make(14)], "max_size"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_of_loaders(name):
    def run(make):
        trace, model = Trace(), Toy()
        several = [make(7, training=False), make(4, training=False)]
        make_trainer(max_epochs=2, callbacks=[trace]).fit(model, CONTAINERS[name](make), several)
        return [seen for seen in model.seen if name != "unsized" or seen[0] == 0], trace.hooks

    assert run(ours) == run(stock)


def test_a_short_loader_starts_again_in_a_new_order():
    model = Toy()
    make_trainer(max_epochs=1).fit(model, {"long": stock(27), "short": ours(9)})
    cycles = [[short for _, _, (_, short) in model.seen[n : n + 3]] for n in (0, 3, 6)]
    assert all(sorted(sum(cycle, [])) == list(range(9)) for cycle in cycles)
    assert cycles[0] != cycles[1] != cycles[2]


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_batch_info_is_of_the_batch_in_use_when_lightning_reads_ahead(mode):
    class Checking(Toy):
        def training_step(self, batch, batch_idx):
            assert loader.batch_info.indices == batch[1]["index"].tolist()
            return super().training_step(batch, batch_idx)

    loader, model = ours(9 if "cycle" in mode else 30), Checking()
    make_trainer(max_epochs=2).fit(model, CombinedLoader([unsized(), loader], mode))
    assert len(model.seen) == 12


@pytest.mark.parametrize("direct", [False, True])
def test_overfitting_takes_the_same_batches_in_each_epoch(direct):
    model, data = Toy(), [ours(14), ours(7, training=False)] if direct else [twins.datamodule()]
    make_trainer(max_epochs=3, overfit_batches=2).fit(model, *data)
    batches = [indices for _, _, indices in model.seen]
    assert batches == batches[:2] * 3


def test_barebones():
    models = Toy(), Toy()
    for model, make in zip(models, (stock, ours), strict=True):
        Trainer(barebones=True, max_epochs=2, accelerator="cpu").fit(model, make(14))
    assert weights(models[0]) == weights(models[1])


@pytest.mark.parametrize("with_sizes", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_reloading_follows_data_that_grows(with_sizes, in_place):
    rows = twins.samples(16)

    class Growing(lc.CollateDataModule):
        def load_datasets(self):
            return {"train": kept if in_place else rows[: 8 + 4 * self.trainer.current_epoch]}

        def sample_sizes(self, dataset, split):
            return twins.sizes(dataset) if with_sizes else None

    kept, model = rows[:8], Toy()
    grow = callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: kept.extend(rows[len(kept) :][:4])
    )
    trainer = make_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[grow])
    trainer.fit(model, Growing(batch_size=4))
    for epoch, count in enumerate((8, 12, 16)):
        seen = [n for at, _, [indices] in model.seen if at == epoch for n in indices]
        assert sorted(seen) == list(range(count))


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(
    "kind", [list, lambda rows: torch.utils.data.Subset(rows, range(len(rows)))]
)
def test_several_evaluation_sets_get_a_loader_each(as_dict, kind):
    sets = [kind(twins.samples(count)) for count in (7, 4)]
    given = dict(zip("ab", sets, strict=True)) if as_dict else sets
    datamodule = lc.CollateDataModule.from_datasets(
        twins.samples(6), given, given, given, batch_size=3
    )
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Toy(), datamodule)
    assert trainer.num_val_batches == [3, 2] and isinstance(trainer.val_dataloaders, type(given))
    assert len(trainer.test(Toy(), datamodule, verbose=False)) == 2
    predicted = [torch.cat(each).tolist() for each in trainer.predict(Toy(), datamodule)]
    assert predicted == [list(range(7)), list(range(4))]


def test_several_training_sets_are_refused_with_advice():
    with pytest.raises(lc.InputError, match="ConcatDataset"):
        lc.CollateDataModule.from_datasets({"a": [1], "b": [2]}).setup()


def test_a_second_fit_and_a_second_trainer_use_the_same_loader():
    def run(make):
        model, loader, trainer = Toy(), make(14), make_trainer(max_epochs=1)
        trainer.fit(model, loader)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, loader)
        make_trainer(max_epochs=1).fit(model, loader)
        return model.seen

    assert run(ours) == run(stock)


def test_predictions_are_gathered_from_a_loader_that_is_given_directly():
    gather = lc.GatherPredictions()
    make_trainer(callbacks=[gather]).predict(Toy(), ours(7, training=False))
    assert [int(index) for index in gather.predictions] == list(range(7))


def test_a_loader_that_a_module_walks_for_itself_gives_a_new_epoch_each_time():
    class WithExtraData(Toy):
        def on_train_batch_end(self, *_):
            passes.append([batch["index"].tolist() for batch in extra])

    extra, passes = ours(14), []
    make_trainer(max_steps=2).fit(WithExtraData(), ours(9))
    assert passes == [list(_epoch(twins.plan(14), number)) for number in range(2)]
