"""A sweep's jobs: the record that each keeps in its folder, and running one so that it is kept."""

import gc
import json
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_collate import files
from lightning_collate.app.config import dotted_keys
from lightning_collate.app.file_formats import write_json
from lightning_collate.app.identity import Identity, identity_of, keep_defaults
from lightning_collate.app.messages import one_line, reason_for, say, traceback_of
from lightning_collate.app.overrides import hydra_spelling
from lightning_collate.app.run_folder import EARLIER, JOB_RECORD, LOCK_FILE
from lightning_collate.app.secrets import hidden_in_config, hidden_in_logs
from lightning_collate.app.signals import is_stop, stoppable
from lightning_collate.errors import InputError
from lightning_collate.migrations import RECORD_FORMAT, migrate_job_record

TRACEBACK_FILE = "error.txt"
STUDY_FILE, SEARCH_ID_FILE = "study.db", ".search.json"
WAITING, RUNNING, STOPPED = "not started", "running", "stopped"
FINISHED, PRUNED, FAILED = "finished", "pruned", "failed"


@dataclass
class Job:
    """Hydra gives `number`, which may be another next time. A job is known by its `identity`."""

    number: int
    overrides: list[str]
    name: str = ""  # its folder, within the sweep's
    status: str = WAITING
    reason: str = ""  # why it failed
    sweep: float = 0  # when the command that last ran it was started
    trial: dict[str, Any] | None = None  # in a search: where its trial is, and how to prune
    identity: Identity | None = None  # It has the data's digests once the job has begun to train.
    task: str = ""
    monitor: str = ""
    mode: str = ""
    score: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def is_done(self) -> bool:
        return self.status in (FINISHED, PRUNED)

    @property
    def has_ended(self) -> bool:
        return self.is_done or self.status == FAILED


def read_job(folder: Path) -> Job | None:
    file = folder / JOB_RECORD
    try:
        record = migrate_job_record(json.loads(file.read_text()))
        del record["format_version"]
        record["identity"] = record["identity"] and Identity(**record["identity"])
        return Job(**record)
    except FileNotFoundError:
        return None
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: delete it, and its job is trained anew") from error


def write_job(folder: Path, job: Job) -> None:
    record = asdict(replace(job, overrides=hidden_in_config(job.overrides)))
    write_json(folder / JOB_RECORD, {"format_version": RECORD_FORMAT} | record)


def update_job(folder: Path, **changes: Any) -> Job:
    job = replace(read_job(folder) or Job(0, []), **changes)
    write_job(folder, job)
    return job


def jobs_in(sweep_dir: Path) -> list[Job]:
    """`hydra.sweep.subdir` may put them at any depth."""
    jobs = []
    for parent, folders, _ in os.walk(sweep_dir):
        name = Path(parent).relative_to(sweep_dir).as_posix()
        if job := read_job(Path(parent)):
            jobs.append(replace(job, name=name))
        own = [each for each in folders if not each.startswith((".submitit", f"{EARLIER}."))]
        folders[:] = [] if job and name != "." else sorted(own)
    return jobs


def contradiction(monitor: str, mode: str) -> str:
    better, other = ("lower", "max") if mode == "min" else ("higher", "min")
    return (
        f"a {better} {monitor} is better: leave hydra.sweeper.direction out, or set "
        f"hydra.sweeper.direction={mode}imize. If it is not, set checkpoint.mode={other}"
    )


@dataclass
class RecordedTask:
    """What the launcher calls, and sends to other processes, in place of the app's function."""

    function: Callable[..., float | None]
    started: float
    jobs: dict[int, Job] = field(default_factory=dict)  # by the number that the launcher gives
    defaults: dict[str, Any] = field(default_factory=dict)  # those that the sweep began with

    def __call__(self, composed: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        job, folder = self.jobs[hydra.job.num], Path(hydra.runtime.output_dir)
        with read_write(hydra.job):  # type: ignore[arg-type]
            hydra.job.num = job.number  # the launcher does not count the jobs that are skipped
        keep_defaults(composed, self.defaults)
        keys = dotted_keys(OmegaConf.to_container(composed))

        def say_waiting() -> None:
            say(f"Waiting for the job that is still running in {folder}")

        with (
            hydra_spelling(keys),
            hidden_in_logs(),
            stoppable(),
            files.locked(folder / LOCK_FILE, say_waiting, 1),
        ):
            earlier = read_job(folder)
            if earlier and earlier.sweep > self.started:
                raise InputError(f"a later sweep has taken over {folder}")
            # It was requeued, or its process died.
            is_again = earlier and (earlier.sweep, earlier.number) == (self.started, job.number)
            if earlier and (composed.resume or is_again):
                # Until a job has read its data, any checkpoints in its folder are an older job's.
                has_begun = bool(earlier.identity and earlier.identity.data)
                is_continued = has_begun or composed.ckpt_path == "last"
                composed.resume = is_continued and composed.mode == "train"
                job = replace(job, identity=earlier.identity) if has_begun else job
            write_job(folder, replace(job, status=RUNNING, sweep=self.started))
            (folder / TRACEBACK_FILE).unlink(missing_ok=True)
            try:
                return self._run(composed, job, folder)
            except BaseException as error:
                if is_stop(error):
                    update_job(folder, status=STOPPED)
                    raise
                failure = _record_failure(folder, error)
        # Not the error itself: Hydra would keep it, and with it the job's tensors.
        _free_memory()
        raise failure

    def _run(self, composed: DictConfig, job: Job, folder: Path) -> float | None:
        update_job(folder, identity=job.identity or identity_of(composed))
        score = self.function(composed, job)
        ended = update_job(folder)
        if score is None and job.trial:
            raise InputError(
                f"validation gave no {ended.monitor or 'score'}: set checkpoint.monitor= to a "
                "score that it logs"
            )
        if score is not None and not math.isfinite(score):
            raise InputError(f"{ended.monitor} is {score}")
        if not ended.is_done:  # a mode that does not train
            update_job(folder, status=FINISHED)
        return score


def _record_failure(folder: Path, error: BaseException) -> InputError:
    text, reason = traceback_of(error), reason_for(error)
    files.write_text(folder / TRACEBACK_FILE, text.encode(errors="backslashreplace").decode())
    update_job(folder, status=FAILED, reason=reason, score=None, metrics={})
    print(f"Error: {reason}" if one_line(error) else text, file=sys.stderr, flush=True)
    failure = InputError(reason)
    failure.add_note(text)  # for HYDRA_FULL_ERROR=1
    return failure


def _free_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):  # the failure may have left the device unusable
            torch.cuda.empty_cache()
