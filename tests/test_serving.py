"""The server's guards, its queue and its ends."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import CHECKED, EMULATED, ids_of, lines_of, logits, refusal, run
from prometheus_client.parser import text_string_to_metric_families
from serving import CHAT, Server, until, user

COMPLETIONS = "/v1/completions"
HELLO = {"messages": [user("Hello")], "max_tokens": 5}
ENDLESS = {"prompt": "a", "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "-c", 200, "--max-body", "64K", "--allow-origin", "https://ui.example", folder=CHECKED) as s:
        yield s


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, '"n"'),
        ({"min_tokens": 3}, '"min_tokens"'),
        ({"temperature": "hot"}, '"temperature"'),
        ({"max_tokens": 1.5}, '"max_tokens"'),
        ({"logit_bias": {"8192": 1}}, "not a token id"),
        ({"stop": ["a"] * 17}, "at most 16"),
        ({"reasoning_effort": "some"}, "effort"),
        ({"messages": []}, "messages"),
        ({"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"name": "a"}], "tool_choice": {"type": "function", "function": {"name": "b"}}}, "no tool b"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"pattern": "a"}}}}, "pattern"),
        ({"messages": [user(json.loads("[" * 100 + "]" * 100))]}, "nested more than 100"),
    ],
)
def test_a_field_is_applied_or_refused(server, fields, cause):
    assert cause in server.refusal(CHAT, HELLO | fields)


def test_fields_that_change_nothing_pass(server):
    extra = {"n": 1, "store": False, "user": "u", "metadata": {}, "stop": None, "tools": [], "seed": 1}
    assert server.json(CHAT, HELLO | extra)["choices"] == server.json(CHAT, HELLO | {"seed": 1})["choices"]


def test_bad_bodies_and_routes(server):
    assert "not valid JSON" in server.refusal(CHAT, b'{"a": "\xff"}')
    assert "JSON object" in server.refusal(CHAT, b"[]")
    assert "65536 bytes" in server.refusal(CHAT, b"", 413, Content_Length="65537")
    assert "larger" in server.refusal(CHAT, iter([b" " * 40000] * 2), 413)
    assert "no such route" in server.refusal("/v2", status=404)
    assert "POST" in server.refusal(CHAT, status=405)
    assert server.json(CHAT + "?beta=true", b"\xef\xbb\xbf" + json.dumps(HELLO).encode())["choices"]


def test_other_sites_and_names_are_kept_out(server):
    assert "--allow-host" in server.refusal("/v1/models", status=403, Host="rebound.example")
    assert server.ask("/v1/models", Host=f"LocalHost:{server.port}").status == 200
    refused = server.ask(CHAT, HELLO, Origin="https://other.example")
    assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (403, None)
    allowed = server.ask(CHAT, None, "OPTIONS", Origin="https://ui.example")
    assert (allowed.status, allowed.getheader("Access-Control-Allow-Origin")) == (204, "https://ui.example")


def test_a_key_guards_all_but_health(tiny, tmp_path):
    assert "needs an API key" in refusal("bolt-serve", "-m", tiny, "--host", "0.0.0.0", "--port", 0)
    (tmp_path / "key").write_text("sesame", encoding="utf-16")
    assert "UTF-16" in refusal("bolt-serve", "-m", tiny, "--port", 0, "--api-key-file", tmp_path / "key")
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame\r\n\r\n")
    with Server(tiny, "--api-key-file", tmp_path / "key") as s:
        assert s.ask("/metrics").status == s.ask(CHAT, HELLO, Authorization="Bearer sesam").status == 401
        assert s.ask(CHAT, HELLO, Authorization="Bearer sesame").status == 200
        assert s.ask("/v1/messages", HELLO, x_api_key="sesame").status == 200
        assert "in use" in refusal("bolt-serve", "-m", tiny, "--port", s.port)


def test_the_context_is_used_to_its_last_token(server):
    error = server.json(COMPLETIONS, {"prompt": [5] * 201, "stream": True}, 400)["error"]
    assert error["code"] == "context_length_exceeded"
    assert "201 tokens" in error["message"]
    assert "context of 200" in error["message"]
    done = server.json(COMPLETIONS, {"prompt": [5] * 190, "max_tokens": 1000, "ignore_eos": True})
    assert (done["usage"]["total_tokens"], done["choices"][0]["finish_reason"]) == (200, "length")


def test_a_reply_is_that_of_bolt_run(server, tiny):
    settings = {"seed": 7, "temperature": 1.3, "top_k": 50, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    options = ["--seed", 7, "--temp", 1.3, "--top-k", 50, "--presence-penalty", 0.5, "--frequency-penalty", 0.2]
    ids = run("bolt-run", "-m", tiny, "--tokens", "-n", 40, *options, stdin=lines_of([5, 6, 7])).stdout
    reply = json.loads(run("bolt-tokenize", "-m", tiny, "--chat", "-d", "--no-think", stdin=ids).stdout)
    done = server.json(COMPLETIONS, {"prompt": [5, 6, 7], "max_tokens": 40} | settings)
    assert (done["choices"][0]["text"], done["usage"]["completion_tokens"]) == (reply["content"], len(ids_of(ids)[0]))


def test_logprobs_are_those_of_the_logits(server, tiny):
    prompt = list(range(1040, 1140))
    body = {"prompt": prompt, "echo": True, "logprobs": 3, "max_tokens": 1, "temperature": 0}
    given = server.json(COMPLETIONS, body)["choices"][0]["logprobs"]
    rows = logits(tiny, prompt)[0].astype(np.float64)
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    assert given["token_logprobs"][0] is None
    wanted = [*rows[range(99), prompt[1:]], rows[-1].max()]
    assert given["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-4)
    assert [max(top.values()) for top in given["top_logprobs"][1:]] == pytest.approx(rows.max(1), abs=1e-4)
    assert len(server.json(COMPLETIONS, body | {"max_tokens": 0})["choices"][0]["logprobs"]["tokens"]) == 100
    chat = server.json(CHAT, HELLO | {"logprobs": True, "top_logprobs": 2, "thinking_budget": 9})["choices"][0]
    assert [len(token["top_logprobs"]) for token in chat["logprobs"]["content"]] == [2] * 5


def test_a_bias_decides_and_broken_characters_are_mended(server):
    for token, text in (1097, "aaa"), (1000 + 0xE4, "\ufffd" * 3):
        body = {"prompt": "x", "max_tokens": 3, "logit_bias": {str(token): 100}}
        assert server.json(COMPLETIONS, body)["choices"][0]["text"] == text


def test_the_log_and_the_metrics_count_and_hold_no_text(tiny):
    with Server(tiny) as s:
        usage = s.json(CHAT, {"messages": [user("confidential")], "max_tokens": 4})["usage"]
        s.refusal(CHAT, {"messages": [user("confidential")], "reasoning_effort": "confidential"})
        s.refusal("/confidential", status=404)
        until(lambda: len(s.records()) == 2 and s.records(None))
        assert sorted((r["status"], r.get("new_tokens")) for r in s.records()) == [(200, 4), (400, None)]
        assert "confidential" not in s.log.read_text()
        families = text_string_to_metric_families(s.ask("/metrics").text)
        samples = {sample.name: sample.value for family in families for sample in family.samples}
        assert samples["bolt_prompt_tokens_total"] == usage["prompt_tokens"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_is_refused_and_a_hang_up_frees_its_place(tiny, stream):
    with Server(tiny, "-j", 1, "--queue", 1) as s:
        held = [s.send(COMPLETIONS, ENDLESS | {"stream": stream}) for _ in range(2)]
        until(lambda: s.metric("requests_waiting") == 1)
        full = s.ask(CHAT, HELLO)
        assert (full.status, full.getheader("Retry-After")) == (429, "1")
        for connection in held:
            connection.close()
        until(lambda: len(s.records(COMPLETIONS)) == 2)
        assert [(r["status"], r["finish"]) for r in s.records(COMPLETIONS)] == [(499, "interrupted")] * 2
        assert s.json(CHAT, HELLO)["choices"]


def test_a_silent_connection_is_closed_but_a_waiting_one_is_pinged(tiny):
    with Server(tiny, "--idle", 1, "-j", 1) as s, socket.create_connection(("127.0.0.1", s.port), 60) as silent:
        busy = s.send(COMPLETIONS, ENDLESS | {"stream": False})
        until(lambda: s.metric("requests_running") == 1)
        whole = s.send(CHAT, HELLO)
        waiting = s.send("/v1/messages", HELLO | {"stream": True}).getresponse()
        assert silent.recv(1) == b""
        until(lambda: waiting.readline() == b"event: ping\n")
        busy.close()
        assert waiting.read().endswith(b'{"type":"message_stop"}\n\n')
        assert whole.getresponse().status == 200


def test_a_reply_goes_on_while_a_long_prompt_is_read(tiny):
    with Server(tiny, "--draft", "off") as s:
        long = s.send(COMPLETIONS, {"prompt": [5] * 200000})
        until(lambda: s.metric("requests_running") == 1)
        assert s.json(CHAT, HELLO)["usage"]["completion_tokens"] == 5
        assert s.metric("requests_running") == 1
        long.close()


def test_sigterm_drains_and_a_second_interrupts(tiny):
    with Server(tiny) as s:
        endless = s.send(COMPLETIONS, ENDLESS | {"stream": False})
        finite = s.send(COMPLETIONS, ENDLESS | {"max_tokens": 500}).getresponse()
        until(lambda: s.metric("requests_running") + s.metric("requests_total") == 2)
        s.process.terminate()
        until(lambda: s.ask("/health").status == 503)
        assert "stopping" in s.refusal(CHAT, HELLO, 503)
        assert finite.read().endswith(b"data: [DONE]\n\n")
        with pytest.raises(subprocess.TimeoutExpired):
            s.process.wait(0.2)
        s.process.terminate()
        assert endless.getresponse().status == 503
        assert s.process.wait(60) == 0


def test_on_a_card_replies_are_the_same_together_alone_and_cached(tiny, monkeypatch):
    monkeypatch.setenv("BOLT_EMU_CARD", "toy86")
    bodies = [{"prompt": [i] * 20, "max_tokens": 3, "seed": i} for i in (20, 21)]
    with Server(tiny, "--device", "cuda", "-j", 2, "-c", 256, folder=EMULATED) as s, ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda body: s.json(COMPLETIONS, body), bodies))
        alone = [s.json(COMPLETIONS, body) for body in bodies]
    assert [r["choices"] for r in together] == [r["choices"] for r in alone]
    assert [r["timings"]["cached_tokens"] for r in alone] == [19, 19]
