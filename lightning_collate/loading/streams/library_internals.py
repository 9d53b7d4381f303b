"""All use of the private API of datasets and litData. tests/streams/test_libraries.py pins it."""

import atexit
import time
from collections.abc import Iterator
from typing import Any


def hugging_face_stages(dataset: Any) -> list[Any]:
    """What a streaming dataset is made of, from its last step down to the readers of its files."""

    def below(stage: Any) -> Iterator[Any]:
        yield stage
        inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
        for each in getattr(stage, "ex_iterables", inner):
            yield from below(each)

    return list(below(dataset._ex_iterable))


def hugging_face_rank(dataset: Any) -> int | None:
    """The rank that `split_dataset_by_node` was given."""
    return dataset._distributed and dataset._distributed.rank


def put_off_hugging_face_pause(dataset: Any) -> None:
    """Shuffled Parquet sleeps for 5 s whenever a reading ends, in case the process is exiting.

    Arrow's threads need that time. We make a reading of every shard, so sleep once, at the exit.
    """
    for stage in hugging_face_stages(dataset):
        if getattr(stage, "_sleep_on_threads_shutdown", False):
            stage._sleep_on_threads_shutdown = False
            atexit.unregister(_pause)
            atexit.register(_pause)


def _pause() -> None:
    from datasets import config

    time.sleep(config.SLEEP_TIME_ON_THREADS_SHUTDOWN)


def stop_lit_data(dataset: Any) -> None:
    """Ends the thread that downloads ahead."""
    if hasattr(dataset, "_close_reader"):
        dataset._close_reader()
