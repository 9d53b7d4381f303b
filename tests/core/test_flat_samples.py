"""The shortcut for flat samples, and trackers that reuse sizes, against one field at a time."""

from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_collate as lc
from lightning_collate.core.walk import Walk, collate_flat

ROWS = [torch.arange, np.arange, lambda n: list(range(n)), lambda n: torch.ones(n, 2).bfloat16()]
OPTIONS = [{}, {"side": "left", "value": 7}, {"max_length": 2}, {"batch_first": False}]
FAULTS = {
    "none": lambda sample: sample,
    "a key less": lambda sample: dict(list(sample.items())[1:]),
    "a key more": lambda sample: sample | {"new": 1},
    "another key": lambda sample: dict(list(sample.items())[1:]) | {"new": 1},
    "no dict": lambda sample: list(sample.values()),
    "bare": lambda sample: sample | {"x": [1]},
    "another recipe": lambda sample: sample | {"x": lc.pad8([1])},
    "another shape": lambda sample: sample | {"x": lc.pad(torch.ones(1, 3, 3))},
    "a null": lambda sample: sample | {"x": None},
}
LENGTHS = st.lists(st.integers(0, 4), min_size=1, max_size=4)


def outcome(collate, samples):
    try:
        batch = collate(samples)
    except lc.CollateError as error:
        return str(error)
    batch = batch if isinstance(batch, dict) else dict(enumerate(batch))
    addresses = [value.data_ptr() for value in batch.values() if value.numel()]
    assert len(set(addresses)) == len(addresses)
    return [(key, value.dtype, value.shape, value.tolist()) for key, value in batch.items()]


def walked(samples):
    return Walk(samples, {}).run()


def wrapped_samples(lengths, make, options):
    samples = []
    for n in lengths:
        row, other = make(n), make(4 - n)
        x = lc.pad(row, **options)
        trackers = {
            "mask": lc.track_mask(row),
            "again": lc.track_mask(row),
            "own": lc.track_mask(x),
        }
        trackers |= {"other": lc.track_mask(lc.pad(other)), "n": lc.track_lengths(x)}
        chained = {"chained": lc.chain(row), "batch": lc.track_batch(row)}
        samples.append({"before": lc.track_mask(row), "x": x, **trackers, **chained, "y": n})
    return samples


@given(LENGTHS, st.sampled_from(ROWS), st.sampled_from(OPTIONS))
def test_a_field_is_as_it_would_be_alone(lengths, make, options):
    def one_by_one(samples):
        for sample in samples:  # a bare mask is that of the field beside it
            sample |= dict.fromkeys(("before", "mask", "again"), sample["own"])
        return {key: lc.collate([sample[key] for sample in samples]) for key in samples[0]}

    samples = wrapped_samples(lengths, make, options)
    assert collate_flat(Walk(samples, {})) is not None
    expected = outcome(one_by_one, list(map(dict, samples)))
    assert outcome(lc.collate, samples) == outcome(walked, samples) == expected


@pytest.mark.parametrize("fault", FAULTS)
@settings(max_examples=15)
@given(LENGTHS, st.sampled_from(ROWS), st.sampled_from(OPTIONS), st.integers(0, 3))
def test_the_shortcut_gives_the_walks_batch_or_error(fault, lengths, make, options, place):
    def spoilt(samples):
        return [FAULTS[fault](s) if i == place else s for i, s in enumerate([*samples, samples[0]])]

    samples = spoilt(wrapped_samples(lengths, make, options))
    assert outcome(lc.collate, samples) == outcome(walked, samples)
    samples = [tuple(s.values()) if isinstance(s, dict) else s for s in samples]
    assert outcome(lc.collate, samples) == outcome(walked, samples)

    fields = {"z": {"mask": "z_mask"}, "x": options | {"mask": "x_mask", "lengths": "n"}}
    quick, walking = lc.Collator(fields), lc.Collator(fields)
    walking._only_pads_keys = False
    samples = spoilt([{"x": make(n), "y": n, "z": make(4 - n)} for n in lengths])
    assert outcome(quick, samples) == outcome(walking, samples)


@pytest.mark.parametrize("wrap", [lc.keep, lc.pad, lc.chain, partial(lc.pad, value=1), lambda x: x])
@pytest.mark.parametrize("value", ["a", [1], {"k": [1]}])
@pytest.mark.parametrize("container", [dict, UserDict])
def test_a_wrapper_in_a_later_sample_alone_is_refused(wrap, value, container):
    samples = [container(x=wrap(value)), container(x=wrap(lc.pad(value)))]
    with pytest.raises(lc.CollateError, match="sample 1 has a recipe but sample 0 has none"):
        lc.collate(samples)
