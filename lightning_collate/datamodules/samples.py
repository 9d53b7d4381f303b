"""Small generated data sets, so that every task runs with no download."""

from pathlib import Path

from lightning_collate.datamodules.images.samples import write_scenes, write_shapes
from lightning_collate.datamodules.rnn.sample import write_requests
from lightning_collate.datamodules.seq2seq.sample import write_translations
from lightning_collate.errors import InputError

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
