"""The prefix cache: what is read only once, and that no reply changes."""

import json
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import scripted
from conftest import CHECKED, SEED, refusal, run
from serving import CHAT, Server, until, user

COMPLETIONS = "/v1/completions"


def prose(seed, size):
    return "".join(random.Random(f"{SEED} {seed}").choices("0123456789 ,.", k=size))


def ask(server, *messages, **fields):
    return server.json(CHAT, {"messages": messages, "max_tokens": 12, "seed": 1} | fields)


def system(text):
    return {"role": "system", "content": text}


def fresh(done):
    return done["timings"]["prompt_tokens"] - done["timings"]["cached_tokens"]


def cold(model, *messages):
    with Server(model) as server:
        return ask(server, *messages)["choices"]


def test_a_long_tool_loop_reads_only_its_new_tokens(tmp_path):
    tools, ending = [{"name": "look", "parameters": {"properties": {"n": {"type": "integer"}}}}], " and so it goes on"
    result = [user("-"), {"role": "assistant", "content": ""}, {"role": "tool", "content": ending}]
    reply = "Once more.\n</think>Looking.\n" + scripted.call("look", n=1)
    model = scripted.write(tmp_path / "model", [({"messages": m}, reply) for m in (result, [user(ending)])])
    messages, read = [system(prose(0, 500)), user(ending)], 0
    with Server(model, "--cache-memory", "8M") as s:
        for step in range(50):
            done = ask(s, *messages, tools=tools, max_tokens=100)
            assert done["choices"][0]["finish_reason"] == "tool_calls"
            assert done["timings"]["cached_tokens"] == read
            read = done["usage"]["total_tokens"]
            messages += [done["choices"][0]["message"], {"role": "tool", "content": prose(step, 30) + ending}]
            ask(s, system("Write a title."), user(prose(-step, 80)), max_tokens=2)
            assert s.metric("cache_bytes") <= 8 << 20


def test_a_new_turn_goes_back_to_the_last_one(tiny):
    messages = [system(prose(0, 300))]
    with Server(tiny, folder=CHECKED) as s:
        for turn in range(4):
            messages.append(user(prose(turn, 200)))
            done = ask(s, *messages)
            assert turn == 0 or fresh(done) < 200 + 80
            messages.append(done["choices"][0]["message"] | {"content": "Yes."})
        other = ask(s, messages[0], user("Something else."))
        assert fresh(other) < 40
    assert done["choices"] == cold(tiny, *messages[:-1])
    assert other["choices"] == cold(tiny, messages[0], user("Something else."))


def test_requests_that_share_a_new_prefix_read_it_once(tiny):
    texts = [prose(0, 6000) + word for word in "abcdef"]
    with Server(tiny) as s, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda text: ask(s, user(text)), texts))
    assert sum(map(fresh, replies)) < replies[0]["usage"]["prompt_tokens"] + 6 * 40
    assert replies[3]["choices"] == cold(tiny, user(texts[3]))


def test_a_hang_up_keeps_what_was_read(tiny):
    prompt = random.Random(SEED).choices(range(1000, 2000), k=100000)
    with Server(tiny) as s:
        connection = s.send(COMPLETIONS, {"prompt": prompt})
        until(lambda: s.metric("requests_running") == 1)
        ask(s, user("This takes some passes."))
        connection.close()
        assert until(lambda: s.records(COMPLETIONS))[0]["new_tokens"] == 0
        connection = s.send(COMPLETIONS, {"prompt": prompt})
        until(lambda: s.metric("requests_running") == 1)
        ask(s, user("So does this."))
        connection.close()
        until(lambda: len(s.records(COMPLETIONS)) == 2)
        assert s.records(COMPLETIONS)[1]["cached_tokens"] > 0


def test_a_folder_outlasts_the_server_and_drops_what_is_damaged(tiny, tmp_path):
    folder, preamble = tmp_path / "made" / "cache", system(prose(0, 1000))
    wanted = cold(tiny, preamble, user("Two"))

    def restart(model=tiny):
        with Server(model, "--cache-dir", folder, folder=CHECKED) as s:
            return ask(s, preamble, user("Two"))

    with Server(tiny, "--cache-dir", folder) as s:
        ask(s, preamble, user("One"))
        s.process.kill()
        s.process.wait()
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    done = restart()
    assert (fresh(done) < 40, done["choices"]) == (True, wanted)

    sound = file.read_bytes()
    for damaged in sound[:-1], sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:], b"":
        file.write_bytes(damaged)
        done = restart()
        assert (done["timings"]["cached_tokens"], done["choices"]) == (0, wanted)
    run("bolt-convert", "--stand-in", "tiny", "--seed", 2, "-o", tmp_path / "other.gguf")
    assert restart(tmp_path / "other.gguf")["timings"]["cached_tokens"] == 0


def test_bolt_run_uses_the_folder_and_keeps_it_bounded(tiny, tmp_path):
    folder = tmp_path / "cache"

    def answer(seed, *options):
        arguments = ["-s", prose(seed, 1000), "-p", "Hi", "-n", 9, "--seed", 1, "--timing", "-", "--cache-dir", folder]
        done = run("bolt-run", "-m", tiny, *arguments, *options)
        return done.stdout, next(json.loads(line) for line in done.stderr.splitlines() if line.startswith(b"{"))

    (first, before), (second, after) = answer(0), answer(0)
    assert (first, before["cached_tokens"]) == (second, 0)
    assert after["cached_tokens"] > after["prompt_tokens"] - 40
    limit = 5 * max(file.stat().st_size for file in folder.iterdir()) // 2
    (folder / "notes").write_text("mine")
    for seed in 1, 2, 3:
        answer(seed, "--cache-dir-size", limit)
    assert limit / 2 < sum(file.stat().st_size for file in folder.glob("*.snapshot")) <= limit
    assert (folder / "notes").read_text() == "mine"
    folder.chmod(0o777)
    assert "not everyone can write" in refusal("bolt-run", "-m", tiny, "-p", "a", "--cache-dir", folder)


@pytest.mark.parametrize("memory", ["1K", "2M"])
def test_a_small_cache_changes_no_reply(tiny, memory):
    rng = random.Random(SEED)
    prompts = [[user(prose(rng.randrange(3), 300) + prose(rng.randrange(3), 100))] for _ in range(10)]
    with Server(tiny) as roomy, Server(tiny, "--cache-memory", memory, folder=CHECKED) as small:
        assert [ask(small, *p)["choices"] for p in prompts] == [ask(roomy, *p)["choices"] for p in prompts]
