"""Structure, parity with the peers, recipes by key, and errors."""

import pickle
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, default_collate

import lightning_collate as lc
from lightning_collate.core.errors import naming_samples
from lightning_collate.errors import InputError

Pair = namedtuple("Pair", "a b")
LEAVES = [int, float, bool, str, np.float32, partial(np.full, 2), partial(torch.full, (2,))]
CONTAINERS = [
    lambda a, b: {"a": a, "b": b},
    lambda a, b: OrderedDict(a=a, b=b),
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    Pair,
]
MAKERS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda box, a, b: lambda i: box(a(i), b(i)), st.sampled_from(CONTAINERS), inner, inner
    ),
    max_leaves=8,
)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, str):
        assert ours == theirs
    else:
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b)


@given(MAKERS, st.integers(1, 4))
def test_unwrapped_samples_equal_default_collate(make, count):
    batch = [make(i) for i in range(count)]
    assert_same(lc.collate(batch), default_collate(batch))


def test_wrappers_equal_torch_brain():
    from torch_brain import batching

    @given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=4))
    def check(shapes):
        for name in set(batching.__all__) - {"collate"}:
            rows = [torch.arange(n * m).view(n, m) for n, m in shapes]
            rows = rows if "2d" in name else [row[:, :1] for row in rows]
            batches = [
                library.collate([{"x": getattr(library, name)(row), "y": 1} for row in rows])
                for library in (lc, batching)
            ]
            assert_same(*batches)

    check()


@dataclass(frozen=True)
class Clip:
    audio: object
    name: str


def test_a_wrapper_reaches_into_containers_and_the_innermost_wins():
    clips = [lc.pad(Clip({"a": [1] * n, "b": lc.chain([2] * n), "n": n}, "x")) for n in (1, 2)]
    batch = lc.collate(clips)
    audio = {key: value.tolist() for key, value in batch.audio.items()}
    assert audio == {"a": [[1, 0], [1, 1]], "b": [2, 2, 2], "n": [1, 2]}
    assert batch.name == ["x", "x"]


def test_track_batch_counts_samples_that_lack_the_key():
    samples = [{"a": [1]}, {"b": lc.track_batch([1, 2, 3])}]
    assert (
        lc.collate([lc.chain(s, allow_missing_keys=True) for s in samples])["b"].tolist() == [1] * 3
    )


def cycle():
    loop = {}
    loop["x"] = loop
    return loop


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([torch.ones(3, 2), torch.ones(4, 2)], r"\(3, 2\).*\(4, 2\).*pad\(\) or chain"),
        ([lc.pad(torch.ones(3, 2)), lc.pad(torch.ones(4, 1))], r"\(3, 2\).*\(4, 1\)"),
        ([lc.pad([1]), lc.pad8([1])], "the same way"),
        ([lc.pad([1]), [1]], "the same way"),
        ([lc.pad([1]), lc.pad(None)], "is None"),
        ([1, None], "is None"),
        ([{}, {"k": 1}], "has this key"),
        ([[1], [1, 2]], "pad"),
        ([lc.pack([1]), lc.pack([])], "length 0"),
        ([lc.pad([1], width=1), lc.pad([1, 2], width=1)], "max_length"),
        ([lc.pad([[1]]), lc.pad([[1], [1, 2]])], "rectangular"),
    ],
)
def test_errors_name_the_field_and_the_dataset_index(values, message):
    with naming_samples([7, 42]), pytest.raises(lc.CollateError, match=message) as caught:
        lc.collate([{"audio": {"mel": value}} for value in values])
    text = str(pickle.loads(pickle.dumps(caught.value)))
    assert "audio.mel" in text and "sample 42" in text


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([], "empty"),
        ([cycle()], "cycle"),
        ([lc.keep(cycle())], "cycle"),
        ([lc.pad(np.ones(1, np.uint8), value=-100)], "cannot hold"),
    ],
)
def test_other_errors(batch, message):
    with pytest.raises(lc.CollateError, match=message):
        lc.collate(batch)


@pytest.mark.parametrize("axes", [0, (0, 1)])
@pytest.mark.parametrize(
    ("value", "dtype", "fits"),
    [
        (np.int64(70000), "int16", False),
        (np.int64(-1), "uint8", False),
        (np.int64(-1), "uint64", False),
        (np.uint8(200), "int8", False),
        (np.float32("nan"), "int64", False),
        (np.float32("inf"), "int32", False),
        (np.float32(2**31), "int32", False),
        (np.float32(70000), "float16", False),
        (np.int64(70000), "float16", False),
        (np.int64(-32768), "int16", True),
        (np.float32(255), "uint8", True),
        (np.float32("inf"), "float16", True),
    ],
)
def test_a_conversion_keeps_each_value_or_names_its_sample(value, dtype, fits, axes):
    rows = [np.zeros((2, 1), value.dtype), np.full((1, 1), value)]
    samples = [lc.pad(row, dtype=dtype, axes=axes) for row in rows]
    if fits:
        assert lc.collate(samples)[1, 0, 0].item() == value
    else:
        with pytest.raises(lc.CollateError, match=f"sample 1 .* torch.{dtype} cannot hold"):
            lc.collate(samples)


def test_an_error_survives_a_worker():
    samples = [{"mel": torch.ones(n, 2)} for n in (3, 4)]
    with pytest.raises(lc.CollateError, match=r"'mel'.*\(3, 2\).*\(4, 2\)"):
        list(DataLoader(samples, batch_size=2, num_workers=1, collate_fn=lc.collate))


def test_recipes_by_key_equal_wrappers():
    config = OmegaConf.create("{a.x: {side: left, widths: [4, 8], mask: m}, y: chain}")
    samples = [{"a": {"x": [1] * n}, "y": [2] * n} for n in (1, 3)]
    fields = [lc.pad(s["a"]["x"], side="left", widths=[4, 8]) for s in samples]
    expected = lc.collate([{"x": f, "m": lc.track_mask(f)} for f in fields])
    batch = pickle.loads(pickle.dumps(lc.Collator(config)))(samples)
    assert_same(batch, {"a": expected, "y": torch.full((4,), 2)})


@pytest.mark.parametrize(
    "fields", [{"z": "pad"}, {"x": "pda"}, {"x": {"sid": 1}}, {"x": {"mask": "x"}}]
)
def test_a_wrong_path_recipe_or_option_is_named(fields):
    with pytest.raises(InputError, match="field '[xz]'"):
        lc.Collator(fields)([{"x": [1]}])


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean max_length"):
        lc.Collator({"x": {"maxlength": 3}})


def test_a_recipe_of_ones_own_may_use_any_method_name_and_its_errors_name_the_field():
    class Total(lc.Recipe):
        def collate(self, values):
            return self.collate_field(values)

        def collate_field(self, values):
            return sum(values)

    assert lc.collate([{"n": Total()(1)}, {"n": Total()(2)}]) == {"n": 3}
    with pytest.raises(TypeError, match="collated field 'n'"):
        lc.collate([{"n": Total()("a")}])


def test_a_multi_hot_list_is_stacked_once_it_is_wrapped():
    labels = [[0, 1, 1], [1, 0, 0]]
    assert_same(lc.collate(labels), default_collate(labels))
    stacked = lc.collate([lc.pad(label, dtype="float32") for label in labels])
    assert_same(stacked, torch.tensor(labels, dtype=torch.float32))


def test_detection_targets_are_copies():
    sample = (torch.zeros(3, 2, 2), {"boxes": torch.zeros(1, 4)})
    images, targets = lc.detection_collate([sample])
    images[0] += 1
    targets[0]["boxes"] += 1
    assert not sample[0].any() and not sample[1]["boxes"].any()


def test_importing_the_package_does_not_import_torch():
    code = "import sys, lightning_collate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
