"""Stored tokens -> samples -> the keyword arguments of a transformers causal model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lightning_collate.core.rows import row_layouts
from lightning_collate.core.walk import collate
from lightning_collate.core.wrappers import pad, track_mask
from lightning_collate.datamodules.lm.encoding import COUNTS_AS_STOP, last_answer_start
from lightning_collate.storage.flat import Store, StoredSplit

IGNORED = -100
DOCUMENT_PROMPT_TOKENS = 32
Sample = dict[str, np.ndarray]


class Pieces(StoredSplit):
    """A sample is a record, or a piece of a long one: `input_ids` and unshifted `labels`.

    Where a template rewrites the stop token of an earlier answer, the label is still `stop_id`.
    """

    def __init__(self, store: Store, split: str, stop_id: int | None = None) -> None:
        super().__init__(store, split)
        self.stop_id = stop_id

    @cached_property
    def table(self) -> np.ndarray:
        """For each sample: start, stop, counted tokens, and its record's place in the split."""
        pieces = self.store.ragged("pieces").gather(self.rows)
        return np.column_stack([pieces.values, np.arange(len(self.rows)).repeat(pieces.lengths)])

    @property
    def record_numbers(self) -> np.ndarray:
        return self.table[:, 3]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Sample:
        start, stop, _, record = self.table[index]
        row = self.rows[record]
        ids = self.store.ragged("ids")[row][start:stop].astype(np.int64)
        counted = self.store.ragged("counted")[row][start:stop]
        labels = np.where(counted, ids, IGNORED)
        if self.stop_id is not None:
            labels[counted == COUNTS_AS_STOP] = self.stop_id
        labels[0] = IGNORED  # in a shared row, the sample before it would have to predict it
        return {"input_ids": ids, "labels": labels}


class Prompts(StoredSplit):
    """A sample is the `input_ids` to generate from. One that fills `max_length` keeps its end."""

    def __init__(self, store: Store, split: str, max_length: int) -> None:
        super().__init__(store, split)
        self.stops = store.array("prompt_length")[self.rows]
        self.starts = np.where(self.stops < max_length, 0, self.stops - max_length * 3 // 4)

    def __getitem__(self, index: int) -> Sample:
        ids = self.store.ragged("ids")[self.rows[index]]
        return {"input_ids": ids[self.starts[index] : self.stops[index]].astype(np.int64)}


def in_shared_rows(samples: Sequence[Sample], row_length: int, pad_id: int) -> dict[str, Any]:
    """transformers keeps samples apart by `position_ids`, but only with no mask and no cache.

    Its FlashAttention needs the offsets too, in which a row's padding is a sample of its own.
    """
    [layout] = row_layouts([[len(sample["input_ids"]) for sample in samples]], row_length)
    ids, labels = (np.concatenate([s[key] for s in samples]) for key in ("input_ids", "labels"))
    segments = layout.segments.numpy()
    starts = np.flatnonzero(np.diff(segments, prepend=-2))
    offsets = np.append(starts, segments.size).astype(np.int32)
    return {
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(offsets)),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(np.diff(offsets).max())),
        "input_ids": layout.lay(ids, pad_id),
        "position_ids": layout.positions,
        # A subclass's samples may have `labels = input_ids`, as transformers teaches.
        "labels": layout.lay(labels, IGNORED).masked_fill_(layout.positions == 0, IGNORED),
        "use_cache": False,
    }


def padded(samples: Sequence[Sample], pad_id: int, **rounding: Any) -> dict[str, Any]:
    batch = _ids_and_mask([pad(s["input_ids"], value=pad_id, **rounding) for s in samples])
    labels = collate([pad(s["labels"], value=IGNORED, **rounding) for s in samples])
    return batch | {"labels": labels, "use_cache": False}


def padded_with_positions(samples: Sequence[Sample], pad_id: int) -> dict[str, Any]:
    """For a step that was written for shared rows."""
    batch = padded(samples, pad_id)
    mask = batch["attention_mask"]
    return batch | {"position_ids": (mask.cumsum(1) - 1) * mask}


def left_padded_prompts(samples: Sequence[Sample], pad_id: int) -> dict[str, Any]:
    prompts = (sample["input_ids"][: prompt_length(sample)] for sample in samples)
    return _ids_and_mask([pad(ids, value=pad_id, side="left") for ids in prompts])


def prompt_length(sample: Sample) -> int:
    """Of a sample with labels, the prompt is all before its last answer, or a document's start."""
    if "labels" not in sample:
        return len(sample["input_ids"])
    start = last_answer_start(sample["labels"] != IGNORED)
    return start if start > 1 else min(DOCUMENT_PROMPT_TOKENS, len(sample["labels"]) // 2)


def _ids_and_mask(fields: list[Any]) -> dict[str, torch.Tensor]:
    return {
        "input_ids": collate(fields),
        "attention_mask": collate([track_mask(field) for field in fields]).long(),
    }
