"""A model of random weights tries everything, so whatever it manages to write under a schema tests the mask."""

import json
import random

import jsonschema
import pytest
from conftest import CHECKED, SEED, refusal, run
from serving import CHAT, Server, user

TREE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, folder=CHECKED) as running:
        yield running


def tagged(name, schema):
    return {"type": "object", "properties": {"tag": {"const": name}, "value": schema}, "required": ["tag", "value"]}


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    least, names = rng.randrange(3), rng.sample(["a", "b c", 'q"', "é", "ab"], rng.randrange(1, 4))
    return rng.choice(
        [
            lambda: {"type": rng.choice(["integer", "number", "boolean", "null", ["null", "integer"]])},
            lambda: {"type": "string", "minLength": least, "maxLength": least + rng.randrange(4)},
            lambda: {"enum": rng.sample([1, 1.5, "x", "xy", None, {"k": [True]}, "\n世"], 3)},
            lambda: {"const": rng.choice([0, "", [1]])},
            lambda: {"$ref": "#/$defs/leaf"},
            lambda: {"oneOf": [tagged(name, inner()) for name in names]},
            lambda: {"anyOf": [inner(), inner()]},
            lambda: {"type": "array", "items": inner(), "minItems": least, "maxItems": least + rng.randrange(2)},
            lambda: {
                "type": "object",
                "properties": {name: inner() for name in names},
                "required": names[least:],
                "additionalProperties": False,
            },
        ][: 5 if depth > 2 else None]
    )()


def reply(server, seed, **fields):
    """Blanks are made rare, and the ends of things likely, so that replies are short."""
    bias = {1000 + ord(c): 6 for c in '"}]<'} | {1000 + ord(c): -4 for c in " \t\n"}
    body = {"messages": [user("a")], "seed": seed, "thinking_budget": seed % 3, "max_tokens": 2000, "top_p": 1}
    return server.json(CHAT, body | {"logit_bias": bias} | fields)["choices"][0]


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def test_every_answer_fits_its_schema(server):
    rng = random.Random(SEED)
    for seed in range(40):
        schema = {"type": "array", "items": random_schema(rng), "minItems": 1, "maxItems": 2}
        schema = TREE if seed < 3 else schema | {"$defs": {"leaf": {"type": "boolean"}}}
        choice = reply(server, seed, response_format=formatted(schema))
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_any_object(server):
    for seed in range(5):
        assert (
            type(json.loads(reply(server, seed, response_format={"type": "json_object"})["message"]["content"])) is dict
        )


def test_a_forced_call_fits_its_tool(server):
    properties = {
        "n": {"type": "integer"},
        "on": {"type": "boolean"},
        "mode": {"enum": ["1", "b"]},
        "tree": {"const": [1]},
    }
    schema = {"type": "object", "properties": properties, "required": ["n", "mode"]}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("get", "getter")]
    for seed in range(10):
        named = {"type": "function", "function": {"name": "get"}}
        choice = reply(server, seed, tools=tools, tool_choice=named if seed % 2 else "required")
        calls = [call["function"] for call in choice["message"]["tool_calls"]]
        assert choice["finish_reason"] == "tool_calls"
        assert not seed % 2 or [call["name"] for call in calls] == ["get"]
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "minimum": 3}, "minimum"),
        ({"$ref": "https://example.org/s"}, "$ref"),
        ({"$ref": "#"}, "no value fits"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "no value fits"),
        ({"type": "text"}, "the type text"),
        ({"type": "string", "enum": [1]}, "no value fits"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ],
)
def test_what_would_not_be_enforced_is_refused(server, schema, cause):
    assert cause in server.refusal(
        CHAT, {"messages": [user("a")], "max_tokens": 1, "response_format": formatted(schema)}
    )


def test_bolt_run_takes_a_schema(tiny, tmp_path):
    (tmp_path / "s.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(TREE, indent=1).replace("\n", "\r\n").encode())
    options = ["-m", tiny, "-p", "a", "--think-budget", 3, "--seed", SEED, "--json-schema", tmp_path / "s.json"]
    texts = {run("bolt-run", *options, "--draft", draft).stdout for draft in ("copy", "off")}
    jsonschema.validate(json.loads(texts.pop()), TREE)
    assert not texts
    (tmp_path / "s.json").write_text('{"not": {}}')
    assert "s.json: not supported in a schema: the keyword not" in refusal("bolt-run", *options)
