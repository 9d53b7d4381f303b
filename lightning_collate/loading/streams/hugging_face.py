"""Reads a streaming dataset of Hugging Face's `datasets`."""

import copy
import math
import warnings
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.loading.streams.library_internals import (
    hugging_face_rank,
    hugging_face_stages,
    put_off_hugging_face_pause,
)
from lightning_collate.loading.streams.stream import (
    SHARDS,
    SHUFFLE_SEED,
    OpenShard,
    Stream,
    Visit,
    shards_identity,
)

NAMES_SHOWN = 10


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
        return [str(value)] if isinstance(value, str) else []

    arguments = (getattr(stage, "kwargs", {}) for stage in hugging_face_stages(dataset))
    lists = [value for each in arguments for value in each.values() if isinstance(value, list)]
    return list(dict.fromkeys(texts(lists)))
