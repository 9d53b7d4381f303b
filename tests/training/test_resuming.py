"""A stopped run goes on as an unbroken one, however its loaders reached the Trainer."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import twins
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from toys import make_trainer
from twins import Toy, ours, weights

import lightning_collate as lc
from lightning_collate.loading.steps import Position


class Wrapper:
    """Hides a loader's state, and starts it late."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from self.loader


class Eager(Wrapper):
    """Takes a batch as soon as it is iterated, as a prefetcher does."""

    def __iter__(self):
        batches = iter(self.loader)
        return itertools.chain([next(batches)], batches)


class Threaded(Wrapper):
    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            yield from pool.submit(list, self.loader).result()


def without_length(wrapper):
    return type("Lengthless", (), {"__init__": Wrapper.__init__, "__iter__": wrapper.__iter__})


class Wrapping(lc.CollateDataModule):
    wrapper = Wrapper

    def load_datasets(self):
        return {"train": twins.samples(14), "val": twins.samples(3)}

    def train_dataloader(self):
        return self.wrapper(super().train_dataloader())


def combined(mode):
    return CombinedLoader([ours(14), twins.datamodule(6).train_dataloader()], mode)


ROUTES = {
    "datamodule": lambda: [twins.datamodule(val=3)],
    "its loader": lambda: [twins.datamodule().train_dataloader(), ours(3, training=False)],
    "planned loader": lambda: [ours(14), ours(3, training=False)],
    "wrapped": lambda: [Wrapping(batch_size=3)],
    "dict": lambda: [{"a": ours(6), "b": ours(14)}, ours(3, training=False)],
    "min_size": lambda: [combined("min_size"), ours(3, training=False)],
    "max_size": lambda: [combined("max_size"), ours(3, training=False)],
}


class SaveOften(Callback):
    """Saves where `ExactCheckpoint` may, and after validation, as `ModelCheckpoint` does."""

    def __init__(self, folder, every=1):
        self.folder, self.every, self.saved = folder, every, []

    def save(self, trainer, model):
        self.saved.append((self.folder / f"{len(self.saved)}.ckpt", len(model.seen)))
        trainer.save_checkpoint(self.saved[-1][0], weights_only=False)

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches == 0 and batch_idx % self.every == 0:
            self.save(trainer, model)

    on_train_epoch_end = on_validation_end = save


def assert_resumes_from_each(folder, data, module=Toy, more=list, every=1, **flags):
    saver, whole = SaveOften(folder, every), module()
    make_trainer(callbacks=[saver, *more()], **flags).fit(whole, *data())
    assert len(saver.saved) > 5
    for path, trained in saver.saved:
        model, trainer = module(), make_trainer(callbacks=more(), **flags)
        trainer.fit(model, *data(), ckpt_path=path, weights_only=True)
        assert model.seen == whole.seen[trained:], path
        # With nothing left to train, Lightning calls no `on_train_end`, where averages are taken.
        assert weights(model) == weights(whole) or not model.seen, path


@pytest.mark.parametrize("route", ROUTES)
def test_from_any_checkpoint(tmp_path, route):
    assert_resumes_from_each(tmp_path, ROUTES[route], max_epochs=2)


@pytest.mark.parametrize(
    "wrapper", [Wrapper, Eager, Threaded, without_length(Wrapper), without_length(Eager)]
)
def test_a_wrapper_that_is_given_to_fit_goes_on_or_warns(tmp_path, wrapper):
    saver, whole = SaveOften(tmp_path, every=2), Toy()
    make_trainer(callbacks=[saver], max_epochs=2).fit(whole, wrapper(ours(14)))
    for path, trained in saver.saved:
        with warnings.catch_warnings(record=True, action="always") as caught:
            make_trainer(max_epochs=2).fit(model := Toy(), wrapper(ours(14)), ckpt_path=path)
        is_warned = any("hides the loader's position" in str(each.message) for each in caught)
        assert (model.seen == whole.seen[trained:]) != is_warned, path


def test_a_thread_that_the_trainer_cannot_see_gets_a_warning():
    wrapper = without_length(Threaded)
    (datamodule := Wrapping(batch_size=3)).wrapper = wrapper
    for data in (wrapper(ours(14)), datamodule):
        with pytest.warns(UserWarning, match="unseen by the Trainer"):
            make_trainer(max_steps=1).fit(Toy(), data)
    with warnings.catch_warnings(action="error"):
        assert len(list(wrapper(ours(14)))) == 5  # in a loop of one's own


def test_a_loader_that_is_listed_twice_gets_a_warning():
    with pytest.warns(UserWarning, match="listed twice"):
        make_trainer(max_steps=1).fit(Toy(), dict.fromkeys("ab", ours(6)))


@pytest.mark.parametrize("wrapper", [Eager, Threaded])
def test_inside_a_wrapper_that_reads_ahead(tmp_path, wrapper):
    def data():
        (datamodule := Wrapping(batch_size=3)).wrapper = wrapper
        return [datamodule]

    models = Toy(), Toy()
    for model, given in zip(models, (data(), ROUTES["wrapped"]()), strict=True):
        make_trainer(max_epochs=2).fit(model, *given)
    assert models[0].seen == models[1].seen
    assert_resumes_from_each(tmp_path, data, every=2, max_epochs=2)


@pytest.mark.parametrize("route", ROUTES)
def test_after_max_steps(tmp_path, route):
    whole, model = Toy(), Toy()
    make_trainer(max_epochs=2).fit(whole, *ROUTES[route]())
    (trainer := make_trainer(max_steps=3)).fit(model, *ROUTES[route]())
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    make_trainer(max_epochs=2).fit(model, *ROUTES[route](), ckpt_path=path)
    assert model.seen == whole.seen


@pytest.mark.parametrize("route", ["datamodule", "planned loader"])
@pytest.mark.parametrize(
    ("scheduler", "flags"),
    [
        (twins.plateau, {}),
        (twins.plateau, {"max_steps": 19}),
        (twins.one_cycle, {"accumulate_grad_batches": 2}),
        (twins.each_epoch, {"reload_dataloaders_every_n_epochs": 1}),
    ],
)
def test_with_a_scheduler(tmp_path, route, scheduler, flags):
    options = {"every": 4, "max_epochs": 4} | flags
    assert_resumes_from_each(tmp_path, ROUTES[route], lambda: Toy(scheduler), **options)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({}, {"val_check_interval": 3}),
        ({"interval": "step", "frequency": 2}, {"val_check_interval": 2}),
        ({"strict": False}, {"check_val_every_n_epoch": 2, "max_epochs": 4, "every": 5}),
    ],
)
def test_with_a_plateau_scheduler_and_validation_at_other_times(tmp_path, config, flags):
    def module():
        return Toy(lambda *given: twins.plateau(*given) | config)

    options = {"every": 2, "max_epochs": 2} | flags
    assert_resumes_from_each(tmp_path, ROUTES["planned loader"], module, **options)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: callbacks.GradientAccumulationScheduler({1: 3}),
        lambda: callbacks.EMAWeightAveraging(decay=0.5),
        lambda: callbacks.StochasticWeightAveraging(0.01, 2, 1),
    ],
)
def test_with_a_callback(tmp_path, callback):
    if isinstance(callback(), callbacks.StochasticWeightAveraging):
        pytest.importorskip("torch", "2.10", reason="its SWALR state cannot be loaded safely")
    data = ROUTES["planned loader"]
    assert_resumes_from_each(tmp_path, data, more=lambda: [callback()], every=3, max_epochs=3)


def test_with_data_that_grows(tmp_path):
    class Growing(lc.CollateDataModule):
        def load_datasets(self):
            return {"train": twins.samples(16)[: 8 + 4 * self.trainer.current_epoch]}

    flags = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    assert_resumes_from_each(tmp_path, lambda: [Growing(batch_size=4)], **flags)


def test_with_a_step_that_fetches_for_itself(tmp_path):
    class Fetching(Toy):
        def training_step(self, dataloader_iter):
            return super().training_step([next(dataloader_iter)[0] for _ in "ab"], 0)

    assert_resumes_from_each(tmp_path, lambda: [ours(18)], Fetching, max_epochs=2)


def test_beside_a_stock_loader_ours_loses_nothing(tmp_path):
    saver, whole, model = SaveOften(tmp_path), Toy(), Toy()
    make_trainer(max_epochs=2, callbacks=[saver]).fit(whole, [twins.stock(15), ours(14)])
    path, trained = saver.saved[3]
    with pytest.warns(UserWarning, match="not resumable"):
        make_trainer(max_epochs=2).fit(model, [twins.stock(15), ours(14)], ckpt_path=path)
    assert [own for _, _, (_, own) in model.seen] == [
        own for _, _, (_, own) in whole.seen[trained:]
    ]


def test_a_stock_loaders_epoch_is_refused_until_it_has_ended(tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=2)
    make_trainer(max_steps=2, callbacks=[saver]).fit(Toy(), twins.stock(15))
    path = saver.best_model_path
    with pytest.raises(lc.InputError, match="saved in mid-epoch without this loader"):
        make_trainer(max_epochs=2).fit(model := Toy(), ours(15), ckpt_path=path)
    assert not model.seen
    (trainer := make_trainer(max_epochs=1)).fit(Toy(), twins.stock(15), ckpt_path=path)
    trainer.save_checkpoint(path)
    make_trainer(max_epochs=2).fit(model, ours(15), ckpt_path=path)
    assert len(model.seen) == len(ours(15))


def test_a_loader_that_is_given_directly_refuses_other_data_or_another_seed(tmp_path):
    (trainer := make_trainer(max_steps=3)).fit(Toy(), twins.datamodule().train_dataloader())
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(lc.InputError, match="seed changed from 0 to 1"):
        make_trainer().fit(Toy(), twins.datamodule(seed=1).train_dataloader(), ckpt_path=path)
    (changed := twins.datamodule()).train_dataset[0]["index"] = 99
    with pytest.raises(lc.InputError, match="the training data changed"):
        make_trainer().fit(Toy(), changed.train_dataloader(), ckpt_path=path)


def test_a_released_state_of_a_loader_that_was_given_directly(tmp_path):
    saver, whole, model = SaveOften(tmp_path), Toy(), Toy()
    make_trainer(max_epochs=2, callbacks=[saver]).fit(whole, ours(15))
    path, trained = saver.saved[2]
    checkpoint = torch.load(path)
    # That release counted the batch which had been fetched, but not yet trained on.
    [state] = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    plan = state["plan"]
    state.clear()
    state |= {"plan": plan, "position": {"epoch": 0, "done": [[1, trained + 1]]}}
    torch.save(checkpoint, path)
    make_trainer(max_epochs=2).fit(model, ours(15), ckpt_path=path)
    assert model.seen == whole.seen[trained:]


@pytest.mark.parametrize(
    ("counts", "limit", "saved", "positions"),
    [
        ((15, 15), 1.0, 2, [(0, 3), (0, 3)]),
        ((15, 6), 1.0, 4, [(0, 5), (2, 1)]),  # each cycle was an epoch of its own
        ((15,), 3, 3, [(0, 3)]),
    ],
)
def test_released_states_of_several_loaders_or_a_limited_one(
    tmp_path, counts, limit, saved, positions
):
    saver, whole, model = SaveOften(tmp_path), Toy(), Toy()
    flags = {"max_epochs": 2, "limit_train_batches": limit}
    make_trainer(callbacks=[saver], **flags).fit(whole, [ours(count) for count in counts])
    path, trained = saver.saved[saved]
    checkpoint = torch.load(path)
    loop = checkpoint["loops"]["fit_loop"]["state_dict"]
    loop["combined_loader"] = [
        {"plan": state["plan"], "position": {"epoch": epoch, "done": [[1, steps]]}}
        for state, (epoch, steps) in zip(loop["combined_loader"], positions, strict=True)
    ]
    torch.save(checkpoint, path)
    make_trainer(**flags).fit(model, [ours(count) for count in counts], ckpt_path=path)
    assert model.seen == whole.seen[trained:]


@pytest.mark.parametrize("tunes_again", [False, True])
def test_after_the_tuner_chose_the_batch_size(tmp_path, tunes_again):
    def run(trials, path=None, **flags):
        model, datamodule = Toy(), twins.datamodule(40)
        trainer = make_trainer(max_epochs=2, default_root_dir=tmp_path, **flags)
        if trials:
            Tuner(trainer).scale_batch_size(model, datamodule=datamodule, max_trials=trials)
        model.seen.clear()
        trainer.fit(model, datamodule, ckpt_path=path)
        return model

    whole = run(2, callbacks=[saver := SaveOften(tmp_path)])
    path, trained = saver.saved[3]
    model = run(1 if tunes_again else 0, path)
    assert model.seen == whole.seen[trained:] and weights(model) == weights(whole)


def test_the_batch_size_finder_leaves_whole_epochs(tmp_path):
    finder, model, datamodule = callbacks.BatchSizeFinder(max_trials=2), Toy(), twins.datamodule(40)
    forget = callbacks.LambdaCallback(on_train_start=lambda *_: model.seen.clear())
    trainer = make_trainer(max_epochs=2, callbacks=[finder, forget], default_root_dir=tmp_path)
    trainer.fit(model, datamodule)
    seen = [n for _, _, [indices] in model.seen for n in indices]
    assert datamodule.batch_size > 3 and sorted(seen) == sorted([*range(40)] * 2)


def test_an_epoch_of_the_first_plan_ends_whole_though_it_has_more_steps_than_len(tmp_path):
    def loader():
        plan = lc.BatchPlan([150] * 1000, max_tokens=400)
        return lc.PlannedLoader(twins.samples(1000), plan)

    (trainer := make_trainer(max_steps=1)).fit(Toy(), loader())
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    checkpoint = torch.load(path)
    [state] = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    del state["batch"], state["position"]["version"]
    torch.save(checkpoint, path)
    rest = loader().plan.steps(Position.from_state(state["position"]))
    assert len(rest) > len(loader())
    make_trainer(max_epochs=1).fit(model := Toy(), loader(), ckpt_path=path)
    assert [indices for _, _, [indices] in model.seen] == [step.indices.tolist() for step in rest]
