"""Cached data behind fsspec URLs."""

import bz2
import gzip
import lzma

import fsspec
import pyarrow
import pytest
from stores import flaky_server, s3_bucket
from upath import UPath

import lightning_collate as lc
from lightning_collate import files
from lightning_collate.readers.files import remote
from lightning_collate.readers.files.fetch import needs_download
from lightning_collate.readers.files.lines import read_lines
from lightning_collate.readers.files.locate import locate


def table(word, rows):
    return ("text,label\n" + "".join(f"{word} {n},{n % 2}\n" for n in range(rows))).encode()


@pytest.fixture(params=["memory", "s3"])
def store(request):
    if request.param == "s3":
        with s3_bucket() as system:
            yield system, "s3://corpus"
    else:
        yield fsspec.filesystem("memory"), "memory://corpus"
        fsspec.filesystem("memory").rm("corpus", recursive=True)


def test_files_folders_and_globs_are_read_and_a_change_is_noticed(store, tmp_path, monkeypatch):
    system, url = store
    for name, rows in {"train/0": 6, "train/1": 5, "val/0": 4}.items():
        system.pipe(f"{url}/dev-set/{name}.csv", table(name, rows))

    def texts(path):
        options = {"val_fraction": 0, "test_fraction": 0, "cache_dir": tmp_path}
        data = lc.RNNDataModule(path, **options).prepared_data
        return {s: data.texts("input.text", s, range(len(data.rows(s)))) for s in data.splits}

    def counts(path):
        return {split: len(found) for split, found in texts(path).items()}

    folder = f"{url}/dev-set"
    assert needs_download(folder, tmp_path)
    listed = [f"{folder}/train/1.csv", f"{folder}/val/0.csv", f"{folder}/train/0.csv"]
    for path in (folder, f"{folder}/*", f"{folder}/**/*.csv", listed, UPath(folder)):
        assert counts(path) == {"train": 11, "val": 4}
    assert counts(f"{folder}/t*/[1-9].csv") == counts(listed[0]) == {"train": 5}
    with monkeypatch.context() as patch:
        patch.setattr(remote.RangeReader, "readinto", None)  # nothing is fetched twice
        assert not needs_download(folder, tmp_path) and counts(folder)["train"] == 11

    system.pipe(listed[2], table("TRAIN/0", 6))  # as many bytes as before
    system.rm(listed[0])
    assert texts(folder)["train"] == [f"TRAIN/0 {n}" for n in range(6)]
    for missing in (listed[0], f"{folder}/*.tsv", f"{url}/none/*.csv"):
        with pytest.raises(lc.InputError, match="does not exist"):
            counts(missing)


def test_a_url_that_cannot_be_used_is_named(tmp_path):
    with pytest.raises(lc.InputError, match="nope://a/b cannot be opened"):
        locate("nope://a/b", tmp_path)
    fsspec.filesystem("memory").pipe(r"memory://odd/a\..\..\up.csv", b"a")
    with pytest.raises(lc.InputError, match="outside its folder"):
        locate("memory://odd", tmp_path)
    fsspec.filesystem("memory").rm("odd", recursive=True)
    assert locate(tmp_path.as_uri(), tmp_path) == [tmp_path]


def test_a_503_and_a_dropped_connection_are_retried_and_a_lasting_fault_is_named(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "RETRY_SECONDS", [0] * 3)
    (tmp_path / "a").write_bytes(content := bytes(range(200)))
    with flaky_server(tmp_path) as (url, faults):
        faults += [503] * 3
        [[file]] = remote.find(f"{url}/a").values()
        faults += [None, "drop", 503, "drop"]
        reader = remote.RangeReader(file)
        assert reader.read(50) + reader.read(500) == content and not faults
        faults += [503] * 4
        with pytest.raises(lc.InputError, match=f"{url}/a could not be read in 4 tries: .*503"):
            remote.RangeReader(file).read(50)
        with pytest.raises(lc.InputError, match=f"{url}/b does not exist"):
            remote.find(f"{url}/b")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_text_is_read_whole_or_refused(tmp_path, suffix):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    pack = packers.get(suffix, lambda data: pyarrow.compress(data, "zstd", asbytes=True))
    file = tmp_path / f"a.txt.{suffix}"
    file.write_bytes(pack(b"one\n") + pack("é\n".encode()))
    assert list(read_lines(file, "utf-8")) == ["one", "é"]
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(lc.InputError, match=f"{file.name} cannot be read"):
        list(read_lines(file, "utf-8"))
