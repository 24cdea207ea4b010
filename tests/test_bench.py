"""bolt-bench: its figures against ones worked out here, and its reports."""

import csv
import io
import json
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import BIN, SEED, ids_of, logits, refusal, run

SMALL = ["-n", 200, "-p", 700, "-d", 900, "-j", "1,3", "-r", 2, "--ignore-eos"]


def bench(*arguments, **options):
    return [json.loads(line) for line in run("bolt-bench", *arguments, **options).stdout.splitlines()]


@pytest.fixture
def other():
    """A server with no /tokenize that reads the needles, and notes when it sent what."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"data": [{"id": "theirs"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = body["messages"][0]["content"] if "messages" in body else None
            if not text or len(text) > 20000:
                self.wfile.write(b'HTTP/1.0 400 No\r\n\r\n{"error": {"message": "too long for me"}}')
                return
            server.bodies.append(body)
            words = [line for line in text.splitlines() if "amber vault is" in line] or ["a"] * 4
            usage = {"prompt_tokens": len(text) // 4, "completion_tokens": 8}
            events = [{"choices": [{"delta": {"content": word}}]} for word in words]
            events.append({"usage": usage, "timings": {"draft_n": 8, "draft_n_accepted": 2}})
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n: hello\r\n\r\n")
            for event in events:
                self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
                time.sleep(0.03)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}/v1/"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_micro_takes_lists_and_ranges(tiny):
    records = bench("-m", tiny, "micro", "-p", "8-32*2", "-n", 8, "-d", "70,0", "-j", "2-3", "-r", 1, "--profile")
    at_depth = [("decode", 8), ("rows8", 8), ("prefill", 8), ("prefill", 16), ("prefill", 32)]
    wanted = [(*test, depth) for depth in (70, 0) for test in at_depth] + [("streams", 16, 0), ("streams", 24, 0)]
    assert [(r["test"], r["tokens"], r["depth"]) for r in records] == wanted
    decode = records[0]
    assert decode["bandwidth_share"] == pytest.approx(decode["gb_s"] / decode["bandwidth_gb_s"], abs=0.002)
    assert {"ssm_in", "routed experts", "attention", "output"} < set(decode["profile"])
    assert list(decode["profile_floor"]) == list(decode["profile"])
    assert "executor" not in decode
    assert b"'3-1' is not a list" in run("bolt-bench", "micro", "-p", "3-1", status=2).stderr
    assert b"unknown option --url" in run("bolt-bench", "micro", "--url", "a", status=2).stderr


def test_the_ladders_have_exact_sizes_and_no_cached_tokens(tiny):
    start = time.monotonic()
    records = bench("-m", tiny, "ladder", *SMALL)
    elapsed = time.monotonic() - start
    tests = ["decode code", "decode prose", "prefill", "context prefill", "context decode", *["concurrency"] * 2]
    assert [r["test"] for r in records] == tests
    assert [r["prompt_tokens"] for r in records[2:5]] == [700, 900, 900]
    assert {(r["cached_tokens"], len(r["runs"]), r["device"]) for r in records} == {(0, 2, "cpu")}
    assert sum(r["tokens"] / rate for r in records[2:4] for rate in r["runs"]) < elapsed
    assert bench("-m", tiny, "ladder", *SMALL, "--test", "prefill", "--cached")[0]["cached_tokens"] == 699


def test_another_server_gets_the_same_requests(other):
    done = run("bolt-bench", "ladder", "--url", other.url, *SMALL, "-d", "900,9000", status=1)
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert b"estimates" in done.stderr
    assert (records[0]["model"], records[0]["acceptance"]) == ("theirs", 0.25)
    assert records[2]["prompt_tokens"] == pytest.approx(700, rel=0.02)
    assert [r["error"] for r in records if "error" in r] == ["HTTP 400: too long for me"] * 2
    assert records[-1]["streams"] == 3
    texts = [body["messages"][0]["content"] for body in other.bodies]
    assert len({text[:9] for text in texts}) == len(texts)
    assert len({text[9:] for text in texts[-3:]}) == 3
    assert {(b["temperature"], b["top_p"], b["seed"], b["cache_prompt"]) for b in other.bodies} == {
        (1, 0.95, 42, False)
    }


def test_needles_lie_where_they_are_asked_for(other):
    records = bench("needle", "--url", other.url, "-d", 3000, "--positions", "0,50,100")
    assert [(r["needles"], r["position"], r["found"]) for r in records] == [
        (needles, position, 1 / needles) for needles in (1, 4) for position in (0, 50, 100)
    ]
    texts = [body["messages"][0]["content"] for body in other.bodies[1:]]
    assert [text.index("amber vault is") / len(text) for text in texts] == pytest.approx([0, 0.5, 1] * 2, abs=0.04)
    assert [text.count("vault is") for text in texts] == [1] * 3 + [4] * 3


def test_a_run_from_yaml(tiny, tmp_path):
    path = tmp_path / "run.yaml"
    path.write_bytes(
        f"\ufeffModel: {tiny}\r\n\r\ntest: [Prefill]\r\nprompt: [300, 1k]\r\nruns: 5\r\nthink: No\r\n".encode()
    )
    records = bench("ladder", "--run", path, "-r", 1)
    assert [(r["tokens"], len(r["runs"])) for r in records] == [(300, 1), (1024, 1)]
    assert records[0]["settings"]["prompt"] == "300,1024"
    assert records[0]["hardware"]["cpu"]
    for text, cause in [
        ("runs: 0", "'0' is not"),
        ("rums: 1", "no setting 'rums'"),
        ("seed: 2", "twice"),
        ("a: b: c", ""),
    ]:
        path.write_text(f"# mine\nseed: 1\n{text}\n")
        said = refusal("bolt-bench", "ladder", "--run", path)
        assert "run.yaml: line 3: " in said
        assert cause in said


def test_an_interrupted_run_keeps_its_records(tiny, tmp_path):
    command = [BIN / "bolt-bench", "-m", tiny, "ladder", "-p", "200K", "-o", tmp_path / "kept"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
    assert (tmp_path / "kept").read_bytes().startswith(first)
    assert "No such file" in refusal("bolt-bench", "-m", tmp_path / "absent", "ladder")


def log_softmax(rows):
    rows = rows.astype(np.float64)
    return rows - np.log(np.exp(rows).sum(1, keepdims=True))


def test_perplexity_scores_the_second_half_of_whole_windows(tiny):
    text = "".join(np.random.RandomState(SEED).choice(list("0123456789 \n"), 150)) + "."
    (ids,) = ids_of(run("bolt-tokenize", "-m", tiny, stdin=text).stdout)
    windows = [ids[:32], ids[32:64], ids[64:96]]
    rows = zip(logits(tiny, *windows), windows, strict=True)
    losses = np.concatenate([-log_softmax(r)[range(16, 31), w[17:]] for r, w in rows])
    (record,) = bench("-m", tiny, "perplexity", "-c", 32, "--windows", 3, stdin=text.replace("\n", "\r\n"))
    assert record["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    assert record["standard_error"] == pytest.approx(record["perplexity"] * losses.std() / 44**0.5, rel=1e-4)
    assert "a window takes 512" in refusal("bolt-bench", "-m", tiny, "perplexity", "--device", "cpu", stdin=text)


def test_kl(tmp_path):
    rng = np.random.RandomState(SEED)
    base = 3 * rng.randn(40, 500).astype(np.float32)
    moved = base + rng.randn(40, 500).astype(np.float32)
    for name, rows in ("a", base), ("b", moved):
        with (tmp_path / name).open("wb") as file:
            for part in rows[:7], rows[7:7], rows[7:]:
                np.save(file, part)
    each = (np.exp(log_softmax(base)) * (log_softmax(base) - log_softmax(moved))).sum(1)
    (record,) = bench("kl", tmp_path / "a", "-", stdin=(tmp_path / "b").read_bytes())
    assert [record["kl_mean"], record["kl_median"]] == pytest.approx([each.mean(), np.median(each)], rel=1e-4)
    assert record["same_top"] == pytest.approx((base.argmax(1) == moved.argmax(1)).mean())
    assert bench("kl", tmp_path / "a", tmp_path / "a")[0]["kl_mean"] < 1e-12
    assert "ends inside" in refusal("bolt-bench", "kl", tmp_path / "a", "-", stdin=(tmp_path / "b").read_bytes()[:-1])
    np.save(tmp_path / "c.npy", base.astype(np.float64))
    assert "not float32" in refusal("bolt-bench", "kl", tmp_path / "a", tmp_path / "c.npy")


def test_reports(tmp_path):
    hostile = '=x|<b>&",\x1b'
    request = {"prefill_tok_s": 50, "decode_tok_s": 7, "finish": "stop"}
    for name, scale in ("one", 1), ("two", 2):
        records = [
            {"test": "decode", "tokens": 32, "tok_s": r * scale, "settings": {"chunk": name}} for r in (10, 30, 11)
        ]
        lines = map(json.dumps, [*records, request, {"status": 404}, {"test": hostile, "error": hostile}])
        (tmp_path / name).write_text("\ufeffbolt-serve: listening\r\n\r\n" + "\r\n".join(lines))

    def report(kind):
        return run("bolt-bench", "report", "one", "two", "-f", kind, cwd=tmp_path).stdout.decode()

    rows = list(csv.DictReader(io.StringIO(report("csv"))))
    assert [(r["result"], r["least"], r["most"], r["ratio"]) for r in rows[:2]] == [
        ("11", "10", "30", ""),
        ("22", "20", "60", "2"),
    ]
    assert [r["result"] for r in rows[2:6]] == ["50", "50", "7", "7"]
    assert rows[-1]["test"] == "'=x|<b>&\", "
    assert "chunk: one in one, two in two" in report("table")
    assert "\x1b" not in report("table")
    assert len({line.replace("\\|", "").count("|") for line in report("markdown").splitlines() if line[:1] == "|"}) == 1
    texts = [element.text for element in ElementTree.fromstring(report("svg"))]
    assert {"22 (2.00\u00d7)", "failed", '=x|<b>&", '} < set(texts)
    assert "line 2: not valid JSON" in refusal("bolt-bench", "report", stdin='{"a": 1}\n{\n')
