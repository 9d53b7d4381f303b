"""Starts a job's ranks, each on the job's own resolved config.

Lightning's launcher runs the command line again, so in a sweep each rank would run every job.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.fabric.utilities.data import suggested_max_num_workers

from lightning_collate.app.building import LAUNCHED, Config, local_rank_count
from lightning_collate.app.modes import run, warm_cache
from lightning_collate.app.quiet import quiet_frameworks
from lightning_collate.errors import InputError
from lightning_collate.training.checkpoint import PREEMPTED


def launch(config: Config) -> float | None:
    already_ranked = "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_NTASKS", 1)) > 1
    if already_ranked or config["mode"] == "inspect":
        return run(config)
    with quiet_frameworks():
        ranks = local_rank_count(config)
    # A single DDP rank also gets a process: its process group must not reach a sweep's next job.
    if ranks == 1 and config["trainer"].get("strategy", "auto") == "auto":
        return run(config)
    warm_cache(config)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        code = _supervise(_start_ranks(ranks, folder))
        for error in sorted(folder.glob("error.*")):
            raise InputError(json.loads(error.read_text()))
        if code in (PREEMPTED, -signal.SIGTERM):
            raise SystemExit(PREEMPTED)
        if code:
            raise InputError(f"a rank ended with exit code {code}")
        return json.loads((folder / "score.0").read_text())


def _start_ranks(ranks: int, folder: Path) -> list[subprocess.Popen[bytes]]:
    defaults = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_network_port()),
        "OMP_NUM_THREADS": str(suggested_max_num_workers(ranks)),
    }
    shared = defaults | os.environ | {LAUNCHED: "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__, str(folder)]
    return [
        subprocess.Popen(command, env=shared | {"LOCAL_RANK": str(rank)}, stdin=subprocess.PIPE)
        for rank in range(ranks)
    ]


def _supervise(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Waits for the ranks and passes SIGTERM on. If one fails, kills the rest, which would hang."""

    def pass_on(*_: Any) -> None:
        for rank in ranks:
            rank.terminate()

    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, pass_on) if in_main_thread else None
    try:
        while True:
            codes = [rank.poll() for rank in ranks]
            failures = [code for code in codes if code not in (None, 0, PREEMPTED)]
            if failures or None not in codes:
                return failures[0] if failures else max(code or 0 for code in codes)
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
        if earlier is not None:
            signal.signal(signal.SIGTERM, earlier)


def _exit_with_the_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, even after SIGKILL
    os._exit(1)


def _run_rank(folder: Path) -> None:
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    rank = os.environ["LOCAL_RANK"]
    try:
        score = run(json.loads((folder / "config.json").read_text()))
    except InputError as error:
        (folder / f"error.{rank}").write_text(json.dumps(str(error)))
        sys.exit(1)
    (folder / f"score.{rank}").write_text(json.dumps(score))


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
