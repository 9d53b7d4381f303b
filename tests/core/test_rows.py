import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lightning_collate as lc
from lightning_collate.core.rows import row_layouts

pairs = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), min_size=1, max_size=12)


def naive_rows(sizes, row_length):
    rows = [[]]
    for number in range(len(sizes)):
        if (np.array(sizes)[[*rows[-1], number]].sum(axis=0) > row_length).any():
            rows.append([])
        rows[-1].append(number)
    return rows


@given(pairs)
def test_fields_and_trackers_lie_where_a_naive_loop_puts_them(sizes):
    samples = [
        {"x": torch.arange(x) + 100 * n, "y": torch.arange(y) + 100 * n, "n": n}
        for n, (x, y) in enumerate(sizes)
    ]
    trackers = {kind: f"y_{kind}" for kind in ("mask", "batch", "positions", "offsets", "lengths")}
    fields = {"y": {"value": -7, **trackers}, "x": {"batch": "x_batch"}}
    batch = lc.Collator(fields, row_length=(9, 6))(samples)

    def expected(side, width, fill, of):
        rows = [
            [(n, i) for n in row for i in range(sizes[n][side])]
            for row in naive_rows(sizes, (6, 9))
        ]
        return [[of(*cell) for cell in row] + [fill] * (width - len(row)) for row in rows]

    assert batch["x"].tolist() == expected(0, 6, 0, lambda n, i: 100 * n + i)
    assert batch["x_batch"].tolist() == expected(0, 6, -1, lambda n, i: n)
    assert batch["y"].tolist() == expected(1, 9, -7, lambda n, i: 100 * n + i)
    assert batch["y_positions"].tolist() == expected(1, 9, 0, lambda n, i: i)
    assert batch["y_mask"].tolist() == expected(1, 9, False, lambda n, i: True)
    assert batch["n"].tolist() == list(range(len(sizes)))
    assert batch["y_lengths"].tolist() == [y for _, y in sizes]
    parts = batch["y"][batch["y_mask"]].tensor_split(batch["y_offsets"][1:-1].long())
    assert [part.tolist() for part in parts] == [sample["y"].tolist() for sample in samples]

    _, layout = row_layouts(np.array(sizes).T, (6, 9))
    names = {"mask": "mask", "segments": "batch", "positions": "positions", "cu_seqlens": "offsets"}
    assert all(torch.equal(getattr(layout, a), batch[f"y_{b}"]) for a, b in names.items())


def test_attention_in_rows_equals_each_sample_alone_in_logits_and_gradients():
    torch.manual_seed(0)
    tokens, places, output = nn.Embedding(20, 8), nn.Embedding(20, 8), nn.Linear(8, 20)
    parameters = list(nn.ModuleList([tokens, places, output]).double().parameters())

    def logits(x, x_positions, y, y_positions, own=None, causal=None, cross=None):
        x, y = (
            (tokens(x) + places(x_positions))[:, None],
            (tokens(y) + places(y_positions))[:, None],
        )
        x = F.scaled_dot_product_attention(x, x, x, own)
        y = F.scaled_dot_product_attention(y, y, y, causal, is_causal=causal is None)
        return output(y + F.scaled_dot_product_attention(y, x, x, cross))[:, 0]

    samples = [[torch.randint(20, (n,)) for n in pair] for pair in [(3, 2), (7, 4), (2, 9), (5, 1)]]
    alone = torch.cat(
        [
            logits(x[None], torch.arange(len(x)), y[None], torch.arange(len(y)))[0]
            for x, y in samples
        ]
    )
    (x, x_positions, x_ids), (y, y_positions, y_ids) = lc.collate(
        [
            [(side, lc.track_positions(side), lc.track_batch(side)) for side in map(lc.pad, sample)]
            for sample in samples
        ],
        row_length=(10, 12),
    )
    assert x.shape == (2, 10) and y.shape == (2, 12)
    masks = (
        lc.segment_mask(x_ids),
        lc.segment_mask(y_ids, causal=True),
        lc.segment_mask(y_ids, x_ids),
    )
    assert all(mask.any(dim=-1).all() for mask in masks)
    shared = logits(x, x_positions, y, y_positions, *masks)[y_ids >= 0]
    torch.testing.assert_close(shared, alone)
    gradients = [torch.autograd.grad(each.square().sum(), parameters) for each in (shared, alone)]
    torch.testing.assert_close(*gradients)


def test_the_options_of_pad_hold_in_rows():
    options = {"max_length": 2, "truncate": "left", "dtype": "float32", "batch_first": False}
    batch = lc.collate([lc.pad(x, **options) for x in ([1, 2, 3], [4], [5, 6])], row_length=3)
    assert batch.dtype == torch.float32 and batch.T.tolist() == [[2, 3, 4], [5, 6, 0]]
    assert lc.collate([lc.pad(torch.ones(n, 5)) for n in (1, 2)], row_length=4).shape == (1, 4, 5)


def test_a_sample_longer_than_a_row_is_never_cut():
    assert lc.collate([lc.pad([1, 2, 3])], row_length=2).tolist() == [[1, 2, 3]]
    with pytest.raises(lc.CollateError, match="sample 1 has length 3, beyond row_length=2"):
        lc.collate([lc.pad([1]), lc.pad([1, 2, 3])], row_length=2)


@pytest.mark.parametrize(
    ("sample", "row_length", "message"),
    [
        (lc.chain([1]), 4, "wrap a field in pad"),
        (lc.pad([1], side="left"), 4, "on the right"),
        (lc.pad8([1]), 12, "no width of 12"),
        (lc.pad([1]), (4, 4), "2 lengths for 1 padded"),
        (lc.pad([1]), 0, "positive integer"),
        ((lc.pad([1]), lc.track_mask([1, 2])), 4, "must follow a padded field"),
    ],
)
def test_what_cannot_share_rows_is_refused(sample, row_length, message):
    with pytest.raises(lc.InputError, match=message):
        lc.collate([sample], row_length=row_length)
