"""Reads the streams of Hugging Face's `datasets`, litData and WebDataset, and tells them apart."""

import copy
import json
import math
import os
import selectors
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from lightning_collate import files
from lightning_collate.errors import InputError
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.seeding import derive_seed
from lightning_collate.loading.streams.library_internals import (
    hugging_face_rank,
    hugging_face_stages,
    put_off_hugging_face_pause,
    stop_lit_data,
)
from lightning_collate.loading.streams.plain import IndexedStream, PlainStream, counted
from lightning_collate.loading.streams.stream import (
    SHARDS,
    SHUFFLE_SEED,
    OpenShard,
    Stream,
    Visit,
    shards_identity,
)

NAMES_SHOWN = 10

# Stages by name. Those that share out shards would do so a second time.
SHARING = ("split_by_node", "split_by_worker", "single_node_only", "check_empty")
SHUFFLING = ("_shuffle", "detshuffle")
OPENING = ("StreamingOpen", "FileCache", "url_opener", "cached_url_opener")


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


class HuggingFaceStream(Stream):
    """Its own `shard`, `set_epoch` and `state_dict` do the work."""

    runs_users_code = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        stages = hugging_face_stages(dataset)
        kinds = {type(stage).__name__.removesuffix("ExamplesIterable") for stage in stages}
        if any(getattr(stage, "num_times", 1) is None for stage in stages):
            raise InputError("leave out .repeat(None): a stream starts its next pass by itself")
        if dataset.num_shards > 1 and any(getattr(s, "drop_last_batch", False) for s in stages):
            warnings.warn(
                f"drop_last_batch drops samples at the end of each of the {dataset.num_shards} "
                "shards, and they cannot be counted: leave it out to keep them",
                stacklevel=1,
            )
        # These steps choose other samples when they are applied to each shard by itself.
        self.is_positional = bool(kinds & {"Take", "Skip"}) or any(
            getattr(stage, "with_indices", False) for stage in stages
        )
        self.is_interleaved = any("Cycling" in kind for kind in kinds)
        # An interleaving that ends with one of its sources would, in parts, end with other samples.
        endings = {getattr(stage, "stopping_strategy", None) for stage in stages}
        self.ends_with_a_source = bool(endings & {"first_exhausted", "all_exhausted"})
        self.files_mixed = max(getattr(stage, "max_input_shards", 1) for stage in stages)
        self.has_state = "BufferShuffled" not in kinds  # its state leaves out the buffer
        if self.is_positional:
            self.more_shards = "choose files in place of take(), skip() and with_indices"
        elif self.ends_with_a_source:
            self.more_shards = "give its sources to a Mixture in place of interleave_datasets()"

    def shard_count(self, readers: int) -> int:
        files = self.dataset.num_shards
        if self.is_positional or self.ends_with_a_source:
            return 1
        if self.is_interleaved:  # few parts, so that each mixes its sources as the whole would
            return math.gcd(files, readers)
        # As many files at a time as `shuffle` would mix, if all readers still get some.
        most = max(1, min(self.files_mixed, files // readers))
        return files // max(size for size in range(1, most + 1) if files % size == 0)

    def shard_name(self, visit: Visit) -> str:
        files = _files(self.dataset.shard(visit.shards, visit.shard))
        if len(files) > 1:
            return f"one of {', '.join(files[:NAMES_SHOWN])}" + " ..." * (len(files) > NAMES_SHOWN)
        return files[0] if files else f"shard {visit.shard} of the streaming dataset"

    def identity(self) -> dict[str, Any]:
        identity = shards_identity(_files(self.dataset) or [str(self.dataset.num_shards)])
        if (rank := hugging_face_rank(self.dataset)) is not None:
            identity[SHARDS] += f"/{rank}"
        generators = (getattr(s, "generator", None) for s in hugging_face_stages(self.dataset))
        draws = [int(copy.deepcopy(each).integers(2**31)) for each in generators if each]
        return identity | {SHUFFLE_SEED: f"#{draws}"}

    def open(self, visit: Visit, state: Any) -> OpenShard:
        part = self.dataset.shard(visit.shards, visit.shard)
        if self.is_interleaved or self.files_mixed > 1:
            put_off_hugging_face_pause(part)
        # After another shuffle, `take` and `skip` would choose other samples.
        part.set_epoch(0 if self.is_positional else visit.pass_number)
        if state is not None:
            part.load_state_dict(copy.deepcopy(state))
        return OpenShard(iter(part), part.state_dict)


def _files(dataset: Any) -> list[str]:
    """Those that its readers are given, in their order."""

    def texts(value: Any) -> list[str]:
        if isinstance(value, list | tuple):
            return [text for item in value for text in texts(item)]
        if type(value).__name__ == "FilesIterable":  # Early releases of datasets 4 wrap the names.
            return texts(value.args[0])
        return [str(value)] if isinstance(value, str) else []

    arguments = (getattr(stage, "kwargs", {}) for stage in hugging_face_stages(dataset))
    lists = [value for each in arguments for value in each.values() if isinstance(value, list)]
    return list(dict.fromkeys(texts(lists)))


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


class _Skipped(NamedTuple):
    """Stands for a sample that a stage's `handler` has let go."""

    reason: str


class WebDatasetStream(Stream):
    """It has no state, so a resumed reader skips forward in the one shard that it was in."""

    runs_users_code, has_state = True, False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        first, *stages = dataset.pipeline
        self.urls = list(getattr(first, "urls", ()))
        if any(kind.__name__ == "WebDataset" for kind in type(dataset).__mro__):
            # All that it has before its opener are splitters, under any name, and a shard shuffle.
            stages = stages[next((n for n, s in enumerate(stages) if _name(s) in OPENING), 0) :]
        self.stages = [stage for stage in stages if _name(stage) not in SHARING]
        names = [_name(stage) for stage in self.stages]
        if not self.urls:
            raise InputError(f"a WebDataset must start with its shards' URLs, not {_name(first)}")
        if "_batched" in names and "_unbatched" not in names:
            raise InputError("leave .batched() out of the WebDataset: batches are planned for you")
        if dataset.repetitions != 1 or "Resampled" in _name(first):
            warnings.warn(
                "a WebDataset's resampled, repeat() and with_epoch() are set aside: a pass reads "
                "each shard once, and steps_per_epoch sets the length of an epoch",
                stacklevel=2,
            )
        self.is_sliced = islice.__name__ in names  # which must count across the shards
        if self.is_sliced:
            self.more_shards = "list fewer shards in place of slice()"

    def shard_count(self, readers: int) -> int:
        return 1 if self.is_sliced else len(self.urls)

    def shard_name(self, visit: Visit) -> str:
        return f"{self.urls[0]} or a later shard" if self.is_sliced else self.urls[visit.shard]

    def identity(self) -> dict[str, Any]:
        return shards_identity(self.urls)

    def open(self, visit: Visit, state: Any) -> OpenShard:
        urls = self.urls if self.is_sliced else [self.urls[visit.shard]]
        skipped: list[_Skipped] = []
        records: Any = iter([{"url": url} for url in urls])
        for number, stage in enumerate(self._reading_stages()):
            if _name(stage) not in SHUFFLING:
                records = self.dataset.invoke(_counting(stage, skipped), records)
            elif visit.seed is not None and not self.is_sliced:
                records = _reseeded(stage, derive_seed(visit.seed, visit.shard, number))(records)
        return OpenShard(_with_skipped(records, skipped))

    def encode(
        self, records: list[Any], counts: Counter[str]
    ) -> tuple[list[Any], Sequence[int] | None]:
        rows = [row for row, record in enumerate(records) if type(record) is not _Skipped]
        if len(rows) == len(records):
            return records, None
        counts.update(record.reason for record in records if type(record) is _Skipped)
        return [records[row] for row in rows], rows

    def _reading_stages(self) -> Iterator[Any]:
        """Whatever `handler` says, a shard that cannot be read whole is tried again or refused."""
        from webdataset import filters, reraise_exception, tariterators

        for stage in self.stages:
            name = _name(stage)
            if name == "tarfile_samples":  # three stages in one
                options = {k: v for k, v in stage.kw.items() if k != "handler"}
                yield from (tariterators.url_opener, _checked_for_truncation)
                yield partial(tariterators.tar_file_expander, **options)
                yield filters.FilterFunction(tariterators.group_by_keys, handler=_handler(stage))
            elif name in OPENING:
                yield from (_with_handler(stage, reraise_exception), _checked_for_truncation)
            else:
                is_reading = name == "tar_file_expander"
                yield _with_handler(stage, reraise_exception) if is_reading else stage


class _WholeFile:
    """`tarfile` stops at a tar's end mark. If the file ends first, it stops too, silently."""

    def __init__(self, file: Any) -> None:
        self.file, self._is_pipe = file, hasattr(file, "proc") and os.name == "posix"

    def _read_in_time(self, size: int) -> bytes:
        """WebDataset reads a URL through a command such as curl, for which it waits for ever."""
        pipe, data = self.file.stream, b""
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while size < 0 or len(data) < size:
                if not selector.select(files.TIMEOUT_SECONDS):
                    self.file.proc.kill()
                    raise TimeoutError(f"no byte came for {files.TIMEOUT_SECONDS} s")
                if not (part := os.read(pipe.fileno(), 2**20 if size < 0 else size - len(data))):
                    break
                data += part
        return data

    def read(self, size: int = -1) -> bytes:
        if data := self._read_in_time(size) if self._is_pipe else self.file.read(size):
            return data
        self.file.close()  # a pipe raises here if its command has failed
        raise EOFError("the shard is truncated: it ends before the end mark of a tar file")

    def __repr__(self) -> str:
        return "the shard"


def _checked_for_truncation(opened: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for shard in opened:
        yield shard | {"stream": _WholeFile(shard["stream"])}


def _name(stage: Any) -> str:
    function = getattr(stage, "f", stage)
    return getattr(function, "__name__", type(function).__name__)


def _reseeded(stage: Any, seed: int) -> Callable[[Any], Any]:
    """Its own seed is the time of day, or the same in every pass."""
    from webdataset import shuffle

    if not hasattr(stage, "kw"):
        return shuffle(stage.bufsize, stage.initial, seed=seed)
    return shuffle(*stage.args[:2], **stage.kw | {"rng": None, "seed": seed})


def _handler(stage: Any) -> Any:
    from webdataset import reraise_exception

    options = stage.kw if hasattr(stage, "kw") else getattr(stage, "__dict__", {})
    return options.get("handler", reraise_exception)


def _with_handler(stage: Any, handler: Callable[[Exception], bool]) -> Any:
    stage = copy.copy(stage)
    if "handler" in getattr(stage, "kw", ()):
        stage.kw = stage.kw | {"handler": handler}
    elif hasattr(stage, "handler"):
        stage.handler = handler
    return stage


def _counting(stage: Any, skipped: list[_Skipped]) -> Any:
    handler = _handler(stage)

    def count(error: Exception) -> bool:
        if not handler(error):  # the pipeline would end here, as if the shard had
            raise error
        skipped.append(_Skipped(f"sample(s) left out by a handler of {type(error).__name__}"))
        return True

    return _with_handler(stage, count)


def _with_skipped(records: Iterator[Any], skipped: list[_Skipped]) -> Iterator[Any]:
    for record in records:
        while skipped:
            yield skipped.pop()
        yield record
    yield from skipped
