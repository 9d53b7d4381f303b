import gzip
import hashlib
import io
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from readers.reading import one_file

from lightning_collate.errors import InputError
from lightning_collate.readers.files.lines import read_lines
from lightning_collate.readers.files.locate import fetch


def make_archive(path, files):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The URL of `tmp_path/site` on loopback, and the paths that were requested."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")
    ) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "download"])
def test_an_archive_is_unpacked_once_and_only_into_the_cache(tmp_path, name):
    archive = make_archive(tmp_path / "data" / name, {"data/a.txt": b"one"})
    with ThreadPoolExecutor(4) as pool:
        [file] = set(
            pool.map(lambda _: fetch(archive, tmp_path / "c", member="data/a.txt"), range(4))
        )
    written = file.stat().st_mtime_ns
    assert file.read_text() == "one" and file.is_relative_to(tmp_path / "c")
    assert fetch(archive.parent, tmp_path / "c") == file.parents[1]
    assert file.stat().st_mtime_ns == written and list(archive.parent.iterdir()) == [archive]


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text("")])
def test_a_damaged_copy_is_unpacked_again(tmp_path, damage):
    archive = make_archive(tmp_path / "a.zip", {"a.txt": b"one"})
    damage(fetch(archive, tmp_path / "c") / "a.txt")
    assert (fetch(archive, tmp_path / "c") / "a.txt").read_text() == "one"


def test_a_changed_archive_is_unpacked_anew(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_collate.files.TIMESTAMP_TICK_NS", -(10**9))
    for content in (b"one", b"one", b"other"):
        archive = make_archive(tmp_path / "a.zip", {"a.txt": content})
        for _ in range(2):
            assert fetch(archive, tmp_path / "c", member="a.txt").read_bytes() == content


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
@pytest.mark.parametrize("member", ["../../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_members_cannot_escape(tmp_path, name, member):
    archive = make_archive(tmp_path / name, {"ok.txt": b"", member.format(tmp_path): b"x"})
    with pytest.raises(InputError, match="lies outside"):
        fetch(archive, tmp_path / "c")
    assert not list(tmp_path.rglob("*.txt"))


def test_a_link_out_of_a_tar_is_refused(tmp_path):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(one_file(tmp_path, "private.txt", "x"))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(InputError, match="'link' is a link"):
        fetch(tmp_path / "a.tar", tmp_path / "c")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gone.csv", {}, "gone.csv does not exist"),
        ("junk.zip", {}, "junk.zip cannot be unpacked"),
        ("a.zip", {"member": "b.txt"}, "member='b.txt' is not in .* which has a.txt"),
        ("a.zip", {"member": ".."}, "is not in"),
        ("a.zip", {"checksum": "0" * 64}, "does not match checksum"),
        ("a.zip", {"checksum": "abc"}, "is not an MD5"),
    ],
)
def test_bad_locations(tmp_path, name, options, message):
    make_archive(tmp_path / "a.zip", {"a.txt": b"one"})
    one_file(tmp_path, "junk.zip", "junk")
    with pytest.raises(InputError, match=message):
        fetch(tmp_path / name, tmp_path / "c", **options)


def test_a_url_is_downloaded_once(tmp_path, server, capsys):
    url, requests = server
    archive = make_archive(tmp_path / "site/a.zip", {"a.txt": b"one"})
    for checksum in (None, "sha256:" + hashlib.sha256(archive.read_bytes()).hexdigest()):
        file = fetch(f"{url}/a.zip?v=1", tmp_path / "c", checksum=checksum, member="a.txt")
        assert file.read_text() == "one"
    assert requests == ["/a.zip?v=1"] and "100%" in capsys.readouterr().err


def test_a_failed_download_is_explained_and_not_kept(tmp_path, server):
    url, _ = server
    one_file(tmp_path, "site/a.csv", "text,label")
    with pytest.raises(InputError, match="could not be read: .*404"):
        fetch(f"{url}/gone.csv", tmp_path / "c")
    with pytest.raises(InputError, match="does not match checksum"):
        fetch(f"{url}/a.csv", tmp_path / "c", checksum="0" * 32)
    assert not list((tmp_path / "c").rglob("*.csv"))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv"])
def test_a_busy_server_that_states_a_content_encoding(tmp_path, monkeypatch, name):
    statuses, body = [200, 503], gzip.compress(b"text,label")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(statuses.pop())
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        try:
            file = fetch(f"http://127.0.0.1:{httpd.server_port}/{name}", tmp_path)
        finally:
            httpd.shutdown()
    assert list(read_lines(file, "utf-8")) == ["text,label"] and not statuses
