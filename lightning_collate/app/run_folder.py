"""A run owns its `output_dir`: it locks it, and sets aside whatever it would write over."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from lightning_collate import files
from lightning_collate.app.config import Config
from lightning_collate.errors import InputError

log = logging.getLogger(__name__)

LOCK_FILE = ".hydra/run.lock"
EARLIER = "earlier"  # What is set aside lies in `earlier.1`, `earlier.2` and so on.
JOB_RECORD = ".hydra/job.json"  # of a sweep's job
HYDRA_FILES = ("config.yaml", "hydra.yaml", "overrides.yaml")
# The names that have been written here. A model or a DataModule chooses some of them.
OUTPUT_LIST = ".hydra/outputs.json"
DRAFT = ".outputs.draft"
SECONDS_FOR_A_KILLED_RUN = 0.2

# Patterns of outputs. A folder may also hold the user's own files, which are never moved.
SCORES = ("metrics.json", "results.json", "confusion.png", "errors.csv")
TRAINING_RESULTS = (*SCORES, "curves.png", "pretrained", "drawn")
LOGS = ("logs/version_*", "tensorboard/version_*", "wandb", "mlflow.db", "hpc_ckpt_*.ckpt")
OTHER_RESULTS = ("predictions.jsonl", "predictions.csv", "inspect.json", "inspect.png")


def lock_on(folder: Path) -> files.Lock:
    return files.Lock(folder / LOCK_FILE)


def is_in_use(folder: Path) -> bool:
    return files.is_locked(folder / LOCK_FILE)


def set_aside_in(folder: Path, paths: Iterable[Path]) -> files.AnyPath | None:
    """Moves those that exist into one new folder, where they lie as they did in `folder`."""
    earlier = files.set_aside(dict.fromkeys(paths), folder, folder / EARLIER)
    if earlier:
        log.info("Moved earlier outputs to %s", earlier)
    return earlier


class RunFolder:
    """Only the first rank writes. The lock is held until the `with` block ends."""

    def __init__(self, config: Config) -> None:
        self.path = Path(config["output_dir"])
        self._mode, self._job = config["mode"], config["job"]
        self._lock = lock_on(self.path)

    def __enter__(self) -> RunFolder:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def lock(self) -> None:
        """Does nothing if this process, its sweep or its parent holds the lock already."""
        if not self._job["has_lock"]:
            if not self._lock.acquire(SECONDS_FOR_A_KILLED_RUN):
                raise InputError(
                    f"another run is using {self.path}: wait for it, or choose another output_dir"
                )
            self._job["has_lock"] = True

    def start_training(self, checkpoints: list[Path], is_continued: bool) -> files.AnyPath | None:
        """Sets aside these `checkpoints` and, with them, all else that an earlier run has left.

        A run that is continued keeps its logs, and only its last results are set aside. Returns the
        folder that they were moved to.
        """
        earlier = [*checkpoints, *self._matching(TRAINING_RESULTS)]
        if not is_continued:
            earlier += self._matching([*LOGS, *OTHER_RESULTS])
            written = self._written()
            earlier += [path for path in self.path.iterdir() if path.name in written]
            kept = [LOCK_FILE, JOB_RECORD] if self._job["in_sweep"] else [LOCK_FILE]
            earlier += set(self._matching([".hydra/*"])) - {self.path / name for name in kept}
        moved_to = set_aside_in(self.path, earlier)
        if not self._job["in_sweep"]:  # This run may be training on in the folder of a sweep's job.
            files.remove(self.path / JOB_RECORD)
        self._write_hydra_files(self.path / ".hydra")
        return moved_to

    @contextmanager
    def writing(self, replaces: Iterable[str] = ()) -> Iterator[Path]:
        """Gives a folder to write into. Its files are put in place only if all were written.

        Earlier files of their names are set aside together with those that `replaces` matches.
        """
        draft = self.path / DRAFT
        files.remove(draft)
        files.make_folder(draft)
        try:
            yield draft
            self._put_in_place(sorted(draft.iterdir()), self._matching(replaces))
        except InputError as error:  # The user knows a file by its final name.
            raise InputError(str(error).replace(str(draft), str(self.path))) from error
        finally:
            files.remove(draft)

    def _put_in_place(self, drafts: list[Path], earlier: list[Path]) -> None:
        earlier += [self.path / draft.name for draft in drafts]
        if self._mode == "train":
            set_aside_in(self.path, earlier)
        else:
            hydra_folder = self._hydra_folder()
            set_aside_in(self.path, [*earlier, *(hydra_folder / name for name in HYDRA_FILES)])
            self._write_hydra_files(hydra_folder)
        names = {*self._written(), *(draft.name for draft in drafts)}
        files.write_text(self.path / OUTPUT_LIST, json.dumps(sorted(names)))
        for draft in drafts:
            draft.rename(self.path / draft.name)

    def _hydra_folder(self) -> Path:
        """The config of a run of another mode stays where it is."""
        folder = self.path / ".hydra"
        config = folder / HYDRA_FILES[0]
        if config.exists() and yaml.safe_load(config.read_bytes()).get("mode") != self._mode:
            return folder / self._mode
        return folder

    def _write_hydra_files(self, folder: Path) -> None:
        """Hydra would write them before the folder is ours, and with their secrets."""
        for name, text in zip(HYDRA_FILES, self._job["hydra_files"], strict=True):
            files.write_text(folder / name, text)

    def _matching(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def _written(self) -> list[str]:
        file = self.path / OUTPUT_LIST
        return json.loads(file.read_text()) if file.exists() else []
