"""`fetch`, against a server on loopback."""

import hashlib
import http.server
import io
import re
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mvh
from mvh.datasets import preparation
from mvh.datasets.catalogue import CATALOGUE, DataSet, Original

BITS = b"0,1,1\n1,0,0\n"


@pytest.fixture
def server(monkeypatch):
    """Serves `server.body`, or only its first half if `server.broken`. The data set "toy" is to be had from it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(found.body)))
            self.end_headers()
            self.wfile.write(found.body[: len(found.body) // 2] if found.broken else found.body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as found:
        found.body, found.broken, found.requests = BITS, False, 0
        found.url = f"http://127.0.0.1:{found.server_port}/toy.train.data"
        original = Original(found.url, hashlib.sha256(BITS).hexdigest())
        monkeypatch.setitem(CATALOGUE, "toy", DataSet("By a test.", "Free.", (original,), preparation.binary_density))
        threading.Thread(target=found.serve_forever, args=(0.01,)).start()
        yield found
        found.shutdown()


def files(folder):
    return [path.name for path in folder.rglob("*") if path.is_file()]


def test_it_downloads_and_prepares_once(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MVH_DATA", str(tmp_path))
    path = mvh.datasets.fetch("toy")
    with np.load(path) as found:
        assert found["toy_train"].tolist() == [[0, 1, 1], [1, 0, 0]]
    assert mvh.datasets.fetch("toy") == path == tmp_path / "toy.npz" and server.requests == 1
    assert "By a test. Terms: Free." in capsys.readouterr().err


def test_a_broken_transfer_leaves_nothing_and_can_be_retried(server, tmp_path):
    server.broken = True
    with pytest.raises(OSError, match=re.escape(server.url)):
        mvh.datasets.fetch("toy", folder=tmp_path)
    assert files(tmp_path) == []
    server.broken = False
    assert mvh.datasets.fetch("toy", folder=tmp_path).exists()


def test_a_wrong_hash_is_refused_and_the_advice_works(server, tmp_path):
    server.body = BITS.replace(b"0", b"1")
    with pytest.raises(ValueError, match="expected hash") as caught:
        mvh.datasets.fetch("toy", folder=tmp_path)
    assert files(tmp_path) == []
    Path(re.search(r"^ +as (.*)", str(caught.value), re.M)[1]).write_bytes(BITS)
    assert mvh.datasets.fetch("toy", folder=tmp_path).exists() and server.requests == 1


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_is_checked_by_its_members(server, tmp_path, monkeypatch, compression):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        archive.writestr("top/a.data", BITS)
        archive.writestr("top/README", str(compression))
    server.body = buffer.getvalue()
    listing = f"{hashlib.sha256(BITS).hexdigest()}  a.data\n"
    original = Original(server.url, hashlib.sha256(listing.encode()).hexdigest(), r"\w+\.data")
    monkeypatch.setitem(CATALOGUE, "toy", CATALOGUE["toy"]._replace(originals=(original,), prepare=None))
    assert mvh.datasets.fetch("toy", folder=tmp_path).read_bytes() == server.body


def test_every_set_is_pinned_and_documented():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "datasets.md").read_text("utf-8")
    for name, entry in CATALOGUE.items():
        assert f"| `{entry.location(name)}" in page
        assert all(re.search("[0-9a-f]{40}", x.url) and len(x.sha256) == 64 for x in entry.originals)
    with pytest.raises(ValueError, match="Did you mean 'mfeat'"):
        mvh.datasets.fetch("mfeats")
