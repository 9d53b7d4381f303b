"""What the user is told of a task's stream before the first step."""

import logging

from lightning.pytorch.utilities import rank_zero_only

from lightning_collate.readers.files.remote import ListedFile
from lightning_collate.readers.tables.cursors import is_packed

log = logging.getLogger(__name__)

LARGE_SPLIT_BYTES = 256 * 2**20
LARGE_PACKED_BYTES = 32 * 2**20  # a smaller shard is unpacked in about a second


@rank_zero_only
def say_what_a_stream_lacks(head_rows: int, is_whole: bool) -> None:
    if is_whole:
        log.warning(
            f"Data: streaming. All {head_rows:,} training rows fit in the head (head_rows), so the "
            "data checks see them all. On more rows, the checks cannot run past the head"
        )
        return
    log.warning(
        f"Data: streaming. Only a head of {head_rows:,} training rows (head_rows) is read before "
        "the first step. The columns, a tokenizer that is trained, the classes and the splits that "
        "are held out come from it. These checks cannot run on the rest: repeated rows, shards "
        "that are copies or folds, inputs shared with evaluation data, the share of dropped rows, "
        "and labels that look wrong. Dropped rows and shared inputs are counted as they come; a "
        "bad row or a new class stops the run when it is reached"
    )


@rank_zero_only
def warn_if_large(files: list[ListedFile], split: str) -> None:
    if split != "train" and sum(file.size for file in files) > LARGE_SPLIT_BYTES:
        log.warning(
            f"Data: each rank holds the {split} split in memory, and it is large: "
            f"datamodule.{split}_path= can name fewer shards"
        )
    large = [file for file in files if is_packed(file) and file.size > LARGE_PACKED_BYTES]
    if split == "train" and large:
        log.warning(
            "Data: a compressed shard cannot be entered midway, so resuming unpacks it up to the "
            f"place that it had reached. {len(large)} of them are large, such as {large[0].url}"
        )
