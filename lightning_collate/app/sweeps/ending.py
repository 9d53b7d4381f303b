"""However a sweep ends, it leaves its results, and says how to go on."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_collate.app.commands import say_command
from lightning_collate.app.messages import say
from lightning_collate.app.sweeps import records
from lightning_collate.app.sweeps.report import report_sweep
from lightning_collate.app.sweeps.signals import is_stop, stoppable
from lightning_collate.app.sweeps.sweep import Sweep


@contextmanager
def ending_sweep() -> Iterator[None]:
    was_stopped = False
    try:
        with stoppable():  # between jobs too, as while the data is checked or a trial is drawn
            yield
        for failed in Sweep.current.held_back if Sweep.current else ():
            _ = failed.return_value  # raises its error
    except BaseException as error:
        was_stopped = is_stop(error)
        raise
    finally:
        if sweep := Sweep.current:
            try:
                report_sweep(sweep)
                _say_how_to_continue(sweep, was_stopped)
            finally:
                sweep.end()


def _say_how_to_continue(sweep: Sweep, was_stopped: bool) -> None:
    statuses = [job.status for job in sweep.jobs.values()]
    if running := statuses.count(records.RUNNING):
        say("", f"{running} job(s) are still running. The sweep waits for them when it continues.")
    is_cut_short = not all(job.has_ended for job in sweep.jobs.values())
    if (was_stopped or is_cut_short) and sweep.config.mode == "train":
        say_command("The sweep has stopped. To continue it:", sweep.command)
