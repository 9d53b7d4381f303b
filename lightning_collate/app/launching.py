"""Starts a job's ranks, each on the job's own resolved config.

Lightning's launcher runs the command line again, so in a sweep each rank would run every job.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.fabric.utilities.data import suggested_max_num_workers

from lightning_collate.app.building import local_rank_count
from lightning_collate.app.cluster import LAUNCHED, is_first_rank, outer_launcher, slurm_requeuer
from lightning_collate.app.config import Config, dotted_keys
from lightning_collate.app.messages import one_line, quiet_frameworks, reason_for, traceback_of
from lightning_collate.app.modes import run, warm_cache
from lightning_collate.app.overrides import hydra_spelling
from lightning_collate.app.run_folder import RunFolder
from lightning_collate.app.secrets import hidden_in_logs
from lightning_collate.app.signals import stoppable
from lightning_collate.errors import InputError
from lightning_collate.files import write_text
from lightning_collate.loading.workers import exit_with_parent
from lightning_collate.training.stopping import PREEMPTED, StopSignals

# Ctrl-C and a scheduler's signals reach every process. The parent acts on them, so a rank ignores
# them from its first line on.
RANK_PROGRAM = """
import pathlib, signal, sys
for name in {"SIGINT", "SIGUSR1", "SIGUSR2"} & set(vars(signal)):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
from lightning_collate.app.launching import run_rank
run_rank(pathlib.Path(sys.argv[1]))
"""


def launch(config: Config) -> float | None:
    with RunFolder(config) as folder:
        if is_first_rank():
            folder.lock()
        return _launch(config)


def _launch(config: Config) -> float | None:
    with quiet_frameworks():
        is_ranked = "LOCAL_RANK" in os.environ or outer_launcher() is not None
        ranks = 0 if is_ranked or config["mode"] == "inspect" else local_rank_count(config)
    # A single DDP rank also gets a process: its process group must not reach a sweep's next job.
    if ranks == 0 or ranks == 1 and config["trainer"].get("strategy", "auto") == "auto":
        return run(config)
    warm_cache(config)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        with quiet_frameworks():
            signals = StopSignals(slurm_requeuer())
        code = _supervise(ranks, folder, signals)
        # The first is the cause: the other ranks then lose their connection.
        for error in sorted(folder.glob("error.*"), key=lambda file: file.stat().st_mtime_ns):
            raise InputError(json.loads(error.read_text()))
        if code in (PREEMPTED, -signal.SIGTERM):
            raise SystemExit(PREEMPTED)
        if code == -9:
            raise InputError("a rank was killed, as for lack of memory")
        if code:
            raise InputError(f"a rank ended with exit code {code}")
        return json.loads((folder / "score.0").read_text())


def _start_ranks(count: int, folder: Path) -> list[subprocess.Popen[bytes]]:
    defaults = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_network_port()),
        "OMP_NUM_THREADS": str(suggested_max_num_workers(count)),
    }
    ours = {LAUNCHED: str(os.getpid()), "PYTHONPATH": os.pathsep.join(sys.path)}
    shared = defaults | os.environ | ours
    command = [sys.executable, "-c", RANK_PROGRAM, str(folder)]
    return [
        subprocess.Popen(command, env=shared | {"LOCAL_RANK": str(rank)}, stdin=subprocess.DEVNULL)
        for rank in range(count)
    ]


def _supervise(count: int, folder: Path, signals: StopSignals) -> int:
    """Waits for the ranks, and has them save on a signal. If one fails, the rest would hang."""
    ranks: list[subprocess.Popen[bytes]] = []
    signals.listen()
    try:
        ranks, is_stopping = _start_ranks(count, folder), False
        while True:
            codes = [rank.poll() for rank in ranks]
            failures = [code for code in codes if code not in (None, 0, PREEMPTED)]
            if failures or None not in codes:
                break
            if signals.received and not is_stopping:
                is_stopping = True
                for rank in ranks:
                    rank.terminate()
            time.sleep(0.05)
        code = failures[0] if failures else max(code or 0 for code in codes)
        if signals.received and code in (PREEMPTED, -signal.SIGTERM):
            signals.stop()
        return code
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        signals.restore()


def run_rank(folder: Path) -> None:
    # On Windows the parent may be a virtual environment's launcher, and its id never changes.
    parent = int(os.environ[LAUNCHED])
    exit_with_parent(lambda: os.name == "nt" or os.getppid() == parent)
    rank = os.environ["LOCAL_RANK"]
    config = json.loads((folder / "config.json").read_text())
    with hydra_spelling(dotted_keys(config)), hidden_in_logs(), stoppable():
        try:
            score = run(config)
        except Exception as error:
            if one_line(error) is None:
                print(traceback_of(error), end="", file=sys.stderr)
            write_text(folder / f"error.{rank}", json.dumps(reason_for(error)))
            sys.exit(1)
    (folder / f"score.{rank}").write_text(json.dumps(score))
