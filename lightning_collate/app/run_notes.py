"""The note beside a run's checkpoints: whose they are, and how the run ended."""

import json
import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_collate.app.building import Config
from lightning_collate.app.code_digests import code_digests, warn_of_changed_code
from lightning_collate.app.data_digests import data_digests, require_same_data
from lightning_collate.app.identity import changes_between
from lightning_collate.app.sweeps.records import forget_job, update_job
from lightning_collate.errors import InputError
from lightning_collate.training.checkpoint_files import Location, on_first_rank, write_whole

log = logging.getLogger(__name__)

Note = dict[str, Any]  # `config`, `code` and `data`; once the run has ended, its `result` too
NOTE_FILE = "run.json"
# A single run may go on for longer, or on other devices. In a sweep, that is another job.
FREE_FOR_A_SINGLE_RUN = (
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.max_time",
    "callbacks.early_stopping.patience",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.strategy",
)


def note_to_resume(config: Config, folder: Location) -> Note | None:
    """With `resume`, the note of the run that wrote `last.ckpt`, if this run may continue it."""
    if not config["resume"]:
        return None
    # The note is read first: the first rank may be setting an earlier run aside right now.
    note, has_last = _read(folder / NOTE_FILE), (folder / "last.ckpt").exists()
    if not has_last:
        return None
    if note is None:  # from an earlier release; the checkpoint's own checks must do
        return None if config["job"]["in_sweep"] else {"config": None, "data": None}
    changes = changes_between(note["config"], config["job"]["identity"])
    if changes and config["job"]["in_sweep"]:
        return None
    if refused := [text for key, text in changes.items() if not _is_free(key)]:
        raise InputError(
            f"cannot resume: {folder} holds another run, whose {'; '.join(refused[:3])}. "
            "Restore that, or choose another output_dir"
        )
    for text in changes.values():
        log.warning("Warning: %s", text)
    warn_of_changed_code(note.get("code"), config["job"]["identity"])
    return note | {"result": None} if changes else note


class WriteNote(Callback):
    """Writes the note before any checkpoint, and refuses to go on with other data."""

    def __init__(self, config: Config, folder: Location, earlier: Note | None) -> None:
        self._config, self._file, self._earlier = config, folder / NOTE_FILE, earlier
        self._note: Note = {"config": config["job"]["identity"]}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            on_first_rank(trainer, lambda: self._start(trainer.datamodule))  # type: ignore[attr-defined]

    def finish(self, **result: Any) -> None:
        self._write(self._note | {"result": result})
        tell_sweep(self._config, **result)

    def _start(self, datamodule: Any) -> None:
        self._note["code"] = code_digests(self._note["config"])
        self._note["data"] = data_digests(datamodule, self._config["datamodule"])
        if self._earlier:
            require_same_data(self._earlier["data"], self._note["data"], "this run")
        self._write(self._note)
        tell_sweep(self._config, data=self._note["data"], code=self._note["code"])
        if not self._config["job"]["in_sweep"]:  # it may be training on in a sweep's folder
            forget_job(Path(self._config["output_dir"]))

    def _write(self, note: Note) -> None:
        write_whole(self._file, lambda file: file.write(json.dumps(note, indent=1).encode()))


def tell_sweep(config: Config, **facts: Any) -> None:
    if config["job"]["in_sweep"]:
        update_job(Path(config["output_dir"]), **facts)


def _is_free(key: str) -> bool:
    return any(f"{key}.".startswith(f"{free}.") for free in FREE_FOR_A_SINGLE_RUN)


def _read(file: Location) -> Note | None:
    try:
        return json.loads(file.read_text())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise InputError(f"{file} is damaged: delete it to go on") from error
