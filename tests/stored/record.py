"""Records what a release stores and does, in a new folder beside this file.

    PYTHONPATH=<a checkout of the release> python tests/stored/record.py <its commit> [case ...]

Record a release once, and never again with later code. For the names, see `tests/test_released.py`.
"""

import io
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from multiprocessing import get_context
from pathlib import Path

import cases
import torch
from lightning import seed_everything
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import lightning_collate as lc

RELEASE = Path(lc.__file__).parents[1]
# How many batches are left when a run is stopped. Each stop lies inside an epoch.
LEFT = {"detection": 3, "stream": 14, "grid": 13, "search": 13}
USUALLY_LEFT = 11


def started(function, *arguments, **environment):
    """Calls `function` in a child process. Gives a function that waits for its result."""
    reader, writer = get_context("fork").Pipe(duplex=False)

    def child():
        os.environ.update(environment)
        writer.send(function(*arguments))

    process = get_context("fork").Process(target=child)
    process.start()
    writer.close()

    def result():
        try:
            return reader.recv()
        except EOFError:
            return None
        finally:
            process.join()
            assert process.exitcode in (0, 143), process.exitcode

    return result


def call(function, *arguments):
    return started(function, *arguments)()


def fresh_folder():
    folder = Path(tempfile.mkdtemp(dir=Path(os.environ["LIGHTNING_COLLATE_CACHE"]).parent))
    cases.lay_out(folder)
    os.chdir(folder)
    return folder


def silence_most_units(model):
    """A unit whose weights are zero stays so, and a checkpoint of mostly zeros compresses well."""
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            kept = 24 if "box_head" in name or "box_predictor" in name else 12
            if "cls_" not in name and "bbox_pred" not in name:
                tensor[kept:] = 0
            if tensor.ndim > 1:
                tensor[:, 12 * 4 * 4 if "fc6" in name else kept :] = 0


def train(name, folder, stop_at=None):
    if name in cases.PROGRAMS:
        return cases.fit(name, stop_at=stop_at)
    if name == "detection":
        lc.Detector.on_fit_start = silence_most_units
    return cases.command_line(folder, [*cases.COMMANDS[name].split(), "output_dir=out"], stop_at)


def pack(folder, archive):
    """Stores `out`, with no path of the machine in it."""
    copy = shutil.copytree(folder / "out", folder / "copy/out")
    cases.replace_path(copy, str(folder), cases.FOLDER)
    cases.replace_path(copy, str(RELEASE), "<the release>")
    with tarfile.open(archive, "w:xz") as stored:
        for file in sorted(file for file in copy.rglob("*") if file.is_file()):
            content = file.read_bytes()
            for path in (folder.parent, RELEASE, cases.HERE, Path(sys.prefix)):
                assert bytes(path) not in content, (file, path)
            entry = tarfile.TarInfo(file.relative_to(copy.parent).as_posix())
            entry.size = len(content)
            stored.addfile(entry, io.BytesIO(content))


def record_run(name, archive):
    """Trains once without a break, and once up to a SIGTERM."""
    batches, left = call(train, name, fresh_folder()), LEFT.get(name, USUALLY_LEFT)
    found = {"batches_left": batches[-left:]}
    if name in ("grid", "search"):
        found["jobs"] = [cases.scores_in(f"out/{job}") for job in range(3)]
    else:
        found["final_head"] = cases.head_of("out/checkpoints/last.ckpt")
    if name in cases.INPUTS:
        found["final_scores"] = cases.scores_in("out")
    call(train, name, folder := fresh_folder(), len(batches) - left)
    pack(folder, archive)
    last = "out/checkpoints/last.ckpt"
    if name in cases.INPUTS:
        predictions = call(lambda: lc.predict(last, cases.INPUTS[name], accelerator="cpu"))
        found["predictions"] = [each[0] if name == "detection" else each for each in predictions]
        call(cases.command_line, folder, ["mode=test", f"ckpt_path={last}", "output_dir=tested"])
        found["test_scores"] = cases.scores_in("tested")
    elif name in ("trainer_task", "trainer_mixup"):
        found["test_scores"] = call(cases.scores_of, name, last)
    return found


def record_own_loop():
    seed_everything(3)
    loader = cases.bare_loader()
    loader.set_epoch(1)
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    return {"state": loader.state_dict(), "batches_left": [cases.summary(b) for b in batches]}


def record_batches():
    folder = fresh_folder()
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    ranks = [
        started(cases.batches_of_a_rank, folder, RANK=str(rank), WORLD_SIZE="2", **group)
        for rank in range(2)
    ]
    two_ranks = [result() for result in ranks]
    one_rank = call(lambda: {name: cases.batches_of(name) for name in cases.DATAMODULES})
    return {"one rank": one_rank, "two ranks": two_ranks}


def write(file, value):
    """Indented, but with each innermost list on one line."""
    text = json.dumps(value, indent=1)
    text = re.sub(
        r'(?<=": )\[[^{}:]*\](?=,?\n *["}])', lambda m: json.dumps(json.loads(m[0])), text
    )
    file.write_text(text + "\n")


def main(commit, *names):
    target = cases.HERE.absolute() / commit
    target.mkdir(exist_ok=True)
    for name in names or [*cases.COMMANDS, *cases.PROGRAMS, "own_loop", "batches"]:
        if name == "batches":
            found = record_batches()
        elif name == "own_loop":
            found = call(record_own_loop)
        else:
            found = record_run(name, target / f"{name}.tar.xz")
        write(target / f"{name}.json", found)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LIGHTNING_COLLATE_CACHE"] = f"{scratch}/cache"
        torch.set_num_threads(1)
        main(*sys.argv[1:])
