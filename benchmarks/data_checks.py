"""The share of a DataModule's first and second start that goes to checking its data.

python benchmarks/data_checks.py rnn=reviews.csv mixup=photos/
"""

import logging
import sys
import tempfile
import time
from collections import Counter
from statistics import median

import lightning_collate as lc
from lightning_collate.datamodules import preparing
from lightning_collate.storage import prepare

TASKS = {
    "rnn": lc.RNNDataModule,
    "seq2seq": lc.Seq2SeqDataModule,
    "mixup": lc.MixUpDataModule,
    "detection": lc.DetectionDataModule,
}
RUNS = 3
spent = Counter()


def time_calls(owner, name, part):
    function = getattr(owner, name)

    def timed(*arguments):
        start = time.process_time()
        result = function(*arguments)
        spent[part] += time.process_time() - start
        return result

    setattr(owner, name, timed)


def start(task, path, cache):
    """CPU seconds: in all, in the checks, and in listing unused files."""
    spent.clear()
    began = time.process_time()
    TASKS[task](path, cache_dir=cache).prepare_data()
    return time.process_time() - began, spent["checks"], spent["unused"]


def main():
    logging.disable(logging.WARNING)
    time_calls(prepare.Checks, "findings", "checks")
    time_calls(prepare, "set_aside_unlabelled", "checks")
    time_calls(preparing, "_with_unused_files", "unused")
    for task, path in (argument.split("=", 1) for argument in sys.argv[1:]):
        runs = []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as cache:
                runs.append([start(task, path, cache), start(task, path, cache)])
        for name, times in zip(("first", "second"), zip(*runs, strict=True), strict=True):
            total, checks, unused = map(median, zip(*times, strict=True))
            shares = f"checks {checks / total:.1%}, unused files {unused / total:.1%}"
            print(f"{path}, {name} start: {1000 * total:.0f} ms; {shares} ({1000 * unused:.1f} ms)")


if __name__ == "__main__":
    main()
