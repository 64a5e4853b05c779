"""Downloads, against a server of our own on loopback."""

import copy
import errno
import hashlib
import inspect
import shutil
import sys
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import lookalikes
import pytest
from helpers import cloud, p2v, refusal, start

import p2v as library
from p2v.data.benchmarks import catalog, download
from p2v.data.shelf import standing_for


class Mirror(BaseHTTPRequestHandler):
    """Serves one body. The last word of the path says how badly."""

    def do_GET(self):
        server, fault, body = self.server, self.server.fault or self.path.rpartition("/")[2], self.server.body
        server.requests.append((fault, self.headers))
        tries = sum(name == fault for name, _ in server.requests)
        first = int(self.headers.get("Range", "bytes=0-")[6:-1]) if fault != "no-range" else 0
        if fault == "missing" or (fault == "busy" and tries < 3):
            return self.answer(404 if fault == "missing" else 429, b"", {"Retry-After": "0"})
        if fault == "limited" and tries == 1:
            return self.answer(429, b"", {"RateLimit": '"resolvers";r=0;t=155'})
        if fault in ("moved", "elsewhere"):
            return self.answer(302, b"", {"Location": "/good" if fault == "moved" else f"{server.other}/good"})
        if fault in ("page", "disguised"):
            kind = "text/html" if fault == "page" else "application/zip"
            return self.answer(200, b"<!DOCTYPE html><title>Quota exceeded</title>", {"Content-Type": kind})
        if first >= len(body):
            return self.answer(416, b"", {})
        body = {"altered": body[:-1] + b"!", "short": body[:-100]}.get(fault, body)
        cut = fault in ("cut", "stall") or (fault == "no-range" and tries == 1)
        headers = {"Content-Range": f"bytes {first}-{len(body) - 1}/{len(body)}"}
        self.answer(206 if first else 200, body[first:], headers, len(body) // 2 if cut else None)
        if fault == "stall":
            server.released.wait(30)

    def answer(self, status, body, headers, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    lookalikes.modelnet40(Path("source"), train=60)
    body = Path(shutil.make_archive("served", "zip", "source")).read_bytes()
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Mirror) for _ in range(2)]
    for each in servers:
        each.body, each.requests, each.fault, each.released = body, [], None, threading.Event()
        each.url, each.other = (f"http://127.0.0.1:{s.server_port}" for s in (each, servers[1]))
        threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
    content = copy.deepcopy(catalog.content())
    for entry in (content["data"] | content["models"]).values():  # no test may reach a real address
        entry["files"] = [{"name": entry["files"][0]["name"], "mirrors": [f"{servers[0].url}/missing"]}]
    monkeypatch.setattr(catalog, "content", lambda: content)
    monkeypatch.setattr(download, "PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("https_proxy", servers[0].url)  # nor may a subprocess, which reads the real catalog
    monkeypatch.setenv("HF_ENDPOINT", servers[0].url)
    servers[0].second = servers[1]
    yield servers[0]
    for each in servers:
        each.released.set()
        each.shutdown()
        each.server_close()


def offer(server, *faults, name="modelnet40", hashed=True, base=None, **more):
    file = catalog.entries()[name]["files"][0]
    file.update(mirrors=[f"{base or server.url}/{fault}" for fault in faults], **more)
    if hashed:
        file["sha256"] = hashlib.sha256(server.body).hexdigest()


@pytest.mark.parametrize("faults", ["good", "cut", "no-range", "moved", "busy", "missing page disguised altered good"])
def test_a_download_gets_through(server, faults):
    offer(server, *faults.split())
    assert "academic research" in p2v("data", "download", "modelnet40").stderr
    assert standing_for("modelnet40")
    assert [path.read_bytes() for path in Path("prepared/downloads/modelnet40").glob("*.zip*")] == [server.body]
    assert ("Range" in server.requests[-1][1]) == (faults in ("cut", "no-range"))


@pytest.mark.parametrize(
    ("fault", "hashed", "reason"),
    [
        ("missing", True, "404"),
        ("page", False, "web page"),
        ("disguised", False, "web page"),
        ("altered", True, "sha256"),
        ("short", False, "cut short"),
    ],
)
def test_a_bad_download_is_never_kept_and_the_manual_steps_are_given(server, fault, hashed, reason):
    offer(server, fault, hashed=hashed)
    message = refusal("data", "download", "modelnet40")
    assert reason in message and "p2v data preprocess PATH" in message
    assert [path.name for path in Path("prepared/downloads/modelnet40").iterdir()] == [".lock"]


def test_a_download_waits_as_long_as_hugging_face_asks(server, monkeypatch):
    offer(server, "limited")
    waits = []
    monkeypatch.setattr(download, "time", types.SimpleNamespace(sleep=waits.append))
    assert "asks to wait 155 s" in p2v("data", "download", "modelnet40").stderr and waits == [155]


def test_terms_are_accepted_once(server):
    offer(server, "good", name="shapenetpart")
    assert "--accept-terms" in refusal("data", "download", "shapenetpart")
    assert not server.requests
    assert "non-commercial" in p2v("data", "download", "shapenetpart", "--accept-terms").stderr
    assert "non-commercial" not in p2v("data", "download", "shapenetpart").stderr
    assert len(server.requests) == 1


def test_a_token_goes_only_to_its_own_host(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    offer(server, "elsewhere", base=download.HUB, gated=True)
    download.fetch("modelnet40")
    offer(server, "good", name="shapenetcore", base=server.second.url, gated=True)
    download.fetch("shapenetcore")
    assert [headers["Authorization"] for _, headers in server.requests] == ["Bearer secret"]
    assert [headers["Authorization"] for _, headers in server.second.requests] == [None, None]


def test_a_full_disk_is_not_blamed_on_the_mirror(server, monkeypatch):
    def full(response):
        raise OSError(errno.ENOSPC, "No space left on device")

    offer(server, "good", "moved")
    with monkeypatch.context() as patch:
        patch.setattr(download, "_read", full)
        assert "Free some space" in refusal("data", "download", "modelnet40")
    assert len(server.requests) == 1
    p2v("data", "download", "modelnet40")


def test_a_killed_download_resumes(server):
    server.fault, folder = "stall", Path("prepared/downloads/point2vec-shapenet")
    for _ in range(2):
        process = start("data", "download", "point2vec-shapenet")
        while server.fault == "stall" and not any(path.stat().st_size for path in folder.glob(".*.part")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill() if server.fault == "stall" else None
        process.communicate()
        server.fault = "good"
    assert (folder / "model.ckpt").read_bytes() == server.body
    assert "Range" in server.requests[-1][1]


def test_drive_goes_through_gdown(server, monkeypatch):
    signature = inspect.signature(pytest.importorskip("gdown").download)
    offer(server, "uc?id=1", base="https://drive.google.com")
    monkeypatch.setitem(sys.modules, "gdown", None)
    assert "pip install 'gdown" in refusal("data", "download", "modelnet40")
    reasons = ["Failed to retrieve file url:\n\n\tToo many users have downloaded this file recently.\n"]

    def stand_in(**options):
        signature.bind(**options)
        assert options["timeout"] > 0 < options["retries"]
        if reasons:
            raise RuntimeError(reasons.pop())
        Path(options["output"]).write_bytes(server.body)

    monkeypatch.setitem(sys.modules, "gdown", types.SimpleNamespace(download=stand_in))
    assert "Too many users have downloaded" in refusal("data", "download", "modelnet40")
    p2v("data", "download", "modelnet40")
    assert standing_for("modelnet40")


def test_a_released_model_is_fetched_on_first_use(server, trained):
    server.body = (trained / "backbone/checkpoint.pt").read_bytes()
    offer(server, "good", name="point2vec-shapenet", hashed=False)
    assert library.load("point2vec-shapenet").embed(cloud()).shape == (1, 32)
