"""The report of `make gpu-check`. CI also runs that whole command, on the CPU."""

import time
from functools import partial

import processes  # noqa: F401  (it sets up the fork server)

from benchmarks import gpu_check


def test_the_report_says_what_passed_failed_and_ran_out_of_time():
    chosen = {"resuming rnn": gpu_check.checks("cpu")["resuming rnn"]}
    results = gpu_check.run_checks(chosen | {"broken": partial(int, "many")})
    results += gpu_check.run_checks({"slow": partial(time.sleep, 60)}, seconds=0.1)
    report = gpu_check.report("cpu", results)
    assert [result.passed for result in results] == [True, False, False], report
    assert "say nothing about a GPU" in report and "bit for bit" in report
    assert "ValueError: invalid literal" in report and "out of time" in report
