import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import traceback
from contextlib import contextmanager

import pytest

from lightning_collate import files
from lightning_collate.errors import InputError
from lightning_collate.files import hide_secrets


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    return files.as_path(tmp_path if request.param == "local" else f"memory://{tmp_path.name}")


def test_an_interrupted_write_leaves_the_earlier_file_and_no_draft(folder):
    path = folder / "inner" / "a.txt"
    files.write_text(path, "först")
    with pytest.raises(KeyboardInterrupt), files.write_whole(path, "w") as file:
        file.write("second")
        raise KeyboardInterrupt
    assert path.read_bytes() == "först".encode()
    assert [each.name for each in path.parent.iterdir()] == ["a.txt"]


def test_a_full_disk_names_the_file_and_other_errors_pass(tmp_path):
    files.write_text(path := tmp_path / "a.txt", "first")
    with pytest.raises(InputError, match=f"cannot write {path}: File too large"), room_for(100):
        files.write_text(path, "x" * 200)
    with pytest.raises(FileNotFoundError), files.write_whole(path):
        (tmp_path / "missing").read_text()
    with pytest.raises(OSError, match="the user's own"), files.draft_of(path):
        raise OSError(errno.EIO, "the user's own")
    assert path.read_text() == "first" and os.listdir(tmp_path) == ["a.txt"]


def test_a_folder_is_replaced_whole_and_a_killed_writers_draft_is_cleared(tmp_path):
    path = tmp_path / "model"
    (files.draft_folder(path, locked=True) / "model" / "stale").mkdir(parents=True)
    for name in ("first", "second"):
        with files.draft_of(path, folder=True, locked=True) as draft:
            (draft / name).touch()
    with pytest.raises(ZeroDivisionError), files.draft_of(path, folder=True) as draft:
        (draft / "third").write_text(str(1 / 0))
    files.copy_whole(path, tmp_path / "copy")
    assert os.listdir(path) == os.listdir(tmp_path / "copy") == ["second"]
    assert sorted(os.listdir(tmp_path)) == ["copy", "model"]


def test_modes_and_links_are_respected(tmp_path):
    (plain := tmp_path / "plain").touch()
    files.write_text(path := tmp_path / "a", "first")
    assert mode_of(path) == mode_of(plain)
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    files.write_text(link, "second")
    assert link.is_symlink() and path.read_text() == "second" and mode_of(path) == 0o640
    with files.draft_of(tmp_path / "private", folder=True, permissions=0o600) as draft:
        (draft / "data").touch()
        assert mode_of(draft.parent) == 0o700
    assert (mode_of(tmp_path / "private"), mode_of(tmp_path / "private/data")) == (0o700, 0o600)


def test_a_lock_is_held_by_one_at_a_time(folder):
    with files.locked(file := folder / "lock"):
        assert files.is_locked(file) and not files.Lock(file).acquire()
    assert not files.is_locked(file)


def test_a_lock_dies_with_its_process_though_a_forked_child_lives_on(tmp_path):
    program = f"""
import os, pathlib, sys
from lightning_collate import files
assert not {{"torch", "upath", "fsspec", "filelock"}} & set(sys.modules)
lock = files.Lock(pathlib.Path({str(tmp_path / "lock")!r}))
lock.acquire()
if not os.fork():
    print("forked", flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as holder:
        assert holder.stdout.readline() == b"forked\n" and files.is_locked(tmp_path / "lock")
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        assert not files.is_locked(tmp_path / "lock")


def test_outputs_are_set_aside_together(folder):
    names = ["metrics.json", "checkpoints/best.ckpt"]
    for run in "12":
        for name in (*names, "mine"):
            files.write_text(folder / name, run)
        outputs = [folder / "metrics.json", folder / "checkpoints", folder / "absent"]
        assert files.set_aside(outputs, folder, folder / "earlier") == folder / f"earlier.{run}"
    assert [(folder / f"earlier.{n}" / name).read_text() for n in "12" for name in names] == [
        *"1122"
    ]
    assert (folder / "mine").exists() and files.set_aside(
        outputs, folder, folder / "earlier"
    ) is None


def test_a_stamp_sees_a_write_whose_time_was_set_back(tmp_path):
    (path := tmp_path / "a").write_text("one")
    before = files.stamp_of(path)
    assert not files.has_settled(before.changed_ns + 60 * 10**9) and files.has_settled(0)
    while path.stat().st_ctime_ns == before.changed_ns:
        path.write_text("two")
    os.utime(path, ns=(0, before.modified_ns))
    assert files.stamp_of(path) != before


class HttpError(Exception):
    def __init__(self, status):
        self.status = status


@pytest.mark.parametrize(
    "cause, tries", [(ConnectionError(), 3), (HttpError(503), 3), (HttpError(403), 1), (None, 1)]
)
def test_only_a_fault_that_may_pass_is_retried(cause, tries, monkeypatch, caplog):
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0))
    url, calls = "http://me:PASS@host/d.csv?sig=SIG", []

    def request():
        calls.append(1)
        raise FileNotFoundError(url) from cause

    with pytest.raises(InputError, match="host/d.csv.* could not be read") as caught:
        files.retried(request, url)
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert len(calls) == tries and "PASS" not in shown and "SIG" not in shown


HIDDEN_AS = {
    "http://me:PASS@host:80/d.csv?sig=SIG": "http://***@host:80/d.csv?***",
    "https://TOKEN@host/a@b": "https://***@host/a@b",
    "s3://KEY:SE/CR+ET@bucket/d": "s3://***@bucket/d",
    "ftp://me@mail.org:P@S#S?@host/d": "ftp://***@host/d",
    "postgresql+psycopg2://me:1234@host/db": "postgresql+psycopg2://***@host/db",
    "zip://a/b@c.csv::simplecache::sftp://me:P@host/d.zip": (
        "zip://a/b@c.csv::simplecache::sftp://***@host/d.zip"
    ),
    "with url: /d.csv?id=3&access_token=T (Caused": "with url: /d.csv?id=3&*** (Caused",
    "cannot read http://h/d?key=K: 403": "cannot read http://h/d?***: 403",
    "path=[http://h/a?sig=1,http://me:P@h/b?apiKey=2]": "path=[http://h/a?***,http://***@h/b?***]",
    r"path=http://h/a?sig\=1": "path=http://h/a?***",
    "http://h/a#access_token=T": "http://h/a#***",
    "http://h/a?url=http%3A%2F%2Fg%2Fb%3Fsig%3DS": "http://h/a?url=http://g/b?***",
    "train +logger.api_key='a b' seed=1": "train +logger.api_key=*** seed=1",
}
WITHOUT_SECRETS = [
    "http://host/d?id=3&author=me&design=a&tokenizer=b&key=train.csv&st=TX&code=US",
    "http://host:8000/photos/a@2x.png",
    "http://[::1]:80/a@b",
    "abfs://container@account.dfs.core.windows.net/d",
    "hf://datasets/org/name@v1/d.csv",
    "github://org:repo@main/d.csv",
    "data/part-??.csv",
    "Really? Write to me@host.org, or set pad_token=x model.token=true key=a",
]


def test_secrets_are_hidden_and_nothing_else():
    for text, hidden in (HIDDEN_AS | {text: text for text in WITHOUT_SECRETS}).items():
        assert hide_secrets(text) == hidden
        assert hide_secrets(hidden) == hidden


def test_signed_urls_of_the_same_data_hide_to_the_same_text():
    queries = [
        "X-Amz-Date=1&X-Amz-Credential=a&X-Amz-Signature=b&versionId=7",
        "versionId=7&X-Amz-Date=2&X-Amz-Security-Token=c&X-Amz-Signature=d&x-id=GetObject",
        "AWSAccessKeyId=a&Expires=3&versionId=7&Signature=e%3D",
        "GoogleAccessId=a&Expires=4&Signature=f&versionId=7",
        "Policy=a&Signature=g&Key-Pair-Id=h&versionId=7",
        "versionId=7&sv=2024&st=5&se=6&sr=b&sp=r&skoid=a&sig=i",
    ]
    assert {hide_secrets(f"https://h/d?{q}") for q in queries} == {"https://h/d?versionId=7&***"}


def test_secrets_are_hidden_in_nested_values():
    kept = {"key": "wave", "eos_token": "</s>", "max_tokens": 9, "token": True, "password": None}
    store = {"key": "K", "secret": "S", "headers": {"Authorization": "B", "X-Api-Key": "A"}}
    assert hide_secrets([kept, store, ("http://me:P@h", 1), {"model.hf_token": "T"}]) == [
        kept,
        {"key": "***", "secret": "***", "headers": {"Authorization": "***", "X-Api-Key": "***"}},
        ("http://***@h", 1),
        {"model.hf_token": "***"},
    ]
