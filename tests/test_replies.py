"""bolt-run's replies: lines of ids, one message, and the chat on a pseudo-terminal."""

import json
import os
import random
import select
import subprocess
import time
from pathlib import Path

import checkpoints
import numpy as np
import pexpect
import pytest
from conftest import BIN, SEED, ids_of, lines_of, logits, run

THOUGHT = ["\n", "h", "m", "</think>", "O", "K", "\x1b", "!", "<|im_end|>"]


def generate(model, *prompts, options=()):
    return ids_of(run("bolt-run", "-m", model, "--tokens", "--ignore-eos", *options, stdin=lines_of(*prompts)).stdout)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return checkpoints.write_scripted(tmp_path_factory.mktemp("scripted"), THOUGHT)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """It thinks in a loop and, once made to stop, answers in one."""
    return checkpoints.write_scripted(tmp_path_factory.mktemp("endless"), "\nhmh", ["</think>", *"abca"])


def test_greedy_tokens_follow_the_logits(tiny):
    (reply,) = generate(tiny, [5, 1500], options=["--temp", 0, "-n", 80])
    assert logits(tiny, [5, 1500, *reply[:-1]])[0][1:].argmax(1).tolist() == reply


def test_penalties(tiny):
    options = ["--temp", 0, "-n", 300, "--repeat-penalty", 0.8, "--presence-penalty", -1, "--frequency-penalty", 0.75]
    (reply,) = generate(tiny, [5], options=options)
    assert len(set(reply)) < len(reply)
    for i, row in enumerate(logits(tiny, [5, *reply[:-1]])[0]):
        counts = np.bincount(np.array(reply[:i], int), minlength=len(row))
        changed = np.where(row > 0, row / 0.8, row * 0.8) + 1 - 0.75 * counts
        assert np.where(counts > 0, changed, row).argmax() == reply[i]


def test_a_reply_does_not_depend_on_its_neighbours(tiny):
    rng = random.Random(SEED)
    prompts = [rng.choices(range(8192), k=rng.choice([0, 1, 5, 70, 200])) for _ in range(14)]
    settings = ["--seed", 7, "-n", 40]
    alone = [generate(tiny, p, options=settings)[0] for p in prompts]
    assert [len(reply) for reply in alone] == [40 if p else 0 for p in prompts]
    assert generate(tiny, *prompts, options=[*settings, "-j", 5, "--chunk", 33, "-t", 3]) == alone
    assert generate(tiny, *prompts, options=["--seed", 8, "-n", 40]) != alone


def test_the_recorded_seed_repeats_a_reply(tiny, tmp_path):
    first = generate(tiny, [5], [5, 6], options=["-n", 9, "--timing", tmp_path / "t"])
    one, two = records(tmp_path / "t")
    assert (one["prompt_tokens"], two["prompt_tokens"], one["new_tokens"], one["finish"]) == (1, 2, 9, "length")
    assert generate(tiny, [5], [5, 6], options=["-n", 9, "--seed", one["seed"]]) == first
    assert generate(tiny, [5], [5, 6], options=["-n", 9]) != first


def test_a_line_is_answered_before_the_next_arrives(tiny):
    command = [BIN / "bolt-run", "-m", tiny, "--tokens", "-j", "4", "-n", "3", "--ignore-eos"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as stage:
        for _ in range(2):
            stage.stdin.write(b"5 6\n")
            assert select.select([stage.stdout], [], [], 60)[0]
            assert len(stage.stdout.readline().split()) == 3
    assert stage.returncode == 0


def test_only_the_answer_goes_to_a_pipe(scripted):
    done = run("bolt-run", "-m", scripted, "--device", "cpu", stdin="Hello")
    assert (done.stdout, done.stderr) == (b"OK\x1b!\n", b"")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        (["-n", 20], b"abcab\n"),
        (["-c", 52], b"abcab\n"),
        (["-n", 8, "--think-budget", 3], b"abca\n"),
        (["-n", 8, "--think-budget", 100], b"\n"),
        (["-n", 4, "--no-think"], b"abca\n"),
    ],
)
def test_thinking_leaves_room_for_the_answer(endless, options, answer):
    done = run("bolt-run", "-m", endless, "-p", "x", *options)
    assert done.stdout == answer
    assert b"cut short" in done.stderr


def test_stop_texts_end_the_answer_and_not_the_thinking(endless):
    stops = ["--stop", "mh", "--stop", "bcx", "--stop", "cab", "--think-budget", 9]
    done = run("bolt-run", "-m", endless, "-p", "x", *stops)
    assert done.stdout == b"ab\n"
    assert b"cut short" not in done.stderr
    assert b"thinking was ended at its budget" in done.stderr
    start = [checkpoints.token("</think>")]
    assert generate(endless, start, options=stops) == [[checkpoints.token(c) for c in "abcab"]]


def test_one_message_is_the_pipeline(tiny, tmp_path):
    (tmp_path / "file").write_bytes(b"\xef\xbb\xbfthree\r\nfour\r\n")
    settings = ["--seed", 3, "-n", 30, "--no-think"]
    direct = run(
        "bolt-run", "-m", tiny, *settings, "-s", "Be kind.", "-p", "one", "-", tmp_path / "file", stdin="two\n"
    )
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "one\n\ntwo\n\nthree\nfour"}]
    ids = run("bolt-tokenize", "-m", tiny, "--chat", "--no-think", stdin=json.dumps({"messages": messages})).stdout
    reply = run("bolt-run", "-m", tiny, "--tokens", *settings, stdin=ids).stdout
    message = json.loads(run("bolt-tokenize", "-m", tiny, "--chat", "-d", stdin=reply).stdout)
    assert direct.stdout.decode() == message["content"] + "\n"


class Chat:
    def __init__(self, model, folder, *options):
        self.folder = folder
        arguments = ["-m", str(model), "--timing", str(folder / "timing"), *map(str, options)]
        environment = os.environ | {"TERM": "xterm", "LC_ALL": "C"}
        self.child = pexpect.spawn(str(BIN / "bolt-run"), arguments, env=environment, cwd=folder, timeout=120)
        self.child.delaybeforesend = None
        self.wait()

    def wait(self):
        self.child.expect(rb"\x1b\[\?2004h.*> ")
        return self.child.before.decode()

    def type(self, keys):
        self.child.send(keys.encode() + b"\r")
        return self.wait()

    def messages(self):
        assert "saved" in self.type("/save saved.json")
        return json.loads((self.folder / "saved.json").read_text())

    def leave(self):
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        assert self.child.wait() == 0
        return records(self.folder / "timing")


def test_chat_shows_thinking_dimmed_and_no_escapes(scripted, tmp_path):
    chat = Chat(scripted, tmp_path, "-s", "Be kind.")
    shown = chat.type("héllo 今")
    assert "\x1b[2mh\x1b[0m" in shown
    assert "OK\ufffd!" in shown
    assert "tokens/s" in shown
    assert "thinking off" in chat.type("/think")
    assert "\x1b[2mh\x1b[0m" not in chat.type("/usr/bin is what?")
    assert chat.messages() == [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "héllo 今"},
        {"role": "assistant", "content": "OK\x1b!", "reasoning_content": "hm"},
        {"role": "user", "content": "/usr/bin is what?"},
        {"role": "assistant", "content": "OK\x1b!"},
    ]
    chat.type("/reset")
    assert [m["role"] for m in chat.messages()] == ["system"]
    chat.leave()


def test_chat_takes_several_lines_as_one_message(scripted, tmp_path):
    chat = Chat(scripted, tmp_path)
    for keys in ("\x1b[200~a\r\tb\r\r/c\x1b[201~", "d\re", "f\\\rg", "h\x1b\ri", "\x1b[A\x01j"):
        chat.type(keys)
    assert [m["content"] for m in chat.messages()[::2]] == ["a\n\tb\n\n/c", "d\ne", "f\ng", "h\ni", "jh\ni"]
    chat.leave()
    assert (tmp_path / ".local/state/bolt/history").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("mode", ["on", "off", "medium"])
def test_a_turn_reads_only_its_own_tokens_and_loses_nothing(tiny, tmp_path, mode):
    chat = Chat(tiny, tmp_path, "--seed", 5, "-n", 120, "--ignore-eos")
    for keys in (f"/think {mode}", "first " * 40, "second " * 40, "third"):
        chat.type(keys)
    messages = chat.messages()
    chat.type("/retry")
    assert chat.messages()[:-1] == messages[:-1]
    assert chat.messages()[-1] != messages[-1]
    *_, third, retry = chat.leave()
    assert third["prompt_tokens"] > 200
    overhead = 40 if mode == "medium" else 16  # the template's own, in a vocabulary of short tokens
    assert third["prompt_tokens"] - third["cached_tokens"] <= overhead
    assert retry["prompt_tokens"] - retry["cached_tokens"] <= overhead

    switches = {"enable_thinking": mode != "off", "medium_effort": mode == "medium"}
    request = json.dumps({"messages": messages[:-1], "chat_template_kwargs": switches})
    (ids,) = ids_of(run("bolt-tokenize", "-m", tiny, "--chat", stdin=request).stdout)
    (cold,) = generate(tiny, ids, options=["--seed", 5, "-n", 120, "--think-budget", 89])
    options = ["--no-think"] if mode == "off" else []
    parsed = json.loads(run("bolt-tokenize", "-m", tiny, "--chat", "-d", *options, stdin=lines_of(cold)).stdout)
    assert parsed["content"] == messages[-1]["content"]


def test_ctrl_c_keeps_the_conversation(endless, tmp_path):
    chat = Chat(endless, tmp_path, "--no-think")
    chat.child.send("half a thought")
    chat.child.expect("thought")
    while "(sleeping)" not in Path(f"/proc/{chat.child.pid}/status").read_text():  # Ctrl-C has to break into a read
        time.sleep(0.01)
    chat.child.sendintr()
    chat.wait()
    chat.child.send("go\r")
    chat.child.expect("abcabc")
    chat.child.sendintr()
    assert "stopped" in chat.wait()
    question, answer = chat.messages()
    assert question["content"] == "go"
    assert answer["content"].startswith("abcabc")
    assert chat.leave()[0]["finish"] == "interrupted"


def test_chat_survives_mistakes(scripted, tmp_path):
    (tmp_path / "notes.txt").write_text("precious")
    (tmp_path / "good.json").write_bytes(b'\xef\xbb\xbf[\r\n{"role": "user", "content": "a"}\r\n]\r\n')
    chat = Chat(scripted, tmp_path, "-c", 100)
    for keys, answer in {
        "/retry": "nothing to retry",
        "/nonsense": "not a command",
        "/save": "usage: /save FILE",
        "/think hard": "on, off or medium",
        "/save notes.txt": "left alone",
        "/save no/such/folder": "No such file",
        "/load notes.txt": "not valid JSON",
        "x" * 200: "longer than the context of 100",
        "/HELP": "/reset",
    }.items():
        assert answer in chat.type(keys)
    assert chat.messages() == []
    assert (tmp_path / "notes.txt").read_text() == "precious"
    assert "loaded 1 " in chat.type("/load ~/good.json")
    assert "OK" in chat.type("/retry")
    chat.leave()
