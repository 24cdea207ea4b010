"""The forward pass against the float64 reference and transformers, and against itself."""

import random
import sys
from dataclasses import replace
from subprocess import run as run_tool

import checkpoints
import numpy as np
import pytest
from conftest import SEED, TESTS, lines_of, logits, refusal, run


def prompt(length, vocab=8192):
    return random.Random(SEED + length).choices(range(1000, vocab), k=length)


def check_with_reference(shared, model, ids, tmp_path, **how):
    """Returns the median KL divergence, once it has passed the reference's own limits."""
    np.save(tmp_path / "got.npy", logits(model, ids, **how)[0])
    command = [sys.executable, shared / "tools" / "reference.py", model, "--check", tmp_path / "got.npy"]
    done = run_tool(command, input=lines_of(ids), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return float(done.stdout.split()[2].rstrip(","))


def test_reference_on_the_outside_stand_in(shared, outside_tiny, tmp_path):
    check_with_reference(shared, outside_tiny, prompt(200, 131072), tmp_path, options=["--chunk", 64])


def test_reference_on_another_shape(shared, tmp_path):
    import standin

    layers = ["*", (10, 256), "M", "M", (37, 512), "*"]
    shape = replace(standin.SHAPES["tiny"], layers=layers, ssm_heads=12, groups=3, heads=6, kv_heads=1, top=4)
    standin.write(tmp_path / "other.gguf", replace(shape, ssm_head=80, state=64, head=64), SEED + 1, uniform=True)
    check_with_reference(shared, tmp_path / "other.gguf", prompt(70, 131072), tmp_path)


@pytest.mark.parametrize("kernels", ["plain", "avx2", "avx512"])
def test_reference_on_our_stand_in(shared, tiny, tmp_path, kernels):
    if kernels != "plain" and {"avx2": "avx2", "avx512": "avx512_vnni"}[kernels] not in cpu_flags():
        pytest.skip(f"no {kernels} here")
    median = check_with_reference(shared, tiny, prompt(600), tmp_path, options=["--kernels", kernels])
    assert kernels != "plain" or median < 1e-6  # these round only the attention cache


def cpu_flags():
    with open("/proc/cpuinfo") as about:
        flags = set(about.read().split())
    return flags if "gfni" in flags else flags - {"avx512_vnni"}


def test_logits_do_not_depend_on_how_they_are_computed(tiny):
    long, short = prompt(700), prompt(3)
    (want,) = logits(tiny, long, options=["-t", 1])
    for options in (["-t", 2], ["-t", 5, "--chunk", 1], ["--chunk", 7], ["--chunk", 129], ["--chunk", 1024]):
        assert logits(tiny, long, options=options)[0].tobytes() == want.tobytes(), options
    batch = logits(tiny, short, [], long, long[:90], [], short, options=["-j", 4, "--chunk", 50])
    assert [len(array) for array in batch] == [3, 0, 700, 90, 0, 3]
    assert batch[2].tobytes() == want.tobytes()
    assert batch[3].tobytes() == want[:90].tobytes()
    assert batch[0].tobytes() == batch[5].tobytes()


def assert_like_transformers(model, name, atol=3e-3, **how):
    (got,) = logits(model, checkpoints.TOKENS, options=["--chunk", 64], **how)
    np.testing.assert_allclose(got[4::5], np.load(TESTS / "data" / f"{name}.npy"), atol=atol)


@pytest.mark.parametrize("name", checkpoints.CONFIGS)
@pytest.mark.parametrize(("dtype", "shards"), [("F32", 1), ("F16", 1), ("BF16", 3)])
def test_checkpoint(tmp_path, name, dtype, shards):
    config = checkpoints.CONFIGS[name]
    weights = checkpoints.random_weights(config) | {"mtp.layers.0.norm.weight": np.ones(7, np.float32)}
    assert_like_transformers(checkpoints.write_folder(tmp_path / name, config, weights, dtype, shards), name)


@pytest.mark.parametrize("name", checkpoints.CONFIGS)
def test_gguf_of_a_relative(tmp_path, name):
    config = checkpoints.CONFIGS[name]
    weights = checkpoints.random_weights(config)
    model = checkpoints.write_gguf(tmp_path / "m.gguf", config, weights, predictors=int(name == "experts"))
    assert_like_transformers(model, name)


def test_checkpoint_laid_out_as_bolts_is(tmp_path):
    flat = checkpoints.CONFIGS["latent"]
    own = {key: flat[key] for key in ("n_routed_experts", "moe_intermediate_size", "num_experts_per_tok")}
    blocks = {"M": {"block_type": "mamba"}, "*": {"block_type": "attention"}, "E": {"block_type": "moe"} | own}
    inner = {key: value for key, value in flat.items() if key not in own and key != "hybrid_override_pattern"} | {
        "model_type": "nemotron_h_puzzle",
        "block_configs": [blocks[kind] for kind in checkpoints.pattern(flat)],
        "time_step_limit": [0.0, {"__float__": "Infinity"}],
    }
    weights = {f"language_model.{name}": w for name, w in checkpoints.random_weights(flat).items()}
    config = {"model_type": "nemotron_h_omni", "llm_config": inner}
    assert_like_transformers(checkpoints.write_folder(tmp_path / "omni", config, weights, "BF16", 2), "latent")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma4"}, "architecture 'gemma4'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "scaled RoPE"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"intermediate_size": 192}, "is 96 x 160 x 1, expected 96 x 192 x 1"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_key_value_heads": 4}, "6 attention heads of width 16 over 4"),
    ],
)
def test_checkpoint_that_cannot_run(tmp_path, change, cause):
    config = checkpoints.CONFIGS["llama"]
    model = checkpoints.write_folder(tmp_path / "m", config | change, checkpoints.random_weights(config))
    assert cause in refusal("bolt-run", "-m", model, "-p", "hi")


def test_foreign_gguf_is_refused_by_name(tmp_path):
    config = checkpoints.CONFIGS["llama"]
    model = checkpoints.write_gguf(tmp_path / "m.gguf", config, checkpoints.random_weights(config), "gemma4")
    assert "architecture 'gemma4'" in refusal("bolt-run", "-m", model, "-p", "hi")


@pytest.mark.parametrize("tensor", ["norm_f", "layers.1.mixer.shared_experts.up_proj", "layers.4.mixer.gate"])
@pytest.mark.parametrize("mode", ["--tokens", "--logits"])
def test_weights_that_are_not_numbers(tmp_path, tensor, mode):
    config = checkpoints.CONFIGS["experts"]
    weights = checkpoints.random_weights(config)
    weights[f"backbone.{tensor}.weight"].flat[-1] = np.nan
    model = checkpoints.write_folder(tmp_path / "m", config, weights)
    assert "damaged" in refusal("bolt-run", "-m", model, "--device", "cpu", mode, stdin="1 2 3\n")


def test_stand_in_has_the_official_tensors(shared, tmp_path):
    """With one expert a layer and narrow rows, to stay small; the names and the types must still be NVIDIA's."""
    import reference

    model = tmp_path / "m.gguf"
    run("bolt-convert", "--stand-in", "-o", model, "--hidden", 256, "--experts", 1, "--vocab", 1280)
    rows = [line.split("\t") for line in (shared / "data/bolt/gguf-tensors.tsv").read_text().splitlines()[1:]]
    table = reference.Model(model).table
    assert {name: reference.KIND[entry[1]] for name, entry in table.items()} == {row[0]: row[1] for row in rows}
