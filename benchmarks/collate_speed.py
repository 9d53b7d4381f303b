"""The collators against their peers, on one thread: `python -m benchmarks.collate_speed`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.data import default_collate

import lightning_collate as lc
from benchmarks.by_hand import pad_and_mask, three_lines
from benchmarks.timing import Row, against_each, compare, markdown_table

# Rows, shortest, longest, trailing shape; then the targets for padding and for packing.
CASES = [
    (64, 4, 40, (), 4.0, 4.0),
    (256, 4, 128, (), 4.0, 4.0),
    (32, 64, 2048, (), 1.6, 2.5),
    (32, 100, 800, (80,), 1.0, 2.5),
]
CLASSES = 10


def rows() -> list[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader worker
    try:
        groups = (
            padding,
            packing,
            wrapping,
            token_lists,
            nested_lists,
            graphs,
            float_mixup,
            uint8_mixup,
        )
        return [row for group in groups for row in group()]
    finally:
        torch.set_num_threads(threads)


def padding() -> Iterator[Row]:
    for *case, reach, _ in CASES:
        name, sequences = _sequences(*case)
        ours = partial(lc.collate_variable_length, sequences)
        peers = {
            "`pad_sequence` + mask": partial(pad_and_mask, sequences),
            "three lines": partial(three_lines, sequences),
        }
        for theirs in peers.values():
            assert_close(ours(), theirs(), rtol=0, atol=0)
        work = f"`collate_variable_length`, {name}"
        yield from against_each(work, ours, peers, reach=reach, copy=_copy(*ours()))


def packing() -> Iterator[Row]:
    def peer(pairs: list[tuple[Tensor, int]], is_expert: bool) -> tuple[rnn.PackedSequence, Tensor]:
        xs, ys = zip(*pairs, strict=True)
        padded = three_lines(xs)[0] if is_expert else rnn.pad_sequence(list(xs))
        lengths = [x.shape[0] for x in xs]
        packed = rnn.pack_padded_sequence(padded, lengths, is_expert, enforce_sorted=False)
        return packed, torch.tensor(ys)

    def unpacked(call: Callable[[], Any]) -> Any:
        pack, labels = call()
        return *rnn.pad_packed_sequence(pack), labels

    for *case, _, reach in CASES:
        name, sequences = _sequences(*case)
        pairs = [(row, i % CLASSES) for i, row in enumerate(sequences)]
        ours = partial(lc.pad_and_pack, pairs)
        peers = {
            "`pad_sequence`, then pack": partial(peer, pairs, False),
            "three lines, then pack": partial(peer, pairs, True),
        }
        for theirs in peers.values():
            assert_close(unpacked(ours), unpacked(theirs), rtol=0, atol=0)
        work = f"`pad_and_pack`, {name}"
        yield from against_each(work, ours, peers, reach=reach, copy=_copy(ours()[0].data))


def wrapping() -> Iterator[Row]:
    for *case, _, _ in CASES[:2]:
        yield from _wrapping_rows(*_sequences(*case))


def _wrapping_rows(name: str, sequences: list[Tensor]) -> Iterator[Row]:
    from torch_brain import batching

    def wrapped(library: Any = lc) -> list[dict[str, Any]]:
        pad, track_mask = library.pad, library.track_mask
        return [{"x": pad(x), "mask": track_mask(x)} for x in sequences]

    def bare() -> list[dict[str, Tensor]]:
        return [{"x": x} for x in sequences]

    def by_hand(samples: list[Any], peer: Any = three_lines) -> dict[str, Tensor]:
        x, mask = peer([sample["x"] for sample in samples])
        return {"x": x, "mask": mask}

    def row(work: str, peer_name: str, ours: Any, theirs: Any, reach: float) -> Row:
        assert_close(ours(), theirs(), rtol=0, atol=0)
        copy = _copy(*by_hand(bare()).values())
        return compare(f"{work}, {name}", peer_name, ours, theirs, reach=reach, copy=copy)

    def wrap_and_collate(library: Any = lc) -> Any:
        return library.collate(wrapped(library))

    expert = partial(by_hand, bare())
    ours = partial(lc.collate, wrapped())
    yield row("`collate`, samples already wrapped", "three lines", ours, expert, 1.2)
    ours = partial(lc.Collator({"x": {"mask": "mask"}}), bare())
    yield row("`Collator` by key", "three lines", ours, expert, 1.3)
    for peer_name, theirs, reach in (
        ("three lines", lambda: by_hand(bare()), 1),
        ("`pad_sequence` + mask", lambda: by_hand(bare(), pad_and_mask), 2),
        ("torch_brain", partial(wrap_and_collate, batching), 4),
    ):
        yield row("`collate`, wrapping included", peer_name, wrap_and_collate, theirs, reach)
    ours = partial(lc.collate, [{"audio": sample} for sample in wrapped()])
    nested = [{"audio": sample} for sample in bare()]
    work = "`collate`, wrapped samples in a nested dict"
    yield row(
        work, "three lines", ours, lambda: {"audio": by_hand([s["audio"] for s in nested])}, 1
    )


def token_lists() -> Iterator[Row]:
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, unk_token="<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    peer = DataCollatorForSeq2Seq(tokenizer)
    collator = lc.Collator({"input_ids": {"mask": "attention_mask"}, "labels": {"value": -100}})
    for *case, _, _ in CASES[:2]:
        name, sequences = _sequences(*case)
        pairs = zip(sequences, reversed(sequences), strict=True)
        samples = [{"input_ids": x.tolist(), "labels": y.tolist()} for x, y in pairs]
        ours, theirs = partial(collator, samples), partial(peer, samples)
        assert_close(ours(), dict(theirs()), rtol=0, atol=0, check_dtype=False)  # our mask is bool
        work, peer_name = f"token lists to ids, mask and labels, {name}", "`DataCollatorForSeq2Seq`"
        yield compare(work, peer_name, ours, theirs, reach=8, copy=_copy(*ours().values()))


def nested_lists() -> Iterator[Row]:
    """Multiple choice: each sample has four token lists."""
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForMultipleChoice, PreTrainedTokenizerFast

    def expert(samples: list[Any]) -> dict[str, Tensor]:
        rows = [row for sample in samples for row in sample["input_ids"]]
        lengths = np.fromiter(map(len, rows), np.int64)
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.fromiter(chain.from_iterable(rows), np.int64)
        return {
            "input_ids": torch.from_numpy(ids).view(len(samples), 4, -1),
            "attention_mask": torch.from_numpy(mask).view(len(samples), 4, -1),
            "labels": torch.tensor([sample["labels"] for sample in samples]),
        }

    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, unk_token="<unk>"))
    theirs = DataCollatorForMultipleChoice(
        PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    )
    rows = [row.tolist() for row in _sequences(128, 16, 128, ())[1]]
    samples = [{"input_ids": rows[n : n + 4], "labels": n % 4} for n in range(0, len(rows), 4)]
    collator = lc.Collator({"input_ids": {"axes": (0, 1), "mask": "attention_mask"}})
    ours = partial(collator, samples)
    peers = {  # transformers' takes the label out of each sample, so it gets copies.
        "`DataCollatorForMultipleChoice`": lambda: dict(theirs([dict(each) for each in samples])),
        "flattened by hand, in NumPy": partial(expert, samples),
    }
    for peer in peers.values():
        assert_close(ours(), peer(), rtol=0, atol=0, check_dtype=False)
    work = "nested lists, 32 x 4 x 16..128"
    yield from against_each(work, ours, peers, reach=1, copy=_copy(*ours().values()))


def graphs() -> Iterator[Row]:
    """Of the size of molecules."""
    from torch_geometric.data import Batch, Data

    def expert(samples: list[Any]) -> dict[str, Tensor]:
        nodes = torch.tensor([sample["x"].shape[0] for sample in samples])
        edges = torch.tensor([sample["edge_index"].shape[1] for sample in samples])
        starts = (nodes.cumsum(0) - nodes).repeat_interleave(edges)
        return {
            "x": torch.cat([sample["x"] for sample in samples]),
            "edge_index": torch.cat([sample["edge_index"] for sample in samples], 1).add_(starts),
            "edge_attr": torch.cat([sample["edge_attr"] for sample in samples]),
            "batch": torch.repeat_interleave(nodes),
        }

    generator, samples = torch.Generator().manual_seed(0), []
    for x in _sequences(128, 8, 50, (9,))[1]:
        edges = torch.randint(len(x), (2, 2 * len(x)), generator=generator)
        samples.append({"x": x, "edge_index": edges, "edge_attr": torch.ones(2 * len(x), 3)})
    fields = {
        "x": {"recipe": "chain", "batch": "batch"},
        "edge_index": {"recipe": "chain", "axis": 1, "offset_by": "x"},
        "edge_attr": "chain",
    }
    ours = partial(lc.Collator(fields), samples)
    peers = {
        "PyG's `Batch`": partial(Batch.from_data_list, [Data(**each) for each in samples]),
        "`cat` and offsets by hand": partial(expert, samples),
    }
    for batch in (peer() for peer in peers.values()):
        assert_close(ours(), {key: batch[key] for key in ours()}, rtol=0, atol=0)
    work = "graphs, 128 x 8..50 nodes"
    yield from against_each(work, ours, peers, reach=1, copy=_copy(*ours().values()))


def float_mixup() -> Iterator[Row]:
    from timm.data import Mixup
    from torchvision.transforms import v2

    def after_stacking(mixer: Callable[..., Any], samples: list[Any]) -> Any:
        return mixer(*default_collate(samples))

    peers = {
        "torchvision": v2.MixUp(alpha=1.0, num_classes=CLASSES),
        "timm": Mixup(mixup_alpha=1.0, label_smoothing=0.0, num_classes=CLASSES),
    }
    for count, side, reach in ((128, 32, 1.5), (64, 224, 2)):
        generator = torch.Generator().manual_seed(0)
        images = [torch.rand(3, side, side, generator=generator) for _ in range(count)]
        samples = [(image, i % CLASSES) for i, image in enumerate(images)]
        ours = partial(lc.MixupCollator(alpha=1.0, num_classes=CLASSES), samples)
        _check_mixed(images, ours(), tolerance=1e-4)
        results = []
        for name, mixer in peers.items():
            theirs = partial(after_stacking, mixer, samples)
            _check_mixed(images, theirs(), tolerance=1e-4)
            work = f"MixUp, float, {count} x 3x{side}x{side}"
            copy = _copy(*ours())
            results.append(compare(work, name, ours, theirs, reach=reach, copy=copy))
        yield min(results, key=lambda row: row.speedup)


def uint8_mixup() -> Iterator[Row]:
    from timm.data import FastCollateMixup

    arrays = list(np.random.default_rng(0).integers(256, size=(64, 3, 224, 224), dtype=np.uint8))
    samples = [(array, i % CLASSES) for i, array in enumerate(arrays)]
    peer = FastCollateMixup(mixup_alpha=1.0, label_smoothing=0.0, num_classes=CLASSES)
    collator = lc.MixupCollator(alpha=1.0, num_classes=CLASSES)
    ours, theirs = partial(collator, samples), partial(peer, samples)
    for call in (ours, theirs):
        _check_mixed([torch.from_numpy(array) for array in arrays], call(), tolerance=0.501)
    work, peer_name = "MixUp, uint8, 64 x 3x224x224", "timm's `FastCollateMixup`"
    yield compare(work, peer_name, ours, theirs, reach=1.2, copy=_copy(*ours()))


def _sequences(*case: Any) -> tuple[str, list[Tensor]]:
    count, shortest, longest, trailing = case
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()
    name = f"{count} x {shortest}..{longest}"
    if trailing:
        features = [torch.rand(n, *trailing, generator=generator) for n in lengths]
        return f"{name} x {trailing[0]} float32", features
    return f"{name} int64", [torch.randint(2, 30000, (n,), generator=generator) for n in lengths]


def _copy(*outputs: Tensor) -> Callable[[], object]:
    arrays = [output.numpy() for output in outputs]
    return lambda: [array.copy() for array in arrays]


def _check_mixed(images: list[Tensor], batch: Any, tolerance: float) -> None:
    """Each library draws its own lambda and partners, so outputs are checked against the formula.

    Every image must be its own and one other's pixels, in the shares that its soft label gives.
    """
    mixed, soft = batch
    assert mixed.dtype == images[0].dtype and mixed.shape == (len(images), *images[0].shape)
    pixels = torch.stack([image.flatten()[::37] for image in images]).float()
    classes = torch.eye(CLASSES)[torch.arange(len(images)) % CLASSES]
    own_shares = (soft * classes).sum(1)
    lam = own_shares.min()  # a partner of the same class shows a share of 1
    for row, image in enumerate(mixed):
        candidates = lam * pixels[row] + (1 - lam) * pixels
        fits = (candidates - image.flatten()[::37]).abs().amax(1) <= tolerance
        labels = lam * classes[row] + (1 - lam) * classes
        assert (fits & ((labels - soft[row]).abs().amax(1) < 1e-5)).any()


if __name__ == "__main__":
    print(markdown_table(rows()))
