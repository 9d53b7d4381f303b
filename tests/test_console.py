import os
import subprocess
import sys

import pytest

PROGRAM = "import logging, lightning_collate; {}; logging.getLogger('lightning_collate.a').info({})"


@pytest.mark.parametrize(
    ("set_up", "rank", "shown"),
    [
        ("pass", "0", "dropped \\x1b\n"),
        ("pass", "1", ""),
        ("logging.basicConfig(format='own %(levelname)s')", "0", "own INFO\n"),
    ],
)
def test_a_plain_program_is_told_once_what_was_done(set_up, rank, shown):
    command = [sys.executable, "-c", PROGRAM.format(set_up, repr("dropped \x1b"))]
    run = subprocess.run(command, env=os.environ | {"RANK": rank}, capture_output=True, text=True)
    assert run.stderr == shown
