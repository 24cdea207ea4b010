"""usage: seeds.py FOLDER.  Makes a folder there for each fuzz target, with a model and the inputs to start from."""

import base64
import io
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import checkpoints
import gguf
import numpy as np
import packs
import sights
from conftest import run
from PIL import Image

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "b": {"type": "array", "items": {"$ref": "#/$defs/c"}, "minItems": 1, "maxItems": 2},
        "d": {"oneOf": [{"const": 1.5}, {"enum": ["x", "y"]}, {"allOf": [{"$ref": "#"}]}]},
    },
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"c": {"anyOf": [{"type": "integer"}, {"type": "boolean"}, {"type": "number"}]}},
}
TOOL = {"type": "function", "name": "f", "strict": True, "parameters": SCHEMA, "input_schema": SCHEMA}
VALUES = "<parameter=a>\nx\n</parameter>\n<parameter=b>\n[1]\n</parameter>\n"
CALL = f"<tool_call>\n<function=f>\n{VALUES}</function>\n</tool_call>"


def stand_in(folder, *options):
    names = ["-o", folder / "model.gguf", "--drafter", folder / "drafter.gguf", "--vision", folder / "mmproj.gguf"]
    run("bolt-convert", "--stand-in", "tiny", "--vocab", 1280, "--experts", 9, "--expert-width", 256, *options, *names)


def ggufs(work):
    stand_in(work, "--layers", 8)
    for name, config in checkpoints.CONFIGS.items():
        checkpoints.write_gguf(work / f"{name}.gguf", config, checkpoints.random_weights(config))
    return [path.read_bytes()[: gguf.GGUFReader(path).data_offset] for path in work.glob("*.gguf")]


def folders(work):
    small = packs.CONFIG | {"hybrid_override_pattern": "E", "n_routed_experts": 1, "num_experts_per_tok": 1}
    weights = checkpoints.random_weights(small)
    run("bolt-convert", checkpoints.write_folder(work / "m", small, weights), "-r", "nvidia", "-o", work / "q")
    models = [(config, checkpoints.random_weights(config)) for config in checkpoints.CONFIGS.values()]
    models += [(small, packs.exl3_pack(np.random.default_rng(1), weights)[0]), (sights.CONFIG, sights.weights())]
    for config, tensors in [*models, (small, packs.pack_of(small, weights, packs.read(work / "q")))]:
        folder = checkpoints.write_folder(work / "m", config, tensors, "BF16")
        shard = (folder / "model.safetensors").read_bytes()
        header = shard[8 : 8 + int.from_bytes(shard[:8], "little")]
        yield b"\0".join([json.dumps(config).encode(), header, (folder / "tokenizer.json").read_bytes()])


def images():
    exif = Image.Exif()
    exif[0x112] = 6
    for kind, modes in {"PNG": ["RGBA", "P", "I;16", "1"], "JPEG": ["RGB", "CMYK", "L"]}.items():
        for mode in modes:
            Image.new(mode, (9, 5)).save(file := io.BytesIO(), kind, exif=exif, progressive=mode == "L")
            yield file.getvalue()


def requests():
    data, call = base64.b64encode(next(images())).decode(), {"name": "f", "arguments": '{"a": "x"}'}
    text, form = {"type": "text", "text": "a"}, {"type": "json_schema", "schema": SCHEMA}
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    block = {"type": "image", "source": {"type": "base64", "data": data}}
    turn = [{"type": "thinking", "thinking": "t"}, text, {"type": "tool_use", "name": "f", "input": {"a": 1}}]
    common = {"stream": True, "stop": ["x"], "max_tokens": 5, "temperature": 0.5, "seed": 1, "logit_bias": {"5": 1}}
    for body in [
        {"messages": [{"role": "developer", "content": [text]}, {"role": "user", "content": [picture, text]}]},
        {"messages": [{"role": "assistant", "reasoning": "r", "tool_calls": [{"function": call}]}, {"role": "tool"}]},
        {"messages": [{"role": "user", "content": "a"}], "tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}},
        {"messages": [{"role": "user"}], "response_format": form, "prediction": {"content": "a"}, "top_logprobs": 2},
        {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [block]}]}], "system": [text]},
        {"messages": [{"role": "assistant", "content": turn}], "thinking": {"type": "enabled", "budget_tokens": 3}},
        {"prompt": [1, 2], "echo": True, "logprobs": 2, "chat_template_kwargs": {"enable_thinking": False}},
        {"input": [{"type": "reasoning", "summary": [text]}, call | {"type": "function_call"}], "instructions": "i"},
        {"input": "a", "tools": [{"type": "namespace", "tools": [TOOL]}], "text": {"format": form}},
    ]:
        yield json.dumps(common | body).encode()


def seeds(work):
    np.save(array := io.BytesIO(), np.ones((1, 2), np.float32))
    return {
        "gguf": ggufs(work),
        "safetensors": folders(work),
        "streams": [b"\xef\xbb\xbf1 22\t333\r\n\n4", array.getvalue(), "<|im_end|> It's 12 été 今\n\n".encode()],
        "requests": requests(),
        "replies": [f"{json.dumps([TOOL])}\0a</think>b\n{CALL}{CALL}".encode(), f"[]\0{CALL[12:]}".encode()],
        "schemas": [json.dumps(each).encode() for each in (SCHEMA, [TOOL], {"additionalProperties": {"type": "null"}})],
        "snapshots": [bytes(2), bytes([0, 0, 8, 0, 0, 1])],
        "images": images(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        for target, inputs in seeds(Path(work)).items():
            (corpus := Path(sys.argv[1]) / target / "corpus").mkdir(parents=True, exist_ok=True)
            stand_in(corpus.parent, "--layers", 8)
            for index, data in enumerate(inputs):
                (corpus / f"seed-{index}").write_bytes(data)
