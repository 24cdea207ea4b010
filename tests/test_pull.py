"""bolt-convert --pull against a hub on the loopback address."""

import hashlib
import http.server
import json
import random
import threading

import pytest
from conftest import refusal, run

COMMIT = "c0" * 20
WEIGHTS = random.Random(1).randbytes(300_000)


class Handler(http.server.BaseHTTPRequestHandler):
    """As the real hub does, it sends a large file's bytes from another host, and redirects for a small one too."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.cut if "/large/" in self.path else None])

    def do_GET(self):
        hub, name = self.server, self.path.rsplit("/", 1)[1]
        hub.seen.append((self.command, self.path, self.headers["Authorization"], self.headers["Range"]))
        data = hub.files.get(name)
        if hub.status != 200:
            self.answer(hub.status)
        elif self.path == "/api/models/own/model":
            self.answer(200, json.dumps({"sha": COMMIT, "siblings": [{"rfilename": n} for n in hub.files]}).encode())
        elif data is None:
            self.answer(404)
        elif "/resolve/" in self.path and len(data) > 1000:
            where = f"http://localhost:{hub.server_port}/large/{name}"
            self.answer(
                302, Location=where, X_Linked_ETag=f'"{hashlib.sha256(data).hexdigest()}"', X_Linked_Size=len(data)
            )
        elif "/resolve/" in self.path:
            self.answer(307, b"moved", Location=f"/small/{name}")
        elif self.headers["Range"] and hub.ranges:
            start = int(self.headers["Range"][6:-1])
            self.answer(206, data[start:], Content_Range=f"bytes {start}-{len(data) - 1}/{len(data)}")
        else:
            digest = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            self.answer(200, data[::-1] if hub.corrupt else data, ETag=f'W/"{digest}"')

    do_HEAD = do_GET


@pytest.fixture
def hub(monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {"config.json": b"{}", "model.safetensors": WEIGHTS, "README.md": b"not needed"}
    server.seen, server.status, server.cut, server.ranges, server.corrupt = [], 200, None, True, False
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("no_proxy", "*")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub/models--own--model"


def fetched(hub):
    return [span for method, path, _, span in hub.seen if method == "GET" and "/large/" in path]


def test_pull_fills_the_shared_cache_once(hub, cache, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    snapshot = cache / "snapshots" / COMMIT
    for _ in range(2):
        assert run("bolt-convert", "--pull", "own/model").stdout.decode() == f"{snapshot}/\n"
    assert sorted(path.name for path in snapshot.iterdir()) == ["config.json", "model.safetensors"]
    assert (snapshot / "model.safetensors").resolve() == cache / "blobs" / hashlib.sha256(WEIGHTS).hexdigest()
    assert (snapshot / "model.safetensors").read_bytes() == WEIGHTS
    assert (cache / "refs/main").read_text() == COMMIT
    assert fetched(hub) == [None]
    assert {("/large/" in path, token) for _, path, token, _ in hub.seen} == {(False, "Bearer secret"), (True, None)}


def test_a_pulled_model_runs_by_name(hub, tiny):
    hub.files = {"a.gguf": tiny.read_bytes(), "mmproj-a.gguf": WEIGHTS}
    assert "bolt-convert --pull own/model" in refusal("bolt-run", "-m", "own/model", "-p", "a")
    run("bolt-convert", "--pull", "own/model")
    assert len(run("bolt-run", "-m", "own/model", "--tokens", "-n", 2, "--ignore-eos", stdin="5").stdout.split()) == 2
    hub.files["b.gguf"] = WEIGHTS
    assert "own/model:a.gguf" in refusal("bolt-convert", "--pull", "own/model")
    assert run("bolt-convert", "--pull", "own/model:b.gguf").stdout.endswith(b"/b.gguf\n")


def test_a_split_gguf_comes_whole(hub, cache):
    hub.files = {f"m-0000{part}-of-00002.gguf": WEIGHTS + bytes(part) for part in (1, 2)}
    run("bolt-convert", "--pull", "own/model:m-00001-of-00002.gguf")
    assert {path.name: path.read_bytes() for path in (cache / "snapshots" / COMMIT).iterdir()} == hub.files
    assert run("bolt-convert", "--pull", "own/model").stdout


def test_broken_connections_resume(hub, cache):
    hub.cut = 120_000
    run("bolt-convert", "--pull", "own/model")
    assert fetched(hub) == [None, "bytes=120000-", "bytes=240000-"]
    assert (cache / "snapshots" / COMMIT / "model.safetensors").read_bytes() == WEIGHTS


@pytest.mark.parametrize("ranges", [True, False])
def test_an_earlier_try_is_continued(hub, cache, ranges):
    hub.ranges = ranges
    (cache / "blobs").mkdir(parents=True)
    (cache / "blobs" / f"{hashlib.sha256(WEIGHTS).hexdigest()}.incomplete").write_bytes(WEIGHTS[:999])
    run("bolt-convert", "--pull", "own/model")
    assert fetched(hub) == ["bytes=999-"] + [None] * (not ranges)
    assert (cache / "snapshots" / COMMIT / "model.safetensors").read_bytes() == WEIGHTS


def test_a_wrong_checksum_leaves_no_model(hub, cache):
    hub.corrupt = True
    assert "checksum is wrong" in refusal("bolt-convert", "--pull", "own/model")
    assert not (cache / "refs").exists()
    hub.corrupt = False
    run("bolt-convert", "--pull", "own/model")


def test_refusals(hub):
    hub.files = {"../../escape.gguf": WEIGHTS}
    assert "unusable name" in refusal("bolt-convert", "--pull", "own/model")
    assert "not found" in refusal("bolt-convert", "--pull", "own/other")
    assert "expected bolt" in refusal("bolt-convert", "--pull", "../model")
    hub.status = 401
    assert "HF_TOKEN" in refusal("bolt-convert", "--pull", "own/model")


def test_bolt_is_three_pinned_files(hub, tmp_path):
    """Sparse files of the right sizes stand for a finished download, which needs no request at all."""
    name, root = "NVIDIA-Nemotron-3.5-Bolt-74B-A9B-24GB", tmp_path / ".cache/huggingface/hub"
    main = root / f"models--nvidia--{name}-GGUF/snapshots/e0fecb69cb3e5e4c5e8a056fa2aec98c78e91246"
    drafter = root / f"models--nvidia--{name}-LiLiCorr-GGUF/snapshots/f640c389aa24ddbe13150ef8753495446a488858"
    sizes = {
        main / f"{name}.gguf": 22018326528,
        main / f"mmproj-{name}.gguf": 1733692736,
        drafter / f"{name}-LiLiCorr.gguf": 998242560,
    }
    for path, size in sizes.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as sparse:
            sparse.truncate(size)
    assert run("bolt-convert", "--pull", "bolt").stdout.decode() == f"{main}/{name}.gguf\n"
    assert not hub.seen
    (drafter / f"{name}-LiLiCorr.gguf").unlink()
    assert f"{name}-LiLiCorr.gguf: " in refusal("bolt-convert", "--pull", "bolt")
