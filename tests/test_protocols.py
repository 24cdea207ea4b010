"""The wire protocols, through the official clients, on a model that follows a script."""

import json

import anthropic
import openai
import pydantic
import pytest
import scripted
from conftest import CHECKED
from scripted import call
from serving import CHAT, Server, user

TYPES = {"path": "string", "lines": "integer", "force": "boolean", "tags": "array", "text": "string"}
SCHEMA = {"type": "object", "properties": {k: {"type": t} for k, t in TYPES.items()}, "required": ["path"]}
FUNCTIONS = [{"name": name, "description": "A tool.", "parameters": SCHEMA} for name in ("read", "write")]
TOOLS = [{"type": "function", "function": f} for f in FUNCTIONS]
TYPED = {"path": "123", "lines": 40, "force": True, "tags": ["a", {"b": None}]}
TRICKY = {"path": "t.xml", "text": " é</parameter>\nx</function>\n</tool_call></think><tool_call>\r\n\n"}
BARE = call("read", path="bare").removeprefix("<tool_call>\n").removesuffix("\n</tool_call>\n")
GREETING = "Hello there, 世界! One. Two."
REPLIES = {
    "greet": f"A greeting.\n</think>{GREETING}",
    "calls": "Both files.\n</think>Looking.\n" + call("read", **TYPED) + call("write", **TRICKY),
    "early": "I will look\n" + call("read", path="early"),
    "aside": "Like so\n" + call("write", path="aside") + "but better not.\n</think>Nothing to do.",
    "naked": "Quickly.\n</think>" + BARE,
    "shape": 'In JSON.\n</think>{"city": "Oslo", "rank": 3}',
}
RESULT = "it is done"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    result = [user("-"), {"role": "assistant", "content": ""}, {"role": "tool", "content": RESULT}]
    scripts = [({"messages": [user(f"Please do this now: {key}")]}, reply) for key, reply in REPLIES.items()]
    scripts += [
        ({"messages": result}, "That worked.\n</think>All finished."),
        ({"messages": [ask("greet")], **NO_THINKING}, "Hello at once."),
    ]
    with Server(scripted.write(tmp_path_factory.mktemp("scripted"), scripts), folder=CHECKED) as running:
        yield running


def ask(key):
    return user(f"Please do this now: {key}")


@pytest.fixture
def oai(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0, _strict_response_validation=True)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def chat(oai, streamed):
    def complete(*messages, **options):
        if not streamed:
            return oai.chat.completions.create(model="x", messages=messages, **options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in oai.chat.completions.create(model="x", messages=messages, **usage, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return complete


@pytest.fixture
def respond(oai, streamed):
    def create(items, **options):
        if not streamed:
            return oai.responses.create(model="x", input=items, **options)
        with oai.responses.stream(model="x", input=items, **options) as stream:
            events = list(stream)
        assert [e.sequence_number for e in events] == list(range(len(events)))
        whole = events[-1].response
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == whole.output_text
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [i.id for i in whole.output]
        return whole

    return create


@pytest.fixture
def message(claude, streamed):
    def create(*messages, **options):
        options = {"model": "claude-any", "max_tokens": 2000, "messages": messages} | options
        if not streamed:
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    return create


def calls_of(completion):
    calls = completion.choices[0].message.tool_calls or []
    return [(c.function.name, json.loads(c.function.arguments)) for c in calls]


def test_chat_keeps_reasoning_apart(chat, server):
    done = chat(ask("greet"))
    choice = done.choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("A greeting.\n", GREETING)
    assert choice.finish_reason == "stop"
    assert done.usage.prompt_tokens == server.json("/tokenize", {"messages": [ask("greet")]})["count"]
    assert done.usage.completion_tokens == server.json("/tokenize", {"prompt": REPLIES["greet"]})["count"]
    assert chat(ask("greet")).usage.prompt_tokens_details.cached_tokens == done.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "off", [NO_THINKING, {"reasoning_effort": "none"}, {"enable_thinking": False}, {"reasoning": {"enabled": False}}]
)
def test_thinking_is_turned_off_under_each_name(chat, off):
    assert chat(ask("greet"), extra_body=off).choices[0].message.content == "Hello at once."


@pytest.mark.parametrize("name", ["thinking_token_budget", "thinking_budget", "thinking_budget_tokens"])
def test_a_budget_ends_the_thinking(chat, name):
    assert chat(ask("greet"), max_tokens=9, extra_body={name: 2}).choices[0].message.reasoning_content == "A greeting"


def test_medium_effort_reaches_the_template(server):
    def ids(**fields):
        return server.json("/tokenize", {"messages": [ask("greet")], **fields})["tokens"]

    assert ids(reasoning_effort="medium") == ids(chat_template_kwargs={"medium_effort": True}) != ids()
    assert ids(reasoning_effort="high") == ids()


def test_stops_and_limits(chat):
    assert chat(ask("greet"), stop=["e. T", "greeting"]).choices[0].message.content == "Hello there, 世界! On"
    cut = chat(ask("greet"), max_completion_tokens=10, extra_body={"thinking_budget": 99}).choices[0]
    assert (cut.finish_reason, cut.message.content) == ("length", "Hello there, \ufffd")


def test_a_chat_tool_loop(chat):
    first = chat(ask("calls"), tools=TOOLS)
    said = first.choices[0].message
    assert calls_of(first) == [("read", TYPED), ("write", TRICKY)]
    assert (said.content, first.choices[0].finish_reason) == ("Looking.", "tool_calls")
    results = [{"role": "tool", "tool_call_id": c.id, "content": RESULT} for c in said.tool_calls]
    assert len({r["tool_call_id"] for r in results}) == 2
    second = chat(ask("calls"), said.model_dump(exclude_none=True), *results, tools=TOOLS)
    assert second.choices[0].message.content == "All finished."
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens


def test_calls_out_of_place(chat):
    assert calls_of(chat(ask("early"), tools=TOOLS)) == [("read", {"path": "early"})]
    assert calls_of(chat(ask("naked"), tools=TOOLS)) == [("read", {"path": "bare"})]
    aside = chat(ask("aside"), tools=TOOLS)
    assert not calls_of(aside)
    assert aside.choices[0].message.reasoning_content == REPLIES["aside"].partition("</think>")[0]
    assert chat(ask("naked")).choices[0].message.content == BARE


def test_tool_choice(chat):
    assert calls_of(chat(ask("calls"), tools=TOOLS, parallel_tool_calls=False)) == [("read", TYPED)]
    none = chat(ask("calls"), tools=TOOLS, tool_choice="none", max_tokens=60)
    assert not calls_of(none)
    assert "<tool_call>" not in none.choices[0].message.content


def test_structured_output_is_parsed_by_each_client(oai, claude):
    class Place(pydantic.BaseModel):
        city: str
        rank: int

    common, oslo = {"model": "x", "messages": [ask("shape")]}, Place(city="Oslo", rank=3)
    assert oai.chat.completions.parse(**common, response_format=Place).choices[0].message.parsed == oslo
    assert oai.responses.parse(model="x", input=[ask("shape")], text_format=Place).output_parsed == oslo
    thinking = {"type": "adaptive"}
    assert claude.messages.parse(**common, max_tokens=99, thinking=thinking, output_format=Place).parsed_output == oslo


def test_a_prediction_is_drafted(server):
    body = {"messages": [ask("greet")], "prediction": {"type": "content", "content": GREETING}}
    done = server.json(CHAT, body)
    assert done["choices"][0]["message"]["content"] == GREETING
    assert done["timings"]["accepted"] > 0


def test_a_responses_tool_loop(respond):
    tools = [{"type": "function", "strict": False, **f} for f in FUNCTIONS]
    first = respond([ask("calls")], tools=tools, instructions="Be brief.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [json.loads(item.arguments) for item in first.output[2:]] == [TYPED, TRICKY]
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": RESULT} for c in first.output[2:]]
    items = [ask("calls"), *(item.model_dump(exclude_none=True) for item in first.output), *results]
    second = respond(items, tools=tools, instructions="Be brief.")
    assert (second.status, second.output_text) == ("completed", "All finished.")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens


def test_what_codex_sends(server, respond):
    inner = [{"type": "function", **f} for f in FUNCTIONS]
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "files", "description": "", "tools": inner}]
    called = server.json("/v1/responses", {"input": [ask("early")], "tools": tools, "store": False})["output"][-1]
    assert (called["namespace"], called["name"]) == ("files", "read")
    assert respond("", max_output_tokens=1).incomplete_details.reason == "max_output_tokens"
    assert "previous_response_id" in server.refusal("/v1/responses", {"input": "a", "previous_response_id": "r"})
    assert server.json("/v1/models")["models"] == []


def test_a_messages_tool_loop(message, claude):
    options = {
        "tools": [{"name": f["name"], "input_schema": SCHEMA} for f in FUNCTIONS],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }

    def system(nonce):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}
        return [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]

    first = message(ask("calls"), system=system(1), **options)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert ([block.input for block in first.content[2:]], first.stop_reason) == ([TYPED, TRICKY], "tool_use")
    read = first.usage.input_tokens + first.usage.cache_read_input_tokens
    counted = claude.messages.count_tokens(model="x", messages=[ask("calls")], system=system(2), **options)
    assert counted.input_tokens == read

    results = user([{"type": "tool_result", "tool_use_id": b.id, "content": RESULT} for b in first.content[2:]])
    second = message(
        ask("calls"), {"role": "assistant", "content": first.content}, results, system=system(3), **options
    )
    assert (second.content[-1].text, second.stop_reason) == ("All finished.", "end_turn")
    assert second.usage.cache_read_input_tokens >= read + first.usage.output_tokens


def test_messages_endings(message, claude):
    assert [block.text for block in message(ask("greet")).content] == ["Hello at once."]
    assert message(ask("greet"), {"role": "assistant", "content": "Hello"}).content[0].text == " at once."
    assert message(ask("greet"), max_tokens=1).stop_reason == "max_tokens"
    stopped = message(ask("greet"), stop_sequences=[" once"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        " once",
        "Hello at",
    )
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(user("a" * 70000))
    assert claude.beta.messages.create(model="x", max_tokens=9, messages=[ask("greet")], betas=["unknown"]).content


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_or_ids(server, streamed):
    oai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")  # its strict types do not fit this route's chunks
    ids = server.json("/tokenize", {"messages": [ask("greet")], **NO_THINKING})["tokens"]
    text = server.json("/detokenize", {"tokens": ids})["content"]
    for prompt, echo in (text, False), (ids, True):
        done = oai.completions.create(model="x", prompt=prompt, echo=echo, stream=streamed)
        said = "".join(chunk.choices[0].text for chunk in (done if streamed else [done]))
        assert said == text * echo + "Hello at once."


def test_models(oai):
    assert [(m.id, m.max_model_len) for m in oai.models.list()] == [("bolt", 65536)]
