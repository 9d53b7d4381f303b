"""A tracker that is given a bare array, beside the field that pads that array."""

import pickle

import pytest
import torch

import lightning_collate as lc

ROWS = [torch.ones(1, 4), torch.ones(3, 4)]
OPTIONS = [
    {"side": "left"},
    {"max_length": 2},
    {"axes": -2},
    {"axes": (0, 1)},
    {"widths": [5]},
    {"multiple": 4},
    {"batch_first": False},
]
PLACINGS = {
    "after": lambda x, tracked, options: {"x": lc.pad(x, **options), "t": tracked},
    "before": lambda x, tracked, options: {"t": tracked, "x": lc.pad(x, **options)},
    "nested": lambda x, tracked, options: {"t": tracked, "in": (1, lc.pad(x, **options))},
    "inside": lambda x, tracked, options: lc.pad({"t": tracked, "x": x}, **options),
    "with a copy": lambda x, t, options: {"t": t, "x": lc.pad(x, **options), "c": lc.keep(x + 1)},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("track", [lc.track_mask, lc.track_lengths])
def test_it_follows_that_field(track, options):
    expected = lc.collate([track(lc.pad(x, **options)) for x in ROWS]).tolist()
    for place in PLACINGS.values():
        assert lc.collate([place(x, track(x), options) for x in ROWS])["t"].tolist() == expected
    by_key = lc.Collator({"x": options})([{"t": track(x), "x": x} for x in ROWS])
    assert by_key["t"].tolist() == expected


def test_it_follows_into_shared_rows():
    samples = [{"x": lc.pad(x, max_length=2), "mask": lc.track_mask(x)} for x in ROWS]
    assert lc.collate(samples, row_length=4)["mask"].tolist() == [[True, True, True, False]]


@pytest.mark.parametrize(
    "sample",
    [
        lambda x: [lc.pad(x, side="left"), lc.pad8(x), lc.track_mask(x)],
        lambda x: [lc.pad(x + 1, side="left"), lc.track_mask(x)],
        lambda x: [lc.pad(x, side="left"), lc.track_mask8(x)],
        lambda x: [lc.pad(x, side="left"), lc.track_positions(x)],
        lambda x: [lc.pad(x, max_length=2), lc.track_batch(x)],
    ],
)
def test_it_is_refused_where_that_is_unclear(sample):
    with pytest.raises(lc.CollateError, match="padding of '0'.*Give it the wrapped field"):
        lc.collate(list(map(sample, ROWS)))


def test_beside_a_field_of_its_own_layout_it_stays_as_it_is():
    def sample(x):
        fields = [lc.pad(x, value=1), lc.pad8(x)]
        return [*fields, lc.track_mask(x), lc.track_mask8(x), lc.track_batch(x)]

    *_, mask, mask8, owners = lc.collate(list(map(sample, ROWS)))
    assert (mask.shape, mask8.shape, owners.tolist()) == ((2, 3), (2, 8), [0, 1, 1, 1])


def test_a_collator_pickled_under_the_earlier_module_names_loads():
    stored = pickle.dumps(lc.Collator({"x": {"multiple": 4, "mask": "mask"}}), protocol=0)
    for now, then in [
        (b"kernels\nPadding", b"padding\nPadding"),
        (b"kernels\nWidthRule", b"widths\nWidthRule"),
        (b"recipes\nTracker", b"trackers\nTracker"),
        (b"walk\nEntry", b"collator\nEntry"),
    ]:
        assert now in stored
        stored = stored.replace(now, then)
    assert pickle.loads(stored)([{"x": [7]}])["mask"].tolist() == [[True, False, False, False]]
