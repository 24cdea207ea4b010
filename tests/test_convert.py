"""bolt-convert, beside ggml's quantisers and llama.cpp."""

import ctypes
import io
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import checkpoints
import gguf
import numpy as np
import packs
import pytest
from conftest import BIN, lines_of, logits, refusal, run
from packs import CONFIG, Type
from test_logits import assert_like_transformers

PEER = Path(os.environ["BOLT_PEER"]) if "BOLT_PEER" in os.environ else None  # the folder of llama.cpp's libraries
GGML_ERRORS = {
    "Q8_0": 0.006447,
    "Q6_K": 0.0206,
    "Q4_K": 0.0806,
    "NVFP4": 0.0937,
    "IQ2_XXS": 0.371,
}  # on `source`, with llama-cpp-python 0.3.38


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Rows of many sizes, with heavy tails and some zeros, as trained ones have."""
    rng, weights = np.random.default_rng(1), checkpoints.random_weights(CONFIG)
    for name, w in weights.items():
        if packs.is_matrix(name, w):
            values = rng.standard_t(6, w.shape) * rng.lognormal(0, 0.5, (len(w), 1)) / np.sqrt(2 * w.shape[1])
            weights[name] = (values.astype("<f4").view("<u4") & 0xFFFF0000).view("<f4")
            weights[name][3, :96] = weights[name][4] = 0
    return checkpoints.write_folder(tmp_path_factory.mktemp("source"), CONFIG, weights, "BF16", 2), weights


def by_ggml(w, kind):
    library, (weights, size) = ctypes.CDLL(str(PEER / "libggml-base.so")), gguf.GGML_QUANT_SIZES[kind]
    blocks, importance = np.zeros((len(w), w.shape[1] // weights * size), np.uint8), np.ones(w.shape[1], np.float32)
    counts = map(ctypes.c_int64, (0, *w.shape))
    library.ggml_quantize_chunk(
        kind, w.ctypes, blocks.ctypes, *counts, importance.ctypes if kind == Type.IQ2_XXS else None
    )
    return gguf.dequantize(blocks, kind)


@pytest.mark.parametrize("kind", GGML_ERRORS)
def test_quantisers_lose_no_more_than_ggmls(source, tmp_path, kind):
    done = run("bolt-convert", source[0], "-r", kind, "-o", tmp_path / "m.gguf", "-t", 3)
    assert (b"distilled" in done.stderr) == (kind == "IQ2_XXS")
    report = {name: rest for name, *rest in map(str.split, done.stdout.decode().splitlines())}
    tensors = packs.read(tmp_path / "m.gguf")
    wanted = {name: w for name, w in checkpoints.gguf_tensors(CONFIG, source[1]).items() if packs.is_matrix(name, w)}
    assert set(report) == set(wanted)
    assert np.mean([float(error) for _, to, error in report.values() if to == kind]) <= GGML_ERRORS[kind]
    for name, w in wanted.items():
        if kind == "NVFP4" and ("token_embd" in name or "latent" in name):
            assert tensors[name].tensor_type == Type.Q8_0
            continue
        got = gguf.dequantize(tensors[name].data, Type[kind])
        if kind == "NVFP4":
            got = (got.T * tensors[name.replace("weight", "scale")].data).T
        error = np.linalg.norm(got - w)
        assert report[name][:2] == ["BF16", kind]
        assert float(report[name][2]) == pytest.approx(error / np.linalg.norm(w), abs=1e-5)
        if PEER:
            rows = w.reshape(-1, w.shape[-1])
            assert error <= np.linalg.norm(by_ggml(rows, Type[kind]) - rows), name
    run("bolt-convert", source[0], "-r", kind, "-o", tmp_path / "again.gguf", "-t", 1)
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()


@pytest.mark.parametrize("name", checkpoints.CONFIGS)
def test_a_checkpoint_loses_nothing(tmp_path, name):
    config, weights = checkpoints.CONFIGS[name], checkpoints.random_weights(checkpoints.CONFIGS[name])
    folder = checkpoints.write_folder(tmp_path / "m", config, weights, "BF16", 2)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert run("bolt-convert", folder, "-o", tmp_path / "m.gguf").stdout == b""
    assert_like_transformers(tmp_path / "m.gguf", name)
    got, want = packs.read(tmp_path / "m.gguf"), checkpoints.gguf_tensors(config, weights)
    assert set(got) == set(want)
    for tensor, w in want.items():
        np.testing.assert_allclose(gguf.dequantize(got[tensor].data, got[tensor].tensor_type).ravel(), w.ravel(), 1e-6)
    text = "<|im_start|>zq é<think>\n"
    assert len({run("bolt-tokenize", "-m", m, stdin=text).stdout for m in (folder, tmp_path / "m.gguf")}) == 1
    keys = json.loads(run("bolt-convert", "--json", tmp_path / "m.gguf").stdout)["keys"]
    assert keys["tokenizer.chat_template"] == "{{ messages }}"


@pytest.mark.skipif(not PEER, reason="BOLT_PEER is not set")
@pytest.mark.parametrize(
    ("name", "recipe", "limit"),
    [(None, "nvidia", 0.1), (None, "NVFP4", 0.1), (None, "Q4_K", 0.1), ("llama", "F32", 0.01), ("dense", "F32", 0.01)],
)
def test_llama_cpp_agrees_on_what_we_write(shared, source, tmp_path, name, recipe, limit):
    folder, model = source[0], tmp_path / "m.gguf"
    if name:
        config = checkpoints.CONFIGS[name] | {"mamba_head_dim": 48, "ssm_state_size": 32}
        folder = checkpoints.write_folder(tmp_path / "m", config, checkpoints.random_weights(config))
    run("bolt-convert", folder, "-r", recipe, "-o", model)
    command = [sys.executable, shared / "tools" / "peer.py", PEER, model, "logits"]
    done = subprocess.run(command, input=lines_of(checkpoints.TOKENS[:20]).encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    (want,) = logits(model, checkpoints.TOKENS[:20], options=["--kernels", "plain"])
    assert np.linalg.norm(np.load(io.BytesIO(done.stdout)) - want) < limit * np.linalg.norm(want)


def test_recipe(source, tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_bytes(
        b'\xef\xbb\xbf# mine\r\n\r\nblk.1.ffn_up_*: q6_k\r\n"*_EXPS.weight": Q4_K\r\nblk.[02].*: f16\r\n'
    )
    run("bolt-convert", source[0], "-r", recipe, "-o", tmp_path / "m.gguf")
    types = {name: t.tensor_type.name for name, t in packs.read(tmp_path / "m.gguf").items()}
    names = ["1.ffn_up_exps", "1.ffn_down_exps", "2.attn_q", "2.attn_norm", "4.ssm_in", "1.ffn_gate_inp"]
    assert [types[f"blk.{name}.weight"] for name in names] == ["Q6_K", "Q4_K", "F16", "F32", "BF16", "F32"]
    for text, cause in [
        ("*: Q8_0", "line 1: a word that starts with * needs quotes"),
        ("output.weight: Q8_0\noutptu.weight: Q8_0", "line 2: 'outptu.weight' is the name of no matrix"),
        ("'*': Q8_0\noutput.weight: F16", "line 2: earlier lines take all"),
        ("output.weight: Q3_K", "'Q3_K' is not one of"),
        ("output.weight: [Q8_0]", "expected 'pattern: type'"),
        ("# nothing", "empty"),
    ]:
        recipe.write_text(text)
        assert cause in refusal("bolt-convert", source[0], "-r", recipe, "-o", tmp_path / "bad.gguf")
    assert not (tmp_path / "bad.gguf").exists()


def test_rows_that_are_not_whole_blocks(tmp_path):
    config = checkpoints.CONFIGS["experts"]
    folder = checkpoints.write_folder(tmp_path / "m", config, checkpoints.random_weights(config), "F16")
    run("bolt-convert", folder, "-r", "Q4_K", "-o", tmp_path / "m.gguf")
    tensors = packs.read(tmp_path / "m.gguf")
    assert [tensors[f"blk.1.ffn_{way}_exps.weight"].tensor_type for way in ("up", "down")] == [Type.Q8_0, Type.F16]


def test_a_failure_leaves_what_was_there(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "m.gguf").write_text("old")
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))}
    assert "too large" in refusal("bolt-convert", source[0], "-o", out / "m.gguf", **small)

    weights = source[1] | {"lm_head.weight": np.full_like(source[1]["lm_head.weight"], np.nan)}
    damaged = checkpoints.write_folder(tmp_path / "nan", CONFIG, weights)
    assert "output.weight holds a value" in refusal("bolt-convert", damaged, "-r", "NVFP4", "-o", out / "m.gguf")
    assert "output.weight holds a value" in refusal("bolt-convert", "--verify", damaged)
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert "replace an input" in refusal("bolt-convert", damaged, "-o", damaged / name)

    run("bolt-convert", "--stand-in", "tiny", "--experts", 496, "-o", tmp_path / "large.gguf")
    command = [BIN / "bolt-convert", tmp_path / "large.gguf", "-r", "Q4_K", "-t", "1", "-o", out / "m.gguf"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        while len(os.listdir(out)) < 2:
            time.sleep(0.002)
        child.send_signal(signal.SIGINT)
        assert b"interrupted" in child.communicate()[1]
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("m.gguf", "old")]


def test_info(tiny, tmp_path):
    about, tensors = json.loads(run("bolt-convert", "--info", "--json", tiny).stdout), packs.read(tiny)
    assert {t["name"]: (t["type"], t["bytes"]) for t in about["tensors"]} == {
        name: (t.tensor_type.name, t.n_bytes) for name, t in tensors.items()
    }
    assert sum(kind["bytes"] for kind in about["types"].values()) == sum(t.n_bytes for t in tensors.values())
    assert about["keys"]["tokenizer.ggml.tokens"] == {"count": 8192}
    assert about["keys"]["nemotron_h_moe.expert_weights_scale"] == 5
    (tmp_path / "m.gguf").write_bytes(tiny.read_bytes().replace(b"(random", b"\x1b[2J\n\xff("))
    text = run("bolt-convert", "--info", tmp_path / "m.gguf").stdout.decode()
    assert "\\u001B[2J\\n\\uFFFD" in text
    assert "\nNVFP4 " in text


def test_info_cuts_a_huge_value(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_string("huge", "\0" * (16 << 20))
    writer.add_tensor("t", np.zeros(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    lines = run("bolt-convert", "--info", tmp_path / "m.gguf").stdout.decode().splitlines()
    assert lines[1].split() == ["huge", ('"' + "\\u0000" * 17)[:100] + "..."]


@pytest.mark.parametrize(("name", "bad"), [("blk.0.ssm_in", b"\x7f"), ("blk.1.ffn_up_exps", b"\x00\x7c")])
def test_verify_finds_a_bad_scale(tiny, tmp_path, name, bad):
    tensor, data = packs.read(tiny)[f"{name}.weight"], bytearray(tiny.read_bytes())
    last = tensor.data_offset + tensor.n_bytes - gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
    data[last : last + len(bad)] = bad
    (tmp_path / "m.gguf").write_bytes(data)
    assert f"{name}.weight holds a value that is not finite" in refusal("bolt-convert", "--verify", tmp_path / "m.gguf")


def test_verify_knows_the_official_checksums(tiny, tmp_path):
    (tmp_path / "m.gguf").write_bytes(tiny.read_bytes())
    os.truncate(tmp_path / "m.gguf", 998_242_560)
    assert "LiLiCorr.gguf, but not its checksum" in refusal("bolt-convert", "--verify", tmp_path / "m.gguf")
