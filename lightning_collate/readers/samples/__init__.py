"""Small generated data sets, so that every task runs with no download."""

from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers.samples.requests import write_requests
from lightning_collate.readers.samples.shapes import write_scenes, write_shapes
from lightning_collate.readers.samples.translations import write_translations

SAMPLE_VERSION = 1  # raise it when a generator changes, so that copies on disk are written anew
WRITERS = {
    "rnn": write_requests,
    "seq2seq": write_translations,
    "mixup": write_shapes,
    "detection": write_scenes,
}


def write_sample(task: str, folder: Path) -> Path:
    """Write the task's sample, the same every time, and return the path to open."""
    if task not in WRITERS:
        raise InputError(f"there is no sample for {task!r}; the tasks are {', '.join(WRITERS)}")
    folder.mkdir(parents=True, exist_ok=True)
    return WRITERS[task](folder)
