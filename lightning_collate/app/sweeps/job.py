"""Runs one job of a sweep, in the process that the launcher has chosen, and records its end."""

import gc
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import Timeout
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_collate.app.identity import identity_of
from lightning_collate.app.messages import dotted_keys, one_line, reason_for, say
from lightning_collate.app.overrides import hydra_spelling
from lightning_collate.app.sweeps import records
from lightning_collate.app.sweeps.records import Job, read_job, update_job, write_job
from lightning_collate.app.sweeps.signals import is_stop, stoppable
from lightning_collate.errors import InputError

TRACEBACK_FILE = "error.txt"


@dataclass
class RecordedTask:
    """What the launcher calls, and sends to other processes, in place of the app's function."""

    function: Callable[..., float | None]
    started: float
    jobs: dict[int, Job] = field(default_factory=dict)  # by the number that the launcher gives

    def __call__(self, composed: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        job, folder = self.jobs[hydra.job.num], Path(hydra.runtime.output_dir)
        with read_write(hydra.job):  # type: ignore[arg-type]
            hydra.job.num = job.number  # the launcher does not count the jobs that are skipped
        keys = dotted_keys(OmegaConf.to_container(composed))
        with hydra_spelling(keys), stoppable(), _locked(folder):
            earlier = read_job(folder)
            if earlier and earlier.sweep > self.started:
                raise InputError(f"a later sweep has taken over {folder}")
            # It was requeued, or its process died.
            is_again = earlier and (earlier.sweep, earlier.number) == (self.started, job.number)
            if earlier and (composed.resume or is_again):
                # Until a job has read its data, any checkpoints in its folder are an older job's.
                has_begun = earlier.data is not None or composed.ckpt_path == "last"
                composed.resume = has_begun and composed.mode == "train"
                job = replace(job, code=earlier.code, data=earlier.data)
            write_job(folder, replace(job, status=records.RUNNING, sweep=self.started))
            (folder / TRACEBACK_FILE).unlink(missing_ok=True)
            try:
                return self._run(composed, job, folder)
            except BaseException as error:
                if is_stop(error):
                    update_job(folder, status=records.STOPPED)
                    raise
                failure = _record_failure(folder, error)
        # Not the error itself: Hydra would keep it, and with it the job's tensors.
        _free_memory()
        raise failure

    def _run(self, composed: DictConfig, job: Job, folder: Path) -> float | None:
        update_job(folder, config=identity_of(composed))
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
            update_job(folder, status=records.FINISHED)
        return score


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = records.job_lock(folder)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        say(f"Waiting for the job that is still running in {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _record_failure(folder: Path, error: BaseException) -> InputError:
    text, reason = "".join(traceback.format_exception(error)), reason_for(error)
    (folder / TRACEBACK_FILE).write_text(text, "utf-8", "backslashreplace")
    update_job(folder, status=records.FAILED, reason=reason, score=None, metrics={})
    print(f"Error: {reason}" if one_line(error) else text, file=sys.stderr, flush=True)
    failure = InputError(reason)
    failure.add_note(text)  # for HYDRA_FULL_ERROR=1
    return failure


def _free_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):  # the failure may have left the device unusable
            torch.cuda.empty_cache()
