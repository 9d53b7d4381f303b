"""Each oversized input is refused by a process that has too little memory to hold it."""

import gzip
import io
import os
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from readers.reading import write

import lightning_collate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
CAPPED = """
import resource, sys
from pathlib import Path
from lightning_collate.errors import InputError
from lightning_collate.readers import detection, labelled_images, records, text
from lightning_collate.readers.files.locate import fetch

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200 * 2**20,) * 2)
assert "torch" not in sys.modules
folder = Path(sys.argv[1])
openers = {"image": labelled_images.open_images, "boxes": detection.open_detection}
for path in sorted(folder.iterdir()):
    try:
        opener = openers.get(path.name.split("_")[0], text.open_sequences)
        source = opener(fetch(path, folder.parent / "cache"), records.ReadOptions())
        list(source.splits["train"](records.Notes()))
    except InputError as error:
        print(path.name, error)
"""
MESSAGES = {
    "line.csv.gz": "line is longer than the limit",
    "nested.jsonl": "nested past the limit",
    "nested_slightly.jsonl": "nested past the limit",
    "array.npz": "unpacks past the limit",
    "archive.zip": "unpacks past the limit",
    "image_large": "pixels",
    "image_huge": "pixels",
    "boxes_nested.json": "nested past the limit",
    "boxes_entities": "entities",
    "boxes_aliases": "'names' must be",
}


def png_claiming(side):
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "png")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits") / "data"
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10))
    aliases = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(10))
    files = {
        "nested.jsonl": '{"text": ' + "[" * 10**6,
        "nested_slightly.jsonl": '{"text": ' + "[" * 200 + "]" * 200 + "}",
        "image_large/a/1.png": png_claiming(12_000),
        "image_huge/a/1.png": png_claiming(100_000),
        "boxes_nested.json": "[" * 10**6,
        "boxes_entities/a.xml": f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><a>&e10;</a>',
        "boxes_aliases/data.yaml": f"a0: &a0 x\n{aliases}names: *a10",
    }
    write(folder, files)
    (folder / "line.csv.gz").write_bytes(gzip.compress(b"a" * 2**20) * 1024)
    np.savez(folder / "array.npz", y=[0])
    with zipfile.ZipFile(folder / "array.npz", "a") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(folder / "archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", "a")
        archive.getinfo("a.csv").file_size = 10**9
    # An arena for each thread would take address space that is never used.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    root = Path(lightning_collate.__file__).parents[1]
    command = [sys.executable, "-c", CAPPED, folder]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=root)
    assert run.returncode == 0, run.stderr
    return dict(line.split(" ", 1) for line in run.stdout.splitlines())


@pytest.mark.parametrize("name", MESSAGES)
def test_refused_under_a_memory_cap(refusals, name):
    assert MESSAGES[name] in refusals[name]
