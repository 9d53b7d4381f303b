"""Streams in one process and a loop of one's own: what the batches hold, and going on."""

import io
import random
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from streamed import (
    ByWorker,
    Lagging,
    Plain,
    Shuffling,
    Stateful,
    contents,
    ids_of,
    length_of,
    sample_of,
    stored,
    streaming,
)
from torch.utils.data import get_worker_info

from lightning_collate import (
    CollateDataModule,
    Collator,
    InputError,
    Recipe,
    chain,
    collate,
    pad,
    track_batch,
)
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.steps import Shard
from lightning_collate.loading.streams.reader import parts_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(shard\\(s\\) for|skips forward|filler batches)")


def in_rows(samples):
    fields = [{"x": pad(s["tokens"]), "of": track_batch(s["tokens"])} for s in samples]
    return collate(fields, row_length=32) | {"id": torch.tensor([s["id"] for s in samples])}


def chained(samples):
    return collate([{"x": chain(s["tokens"]), "id": s["id"]} for s in samples])


def padded(samples):
    return collate([{"x": pad(s["tokens"]), "id": s["id"]} for s in samples])


RULES = {
    "padded": {"collate_fn": padded},
    "summed": {"collate_fn": chained, "cost": "summed"},
    "rows": {"collate_fn": in_rows, "row_length": 32},
}


@pytest.mark.parametrize("rule", RULES)
def test_a_pass_keeps_the_budget_and_goes_on_exactly_from_any_batch(rule):
    def loader():
        return streaming(Plain(150), max_tokens=96, window=40, **RULES[rule]).train_dataloader()

    first, batches, states = loader(), [], []
    for batch in first:
        batches.append(batch)
        states.append(stored(first.state_dict()))
    assert sorted(ids_of(batches)) == list(range(150))
    assert max(batch["x"].numel() for batch in batches) <= 96
    assert sum(map(length_of, range(150))) > 0.7 * sum(batch["x"].numel() for batch in batches)
    marks = [state["stream"]["place"]["ranks"]["0"][1][0] for state in states]
    assert any(mark["carried"] for mark in marks)
    following = list(first)
    assert sorted(ids_of(following)) == list(range(150)) and ids_of(following) != ids_of(batches)
    for number, state in enumerate(states):
        (second := loader()).load_state_dict(state)
        assert ids_of(second) == ids_of(batches[number + 1 :] or following)


@pytest.mark.parametrize("kind", [Plain, Shuffling, ByWorker, Stateful, Lagging])
@pytest.mark.parametrize("workers", [0, 2])
def test_epochs_follow_one_another_through_the_passes(kind, workers):
    def loader(steps=7):
        return streaming(kind(48), steps_per_epoch=steps, num_workers=workers).train_dataloader()

    first = loader()
    batches = [*first, *islice(first, 2)]
    state = stored(first.state_dict())
    batches += [*first, *first, *first]
    assert sorted(ids_of(batches[:12])) == sorted(ids_of(batches[12:24])) == list(range(48))
    assert ids_of(batches[:12]) != ids_of(batches[12:24])
    (second := loader()).load_state_dict(state)
    assert list(map(contents, [*second, *second])) == list(map(contents, batches[9:21]))


class Rewinding(Plain):
    def __iter__(self):
        self.rows = super().__iter__()
        return self

    def __next__(self):
        return next(self.rows)


class ShuffledByWorker(Shuffling, ByWorker):
    """It shuffles first, and then takes its worker's share."""


class ShuffledByBaseSeed(ByWorker):
    def __iter__(self):
        info = get_worker_info()
        np.random.RandomState(info.seed - info.id).shuffle(self.numbers)
        return super().__iter__()


class TwoFiles(Plain):
    def __iter__(self):
        info, files = get_worker_info(), [self.numbers[:30], self.numbers[30:]]
        return (sample_of(n) for file in files[info.id :: info.num_workers] for n in file)


@pytest.mark.parametrize("kind", [Rewinding, ShuffledByWorker, ShuffledByBaseSeed, TwoFiles])
def test_five_ranks_get_each_sample_of_a_class_of_ones_own_once(kind):
    ids = []
    for rank in range(5):
        loader = streaming(kind(60), steps_per_epoch=3, window=4).train_dataloader()
        loader.plan.shard = Shard(rank, 5)
        ids += ids_of(loader)
    assert sorted(ids) == list(range(60))


def test_a_stream_that_was_set_up_before_the_ranks_started_is_tried_again(monkeypatch):
    class ByRank(Plain):
        def __iter__(self):
            rank = Shard.of_process()
            return map(sample_of, self.numbers[rank.index :: rank.count])

    (datamodule := streaming(ByRank(9), steps_per_epoch=1)).setup()
    identities = []  # from which the ranks see that it is split among them
    for rank in range(2):
        monkeypatch.setattr(Shard, "of_process", lambda rank=rank: Shard(rank, 2))
        identities.append(datamodule.train_dataloader().plan.data_identity)
    assert identities[0] != identities[1]


@pytest.mark.parametrize("sizes", ["tokens", lambda sample: 1])
def test_a_state_that_is_wrong_only_further_on_is_set_aside(sizes, caplog):
    class Slipping(Stateful):
        def state_dict(self):
            return {"next": self.next - (self.next > 30)}

    first, second = (streaming(Slipping(99), sizes=sizes).train_dataloader() for _ in range(2))
    list(islice(walk := iter(first), 14))
    second.load_state_dict(stored(first.state_dict()))
    assert list(map(contents, second)) == list(map(contents, walk))
    assert "skips forward" in caplog.text


@pytest.mark.parametrize("wrong_after", [30, 99])
def test_a_dropped_connection_loses_and_repeats_nothing_whatever_the_state(wrong_after):
    drops = []

    class Dropping(Stateful):
        def __iter__(self):
            for sample in super().__iter__():
                if sample["id"] == 70 and drops:
                    raise drops.pop()
                yield sample

        def state_dict(self):
            return {"next": self.next - (self.next > wrong_after)}

    loader = streaming(Dropping(99), window=8).train_dataloader()
    drops.append(ConnectionError())
    Stateful.reads = 0
    assert sorted(ids_of(loader)) == list(range(99)) and not drops
    assert (Stateful.reads > 99 + 64) == (wrong_after == 30)  # only then is the start read again


class Drawn(Recipe):
    def collate(self, values):
        return torch.rand(()).item(), np.random.rand(), random.random()


def test_a_recipe_of_ones_own_is_seeded_by_its_batch():
    def draws():
        collator = Collator({"tokens": "pad", "id": Drawn()})
        loader = streaming(Plain(8), batch_size=2, collate_fn=collator).train_dataloader()
        return [batch["id"] for batch in loader]

    assert draws() == draws() and len({n for batch in draws() for n in batch}) == 12


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({"batch_size": 32}, 2**14),
        ({"batch_size": 200}, 2**16 - 2**16 % 200),
        ({"batch_size": 200, "group": False}, 2**14 - 2**14 % 200),
    ],
)
def test_the_default_window_holds_enough_batches_to_group(options, window):
    assert streaming(Plain(30), window=None, **options).train_dataloader().plan.window == window


def test_every_record_has_one_reader_however_few_the_shards():
    for shards, readers in [(1, 1), (1, 5), (2, 6), (3, 2), (7, 4), (8, 4), (5, 12)]:
        parts = [p for n in range(readers) for p in parts_of(Shard(n, readers), shards, 3, seed=1)]
        kept = [(p.visit.shard, p.kept(0, 30)) for p in parts]
        rows = [(shard, n) for shard, own in kept for n in (range(30) if own is None else own)]
        assert sorted(rows) == [(shard, n) for shard in range(shards) for n in range(30)]
        assert len(parts) < shards + readers


def test_a_state_of_its_own_spares_the_skipping_and_the_lack_of_one_is_said():
    def resumed(kind, batches):
        first, second = (streaming(kind(800), steps_per_epoch=200) for _ in range(2))
        list(islice(loader := first.train_dataloader(), batches))
        loader_again, Stateful.reads = second.train_dataloader(), 0
        loader_again.load_state_dict(loader.state_dict())
        assert contents(next(iter(loader_again))) == contents(next(iter(loader)))
        return Stateful.reads

    with warnings.catch_warnings(action="error"):
        assert resumed(Stateful, 181) == resumed(Stateful, 21) <= 64
    with pytest.warns(UserWarning, match="skips forward through 704 records"):
        resumed(Plain, 181)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_workers": 2}, "num_workers changed from 1 to 2"),
        ({"seed": 1}, "seed changed from 0 to 1"),
        ({"window": 32}, "window changed from 16 to 32"),
        ({"train": Plain(99, first=1)}, "the first samples of the train stream changed"),
        ({"train": Plain(70)}, "now has other samples"),
        ({"train": list(Plain(99)), "steps_per_epoch": None}, "the training data changed"),
    ],
)
def test_a_changed_run_is_refused_by_name(change, message):
    options = {"train": Plain(99), "steps_per_epoch": 50}
    first = streaming(**options)
    list(islice(first.train_dataloader(), 18))
    with pytest.raises(InputError, match=message):
        (second := streaming(**options | change)).load_state_dict(first.state_dict())
        next(iter(second.train_dataloader()))


def test_oversized_samples_are_counted_and_none_is_left_alone_needlessly(caplog):
    too_long = [n for n in range(100) if length_of(n) > 20]
    loader = streaming(Plain(100), max_tokens=20, oversized="drop").train_dataloader()
    assert sorted(ids_of(loader) + too_long) == list(range(100))
    assert f"{len(too_long)} sample(s) that exceed max_tokens=20" in caplog.text
    with pytest.raises(InputError, match=rf"record {too_long[0]} of Plain has the size \[2"):
        list(streaming(Plain(100), max_tokens=20, oversized="error").train_dataloader())
    with pytest.raises(InputError, match="exceeds max_tokens=1"):
        only_long = streaming(Plain(1, 1), max_tokens=1, oversized="drop", steps_per_epoch=1)
        list(only_long.train_dataloader())
    assert min(len(batch["id"]) for batch in streaming(Plain(33)).train_dataloader()) > 1


def test_a_subclass_gets_lists_of_samples_and_a_spawned_worker_gives_the_same():
    class Own(CollateDataModule):
        def load_datasets(self):
            return {"train": Plain(40), "val": {"a": Plain(9), "b": list(Plain(5))}}

        def sample_sizes(self, dataset, split):
            return [len(sample["tokens"]) for sample in dataset]

        def make_collator(self, split):
            return padded

    datamodule = Own(batch_size=4, randomness=0)
    assert sorted(ids_of(datamodule.train_dataloader())) == list(range(40))
    assert [len(ids_of(each)) for each in datamodule.val_dataloader().values()] == [9, 5]
    assert datamodule.make_plan("train").padding() < 0.2
    Own.sample_sizes = lambda self, dataset, split: dataset.numbers
    with pytest.raises(InputError, match="gets a list of samples.*no 'numbers'"):
        Own().train_dataloader()


class Unseeded(Plain):
    def __iter__(self):
        return map(sample_of, random.SystemRandom().sample(self.numbers, len(self.numbers)))


class Once(Plain):
    def __init__(self):
        self.rows = iter(range(9))


class OpenFile(Plain):
    def __init__(self):
        self.file = io.StringIO("".join(f"{n}\n" for n in range(200)))

    def __iter__(self):
        return (sample_of(int(line)) for line in self.file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_fraction": 0.1}, "cannot be split"),
        ({"weights": "id"}, "give them to a Mixture"),
        ({"window": 2}, "below batch_size"),
        ({"train": Plain(0)}, "has no samples"),
        ({"train": Once()}, "can be read only once"),
        ({"train": OpenFile()}, "OpenFile.file is an iterator"),
        ({"train": Unseeded(50), "num_workers": 2}, "shards_itself"),
        ({"sizes": "token"}, "did you mean tokens"),
        ({"cost": "summed"}, "would break the budget"),
        ({"train": Mixture({"a": Plain(9)}, [1])}, "set steps_per_epoch"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        list(streaming(**{"train": Plain(50)} | options).train_dataloader())


@pytest.mark.parametrize("unit", ["samples", "tokens"])
def test_a_mixture_has_its_shares_and_keeps_them_over_a_resume(unit, caplog):
    def loader():
        short = [sample_of(n) for n in range(1000, 1200) if length_of(n) < 5]
        mixture = Mixture({"a": Plain(90), "b": short}, [3, 1], unit=unit)
        return streaming(mixture, steps_per_epoch=100, max_tokens=80, window=32).train_dataloader()

    first = loader()
    batches = list(islice(walk := iter(first), 37))
    (second := loader()).load_state_dict(stored(first.state_dict()))
    rest = list(walk)
    with caplog.at_level("INFO"):
        assert list(map(contents, second)) == list(map(contents, rest))
    ids = np.array(ids_of(batches + rest))
    amounts = length_of(ids) if unit == "tokens" else np.ones(len(ids))
    share = amounts[ids < 1000].sum() / amounts.sum()
    assert share == pytest.approx(0.75, abs=0.01) and f"a {share:.1%}" in caplog.text
    times = Counter(ids[ids < 1000].tolist()).values()
    assert len(times) == 90 and max(times) - min(times) <= 2


@pytest.mark.filterwarnings("ignore:.*exceed max_tokens")
@pytest.mark.parametrize("unit", ["samples", "tokens"])
def test_dropped_samples_do_not_count_towards_a_share(unit):
    short = [sample_of(n) for n in range(1000, 1200) if length_of(n) < 5]
    mixture = Mixture({"a": Plain(90), "b": short}, [1, 1], unit=unit)
    datamodule = streaming(mixture, steps_per_epoch=150, max_tokens=12, oversized="drop")
    ids = np.array(ids_of(datamodule.train_dataloader()))
    amounts = length_of(ids) if unit == "tokens" else np.ones(len(ids))
    assert amounts[ids < 1000].sum() / amounts.sum() == pytest.approx(0.5, abs=0.02)


class WithOutlier(Plain):
    def __iter__(self):
        for sample in super().__iter__():
            yield sample | {"tokens": [1] * 5000} if sample["id"] == 13 else sample


@pytest.mark.parametrize("group", [True, False])
@pytest.mark.parametrize("limit", [{"batch_size": 4}, {"max_tokens": 20_000}])
def test_nothing_is_padded_to_a_far_outlier(limit, group):
    data = WithOutlier(70)
    datamodule = streaming(data, data, collate_fn=padded, window=32, group=group, **limit)
    for loader in datamodule.train_dataloader(), datamodule.val_dataloader():
        batches = [batch["id"].tolist() for batch in loader]
        assert [13] in batches and sorted(sum(batches, [])) == list(range(70))


def test_a_stream_goes_on_under_the_plan_that_began_it(monkeypatch):
    def loader():
        return streaming(WithOutlier(70), collate_fn=padded, window=32).train_dataloader()

    with monkeypatch.context() as patch:
        patch.setattr("lightning_collate.loading.streams.reader.PLAN_VERSION", 2)
        batches = iter(first := loader())
        next(batches)
        state, rest = stored(first.state_dict()), [batch["id"].tolist() for batch in batches]
    del state["stream"]["place"]["ranks"]["0"][1][0]["version"]  # version 2 stored none
    (second := loader()).load_state_dict(state)
    assert [batch["id"].tolist() for batch in second] == rest and [13] not in rest
