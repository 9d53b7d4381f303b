"""Reads a `StreamingDataset` of litData."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.loading.streams.library_internals import stop_lit_data
from lightning_collate.loading.streams.plain import counted
from lightning_collate.loading.streams.stream import OpenShard, Stream, Visit, shards_identity


class LitDataStream(Stream):
    """litData gives each rank an equal share of the items. Here each reader poses as a rank."""

    runs_users_code = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.name = str(dataset.input_dir.url or dataset.input_dir.path)
        if dataset.input_dir.url is None:
            _require_whole_chunks(Path(self.name))

    def shard_count(self, readers: int) -> int:
        return readers

    def shard_name(self, visit: Visit) -> str:
        return self.name

    def identity(self) -> dict[str, Any]:
        chunks = zip(self.dataset.subsampled_files, self.dataset.region_of_interest, strict=True)
        names = [f"{name}:{start}:{end}" for name, (start, end) in chunks]
        return shards_identity(names) | {"the seed": int(self.dataset.seed)}

    def open(self, visit: Visit, state: Any) -> OpenShard:
        part = copy.copy(self.dataset)
        part.reset()
        part.item_loader = copy.deepcopy(part.item_loader)
        part.distributed_env = type(part.distributed_env)(visit.shards, visit.shard, 1)
        part.set_drop_last(False)  # on by itself under several ranks
        part.set_shuffle(visit.seed is not None)
        part.seed = (part.seed + (visit.seed or 0)) % 2**32
        if state is not None:
            part.load_state_dict(part.state_dict(state, num_workers=1, batch_size=1))
        return counted(_items(part), state or 0)


def _items(part: Any) -> Iterator[Any]:
    try:
        yield from part
    except FileNotFoundError as error:
        chunk = Path(getattr(error, "path", ""))
        if not chunk.is_file():
            raise
        raise InputError(
            f"{chunk.name} of {part.input_dir.url} is truncated: {chunk.stat().st_size} bytes "
            f"came, fewer than its index says. Mend it, and delete the copy {chunk}"
        ) from error
    finally:
        stop_lit_data(part)


def _require_whole_chunks(folder: Path) -> None:
    """litData takes a short chunk for one that is still being downloaded, and waits."""
    index = folder / "index.json"
    listed = json.loads(index.read_text()) if index.is_file() else {}
    if listed.get("config", {}).get("compression"):
        return  # the index has the sizes before compression
    for chunk in listed.get("chunks", ()):
        file = folder / chunk["filename"]
        if file.is_file() and (size := file.stat().st_size) < chunk["chunk_bytes"]:
            raise InputError(f"{file} is truncated: it has {size} of {chunk['chunk_bytes']} bytes")
