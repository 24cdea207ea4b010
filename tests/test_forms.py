"""Every published form of a model runs as it is, and gives the logits of the weights that it stands for."""

import json
import struct
from itertools import cycle

import checkpoints
import gguf
import numpy as np
import packs
import pytest
from conftest import EMULATED, SEED, logits, refusal, run
from packs import CONFIG, Type

KINDS = "Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_S IQ1_M"
TYPES = [*(Type[name] for name in KINDS.split()), packs.Q2_0, Type.Q8_0, Type.IQ2_XXS]
IDS = checkpoints.TOKENS[:12]
PLAIN = ["--kernels", "plain"]


def assert_close(got, want, limit):
    assert np.linalg.norm(got - want) < limit * np.linalg.norm(want)


def assert_runs_everywhere(model, want):
    assert_close(logits(model, IDS, options=PLAIN)[0], want, 3e-4)
    assert_close(logits(model, IDS)[0], want, 0.06)  # inputs are rounded to 8 bits
    if (EMULATED / "bolt-run").exists():
        assert_close(logits(model, IDS, options=["--device", "cuda", "-c", 64], folder=EMULATED)[0], want, 6e-3)


@pytest.fixture(scope="module")
def weights():
    return checkpoints.random_weights(CONFIG)


def test_every_block_type(tmp_path, weights, monkeypatch):
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, packs.Q2_0, (64, 18))
    rng, kinds, blocks = np.random.default_rng(SEED), cycle(np.roll(TYPES, -6 * SEED).tolist()), {}
    for name, w in checkpoints.gguf_tensors(CONFIG, weights).items():
        if packs.is_matrix(name, w):
            kind = next(kinds)
            blocks[name] = (packs.random_blocks(rng, kind, w.shape), kind)
    assert {kind for _, kind in blocks.values()} == set(TYPES)
    model = checkpoints.write_gguf(tmp_path / "m.gguf", CONFIG, weights, blocks=blocks)

    assert run("bolt-convert", model, "-r", "f32", "-o", tmp_path / "f32.gguf").stdout == b""
    decoded = packs.read(tmp_path / "f32.gguf")
    for name, (raw, kind) in blocks.items():
        np.testing.assert_array_equal(decoded[name].data, packs.decode(raw, kind), f"type {kind}")
    assert_runs_everywhere(model, logits(tmp_path / "f32.gguf", IDS, options=PLAIN)[0])
    assert b"sound" in run("bolt-convert", "--verify", model).stdout


def test_nvidias_pack_and_its_gguf(tmp_path, weights):
    source = checkpoints.write_folder(tmp_path / "bf16", CONFIG, weights, "BF16")
    (tmp_path / "r.yaml").write_text("token_embd.weight: keep\n'*': nvidia\n")
    run("bolt-convert", source, "-r", tmp_path / "r.yaml", "-o", tmp_path / "m.gguf")
    tensors = packs.read(tmp_path / "m.gguf")
    assert {t.tensor_type.name for t in tensors.values()} == {"F32", "BF16", "Q8_0", "NVFP4", "IQ2_XXS"}
    config = {"model_type": "nemotron_h_omni", "llm_config": CONFIG, "quantization_config": {"config_groups": {}}}
    pack = checkpoints.write_folder(tmp_path / "pack", config, packs.pack_of(CONFIG, weights, tensors), "BF16", 5)

    assert logits(pack, IDS)[0].tobytes() == logits(tmp_path / "m.gguf", IDS)[0].tobytes()
    assert_runs_everywhere(pack, logits(tmp_path / "m.gguf", IDS, options=PLAIN)[0])
    assert run("bolt-convert", pack, "-o", tmp_path / "again.gguf").stdout == b""
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()
    assert b"sound" in run("bolt-convert", "--verify", pack).stdout

    shard = pack / "model-3.safetensors"
    for content, cause in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>Rate limit</body></html>", "web page"),
        (shard.read_bytes()[:-9], "truncated"),
        (None, "No such file"),
    ]:
        shard.unlink() if content is None else shard.write_bytes(content)
        message = refusal("bolt-run", "-m", pack, "-p", "a")
        assert cause in message
        assert shard.name in message


def test_two_bits_throughout(tmp_path, weights):
    run("bolt-convert", checkpoints.write_folder(tmp_path, CONFIG, weights), "-r", "IQ2_XXS", "-o", tmp_path / "m.gguf")
    assert_runs_everywhere(tmp_path / "m.gguf", logits(tmp_path / "m.gguf", IDS, options=PLAIN)[0])


def test_exl3(tmp_path, weights):
    pack, dense = packs.exl3_pack(np.random.default_rng(SEED), weights)
    config = CONFIG | {"quantization_config": {"quant_method": "exl3"}, "n_routed_experts": 99}
    model = checkpoints.write_folder(tmp_path / "exl3", config, pack, "F16", 2)
    assert_runs_everywhere(model, logits(checkpoints.write_folder(tmp_path / "f32", CONFIG, dense), IDS)[0])
    assert b"sound" in run("bolt-convert", "--verify", model).stdout
    assert "cannot hold EXL3" in refusal("bolt-convert", model, "-o", tmp_path / "m.gguf")

    pack["lm_head.svh"][5] = np.inf
    assert "output.weight" in refusal(
        "bolt-convert", "--verify", checkpoints.write_folder(model, config, pack, "F16", 2)
    )
    del pack["lm_head.suh"]
    assert "lm_head.trellis" in refusal(
        "bolt-run", "-m", checkpoints.write_folder(tmp_path / "x", config, pack), "-p", "a"
    )


def test_split_gguf(tmp_path, weights):
    (want,) = logits(checkpoints.write_gguf(tmp_path / "whole.gguf", CONFIG, weights), IDS)
    (folder := tmp_path / "parts").mkdir()
    checkpoints.write_gguf(folder / "m.gguf", CONFIG, weights, split_max_tensors=25, small_first_shard=True)
    parts = sorted(folder.iterdir())
    assert len(parts) == 3
    for model in (parts[0], parts[2], folder):
        assert logits(model, IDS)[0].tobytes() == want.tobytes()
    run("bolt-convert", parts[0], "-o", tmp_path / "joined.gguf")
    assert logits(tmp_path / "joined.gguf", IDS)[0].tobytes() == want.tobytes()
    assert "replace an input" in refusal("bolt-convert", parts[0], "-o", parts[1])

    parts[2].replace(parts[1])
    assert "it is part 3" in refusal("bolt-run", "-m", parts[0], "-p", "a")
    parts[1].unlink()
    assert f"{parts[1].name}: No such file" in refusal("bolt-run", "-m", parts[0], "-p", "a")
    assert "first of 3 parts" in refusal("bolt-run", "-m", parts[0].rename(folder / "m.gguf"), "-p", "a")


def test_ollamas_spellings(tmp_path, weights):
    model = checkpoints.write_gguf(tmp_path / "m.gguf", CONFIG, weights)
    renamed = checkpoints.write_gguf(
        tmp_path / "sha256-0123",
        CONFIG,
        weights,
        rename=lambda name: name.replace("latent_down", "latent_in").replace("latent_up", "latent_out"),
    )
    assert logits(renamed, IDS)[0].tobytes() == logits(model, IDS)[0].tobytes()


def test_what_is_not_our_model(tmp_path, weights):
    config = CONFIG | {"quantization_config": {"quant_method": "awq"}}
    assert "quantised otherwise" in refusal(
        "bolt-run", "-m", checkpoints.write_folder(tmp_path, config, weights), "-p", "a"
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4"}))
    assert "Bolt E4B is a Gemma" in refusal("bolt-run", "-m", tmp_path, "-p", "a")
    (tmp_path / "m.gguf").write_text("<html>")
    assert "web page" in refusal("bolt-run", "-m", tmp_path / "m.gguf", "-p", "a")

    model = checkpoints.write_gguf(tmp_path / "m.gguf", CONFIG, weights)
    entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 256, 384)
    model.write_bytes(model.read_bytes().replace(entry + struct.pack("<I", 1), entry + struct.pack("<I", 39)))
    assert "MXFP4, is not supported" in refusal("bolt-run", "-m", model, "-p", "a")
