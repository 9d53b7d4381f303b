"""The sources of a mixture as one, whose records know which they came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_collate.readers.joining import merged, open_alike
from lightning_collate.readers.records import Notes, Record, Source, placed


def open_mixed(
    names: Sequence[str],
    openers: Sequence[Callable[[], Source[Any]]],
    version_of: Callable[[list[Source[Any]]], str],
) -> Source[Record]:
    """Each split is those of the sources, one after another."""
    parts: list[Source[Any]] = []
    for open_part in openers:
        part = open_alike(open_part, next(iter(parts), None), "train")
        assert part is not None  # only evaluation data may lack labels
        [lone, *others] = part.splits.values()
        parts.append(part if others else replace(part, splits={"train": lone}))

    def read(split: str, notes: Notes) -> Iterator[Record]:
        having = [number for number, part in enumerate(parts) if split in part.splits]
        if len(having) < len(parts):
            notes.tell(f"only {', '.join(names[n] for n in having)} of the sources gave {split}")
        for number in having:
            for item in parts[number].splits[split](notes):
                record = Record(*item)
                place = placed(record.where, group=getattr(record.where, "group", None))
                place.source = number
                yield record._replace(where=place)

    splits = dict.fromkeys(["train", *(split for part in parts for split in part.splits)])
    readers: dict[str, Any] = {split: partial(read, split) for split in splits}
    return replace(merged(parts), splits=readers, version=version_of(parts))
