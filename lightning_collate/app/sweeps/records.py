"""The record that each job of a sweep keeps in its own folder."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from lightning_collate.errors import InputError

RECORD_FILE = ".hydra/job.json"
LOCK_FILE = ".hydra/job.lock"
START_FILE = ".sweep.start"  # in the sweep's folder: when a sweep last began there without `resume`
WAITING, RUNNING, STOPPED = "not started", "running", "stopped"
FINISHED, PRUNED, FAILED = "finished", "pruned", "failed"


@dataclass
class Job:
    """Hydra gives `number`, which may be another next time. A job is known by its `config`."""

    number: int
    overrides: list[str]
    name: str = ""  # its folder, within the sweep's
    status: str = WAITING
    reason: str = ""  # why it failed
    sweep: float = 0  # when the command that last ran it was started
    trial: dict[str, Any] | None = None  # in a search: where its trial is, and how to prune
    config: dict[str, Any] | None = None
    code: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    task: str = ""
    monitor: str = ""
    mode: str = "max"
    score: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def is_done(self) -> bool:
        return self.status in (FINISHED, PRUNED)

    @property
    def has_ended(self) -> bool:
        return self.is_done or self.status == FAILED


def read_job(folder: Path) -> Job | None:
    file = folder / RECORD_FILE
    try:
        return Job(**json.loads(file.read_text()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged: delete it, and its job is trained anew") from error


def write_job(folder: Path, job: Job) -> None:
    _write_whole(folder / RECORD_FILE, json.dumps(asdict(job), indent=1))


def update_job(folder: Path, **changes: Any) -> Job:
    job = replace(read_job(folder) or Job(0, []), **changes)
    write_job(folder, job)
    return job


def forget_job(folder: Path) -> None:
    (folder / RECORD_FILE).unlink(missing_ok=True)


def jobs_in(sweep_dir: Path) -> list[Job]:
    """`hydra.sweep.subdir` may put them at any depth."""
    jobs = []
    for parent, folders, _ in os.walk(sweep_dir):
        name = Path(parent).relative_to(sweep_dir).as_posix()
        if job := read_job(Path(parent)):
            jobs.append(replace(job, name=name))
        folders[:] = [] if job and name != "." else sorted(set(folders) - {".submitit"})
    return jobs


def note_start(sweep_dir: Path, started: float) -> None:
    _write_whole(sweep_dir / START_FILE, repr(started))


def last_start(sweep_dir: Path) -> float:
    file = sweep_dir / START_FILE
    try:
        return float(file.read_text())
    except FileNotFoundError:
        return 0
    except ValueError as error:
        raise InputError(f"{file} is damaged: delete it to go on") from error


def job_lock(folder: Path) -> BaseFileLock:
    """Held while a job runs. One on a cluster outlives the command that has submitted it."""
    return FileLock(folder / LOCK_FILE)


def is_locked(folder: Path) -> bool:
    try:
        with job_lock(folder).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _write_whole(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(draft := file.with_name(f"{file.name}.{os.getpid()}"), "w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
