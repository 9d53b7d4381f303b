"""The batches that projects write a collate function for, each beside its naive version."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

import lightning_collate as lc
from lightning_collate import CollateError, Collator, InputError, chain, collate, pad

nested = st.lists(st.lists(st.lists(st.integers(1, 9), max_size=5), max_size=4), min_size=1)


def by_yaml(text, **options):
    return Collator(yaml.safe_load(text), **options)


def naive_nested(samples, value=0, left=False, limits=(99, 99)):
    samples = [[row[: limits[1]] for row in rows[: limits[0]]] for rows in samples]
    count = max(map(len, samples))
    width = max((len(row) for rows in samples for row in rows), default=0)

    def filled(items, size, fill):
        rest = [fill] * (size - len(items))
        return rest + items if left else items + rest

    rows = [[filled(row, width, value) for row in rows] for rows in samples]
    return [filled(each, count, [value] * width) for each in rows]


@given(nested, st.sampled_from([list, torch.tensor, np.array]), st.booleans(), st.booleans())
def test_lists_of_rows_of_any_lengths_are_padded_on_both_axes(samples, kind, left, cuts):
    limits = (2, 3) if cuts else (99, 99)
    options = {"axes": (0, 1), "value": -1, "side": "left" if left else "right", "dtype": "int64"}
    options |= {"max_length": limits} if cuts else {}
    rows = [[kind(row) for row in each] for each in samples]
    fields = [pad(each, **options) for each in rows]
    wrapped = collate([{"x": x, "m": lc.track_mask(x), "n": lc.track_lengths(x)} for x in fields])
    by_key = Collator({"x": options | {"mask": "m", "lengths": "n"}})([{"x": x} for x in rows])
    for batch in (wrapped, by_key):
        assert batch["x"].tolist() == naive_nested(samples, -1, left, limits)
        assert torch.equal(batch["m"], batch["x"] != -1)
        assert batch["n"][:, 0].tolist() == [min(len(each), limits[0]) for each in samples]


def test_three_levels_and_rows_of_vectors():
    deep = collate([pad(x, axes=(0, 1, 2)) for x in ([[[1], [2, 3]]], [[[4]], [[5]]])])
    assert deep.tolist() == [
        [[[1, 0], [2, 3]], [[0, 0], [0, 0]]],
        [[[4, 0], [0, 0]], [[5, 0], [0, 0]]],
    ]
    clips = [[torch.ones(2, 3), torch.ones(1, 3)], [torch.ones(4, 3)]]
    batch = collate([pad(each, axes=(0, 1)) for each in clips])
    assert batch.shape == (2, 2, 4, 3) and batch.sum() == 21


def graphs(count, seed=0):
    random = np.random.default_rng(seed)
    made = []
    for number in range(count):
        nodes, edges = int(random.integers(1, 9)), int(random.integers(0, 12))
        made.append(
            {
                "x": torch.full((nodes, 3), float(number)),
                "edge_index": torch.tensor(random.integers(0, nodes, (2, edges))),
                "edge_attr": torch.rand(edges, 2),
            }
        )
    return made


GRAPH = """
x: {recipe: chain, batch: batch, offsets: {key: ptr, dtype: int64}}
edge_index: {recipe: chain, axis: 1, offset_by: x}
edge_attr: chain
"""


def wrapped_graph(graph):
    x = graph["x"]
    return {
        "x": chain(x),
        "edge_index": chain(graph["edge_index"], axis=1, offset_by=x),
        "edge_attr": chain(graph["edge_attr"]),
        "batch": lc.track_batch(x),
        "ptr": lc.track_offsets(x, dtype="int64"),
    }


def assert_as_pyg(batch, samples):
    wanted = Batch.from_data_list([Data(**graph) for graph in samples])
    for key in ("x", "edge_index", "edge_attr", "batch", "ptr"):
        assert torch.equal(batch[key], wanted[key]) and batch[key].dtype == wanted[key].dtype, key


@given(st.integers(1, 12), st.integers(0, 1000))
def test_graphs_are_batched_as_by_pyg(count, seed):
    samples = graphs(count, seed)
    before = [graph["edge_index"].clone() for graph in samples]
    assert_as_pyg(by_yaml(GRAPH)(samples), samples)
    assert_as_pyg(collate(list(map(wrapped_graph, samples))), samples)
    assert all(map(torch.equal, before, (graph["edge_index"] for graph in samples)))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_graphs_in_workers_under_a_budget(is_wrapped):
    samples = graphs(60)
    data = list(map(wrapped_graph, samples)) if is_wrapped else samples
    loader = lc.CollateDataModule.from_datasets(
        data,
        collate_fn=collate if is_wrapped else by_yaml(GRAPH),
        max_tokens=80,
        cost="summed",
        num_workers=1,
    ).train_dataloader()
    seen = []
    for batch in loader:
        seen += (indices := loader.batch_info.indices)
        assert_as_pyg(batch, [samples[index] for index in indices])
        assert len(batch["x"]) + 2 * batch["edge_index"].shape[1] <= 80
    assert sorted(seen) == list(range(60))


def test_edges_as_pairs_between_two_kinds_of_node_and_with_no_target():
    pairs = [chain([[0, 1], [1, -1]], offset_by=2), chain([[0, 0]], offset_by=np.ones(1))]
    assert collate(pairs).tolist() == [[0, 1], [1, -1], [2, 2]]
    sample = {"users": [7, 8], "items": [1, 2, 3], "likes": torch.tensor([[1], [2]])}
    likes = {"recipe": "chain", "axis": 1, "offset_by": ["users", "items"]}
    batch = Collator({"users": "chain", "items": "chain", "likes": likes})([sample] * 2)
    assert batch["likes"].tolist() == [[1, 3], [2, 5]]


def test_indices_that_cannot_be_right_are_refused():
    with pytest.raises(CollateError, match="sample 1 has the index 5"):
        collate([chain([0], offset_by=2), chain([5], offset_by=2)])
    with pytest.raises(CollateError, match="integer"):
        collate([chain([0.5], offset_by=2)])
    with pytest.raises(CollateError, match="nodes"):
        Collator({"e": {"recipe": "chain", "offset_by": "nodes"}})([{"e": [0]}])


def add_channel_and_shares(batch):
    frames, ids, frame_counts, id_counts = batch
    return frames[:, None], ids, frame_counts / frames.shape[-1], id_counts


def test_speech_for_ctc_comes_longest_first():
    samples = [(torch.rand(4, n), list(range(1, n // 2 + 1))) for n in (3, 9, 6)]
    fields = """
    0: {axes: 1, lengths: 2}
    1: {recipe: chain, dtype: int32, lengths: {key: 3, dtype: int32}}
    """
    frames, ids, shares, counts = by_yaml(fields, sort_by=0, after=add_channel_and_shares)(samples)
    assert frames.shape == (3, 1, 4, 9) and torch.equal(frames[2, 0, :, :3], samples[0][0])
    assert ids.tolist() == [1, 2, 3, 4, 1, 2, 3, 1] and ids.dtype == counts.dtype == torch.int32
    assert shares.tolist() == pytest.approx([1, 6 / 9, 3 / 9]) and counts.tolist() == [4, 3, 1]


def test_a_mask_may_be_1_on_padding():
    rows = [[5, 6, 7], [8]]
    by_key = by_yaml("ids: {mask: {key: mask, invert: true, dtype: uint8}}")
    wrapped = [{"mask": lc.track_mask(row, invert=True, dtype=torch.uint8)} for row in rows]
    for mask in (by_key([{"ids": row} for row in rows])["mask"], collate(wrapped)["mask"]):
        assert mask.tolist() == [[0, 0, 0], [0, 1, 1]] and mask.dtype == torch.uint8


@pytest.mark.parametrize("tracker", ["lengths", "offsets", "positions", "batch", "mask2d"])
def test_every_tracker_takes_a_dtype(tracker):
    track, rows = getattr(lc, f"track_{tracker}"), [torch.ones(2, 1), torch.ones(3, 1)]
    plain, narrow = (collate([track(row, dtype=d) for row in rows]) for d in (None, "int16"))
    assert narrow.dtype == torch.int16 and narrow.tolist() == plain.long().tolist()


def test_a_tracker_refuses_a_dtype_that_would_change_its_values():
    with pytest.raises(CollateError, match="cannot hold"):
        collate([lc.track_lengths([0] * 300, dtype="uint8")])


VISION = """
input_ids: {mask: attention_mask}
pixel_values: {recipe: chain, optional: true, batch: image_of}
video: {recipe: chain, optional: true}
"""


def test_optional_fields_are_chained_over_the_samples_that_have_them():
    text = {"input_ids": [1]}
    image = {"input_ids": [1, 2], "pixel_values": torch.ones(3, 2)}
    video = {"input_ids": [3], "video": torch.ones(5, 2)}
    batch = by_yaml(VISION)([text, image, video, image])
    assert batch["pixel_values"].shape == (6, 2) and batch["video"].shape == (5, 2)
    assert batch["image_of"].tolist() == [1, 1, 1, 3, 3, 3]
    assert by_yaml(VISION)([text]).keys() == {"input_ids", "attention_mask"}
    with pytest.raises(CollateError, match="optional"):
        Collator({"input_ids": "pad", "video": "chain"})([text, video])
    data = lc.CollateDataModule.from_datasets(
        [text, image, video] * 9, collate_fn=by_yaml(VISION), max_tokens=40
    )
    assert sum(len(batch["input_ids"]) for batch in data.train_dataloader()) == 27


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.booleans())
def test_edge_padding_repeats_the_last_column(widths, left):
    images, side = [torch.rand(1, 2, width) for width in widths], "left" if left else "right"
    options = {"axes": -1, "mode": "edge", "width": 10, "side": side}
    ends = [(10 - n, 0) if left else (0, 10 - n) for n in widths]
    wanted = torch.stack([F.pad(x, end, "replicate") for x, end in zip(images, ends, strict=True)])
    assert torch.equal(collate([pad(x, **options) for x in images]), wanted)
    assert torch.equal(Collator({"x": options})([{"x": x} for x in images])["x"], wanted)


def both_answers(pair):
    return {"ids": [pair["chosen"], pair["rejected"]]}


def chosen_then_rejected(batch):
    return {key: value.transpose(0, 1).flatten(0, 1) for key, value in batch.items()}


def test_preference_pairs_are_one_tensor_within_the_budget():
    pairs = [{"chosen": [1] * (1 + n % 7), "rejected": [2] * (1 + n % 11)} for n in range(80)]
    collator = by_yaml(
        "ids: {axes: [0, 1], mask: mask}", before=both_answers, after=chosen_then_rejected
    )
    loader = lc.CollateDataModule.from_datasets(
        pairs, collate_fn=collator, max_tokens=90, num_workers=1
    ).train_dataloader()
    for batch in loader:
        own = [pairs[index] for index in loader.batch_info.indices]
        rows = [pair["chosen"] for pair in own] + [pair["rejected"] for pair in own]
        assert [row[mask].tolist() for row, mask in zip(*batch.values(), strict=True)] == rows
        assert batch["ids"].numel() <= 90


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_attention_bias_masks_padded_keys_and_no_whole_row(side):
    biases = [torch.rand(2, 2), torch.rand(4, 4)]
    collator = by_yaml(f"bias: {{axes: [0, 1], value: [0, -.inf], side: {side}}}")
    batch = collator([{"bias": bias} for bias in biases])["bias"]
    real = slice(2, 4) if side == "left" else slice(0, 2)
    wanted = torch.full((4, 4), -torch.inf)
    wanted[:, real] = 0
    wanted[real, real] = biases[0]
    assert torch.equal(batch[0], wanted) and torch.equal(batch[1], biases[1])
    assert batch.softmax(-1).isfinite().all()


def test_a_tuple_of_numpy_ids_becomes_a_dict_of_floats():
    def named(sample):
        return dict(zip(("ids", "label"), sample, strict=True))

    samples = [(np.array([1, 2]), 0), (np.array([3]), 1)]
    batch = by_yaml("ids: {dtype: float32}", before=named)(samples)
    assert batch["ids"].dtype == torch.float32 and batch["label"].tolist() == [0, 1]


@pytest.mark.parametrize("sizes", [None, "words"])
def test_documents_have_a_budget_and_a_padding_share_on_both_axes(sizes):
    random = np.random.default_rng(0)
    documents = [
        {"words": [[1] * random.integers(1, 20) for _ in range(random.integers(1, 9))]}
        for _ in range(200)
    ]
    loader = lc.CollateDataModule.from_datasets(
        documents, collate_fn=by_yaml("words: {axes: [0, 1]}"), sizes=sizes, max_tokens=600
    ).train_dataloader()
    batches = [batch["words"] for batch in loader]
    assert max(map(torch.numel, batches)) <= 600
    real = sum(int(batch.sum()) for batch in batches) / sum(map(torch.numel, batches))
    assert loader.plan.padding() == pytest.approx(1 - real)


def test_options_that_make_no_sense_are_named():
    for make, message in [
        (partial(pad, [1], mode="reflect"), "mode"),
        (partial(pad, [1], value=(0, 1)), "value"),
        (partial(chain, [1], offset_by="x"), "offset_by"),
        (partial(Collator, {}, after="x"), "after"),
        (partial(by_yaml, "x: {lengths: {key: n, invert: true}}"), "invert"),
    ]:
        with pytest.raises(InputError, match=message):
            make()
