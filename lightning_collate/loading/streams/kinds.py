"""Tells streams from indexed Datasets, and finds the `Stream` that reads each kind."""

from typing import Any

from torch.utils.data import IterableDataset

from lightning_collate.errors import InputError
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.streams.hugging_face import HuggingFaceStream
from lightning_collate.loading.streams.lit_data import LitDataStream
from lightning_collate.loading.streams.plain import IndexedStream, PlainStream
from lightning_collate.loading.streams.stream import Stream
from lightning_collate.loading.streams.web_dataset import WebDatasetStream


def is_stream(dataset: Any) -> bool:
    """Also for a mixture with a stream in it."""
    if isinstance(dataset, Mixture):
        return any(map(is_stream, dataset.sources))
    return isinstance(dataset, IterableDataset | Stream)


def as_stream(dataset: Any) -> Stream:
    if isinstance(dataset, Stream):
        return dataset
    if not isinstance(dataset, IterableDataset):
        return IndexedStream(dataset)
    # By name: none of these libraries has to be installed, or imported.
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(dataset).__mro__}
    if ("datasets", "IterableDataset") in kinds:
        return HuggingFaceStream(dataset)
    if ("litdata", "StreamingDataset") in kinds:
        return LitDataStream(dataset)
    if ("webdataset", "DataPipeline") in kinds:
        return WebDatasetStream(dataset)
    if any(package in ("litdata", "webdataset") for package, _ in kinds):
        raise InputError(
            f"a {type(dataset).__name__} cannot be shared among ranks or resumed exactly: give the "
            "streams in it to Mixture({'a': first, 'b': second}, weights=[...])"
        )
    return PlainStream(dataset)
