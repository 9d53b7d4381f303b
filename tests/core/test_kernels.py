"""Padding, chaining, packing and their trackers, against naive versions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import rnn

import lightning_collate as lc
from lightning_collate.core.kernels import Chained, ColumnBatch, WidthRule
from lightning_collate.core.measure import measure
from lightning_collate.errors import InputError

LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=5)
SIDES = st.sampled_from(["left", "right"])
FORMS = [
    lambda x: x,
    lambda x: x.numpy(),
    lambda x: x.tolist(),
    lambda x: x.flip(0).numpy()[::-1],
    lambda x: x.bfloat16(),
    lambda x: x.requires_grad_(),
]


def rows_of(lengths, trailing=()):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(99, (n, *trailing), generator=generator).float() for n in lengths]


@pytest.mark.parametrize("form", FORMS)
@given(LENGTHS, st.sampled_from([(), (2,), (4096,)]), SIDES, SIDES, st.data())
def test_padding_and_trackers_equal_a_naive_loop(form, lengths, trailing, side, end, data):
    lengths = [*lengths, 3]
    limit, multiple = data.draw(st.integers(1, 10)), data.draw(st.integers(1, 4))
    first = data.draw(st.booleans())
    rows = rows_of(lengths, trailing)
    kept = [row[-limit:] if end == "left" else row[:limit] for row in rows]
    width = -(-max(map(len, kept)) // multiple) * multiple
    padded = torch.full((len(rows), width, *trailing), -1.0)
    positions = torch.full((len(rows), width), -1)
    for i, row in enumerate(kept):
        start = width - len(row) if side == "left" else 0
        padded[i, start : start + len(row)] = row
        positions[i, start : start + len(row)] = torch.arange(len(row))
    options = {"side": side, "multiple": multiple, "max_length": limit, "truncate": end}
    fields = [lc.pad(form(row.clone()), value=-1, batch_first=first, **options) for row in rows]
    got = lc.collate(
        [(f, lc.track_mask(f), lc.track_positions(f), lc.track_lengths(f)) for f in fields]
    )
    for ours, naive in zip(got, [padded, positions >= 0, positions.clamp(0)], strict=False):
        assert torch.equal(ours.to(naive.dtype), naive if first else naive.transpose(0, 1))
    assert got[3].tolist() == [len(row) for row in kept]


@given(LENGTHS, st.sampled_from([(), (2,), (8192,)]), st.booleans(), st.booleans())
def test_packs_equal_torchs_with_gradients(lengths, trailing, grad, batch_first):
    lengths = [n + 1 for n in lengths]
    rows = [row.requires_grad_(grad) for row in rows_of(lengths, trailing)]
    padded = rnn.pad_sequence(rows, batch_first=batch_first)
    theirs = rnn.pack_padded_sequence(padded, lengths, batch_first, enforce_sorted=False)
    expected = rnn.pad_packed_sequence(theirs)
    for pack in (
        lc.collate([lc.pack(row) for row in rows]),
        lc.pad_and_pack([(row, 0) for row in rows]).sequences,
        lc.pack_padded_sequence(padded, torch.tensor(lengths) + 0.9, batch_first, False),
    ):
        unpacked = rnn.pad_packed_sequence(pack)
        torch.testing.assert_close(unpacked, expected, rtol=0, atol=0)
        if grad:
            losses = [x.square().sum() for x in (unpacked[0], expected[0])]
            grads = [torch.autograd.grad(loss, rows, retain_graph=True) for loss in losses]
            torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((3,), [1]), ((0, 2), [1, 1])]
    + [((3, 2), bad) for bad in ([[2, 1]], [2], [2, 0], [4, 1], [1, 2], [2, 0.5])],
)
def test_pack_padded_sequence_refuses(shape, lengths):
    with pytest.raises(ValueError, match="shape|length"):
        lc.pack_padded_sequence(torch.ones(shape), lengths)


@given(LENGTHS)
def test_columns_give_what_samples_give(lengths):
    lengths = np.array(lengths) + 1
    ids = Chained(np.arange(lengths.sum(), dtype=np.int32), lengths)
    pairs = ColumnBatch(ids, ids)
    batch = lc.pad_batch(pairs, 7, widths=[4, 16])
    torch.testing.assert_close(batch, lc.pad_batch(list(pairs), 7, widths=[4, 16]))
    assert batch.targets is batch.inputs[1] and batch.targets.dtype == torch.int64
    assert batch.targets.shape[1] == WidthRule(widths=(4, 16)).allocated(lengths).max()
    labelled = ColumnBatch(ids, np.arange(len(lengths)))
    fast, plain = lc.pad_and_pack(labelled), lc.pad_and_pack(list(labelled))
    torch.testing.assert_close(fast, plain, check_dtype=False)
    assert fast.sequences.data.dtype == torch.int64


def test_images_pad_on_height_and_width():
    fields = [lc.pad(torch.ones(3, *size), axes=(-2, -1), multiple=2) for size in ((1, 3), (2, 1))]
    images, mask, sizes = lc.collate([(f, lc.track_mask(f), lc.track_lengths(f)) for f in fields])
    assert images.shape == (2, 3, 2, 4) and sizes.tolist() == [[1, 3], [2, 1]]
    assert torch.equal(images[:, 0].bool(), mask)


def test_dtypes_are_promoted_and_empty_rows_have_no_say():
    for form in (list, torch.tensor, np.array):
        assert lc.collate([lc.pad(form([1])), lc.pad(form([0.5]))]).tolist() == [[1], [0.5]]
        assert lc.collate([lc.pad(form([])), lc.pad(form([1]))]).dtype == torch.int64
    assert lc.collate([lc.pad([]), lc.pad([])]).shape == (2, 0)
    assert lc.pad_collate([np.ones(2)])[0].dtype == torch.float32
    assert lc.collate_variable_length([np.ones(2)])[0].dtype == torch.float64


@pytest.mark.parametrize("wrap", [lc.pad, lc.chain, lc.keep, lambda x: x])
def test_a_batch_never_aliases_a_sample(wrap, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    for sample in (torch.ones(3), np.ones(3), np.load(tmp_path / "x.npy", mmap_mode="r")):
        lc.collate([wrap(sample)])[0] += 1
        assert sample.tolist() == [1, 1, 1]


def test_masks_follow_their_field_to_its_device():
    rows = [torch.ones(n, device="meta") for n in (1, 2)]
    assert all(x.is_meta for x in lc.collate([(lc.pad(x), lc.track_mask(x)) for x in rows]))


def test_the_budget_sees_what_is_allocated():
    collator = lc.Collator({"y": {"max_length": 2}, "x": {"widths": [4, 8], "mask": "m"}})
    sample = {"x": [1] * 5, "y": [1] * 3, "z": lc.chain([1])}
    assert [(n, rule.allocated(n)) for _, _, (n,), (rule,), _ in measure(sample, collator)] == [
        (3, 2),
        (5, 8),
        (1, 1),
    ]
    assert [collator([sample])[key].shape[-1] for key in "yxz"] == [2, 8, 1]
    assert measure((torch.ones(3), 0), lc.collate) == []
    with pytest.raises(InputError, match="length 9"):
        WidthRule(widths=(8,)).allocated(np.array([9]))
