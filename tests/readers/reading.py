"""Write small data sets and read them back."""

import gzip

import numpy as np
from PIL import Image

from lightning_collate.readers.records import Notes, ReadOptions


def write(root, files):
    """`files` maps a relative path to text, bytes, or an image's (width, height)."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            noise = np.random.default_rng(0).integers(0, 256, (*content[::-1], 3), np.uint8)
            Image.fromarray(noise).save(path)
            continue
        content = content.encode() if isinstance(content, str) else content
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return root


def one_file(root, name, content):
    return write(root, {name: content}) / name


def read(opener, data, **options):
    """Each split's records, and the notes."""
    notes = Notes()
    source = opener(data, ReadOptions(**options))
    return {split: list(records(notes)) for split, records in source.splits.items()}, notes


def rows(opener, data, **options):
    """The first two fields of each record of unsplit data."""
    splits, _ = read(opener, data, **options)
    assert list(splits) == ["train"]
    return [record[:2] for record in splits["train"]]


def counts(opener, data, **options):
    return {split: len(records) for split, records in read(opener, data, **options)[0].items()}
