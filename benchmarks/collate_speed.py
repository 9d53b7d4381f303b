"""The collators against their peers, on one thread: `python -m benchmarks.collate_speed`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.data import default_collate

import lightning_collate as lc
from benchmarks.timing import Row, compare, markdown_table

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
        groups = (padding, packing, wrapping, token_lists, float_mixup, uint8_mixup)
        return [row for group in groups for row in group()]
    finally:
        torch.set_num_threads(threads)


def padding() -> Iterator[Row]:
    for *case, reach, _ in CASES:
        name, sequences = _sequences(*case)
        ours = partial(lc.collate_variable_length, sequences)
        theirs = partial(_pad_and_mask, sequences)
        assert_close(ours(), theirs(), rtol=0, atol=0)
        work = f"`collate_variable_length`, {name}"
        yield compare(work, "`pad_sequence` + mask", ours, theirs, reach=reach, copy=_copy(*ours()))


def packing() -> Iterator[Row]:
    def peer(pairs: list[tuple[Tensor, int]]) -> tuple[rnn.PackedSequence, Tensor]:
        xs, ys = zip(*pairs, strict=True)
        padded, lengths = rnn.pad_sequence(list(xs)), [len(x) for x in xs]
        return rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False), torch.tensor(ys)

    for *case, _, reach in CASES:
        name, sequences = _sequences(*case)
        pairs = [(row, i % CLASSES) for i, row in enumerate(sequences)]
        ours, theirs = partial(lc.pad_and_pack, pairs), partial(peer, pairs)
        unpacked = [(*rnn.pad_packed_sequence(pack), y) for pack, y in (ours(), theirs())]
        assert_close(*unpacked, rtol=0, atol=0)
        work, peer_name = f"`pad_and_pack`, {name}", "pad, then `pack_padded_sequence`"
        yield compare(work, peer_name, ours, theirs, reach=reach, copy=_copy(ours()[0].data))


def wrapping() -> Iterator[Row]:
    from torch_brain import batching

    def run(library: Any, sequences: list[Tensor]) -> dict[str, Tensor]:
        pad, track_mask = library.pad, library.track_mask
        return library.collate([{"x": pad(x), "mask": track_mask(x)} for x in sequences])

    for *case, _, _ in CASES[:2]:
        name, sequences = _sequences(*case)
        ours, theirs = partial(run, lc, sequences), partial(run, batching, sequences)
        assert_close(ours(), theirs(), rtol=0, atol=0)
        work = f"`collate` with `pad` + `track_mask`, wrapping included, {name}"
        copy = _copy(*ours().values())
        yield compare(work, "torch_brain", ours, theirs, reach=4, copy=copy)
        by_hand = partial(_pad_and_mask, sequences)
        assert_close(tuple(ours().values()), by_hand(), rtol=0, atol=0)
        yield compare(work, "`pad_sequence` + mask", ours, by_hand, reach=1, copy=copy)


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


def float_mixup() -> Iterator[Row]:
    from timm.data import Mixup
    from torchvision.transforms import v2

    def after_stacking(mixer: Callable[..., Any], samples: list[Any]) -> Any:
        return mixer(*default_collate(samples))

    peers = {
        "torchvision": v2.MixUp(alpha=1.0, num_classes=CLASSES),
        "timm": Mixup(mixup_alpha=1.0, label_smoothing=0.0, num_classes=CLASSES),
    }
    for count, side in ((128, 32), (64, 224)):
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
            peer_name = f"{name}, the faster of torchvision v2 and timm"
            results.append(compare(work, peer_name, ours, theirs, reach=2, copy=_copy(*ours())))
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


def _pad_and_mask(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = rnn.pad_sequence(sequences, batch_first=True)
    lengths = torch.tensor([len(row) for row in sequences])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]
