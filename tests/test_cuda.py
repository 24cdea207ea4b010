"""The programs on the emulated card of tests/emu."""

import re
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import checkpoints
import pytest
from conftest import EMULATED, TESTS, ids_of, lines_of, logits, refusal, run, slow
from test_logits import assert_like_transformers, check_with_reference, prompt

pytestmark = pytest.mark.skipif(not (EMULATED / "bolt-run").exists(), reason="make emu has not been run")

KERNELS = re.findall(
    r"each\((\w+)\)", (TESTS.parent / "kernels/cuda/args.h").read_text().split("#define CUDA_KERNELS")[1]
)
SHORT = ["-c", 512, "--chunk", 256]
MIB = 1 << 20


def reply(model, *sequences, options=(), count=6, **how):
    arguments = ["-m", model, "--tokens", "-n", count, "--seed", 5, "--ignore-eos", *options]
    return run("bolt-run", *arguments, stdin=lines_of(*sequences), folder=EMULATED, **how)


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("BOLT_EMU_TRACE", str(tmp_path / "trace"))
    return lambda: [
        (what, name, int(n)) for what, name, n in map(str.split, (tmp_path / "trace").read_text().splitlines())
    ]


def least_memory(model, *options):
    """In MiB, rounded up: what the plan needs with no expert on the card."""
    low, high = 400, 2000
    while high - low > 1:
        middle = (low + high) // 2
        command = [EMULATED / "bolt-run", "-m", model, "--device", "cuda", "--memory", f"{middle}M", *options]
        fits = subprocess.run(list(map(str, command)), input=b"", capture_output=True, check=False).returncode == 0
        low, high = (low, middle) if fits else (middle, high)
    return high


@pytest.mark.parametrize(("options", "limit"), [([], 1e-5), (["--cache", 8], 2e-4)])
def test_reference(shared, outside_tiny, tmp_path, options, limit):
    options = ["--device", "cuda", *options]
    assert (
        check_with_reference(shared, outside_tiny, prompt(140, 131072), tmp_path, options=options, folder=EMULATED)
        < limit
    )


def test_reference_with_experts_in_system_memory(shared, tiny, tmp_path, trace):
    memory = least_memory(tiny, "--logits", *SHORT) + 2
    options = ["--device", "cuda", *SHORT, "--memory", f"{memory}M"]
    assert check_with_reference(shared, tiny, prompt(300), tmp_path, options=options, folder=EMULATED) < 1e-4
    events = trace()
    assert sum(event == ("launch", "route", 1) for event in events) >= 2  # a wave of experts has crossed
    assert max(n for what, _, n in events if what == "holding") <= (memory - 450 + 2) * MIB


def test_replies_are_those_of_the_cpu(tiny, monkeypatch):
    monkeypatch.setenv("BOLT_EMU_CARD", "toy86")
    lines = prompt(5), prompt(40)
    want = ids_of(reply(tiny, *lines, options=["--kernels", "plain"]).stdout)
    assert ids_of(reply(tiny, *lines, options=["-j", 2]).stdout) == want
    memory = f"{least_memory(tiny, '--tokens', *SHORT) + 2}M"
    split = reply(tiny, *lines, options=["--device", "cuda", "--kernels", "plain", *SHORT, "--memory", memory])
    assert ids_of(split.stdout) == want
    assert b"stay in system memory" in split.stderr


@pytest.mark.parametrize("card", ["3090", pytest.param("H100", marks=slow), pytest.param("Spark", marks=slow)])
def test_logits_do_not_depend_on_the_batch(tiny, monkeypatch, card):
    monkeypatch.setenv("BOLT_EMU_CARD", card)
    long, short = prompt(150), prompt(3)
    (want,) = logits(tiny, long, folder=EMULATED)
    batch = logits(tiny, short, long, long[:40], options=["-j", 3, "--chunk", len(card) * 6], folder=EMULATED)
    assert batch[1].tobytes() == want.tobytes()
    assert batch[2].tobytes() == want[:40].tobytes()


@pytest.mark.parametrize(("name", "dtype"), list(zip(checkpoints.CONFIGS, ["BF16", "F32"] * 2, strict=True)))
def test_checkpoint(tmp_path, name, dtype):
    config = checkpoints.CONFIGS[name]
    model = checkpoints.write_folder(tmp_path / name, config, checkpoints.random_weights(config), dtype)
    assert_like_transformers(model, name, folder=EMULATED)


def test_a_step_of_all_88_layers_is_one_graph(tmp_path, trace, monkeypatch):
    monkeypatch.setenv("BOLT_CUDA_EXECUTOR", "graph")
    model = tmp_path / "m.gguf"
    run("bolt-convert", "--stand-in", "tiny", "-o", model, "--layers", 88, "--experts", 2, "--vocab", 1280)
    reply(model, [1], count=5)
    events = trace()
    last = max(i for i, event in enumerate(events) if event[0] == "replay")
    assert [event[:2] for event in events[last - 1 :] if event[0] != "synchronize"] == [
        ("launch", "exchange"),
        ("replay", "kernels"),
        ("launch", "exchange"),
    ]
    assert 88 < events[last][2] <= 450


# Without its routes the next kernel leaves its memory, which a card reports and the emulator does not survive.
@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "route"])
def test_a_kernel_that_does_not_work_is_refused(tiny, tmp_path, monkeypatch, kernel):
    if "_64" in kernel:
        config = checkpoints.CONFIGS["llama"]
        tiny = checkpoints.write_folder(tmp_path / "m", config, checkpoints.random_weights(config))
    if "foreign" in kernel:
        run("bolt-convert", tiny, "-r", "Q4_K", "-o", tiny := tmp_path / "m.gguf")
    monkeypatch.setenv("BOLT_EMU_BROKEN", kernel)
    done = reply(tiny, [1], options=["--cache", 8 if "8bit" in kernel else 16], status=1)
    assert re.fullmatch(rb"bolt-run: .*emulated 5090: its .* from the CPU's, .*--device cpu.*\n", done.stderr)
    assert not done.stdout


def test_a_failure_of_the_card_is_reported(tiny, monkeypatch):
    monkeypatch.setenv("BOLT_CUDA_EXECUTOR", "graph")
    monkeypatch.setenv("BOLT_EMU_CRASH", "scan")
    done = reply(tiny, [1], status=1)
    assert re.fullmatch(rb"bolt-run: the GPU failed in \w+: unspecified launch failure\n", done.stderr)


@pytest.mark.parametrize(
    ("card", "options", "cause"),
    [
        ("none", [], "no NVIDIA driver"),
        ("2080", [], "compute capability 7.5"),
        ("3090", ["--memory", "300M"], "too little memory"),
    ],
)
def test_without_a_usable_card(tiny, monkeypatch, card, options, cause):
    monkeypatch.setenv("BOLT_EMU_CARD", card)
    assert re.search(f"running on the CPU .*{cause}", reply(tiny, [1], options=options).stderr.decode())
    for insisting in (["--device", "cuda"], ["--cache", 8]):
        assert cause in refusal("bolt-run", "-m", tiny, "-p", "hi", *insisting, *options, folder=EMULATED)


def test_fragments_lie_as_nvidia_says(tmp_path):
    nvcc, wheels = shutil.which("nvcc"), list((TESTS.parent / "build/wheels").glob("nvidia_cutlass-*.whl"))
    if not nvcc or not wheels:
        pytest.skip("no nvcc, or no nvidia-cutlass")
    with zipfile.ZipFile(wheels[0]) as wheel:
        wheel.extractall(tmp_path, [name for name in wheel.namelist() if "/source/include/" in name])
    include = Path(tmp_path, "cutlass_library/source/include")
    host_option = subprocess.check_output([TESTS.parent / "scripts/find-nvcc-host", nvcc], text=True)
    options = [*shlex.split(host_option), "-std=c++20", f"-I{include}", f"-I{TESTS.parent}"]
    subprocess.run([nvcc, *options, TESTS / "emu/layouts.cc", "-o", tmp_path / "layouts"], check=True)
    assert subprocess.run([tmp_path / "layouts"], capture_output=True, check=True).stdout.count(b"agrees") == 5


@slow
def test_gpu_check(monkeypatch):
    monkeypatch.setenv("BOLT_BUILD", str(EMULATED.parent))
    monkeypatch.setenv("BOLT_EMU_CARD", "toy")
    monkeypatch.setenv("BOLT_EMU_RACES", "none")
    done = subprocess.run([TESTS.parent / "scripts/gpu-check", "-q"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    labels = re.findall(r"^(.*?) +[0-9.]+ tokens/s$", done.stdout, re.MULTILINE)
    for executor in ("graph", "persistent"):
        tests = [": decode", ": rows8", ": streams", ": decode at 70", ", with a drafter: round"]
        assert {executor + test for test in tests} <= set(labels)
    assert done.stdout.count(" tokens/s") == 24
    for operation in ("ssm_in", "routed experts", "total"):
        assert len(re.findall(rf"^{operation}( +[0-9.]+){{3}}$", done.stdout, re.MULTILINE)) == 2
