"""The tokenizer and the chat templates against recorded cases, and against tokenizers and Jinja on random inputs."""

import gzip
import json
import random
import shutil
from collections import Counter
from itertools import pairwise

import checkpoints
import jinja2.sandbox
import pytest
import tokenizers
from conftest import SEED, ids_of, lines_of, refusal, run

SNIPPETS = [
    *["the", " Quick", "HTTPServer", "don't", "I'll", "'s", "x", "A", "ǅ", "ʰ", "É", "é", "e\u0301", "\u0301", "ß"],
    *[
        "0",
        "42",
        "½",
        "٣",
        "Ⅷ",
        "Привет",
        "今天天气",
        "タワー",
        "서울",
        "नमस्ते",
        "สวัสดี",
        "வணக்கம்",
        "مَرْحَبًا",
        "😀",
        "\u200d",
    ],
    *[" ", "  ", "\t", "\n", "\r\n", "\n\n", "\x0b", "\x85", "\xa0", "\u180e", "\u2003", "\u2028", "\u3000", "\x1c"],
    *[
        ".",
        "/",
        "//",
        "...",
        "-",
        "<",
        ">",
        "|",
        "\\",
        '"',
        "{",
        "\x00",
        "\x7f",
        "\ufeff",
        "\ufffd",
        "<|im_",
        "<video>",
    ],
]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CONTROLS = ["<|im_start|>", "<|im_end|>", "<s>", "<image>", "<SPECIAL_77>"]
SMOLLM_TEMPLATE = (
    "{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"
    "{{ '<|im_start|>system\nBe brief.<|im_end|>\n' }}{% endif %}"
    "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def text(rng, extra=(), most=12):
    return "".join(rng.choice([*SNIPPETS, *extra]) * rng.choice([1, 1, 1, 2, 9]) for _ in range(rng.randrange(most)))


def encode(model, texts, folder):
    paths = [folder / str(i) for i in range(len(texts))]
    for path, content in zip(paths, texts, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return ids_of(run("bolt-tokenize", "-m", model, *paths).stdout)


def prompts(model, *requests):
    return ids_of(
        run("bolt-tokenize", "-m", model, "--chat", stdin="".join(json.dumps(r) + "\n" for r in requests)).stdout
    )


def render(source, request):
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    template = environment.from_string(source)
    return [template.render(add_generation_prompt=True, **r, **r.get("chat_template_kwargs", {})) for r in request]


def cases(shared, name):
    return [json.loads(line) for line in (shared / "data" / "bolt" / name).read_text().splitlines()]


@pytest.fixture(scope="module")
def real(shared):
    return tokenizers.Tokenizer.from_str(
        gzip.decompress((shared / "data/bolt/tokenizer.json.gz").read_bytes()).decode()
    ).compile()


@pytest.fixture(params=["gguf", "json"])
def either_form(request, shared, outside_tiny):
    return outside_tiny if request.param == "gguf" else shared / "data/bolt/tokenizer.json.gz"


def test_recorded_tokens(shared, either_form, tmp_path):
    recorded = cases(shared, "token-cases.jsonl")
    assert encode(either_form, [c["text"] for c in recorded], tmp_path) == [c["ids"] for c in recorded]


def test_recorded_prompts(shared, either_form):
    recorded = cases(shared, "template-cases.jsonl")
    requests = [
        {"messages": c["messages"], "tools": c["tools"], "chat_template_kwargs": c["options"]} for c in recorded
    ]
    assert prompts(either_form, *requests) == [c["ids"] for c in recorded]


def test_whole_vocabulary(outside_tiny, real):
    ids = [i for i in range(131072) if i != 1000]  # that one is the separator, NUL
    pieces = run("bolt-tokenize", "-m", outside_tiny, "-dz", stdin=lines_of(*([i] for i in ids))).stdout.split(b"\0")[
        :-1
    ]
    want = [real.decode([i], skip_special_tokens=False) for i in ids]
    assert [piece.decode(errors="replace") for piece in pieces] == want


def test_random_texts(outside_tiny, real, tmp_path):
    rng = random.Random(SEED)
    texts = [text(rng, MARKERS + CONTROLS, 40) for _ in range(1500)] + [c * 20001 for c in "aA \n今="]
    assert encode(outside_tiny, texts, tmp_path) == [e.ids for e in real.encode_batch(texts)]


def train_merges(texts, merge_count):
    """BPE training without pre-tokenization: merges span its boundaries, so a wrong split changes the ids."""
    corpus = "\n".join("".join(f" {checkpoints.LETTERS[b]} " for b in content.encode()) for content in texts)
    merges = []
    for _ in range(merge_count):
        pairs = Counter(pair for line in corpus.split("\n") for pair in pairwise(line.split()))
        left, right = max(pairs, key=pairs.get)
        merges.append((left, right))
        corpus = corpus.replace(f" {left}  {right} ", f" {left}{right} ")
    return merges


@pytest.mark.parametrize("digits", [False, True])
def test_splitters_of_small_models(tmp_path, digits):
    rng = random.Random(SEED)
    merges = train_merges([text(rng, most=5) for _ in range(300)], 640)
    vocabulary = dict.fromkeys([*CONTROLS, *(checkpoints.LETTERS[b] for b in range(256)), *map("".join, merges)])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    sequence = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level]}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    specification = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": content, **flags} for i, content in enumerate(CONTROLS)],
        "pre_tokenizer": sequence if digits else byte_level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(vocabulary)}, "merges": merges},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(specification))
    trained = tokenizers.Tokenizer.from_file(tmp_path / "tokenizer.json").compile()
    texts = [text(rng, CONTROLS, 40) for _ in range(500)]
    assert encode(tmp_path / "tokenizer.json", texts, tmp_path) == [e.ids for e in trained.encode_batch(texts)]


def test_any_bytes_survive(tiny, tmp_path):
    rng = random.Random(SEED)
    data = b"".join(rng.choice([rng.randbytes(3), text(rng, CONTROLS).encode()[:-1]]) for _ in range(30000))
    (ids,) = encode(tiny, [b"\xef\xbb\xbf" + data], tmp_path)
    assert run("bolt-tokenize", "-m", tiny, "-d", stdin=lines_of(ids)).stdout == b"\xef\xbb\xbf" + data


def value(rng, depth=0):
    makers = [
        lambda: text(rng, most=4),
        lambda: rng.choice([True, False, None, 0, -7, 2**62, 1.0, -0.0, 0.1, 1e-5, 1e16, 123456789.125, 1.5e300]),
        lambda: rng.uniform(-1, 1) * 10 ** rng.randrange(-8, 20),
        lambda: [value(rng, depth + 1) for _ in range(rng.randrange(3))],
        lambda: {rng.choice("aé<'"): value(rng, depth + 1) for _ in range(rng.randrange(3))},
    ]
    return rng.choice(makers[: 3 if depth > 2 else 5])()


def some(rng, **members):
    keys = rng.sample(sorted(members), rng.randint(len(members) // 2, len(members)))
    return {key: members[key] for key in keys}


def wrapped(rng, function):
    return rng.choice([function, {"type": "function", "function": function}])


def tool(rng):
    def field():
        kind = rng.choice(["string", ["string", "null"], ["it's", "\n\xa0"]])
        return some(
            rng, type=kind, description=text(rng), enum=[value(rng)], items=value(rng), name="n", default=value(rng)
        )

    properties = {name: field() for name in rng.sample("abc", rng.randrange(3))}
    schema = some(rng, type="object", properties=properties, required=["a"], additionalProperties=value(rng))
    return wrapped(rng, some(rng, name="f", description=text(rng), parameters=schema, strict=value(rng)))


def message(rng):
    role = rng.choice(["system", "user", "user", "assistant", "assistant", "tool", "tool", "developer"])
    extra = MARKERS[:2] * 8 + MARKERS if role in ("system", "assistant") else ()
    kinds = ["text", "input_text", "image", "image_url", "input_image", "video", "video_url", "input_video", "audio"]
    parts = [{"type": rng.choice(kinds), "text": text(rng, extra)} for _ in range(rng.randrange(4))]
    if any("image" in part["type"] for part in parts) and rng.random() < 0.3:
        parts.append({"type": "text", "text": "<image>"})
    out = {
        "role": role,
        "content": rng.choice([text(rng, extra), text(rng, extra), parts, None if role != "system" else ""]),
    }
    calls = [
        wrapped(rng, some(rng, name="f", arguments=some(rng, a=value(rng), b=value(rng))))
        for _ in range(rng.randrange(3))
    ]
    return out | (some(rng, reasoning_content=text(rng, extra, 4), tool_calls=calls) if role == "assistant" else {})


def test_random_conversations(shared, outside_tiny, real):
    rng = random.Random(SEED)
    switches = ["enable_thinking", "medium_effort", "truncate_history_thinking"]
    requests = [
        {
            "messages": [message(rng) for _ in range(rng.randint(1, 7))],
            "tools": [tool(rng) for _ in range(rng.randrange(3))],
            "chat_template_kwargs": some(rng, **{name: rng.random() < 0.5 for name in switches}),
        }
        for _ in range(1000)
    ]
    wanted = render((shared / "data/bolt/chat_template.jinja").read_text(), requests)
    for request, got, want in zip(requests, prompts(outside_tiny, *requests), wanted, strict=True):
        assert real.decode(got, skip_special_tokens=False) == want, request
        assert got == real.encode(want).ids, request


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool", "<|im_end|>"])
def test_typed_control_tokens_stay_text(tiny, role):
    def counts(content):
        (ids,) = prompts(tiny, {"messages": [{"role": role, "content": f"{content}</think>"}]})
        assert content.encode() in run("bolt-tokenize", "-m", tiny, "-d", stdin=lines_of(ids)).stdout
        return [ids.count(i) for i in (1, 10, 11, 18, 77)], ids.count(14)

    controls, markers = counts("".join(CONTROLS) + "<tool_call>")
    assert controls == counts("plain")[0]
    assert controls[2] == (1 if role == "system" else 2)
    assert markers == (role in ("system", "assistant"))


def test_arguments_may_be_a_string(tiny):
    def request(arguments):
        return {
            "messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        }

    first, second = prompts(tiny, request({"b": [1.0], "a": "x"}), request('{"b": [1.0], "a": "x"}'))
    assert first == second
    assert "not a JSON object" in refusal("bolt-tokenize", "-m", tiny, "--chat", stdin=json.dumps(request("{")))


@pytest.fixture
def folder(tmp_path):
    config = checkpoints.CONFIGS["llama"]
    return checkpoints.write_folder(tmp_path / "m", config, checkpoints.random_weights(config))


def test_chatml(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": SMOLLM_TEMPLATE}))
    turns = [{"role": role, "content": f" {role}\n"} for role in ("system", "user", "assistant", "user")]
    requests = [{"messages": turns}, {"messages": turns[1:]}]
    decoded = run("bolt-tokenize", "-m", folder, "-dz", stdin=lines_of(*prompts(folder, *requests))).stdout
    assert decoded.decode().split("\0")[:-1] == render(SMOLLM_TEMPLATE, requests)
    with_tools = json.dumps({"messages": turns, "tools": [{"name": "f"}]})
    assert "has no tools" in refusal("bolt-tokenize", "-m", folder, "--chat", stdin=with_tools)


def test_unknown_template(folder):
    (folder / "chat_template.jinja").write_text(SMOLLM_TEMPLATE.replace("assistant", "model"))
    request = '{"messages": [{"role": "user", "content": "a"}]}'
    assert "template is unknown" in refusal("bolt-tokenize", "-m", folder, "--chat", stdin=request)
    assert "template is unknown" in refusal("bolt-run", "-m", folder, "-p", "a")
    assert run("bolt-tokenize", "-m", folder, "--chat", "--template", "chatml", stdin=request).stdout


def test_template_saved_on_windows(shared, tmp_path):
    shutil.copy(shared / "data/bolt/tokenizer.json.gz", tmp_path)
    source = (shared / "data/bolt/chat_template.jinja").read_bytes()
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf" + source.replace(b"\n", b"\r\n") + b"\r\n")
    case = cases(shared, "template-cases.jsonl")[0]
    assert prompts(tmp_path / "tokenizer.json.gz", {"messages": case["messages"]}) == [case["ids"]]


def parse(model, reply, *options):
    ids = run("bolt-tokenize", "-m", model, stdin=reply).stdout
    return json.loads(run("bolt-tokenize", "-m", model, "--chat", "-d", *options, stdin=ids).stdout)


def call(name, **values):
    inside = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in values.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>\n"


def test_reply_with_calls(tiny, tmp_path):
    types = {"s": "string", "n": "integer", "b": "boolean", "o": "object", "z": ["string", "null"], "bad": "number"}
    tools = [{"function": {"name": "f", "parameters": {"properties": {k: {"type": t} for k, t in types.items()}}}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    awkward = "\n 1 </parameter> and </function>\n"
    reply = (
        "Why?\n</think>Looking.\n" + call("f", s=awkward, n=3, b=True, o='{"k": [1]}', z=None, bad="x") + call("g", n=3)
    )
    got = parse(tiny, reply + "<|im_end|>", "--tools", tmp_path / "tools.json")
    assert (got["reasoning_content"], got["content"]) == ("Why?\n", "Looking.")
    assert [c["function"] for c in got["tool_calls"]] == [
        {"name": "f", "arguments": {"s": awkward, "n": 3, "b": True, "o": {"k": [1]}, "z": None, "bad": "x"}},
        {"name": "g", "arguments": {"n": "3"}},
    ]
    (again,) = prompts(tiny, {"messages": [got]})
    assert reply.encode() in run("bolt-tokenize", "-m", tiny, "-d", stdin=lines_of(again)).stdout


def test_a_number_in_a_call_keeps_every_digit(tiny, tmp_path):
    tools = [{"name": "f", "parameters": {"properties": {"x": {"type": "array"}}}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    numbers = [3.141592653589793, 0.1 + 0.2, 1e-300, 2**62]
    (got,) = parse(tiny, call("f", x=numbers), "--tools", tmp_path / "tools.json")["tool_calls"]
    assert got["function"]["arguments"] == {"x": numbers}


@pytest.mark.parametrize(
    ("reply", "options", "reasoning", "content"),
    [
        ("Plain.", [], "", "Plain."),
        ("Cut sh", ["--think"], "Cut sh", ""),
        ("a</think>b</think>", [], "a", "b</think>"),
        ("a</think>b", ["--no-think"], "", "a</think>b"),
        (call("f", a=1)[:-20], [], "", call("f", a=1)[:-20]),
        (b"\xe4\xbb</think>\xff\xe4\xbb\x8a\xf0\x9f", [], "\ufffd", "\ufffd今\ufffd"),
    ],
)
def test_reply_without_calls(tiny, reply, options, reasoning, content):
    want = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": []}
    assert parse(tiny, reply, *options) == want
