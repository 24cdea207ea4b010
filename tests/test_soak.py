"""Many clients at once.  $BOLT_SOAK_SECONDS makes it last longer, and -s shows its figures."""

import os
import random
import re
import shutil
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import BIN, CHECKED, SEED, TESTS, THREADED
from serving import CHAT, Client, Server, until, user

SECONDS = float(os.environ.get("BOLT_SOAK_SECONDS", "4"))
ROUTES = [CHAT, "/v1/messages", "/v1/responses", "/v1/completions"]


def random_request(rng):
    def text(size):
        return "".join(random.Random(rng.randrange(4)).choices("0123456789 é", k=size))

    route, messages = rng.choice(ROUTES), [user(text(90) + text(rng.randrange(40)))]
    body = {"seed": rng.randrange(99), "max_tokens": rng.randrange(1, 40), "stream": rng.random() < 0.5}
    body |= rng.choice([{}, {"temperature": 0}, {"presence_penalty": 1}, {"response_format": {"type": "json_object"}}])
    given = {"/v1/responses": {"input": messages}, "/v1/completions": {"prompt": messages[0]["content"]}}
    return route, body | given.get(route, {"messages": messages})


def said(response):
    """All of its text, however a stream has cut that up."""
    strings = re.findall(r'"(?:content|reasoning_content|text|thinking)":"((?:[^"\\]|\\.)*)"', response.text)
    return response.status, "".join(strings)


def resident(process):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def misbehave(server, rng, route, body):
    if rng.random() < 0.5:
        wrong = rng.choice([b"{", b"[" * 999, body | {"top_p": 2}, body | {"prompt": [], "messages": 1, "input": 1}])
        assert server.ask(route, wrong).status == 400
        return "bad"
    connection = server.send(route, body | {"max_tokens": 900, "ignore_eos": True})
    time.sleep(rng.random() / 5)
    connection.close()
    return "hung up"


@pytest.mark.parametrize("folder", [BIN, CHECKED, THREADED], ids=["plain", "addresses", "threads"])
def test_32_clients_on_8_slots(tiny, folder):
    requests = [random_request(random.Random(f"{SEED} {i}")) for i in range(40)]
    with Server(tiny, "-j", 1, "--draft", "off", "--cache-memory", "1K") as alone:
        wanted = [said(alone.ask(*request)) for request in requests]
    assert {status for status, _ in wanted} == {200}

    def client(number):
        rng, counts = random.Random(f"{SEED} client {number}"), Counter()
        while not counts or time.monotonic() < end:
            i = rng.randrange(len(requests))
            if rng.random() < 0.25:
                counts[misbehave(server, rng, *requests[i])] += 1
            else:
                assert said(server.ask(*requests[i])) == wanted[i]
                counts["equal"] += 1
        return counts

    with (
        Server(tiny, "-j", 8, "-c", 2048, "--cache-memory", "8M", folder=folder) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        end, memory = time.monotonic() + SECONDS, []
        clients = pool.map(client, range(32))
        for _ in range(10):
            time.sleep(SECONDS / 10)
            memory.append(round(resident(server.process)))
        print(dict(sum(clients, Counter())), "MiB:", memory)
        until(lambda: server.metric("requests_running") == 0)
        assert all(record["status"] < 500 for route in ROUTES for record in server.records(route))
        assert folder != BIN or SECONDS < 60 or memory[-1] < 1.05 * max(memory[:3])


@pytest.mark.skipif(not shutil.which("haproxy"), reason="haproxy is not installed")
def test_replicas_behind_the_manuals_haproxy(tiny, tmp_path):
    manual = (TESTS.parent / "man" / "bolt-serve.1").read_text()
    config = re.search(r"^global\n.*?(?=^\.Ed)", manual, re.MULTILINE | re.DOTALL)[0].replace("\\e", "\\")

    def turn(number, length):
        messages = [{"role": "system", "content": "Be brief."}, user(f"Talk {number}. " * 20)]
        messages += [{"role": "assistant", "content": "Yes."}, user("Go on. " * 20)] * length
        return router.json(CHAT, {"messages": messages, "max_tokens": 6, "seed": 1})

    with Server(tiny) as one, Server(tiny) as two, socket.create_server(("127.0.0.1", 0)) as door:
        config = re.sub(r"bind \S+", f"bind fd@{door.fileno()}", config)
        config = config.replace("one.lan:8080", f"127.0.0.1:{one.port}").replace(
            "two.lan:8080", f"127.0.0.1:{two.port}"
        )
        (tmp_path / "cfg").write_text(config)
        router = Client(door.getsockname()[1])
        with subprocess.Popen(["haproxy", "-db", "-f", tmp_path / "cfg"], pass_fds=[door.fileno()]) as proxy:
            try:
                first = [turn(number, 0) for number in range(16)]
                second = [turn(number, 1) for number in range(16)]
                for before, after in zip(first, second, strict=True):
                    assert after["timings"]["cached_tokens"] > before["usage"]["prompt_tokens"] - 8
                assert min(one.metric("requests_total"), two.metric("requests_total")) > 0
                with ThreadPoolExecutor(4) as pool:
                    again = pool.map(lambda number: turn(number % 16, 1)["choices"], range(64))
                    until(lambda: one.metric("requests_total") + two.metric("requests_total") > 32 + 8)
                    one.process.kill()
                    assert list(again) == [done["choices"] for done in second] * 4
                one.process.wait()
            finally:
                proxy.kill()
