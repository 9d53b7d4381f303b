"""Real processes, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

ROOT = Path(__file__).parents[1]
TIMEOUT = 240

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.warm"])


class Outcome(NamedTuple):
    codes: list
    output: str
    results: list

    def succeeded(self):
        assert set(self.codes) == {0}, self.output
        return self


def on_ranks(ranks, function, *arguments):
    """Run `function` as torchrun would: one process a rank, told its rank by the environment."""
    environment = dict(os.environ, OMP_NUM_THREADS="1")
    if ranks > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    with tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), []
        for rank in range(ranks):
            own = {"LOCAL_RANK": str(rank), "RANK": str(rank), "WORLD_SIZE": str(ranks)}
            job = (folder, rank, environment | (own if ranks > 1 else {}), function, arguments)
            processes.append(context.Process(target=_child, args=job))
            processes[-1].start()
        deadline = time.monotonic() + TIMEOUT
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        results = [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("result*"))]
        return Outcome([p.exitcode for p in processes], (folder / "output").read_text(), results)


def cli(*arguments, ranks=1):
    """`python train.py ...`"""
    devices = ["trainer=ddp", f"trainer.devices={ranks}"] if ranks > 1 else []
    return on_ranks(ranks, _main, "trainer.accelerator=cpu", *devices, *map(str, arguments))


def _main(*arguments):
    from lightning_collate.app.main import main

    sys.argv = ["train.py", *sorted(arguments, key=lambda argument: argument[0] != "-")]
    main()


def _child(folder, rank, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)  # as in a process started from a shell
    torch.set_num_threads(1)
    (folder / f"result{rank}").write_bytes(pickle.dumps(function(*arguments)))
