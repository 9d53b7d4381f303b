"""Checks this machine's GPU and writes a report: `python -m benchmarks.gpu_check`.

Without a GPU it runs a smaller version of each check on the CPU, and the report says so.
"""

import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import global_batches, lm_speed, overhead, training_speed
from benchmarks.timing import markdown_table
from lightning_collate.app.main import main as command_line

ROOT = Path(__file__).parents[1]
REPORT = Path("gpu-report.md")
SECONDS_IN_ALL = 450
SECONDS_A_CHECK = 120
PACKAGES = ("lightning-collate", "torch", "torchvision", "lightning", "torchmetrics")
# What makes each task small enough for a CPU without bfloat16 instructions.
SMALL = {
    "rnn": ["model.hidden_size=8"],
    "seq2seq": ["model.hidden_size=16", "model.beam_size=1", "datamodule.batch_size=16"],
    "mixup": ["model.width=4", "datamodule.image_size=16", "datamodule.batch_size=16"],
    "detection": ["model.min_size=48", "datamodule.batch_size=1"],
}
FEW_BATCHES = [f"trainer.limit_{split}_batches=1" for split in ("val", "test")]
FEW_BATCHES += ["trainer.limit_train_batches=4"]

Check = Callable[[], str]  # returns what it found, or raises


class Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    details: str


def checks(device: str) -> dict[str, Check]:
    on_gpu = device == "cuda"
    found: dict[str, Check] = {"tests marked `gpu`": gpu_tests} if on_gpu else {}
    precisions = ["16-mixed"] * on_gpu + ["bf16-mixed"] * (not on_gpu or _has_bfloat16())
    for task in SMALL:
        for precision in precisions:
            found[f"{task} in {precision}"] = partial(trains, device, task, precision)
    found["resuming rnn"] = partial(resumes, device, "rnn")
    if on_gpu:
        found["resuming seq2seq"] = partial(resumes, device, "seq2seq")
        found["resuming mixup"] = partial(resumes, device, "mixup")
        found["cutting global batches"] = global_batches.table
        found["fine-tuning speed"] = partial(lm_speed.table, device)
        found["the cost of an empty step"] = partial(overhead.table, device)
    found["seeding an RNN"] = partial(overhead.reseeding_table, device, 200 if on_gpu else 1)
    return found | {"training speed": partial(speed, device)}


def gpu_tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=SECONDS_A_CHECK - 5)
    return Path("output").read_text("utf-8", "replace").splitlines()[-1]


def trains(device: str, task: str, precision: str) -> str:
    workers = 2 if device == "cuda" else 0  # with workers, batches pass through the pinning thread
    _train(
        device, task, "run", f"trainer.precision={precision}", f"datamodule.num_workers={workers}"
    )
    scores = json.loads(Path("run/metrics.json").read_text())
    if None in scores.values():
        raise AssertionError(f"a score is not finite: {scores}")
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items())


def resumes(device: str, task: str) -> str:
    run = partial(_train, device, task)
    exact = ["trainer.deterministic=true", "model.dropout=0.2"]
    exact += ["model.layers=2"] * (task == "rnn")  # cuDNN draws the dropout between layers itself
    run("whole", *exact)
    run("stopped", *exact, "trainer.max_steps=3")
    run("stopped", *exact, "ckpt_path=last")
    whole, resumed = (
        torch.load(f"{name}/checkpoints/last.ckpt", "cpu")["state_dict"]
        for name in ("whole", "stopped")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    return "the weights equal an unbroken run's, bit for bit"


def speed(device: str) -> str:
    sizes = {} if device == "cuda" else {"steps": 1, "batch_size": 6}
    return markdown_table(training_speed.rows(device, **sizes))


def run_checks(chosen: dict[str, Check], seconds: float = SECONDS_IN_ALL) -> list[Result]:
    """Each in a process of its own: after a CUDA error, a process can use the GPU no more."""
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    deadline, results = time.monotonic() + seconds, []
    for name, check in chosen.items():
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            (folder / "output").touch()
            process = context.Process(target=_run_in, args=(folder, check))
            process.start()
            process.join(max(0, min(SECONDS_A_CHECK, deadline - start)))
            ending = "out of time" if process.is_alive() else f"exit code {process.exitcode}"
            process.kill()
            process.join()
            if passed := (folder / "found").exists():
                details = (folder / "found").read_text("utf-8")
            else:
                lines = (folder / "output").read_text("utf-8", "replace").splitlines()
                details = "\n".join([*lines[-40:], ending])
        results.append(Result(name, passed, time.monotonic() - start, details))
        print(f"{'passed' if passed else 'FAILED'}  {name}", flush=True)
    return results


def report(device: str, results: list[Result]) -> str:
    hardware = "No GPU was found, so these ran on the CPU and say nothing about a GPU."
    if device == "cuda":
        cards = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
        libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        hardware = f"On the first of: {', '.join(cards)}. {libraries}."
    software = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    lines = ["# GPU check", "", hardware, ""]
    lines += [f"{platform.platform()}, Python {platform.python_version()}, {software}.", ""]
    lines += ["| Check | Result | Seconds |", "|---|---|--:|"]
    lines += [
        f"| {r.name} | {'passed' if r.passed else 'FAILED'} | {r.seconds:.0f} |" for r in results
    ]
    for result in results:
        if result.details:
            details = result.details if result.passed else textwrap.indent(result.details, "    ")
            lines += ["", f"## {result.name}", "", details]
    return "\n".join(lines) + "\n"


def main() -> None:
    multiprocessing.set_forkserver_preload(["lightning_collate.app.launching", "torchvision"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = run_checks(checks(device))
    REPORT.write_text(report(device, results), "utf-8")
    print(f"Wrote {REPORT}, for the {'GPU' if device == 'cuda' else 'CPU: no GPU was found'}.")
    sys.exit(not all(result.passed for result in results))


def _train(device: str, task: str, folder: str, *overrides: str) -> None:
    small = [*SMALL[task], *FEW_BATCHES] if device == "cpu" else []
    sys.argv[1:] = [f"datamodule={task}", f"trainer.accelerator={device}", f"output_dir={folder}"]
    sys.argv += ["trainer.max_epochs=2", "logger=none", *small, *overrides]
    command_line()


def _run_in(folder: Path, check: Check) -> None:
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if sys.platform == "linux":  # workers start as they do from a shell
        multiprocessing.set_start_method("fork", force=True)
    (folder / "found").write_text(check(), "utf-8")


def _has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


if __name__ == "__main__":
    main()
