import pickle
import random
import resource
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Fabric
from noisy import Noisy, contents
from processes import on_ranks

import lightning_collate as lc
from lightning_collate.loading import workers as pool
from lightning_collate.loading.transport import PIPE_BYTES, Parcel
from lightning_collate.storage.flat import FlatDataset, StoreWriter


def noisy_loader(**options):
    dataset = Noisy(40)
    return lc.PlannedLoader(dataset, lc.BatchPlan(dataset.lengths, batch_size=4), **options)


def two_epochs(loader):
    return [contents(batch) for _ in range(2) for batch in loader]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_the_stream_is_the_same_for_any_workers(options):
    expected = two_epochs(noisy_loader())
    assert two_epochs(noisy_loader(**options)) == expected
    draws = [value for _, noise in expected for sample in noise for value in sample]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_callers_generators_are_left_as_they_were(workers):
    def draws(between):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(5)
        between()
        return torch.rand(()).item(), np.random.rand(), random.random()

    assert draws(lambda: list(noisy_loader(num_workers=workers))) == draws(lambda: None)


@pytest.mark.parametrize("stop", [0, 4, 10])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_plain_loop_continues_from_the_state(stop, sets_epoch):
    first = noisy_loader()
    stream = [contents(batch) for batch in islice(first, stop)]
    second = noisy_loader(num_workers=2)
    second.load_state_dict(first.state_dict())
    for epoch in range(second.epoch, 2):
        if sets_epoch:
            second.set_epoch(epoch)
        stream += map(contents, second)
    assert stream == two_epochs(noisy_loader())


def test_the_samplers_epoch_is_obeyed():
    loader = noisy_loader()
    expected = two_epochs(noisy_loader())
    for epoch in (1, 1, 0, 0):
        loader.sampler.set_epoch(epoch)
        assert list(map(contents, loader)) == expected[10 * epoch :][:10]


def _under_fabric():
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    loader = noisy_loader()
    wrapped = fabric.setup_dataloaders(loader)
    stream = two_epochs(wrapped)
    stream += map(contents, islice(wrapped, 2))
    resumed = noisy_loader()
    resumed.load_state_dict(loader.state_dict())
    stream += two_epochs(fabric.setup_dataloaders(resumed))
    unbroken = noisy_loader()
    assert stream == two_epochs(unbroken) + two_epochs(unbroken)
    return [index for indices, _ in stream[:5] for index in indices]


def test_fabric_shards_and_resumes():
    first, second = on_ranks(2, _under_fabric).succeeded().results
    assert sorted(first + second) == list(range(40))


def test_an_epoch_setting_reaches_persistent_workers():
    samples = [(torch.full((1, 2, 2), float(n)), n) for n in range(8)]
    loader = lc.PlannedLoader(
        samples,
        lc.BatchPlan(8, batch_size=2),
        collate_fn=lc.MixupCollator(alpha=5, off_epoch=1),
        num_workers=2,
        persistent_workers=True,
    )
    assert all(lam < 1 for _, (_, _, lam) in loader)
    assert all(lam == 1 for _, (_, _, lam) in loader)


def test_mixup_draws_differ_between_ranks_and_epochs():
    samples = [(torch.zeros(1, 2, 2), n) for n in range(16)]
    lams = []
    for rank in range(2):
        plan = lc.BatchPlan(16, batch_size=2, rank=rank, world_size=2)
        loader = lc.PlannedLoader(samples, plan, collate_fn=lc.MixupCollator(alpha=2))
        lams += [lam for _ in range(2) for _, (_, _, lam) in loader]
    assert len(set(lams)) == 16


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_dataset_index_in_one_message(workers):
    samples = [{"audio": {"mel": torch.zeros(4 if n == 7 else 3, 2)}} for n in range(8)]
    plan = lc.BatchPlan(8, batch_size=2, training=False)
    with pytest.raises(lc.CollateError, match="audio.mel.*sample 7 of the dataset") as caught:
        list(lc.PlannedLoader(samples, plan, num_workers=workers))
    assert "Traceback" not in str(caught.value)


def test_an_iterable_dataset_is_refused():
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 4

        def __iter__(self):
            return iter(range(4))

    with pytest.raises(lc.InputError, match="IterableDataset"):
        lc.PlannedLoader(Stream(), lc.BatchPlan(4, batch_size=2))


@pytest.mark.parametrize("size", [5, PIPE_BYTES])
def test_a_parcel_gives_back_the_batch(size):
    shared = torch.arange(size)
    batch = {
        "twice": (shared, shared),
        "kinds": [torch.rand(3, 2).T.bfloat16(), torch.tensor(True), torch.zeros(0, 4)],
        "packed": lc.pad_and_pack([([1, 2], 0), ([3], 1)]),
    }
    opened = pickle.loads(pickle.dumps(Parcel(batch))).open()
    torch.testing.assert_close(opened, batch, rtol=0, atol=0)
    assert opened["twice"][0] is opened["twice"][1]
    assert isinstance(opened["packed"].sequences, torch.nn.utils.rnn.PackedSequence)


def _hold_list_batches():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    sample = torch.zeros(3, 32, 32), {"boxes": torch.zeros(2, 4), "labels": torch.ones(2)}
    plan = lc.BatchPlan(3000, batch_size=300)
    loader = lc.PlannedLoader([sample] * 3000, plan, collate_fn=lc.detection_collate, num_workers=2)
    return sum(len(images) for images, _ in list(loader))


def test_large_list_batches_need_few_file_descriptors():
    assert on_ranks(1, _hold_list_batches).succeeded().results == [3000]


def _hold_targets():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    sample = torch.zeros(PIPE_BYTES), {"boxes": torch.zeros(2, 4), "labels": torch.ones(2)}
    plan = lc.BatchPlan(200, batch_size=1)
    loader = lc.PlannedLoader([sample] * 200, plan, collate_fn=lc.detection_collate, num_workers=1)
    return len([targets for _, targets in loader])


def test_kept_targets_do_not_keep_their_batches():
    assert on_ranks(1, _hold_targets).succeeded().results == [200]


def test_batches_that_share_a_trip_keep_their_order_and_their_own_memory(monkeypatch):
    monkeypatch.setattr(pool, "TRIP_SECONDS", 1000)
    reused = torch.zeros(2, dtype=torch.int64)
    plan = lc.BatchPlan(400, batch_size=2)
    loader = lc.PlannedLoader(
        list(range(400)),
        plan,
        collate_fn=lambda rows: reused.copy_(torch.tensor(rows)),
        num_workers=2,
        multiprocessing_context="fork",
    )
    assert [batch.tolist() for batch in list(loader)] == list(plan)
    assert loader._workers._trips.size == pool.MOST_STEPS_A_TRIP


@given(st.lists(st.lists(st.integers(0, 99), max_size=6), min_size=1, max_size=20), st.data())
def test_a_gather_equals_a_loop(tmp_path_factory, rows, data):
    writer = StoreWriter(tmp_path_factory.mktemp("store"))
    for start in range(0, len(rows), 3):
        writer.append_column("x", [np.array(row, np.int32) for row in rows[start : start + 3]])
    writer.append("rows.train", np.arange(len(rows))[::-1])
    dataset = pickle.loads(pickle.dumps(FlatDataset(writer.written(), "train", "x", "x")))
    indices = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1))
    wanted = [rows[::-1][index] for index in indices]
    assert [x.tolist() for x, _ in dataset.__getitems__(indices)] == wanted
    naive = lc.pad_batch([(row, row) for row in wanted])
    torch.testing.assert_close(lc.pad_batch(dataset.__getitems__(indices)), naive)


class RandomCrops(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return {"x": lc.pad(torch.ones(int(torch.randint(1, 41, ()))))}


def test_samples_of_random_length_get_one_warning_unless_their_sizes_are_bounds(recwarn):
    def warnings_in(**options):
        recwarn.clear()
        datamodule = lc.CollateDataModule.from_datasets(RandomCrops(), max_tokens=400, **options)
        loader = datamodule.train_dataloader()
        list(loader), list(loader)
        return [str(each.message) for each in recwarn]

    [message] = warnings_in()
    assert "__getitem__ gives sample" in message and "a random length" in message
    assert warnings_in(length_fn=lambda sample: 40) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_the_epoch_reaches_datasets_inside_others(workers):
    class Epochs(torch.utils.data.Dataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.epoch

    data = torch.utils.data
    joined = data.ConcatDataset([Epochs(), data.Subset(data.ConcatDataset([Epochs()]), [0, 1])])
    dataset = data.StackDataset(a=joined, b=data.ConcatDataset([Epochs(), Epochs()]))
    loader = lc.PlannedLoader(dataset, lc.BatchPlan(4, batch_size=4), num_workers=workers)
    for epoch in range(2):
        [batch] = loader
        assert batch["a"].tolist() == batch["b"].tolist() == [epoch] * 4


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("batch_size", "give batch_size to"),
        ("drop_last", "give drop_last to"),
        ("shuffle", "leave"),
    ],
)
def test_an_option_of_the_plan_is_sent_there(option, advice):
    with pytest.raises(lc.InputError, match=advice):
        lc.PlannedLoader([1, 2], lc.BatchPlan(2, batch_size=2), **{option: 2})
