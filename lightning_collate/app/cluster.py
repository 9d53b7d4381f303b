"""What a cluster's launcher and scheduler tell a job through its environment."""

import os
import signal
import subprocess
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import environments as lightnings

from lightning_collate.errors import InputError
from lightning_collate.files import AnyPath, write_text

LAUNCHED = "LIGHTNING_COLLATE_LAUNCHED"  # in the ranks that we start: the parent's process id
JOB_FILE = "job"
# In the order in which the Trainer tries them.
LAUNCHERS = (
    lightnings.TorchElasticEnvironment,
    lightnings.SLURMEnvironment,
    lightnings.LSFEnvironment,
    lightnings.MPIEnvironment,
)


def outer_launcher() -> lightnings.ClusterEnvironment | None:
    """torchrun, srun, jsrun or mpirun, if it has started this process as one of several."""
    if LAUNCHED in os.environ:
        return None
    try:
        found = next((kind() for kind in LAUNCHERS if kind.detect()), None)
    except (RuntimeError, ValueError) as error:
        raise InputError(str(error)) from error
    mpi_ranks = os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1
    if found is None and int(mpi_ranks) > 1 and "SLURM_JOB_ID" not in os.environ:
        raise InputError("under mpirun, Lightning finds the ranks through mpi4py: install it")
    return found if found is not None and found.world_size() > 1 else None


def is_first_rank() -> bool:
    launcher = outer_launcher()
    if launcher:
        return launcher.global_rank() == 0
    return all(os.environ.get(name, "0") == "0" for name in ("NODE_RANK", "LOCAL_RANK"))


def require_one_job(world_size: int) -> None:
    """Processes that the Trainer does not join would each train alone, into the same folder."""
    launcher = outer_launcher()
    # Not on the first rank: an sbatch script without srun has the same variables, and one process.
    if launcher and launcher.global_rank() > 0 and world_size == 1:
        raise InputError(
            f"{launcher.world_size()} processes were started, but the Trainer uses one: set "
            "trainer=ddp, trainer.devices to the processes a node, and trainer.num_nodes"
        )


def slurm_requeuer() -> dict[int, Any]:
    """What Lightning does on SIGUSR1, for a task that has started ranks of its own."""

    def requeue(*_: Any) -> None:
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)

    return {signal.SIGUSR1: requeue} if lightnings.SLURMEnvironment.detect() else {}


def record_scheduler_job(checkpoints: AnyPath) -> None:
    """Records which job writes these checkpoints, so that it finds them once it is requeued."""
    if job := _scheduler_job():
        write_text(checkpoints / JOB_FILE, job)


def was_requeued(checkpoints: AnyPath, output_dir: Path) -> bool:
    """Whether an earlier attempt of this scheduler job wrote the folder's checkpoints."""
    if lightnings.SLURMEnvironment.detect() and any(output_dir.glob("hpc_ckpt_*")):
        return True
    may_repeat = int(os.environ.get("SLURM_RESTART_COUNT", 0)) or "SUBMITIT_EXECUTOR" in os.environ
    file = checkpoints / JOB_FILE
    return bool(may_repeat) and file.exists() and _scheduler_job() in file.read_text().split()


def _scheduler_job() -> str | None:
    return os.environ.get("SUBMITIT_LOCAL_JOB_ID") or os.environ.get("SLURM_JOB_ID")
