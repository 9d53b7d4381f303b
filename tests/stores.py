"""An S3 server on loopback, and an HTTP server that fails on purpose."""

import gzip
import logging
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest


@contextmanager
def s3_bucket():
    """Gives the file system. No client looks anywhere but at this server."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        server.start()
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        kind = fsspec.get_filesystem_class("s3")
        kind.clear_instance_cache()  # an earlier test's client knows an earlier port
        try:
            (system := kind()).mkdir("corpus")
            try:
                yield system
            finally:  # moto's buckets outlive its server.
                system.rm("corpus", recursive=True)
        finally:
            kind.clear_instance_cache()
            server.stop()


@contextmanager
def flaky_server(folder):
    """Gives its URL, and a list. Each request takes a fault from that, or None for no fault.

    A fault is an error status, "drop", "stall" or "gzip".
    """
    faults, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault, file = faults.pop(0) if faults else None, folder / self.path[1:]
            if isinstance(fault, int) or not file.exists():
                return self.send_error(fault or 404)
            body = file.read_bytes()
            if fault == "gzip":
                self.send_response(200)
                self.send_header("Content-Encoding", "gzip")
                body, fault = gzip.compress(body), None
            elif asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.send_response(206)
                body = body[int(asked[1]) : int(asked[2]) + 1]
            else:
                self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault else body)
            if fault == "stall":
                ended.wait(30)
            return None

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", faults
        ended.set()
        server.shutdown()
