import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import lightning_collate as lc
from lightning_collate.core import attention

lengths = st.integers(0, 9) | st.integers(60, 200)


def offsets_of(sizes):
    return torch.tensor([0, *sizes]).cumsum(0).int()


def each_alone(query, key, value, own, keys, causal):
    outputs = []
    for q, k, v in zip(query.split(own), key.split(keys), value.split(keys), strict=True):
        if not len(k):
            outputs.append(q[..., :1] * v.new_zeros(v.shape[2]))
            continue
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        by_head = (x.transpose(0, 1) for x in (q, k, v))
        outputs.append(F.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(0, 1))
    return torch.cat(outputs)


@given(
    st.lists(st.tuples(lengths, lengths), min_size=1, max_size=20),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 2]),
)
def test_values_and_gradients_are_those_of_each_sample_alone(sizes, crosses, causal, key_heads):
    own, keys = zip((1, 2), *sizes, strict=True)
    keys = keys if crosses else own
    torch.manual_seed(0)
    shapes = (sum(own), 2, 4), (sum(keys), key_heads, 4), (sum(keys), key_heads, 3)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    key_offsets = offsets_of(keys) if crosses else None
    found = lc.ragged_attention(*inputs, offsets_of(own), key_offsets, causal=causal)
    expected = each_alone(*inputs, own, keys, causal)
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, weights) for y in (found, expected))
    )


def test_one_long_sample_does_not_pad_the_others():
    sizes = np.array([[3000, *[5] * 200]] * 2)
    classes = attention._size_classes(sizes, np.argsort(sizes[0]))
    assert [len(each) for each in classes] == [200, 1]


@pytest.mark.parametrize("offsets", [[0, 2], [1, 3], [0, 3, 2, 3]])
def test_offsets_that_do_not_cover_the_tokens_are_refused(offsets):
    x = torch.zeros(3, 1, 2)
    with pytest.raises(lc.InputError, match="track_offsets"):
        lc.ragged_attention(x, x, x, torch.tensor(offsets))


def test_a_layout_from_inference_serves_training_too():
    x, offsets = torch.ones(9, 1, 2, requires_grad=True), offsets_of([1, 2, 3, 3])
    with torch.inference_mode():
        lc.ragged_attention(x, x, x, offsets)
    lc.ragged_attention(x, x, x, offsets).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.skipif(attention._kernel() is None, reason="this torch has no such kernel")
def test_the_call_of_the_kernel_fits_its_meta_version():
    query, key = (torch.empty(7, heads, 8, device="meta", dtype=torch.half) for heads in (4, 2))
    found = attention._by_kernel(query, key, key, np.array([[3, 4]] * 2), causal=True, scale=None)
    assert found.shape == query.shape


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_the_kernel_gives_what_each_sample_gets_alone(causal):
    sizes, x = [3, 70, 18], torch.randn(3, 91, 2, 16, device="cuda", dtype=torch.half)
    found = lc.ragged_attention(*x, offsets_of(sizes), causal=causal)
    torch.testing.assert_close(found, each_alone(*x, sizes, sizes, causal), atol=1e-2, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_compiled_it_is_one_graph_with_the_same_values_and_gradients(causal):
    def attend(x, offsets):
        return lc.ragged_attention(x.sin(), x[:, :1], x[:, 1:] * 2, offsets, causal=causal)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for ends in ([0, 3, 4, 9], [0, 1, 1, 30, 32, 40]):
        x, offsets = torch.randn(ends[-1], 2, 4, requires_grad=True), torch.tensor(ends)
        outputs = [function(x, offsets) for function in (attend, compiled)]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))
