"""Hugging Face `Dataset` and `DatasetDict` objects, used without importing their package."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.joining import UNLABELLED, open_by_split
from lightning_collate.readers.records import Item, Source
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table


def open_dataset(data: Any, open_one: Callable[[Table], Source[Item]]) -> Source[Item]:
    """Open a Dataset, or each split of a DatasetDict, as a table. A `Table` is one already."""
    if isinstance(data, Table):
        return open_one(data)
    datasets = dict(data) if isinstance(data, Mapping) else {"dataset": data}
    if not datasets or not all(hasattr(d, "with_format") for d in datasets.values()):
        raise InputError(f"expected a path or a Hugging Face Dataset, not {type(data).__name__}")
    by_name = {Path(str(name)): dataset for name, dataset in datasets.items()}
    try:
        source = open_by_split(list(by_name), lambda n: open_one(as_table(by_name[n], str(n))))
    except Ambiguous as error:
        if not any("path" in choice for choice in error.choices):
            raise
        raise InputError(
            f"call one of the splits {list(datasets)} train, or pass it alone"
        ) from None
    other = "only one split each is read as train, validation and test"
    unused = {name: why if why == UNLABELLED else other for name, why in source.unused.items()}
    return replace(source, unused=unused)


def as_table(dataset: Any, name: str) -> Table:
    dataset, classes, images = dataset.with_format(None), {}, []
    for key, feature in (dataset.features or {}).items():
        if type(feature).__name__ == "Image":  # we decode it, with the same limits as for files
            dataset = dataset.cast_column(key, type(feature)(decode=False))
            images.append(key)
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            classes[key] = list(names)

    def records(*_: object) -> Iterator[tuple[Fields, str]]:
        numbers = count()
        for batch in dataset.iter(batch_size=HEAD_ROWS):
            for key in images:  # an image is either its bytes or the path of its file
                batch[key] = [x and (x["bytes"] or Path(x["path"] or "")) for x in batch[key]]
            for cells in zip(*batch.values(), strict=True):
                yield flatten(dict(zip(batch, cells, strict=True))), f"{name}[{next(numbers)}]"

    head = [record for record, _ in islice(records(), HEAD_ROWS)]
    return record_table("huggingface", name, head, records, classes)
