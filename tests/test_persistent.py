"""The persistent kernel on the emulated GPUs: its results, its dependencies, and the fallback to the graph executor."""

import io
import json
import re
import shutil
import subprocess
from collections import Counter

import gguf
import numpy as np
import pytest
from conftest import EMULATED, TESTS, ids_of, lines_of, refusal, run, slow
from serving import Server
from test_cuda import SHORT, least_memory
from test_logits import prompt

DRIVER_DIRECTORY = EMULATED.parent / "tests/emu"
pytestmark = pytest.mark.skipif(not (DRIVER_DIRECTORY / "decode_logits").exists(), reason="make emu has not been run")

VOCAB_SIZE = 4224  # sampling takes two blocks
GPUS = ["3090", "4090", "5090", "H100"]
TOKEN_COUNT = 4
TIMEOUT_MESSAGE = "the persistent kernel timed out; using the graph executor from now on"
# After a timeout every wait returns at once, so accesses race.  The results of that pass are discarded.
AFTER_TIMEOUT = {"races": "none"}


def write_model(directory, *options):
    """The shortest synthetic model with every kind of layer, unless `options` override that."""
    path = directory / "model.gguf"
    sizes = ["--layers", 8, "--experts", 24, "--expert-width", 256, "--vocab", VOCAB_SIZE]
    run("bolt-convert", "--stand-in", "tiny", *sizes, *options, "-o", path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def two_layer_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("two_layers"), "--layers", 2, "--experts", 4)


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    """For `model`, in another directory, so that only --draft selects it."""
    directory = tmp_path_factory.mktemp("drafter")
    write_model(directory, "--drafter", directory / "drafter.gguf")
    return directory / "drafter.gguf"


class Emulator:
    """Runs executables on the emulated GPU, and reads the trace of the last one."""

    def __init__(self, monkeypatch, trace_path):
        self.monkeypatch, self.trace_path = monkeypatch, trace_path
        self.configure(executor="persistent", card="toy86", trace=trace_path)

    def configure(self, **settings):
        for name, value in settings.items():
            variable = "BOLT_CUDA_EXECUTOR" if name == "executor" else f"BOLT_EMU_{name.upper()}"
            self.monkeypatch.setenv(variable, str(value))

    def read_events(self):
        return [(kind, name, int(n)) for kind, name, n in map(str.split, self.trace_path.read_text().splitlines())]

    def count_cooperative_launches(self):
        return sum(kind == "cooperative" for kind, _, _ in self.read_events())

    def compute_logits(self, model, sequences, *options, executor="persistent"):
        """The logits of each decode pass.  Checks that `executor` ran all of them."""
        self.configure(executor=executor)
        done = run("decode_logits", "-m", model, *options, stdin=lines_of(*sequences), folder=DRIVER_DIRECTORY)
        stream, passes = io.BytesIO(done.stdout), []
        while stream.tell() < len(done.stdout):
            passes.append(np.load(stream))
        assert all(np.isfinite(logits).all() for logits in passes)
        assert self.count_cooperative_launches() == (len(passes) if executor == "persistent" else 0)
        return passes

    def generate_tokens(self, model, *options, token_count=TOKEN_COUNT, status=0):
        """Returns the token ids, and the messages other than the notice about -n."""
        arguments = ["-m", model, "--device", "cuda", "--tokens", "-n", token_count, "--seed", 5, "--ignore-eos"]
        done = run("bolt-run", *arguments, "-c", 64, *options, stdin="7 8\n", status=status, folder=EMULATED)
        return ids_of(done.stdout), [line for line in done.stderr.decode().splitlines() if "limit of -n" not in line]

    def generate_expected_tokens(self, model, *options, **settings):
        self.configure(executor="graph")
        token_ids, _ = self.generate_tokens(model, *options, **settings)
        assert self.count_cooperative_launches() == 0
        self.configure(executor="persistent")
        return token_ids


@pytest.fixture
def emulator(monkeypatch, tmp_path):
    return Emulator(monkeypatch, tmp_path / "trace")


def make_sequences(sequence_count, length):
    token_ids = prompt(sequence_count * length, VOCAB_SIZE)
    return [token_ids[i * length : (i + 1) * length] for i in range(sequence_count)]


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.concatenate(actual).view(np.uint32), np.concatenate(expected).view(np.uint32))


@pytest.mark.parametrize("gpu", GPUS)
def test_run_generates_with_one_cooperative_launch_a_pass(emulator, two_layer_model, gpu):
    expected = emulator.generate_expected_tokens(two_layer_model, token_count=3)
    emulator.configure(card=gpu)
    assert emulator.generate_tokens(two_layer_model, token_count=3) == (expected, [])
    launches = [name for kind, name, _ in emulator.read_events() if kind in ("launch", "replay")]
    assert launches[launches.index("persistent") :] == ["persistent", "exchange"] * 2
    assert emulator.count_cooperative_launches() == 2


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("row_counts", [[1], pytest.param([8, 16], marks=slow)], ids=["1", "8,16"])
def test_logits_depend_on_neither_executor_nor_sm_count(emulator, model, gpu, row_counts):
    for row_count in row_counts:
        arguments = model, make_sequences(1, 2 + row_count), "-p", 2, "-r", row_count
        emulator.configure(card="toy")
        expected = emulator.compute_logits(*arguments, executor="graph")
        emulator.configure(card=gpu)
        assert_same_bits(emulator.compute_logits(*arguments), expected)


@pytest.mark.parametrize("gpu", ["toy86", pytest.param("toy", marks=slow), pytest.param("3090", marks=slow)])
def test_logits_do_not_depend_on_the_row_count(emulator, model, gpu):
    sequences = make_sequences(1, 16)
    emulator.configure(card=gpu)
    expected = emulator.compute_logits(model, sequences, "-r", 16, executor="graph")
    for row_count in (1, 8, 16):
        assert_same_bits(emulator.compute_logits(model, sequences, "-r", row_count), expected)


@pytest.mark.parametrize(("stream_count", "row_count"), [(3, 3), pytest.param(16, 1, marks=slow)])
def test_logits_do_not_depend_on_other_streams(emulator, model, stream_count, row_count):
    sequences, options = make_sequences(stream_count, 2 + 3 * row_count), ["-p", 2, "-r", row_count]
    together = emulator.compute_logits(model, sequences, *options)
    assert_same_bits(together, emulator.compute_logits(model, sequences, *options, executor="graph"))
    alone = emulator.compute_logits(model, sequences[-1:], *options)
    assert_same_bits([logits[-row_count:] for logits in together], alone)


# The rows cross from the second KV page to the third.  At 4090 tokens a split has more than one step.
@pytest.mark.parametrize("depth", [123, pytest.param(4090, marks=slow)])
@pytest.mark.parametrize("cache_options", [[], ["-8"]], ids=["16-bit", "8-bit"])
def test_executors_agree_at_depth(emulator, model, cache_options, depth):
    arguments = model, make_sequences(1, depth + 9), "-p", depth, "-r", 3, *cache_options
    assert_same_bits(emulator.compute_logits(*arguments), emulator.compute_logits(*arguments, executor="graph"))


@pytest.mark.parametrize(
    ("gpu", "stream_count"),
    [("toy86", 1), pytest.param("toy", 2, marks=slow), *(pytest.param(gpu, 1, marks=slow) for gpu in GPUS)],
)
def test_executors_agree_with_the_drafter(emulator, model, drafter, gpu, stream_count):
    arguments = model, make_sequences(stream_count, 3 + 2 * 8), "-p", 3, "-r", 8, "-d", drafter, "-D"
    expected = emulator.compute_logits(*arguments, executor="graph")
    emulator.configure(card=gpu)
    assert_same_bits(emulator.compute_logits(*arguments), expected)


@pytest.mark.parametrize("source", ["drafter", "prediction"])
def test_drafted_output_equals_plain_output(emulator, model, drafter, tmp_path, source):
    """The synthetic drafter's tokens are rejected, and a correct prediction's are accepted."""
    token_count = 10
    emulator.configure(races="none")
    expected = emulator.generate_expected_tokens(model, "--draft", "off", token_count=token_count)
    (tmp_path / "prediction").write_text(lines_of(*expected))
    options = ["--draft", drafter] if source == "drafter" else ["--draft", "off", "--predict", tmp_path / "prediction"]
    actual = emulator.generate_tokens(model, *options, "--timing", tmp_path / "timing", token_count=token_count)
    assert actual == (expected, [])
    timing = json.loads((tmp_path / "timing").read_text())
    assert timing["drafted" if source == "drafter" else "accepted"] > 0
    assert emulator.count_cooperative_launches() >= timing["rounds"]


@pytest.mark.parametrize(("cache_options", "limit"), [([], 1e-4), pytest.param(["-8"], 2e-4, marks=slow)])
def test_median_kl_from_float64(emulator, shared, model, cache_options, limit):
    import reference

    sequences = make_sequences(1, 48)
    actual = np.concatenate(emulator.compute_logits(model, sequences, "-r", 16, *cache_options))
    expected = reference.logits(reference.Model(model), sequences[0])
    assert np.median(reference.divergence(expected, actual)) < limit


@pytest.mark.parametrize("tensor_name", ["token_embd", "blk.1.ffn_gate_inp", "blk.1.ffn_down_shexp"])
def test_non_finite_value_is_reported(emulator, two_layer_model, tmp_path, tensor_name):
    path = tmp_path / "model.gguf"
    path.write_bytes(two_layer_model.read_bytes())
    reader = gguf.GGUFReader(path, "r+")
    (tensor,) = (tensor for tensor in reader.tensors if tensor.name == f"{tensor_name}.weight")
    rows = tensor.data.view(np.uint8)
    if tensor_name == "token_embd":
        # The prefill stays finite.  The next pass is already queued when the host sees the failure.
        rows[emulator.generate_expected_tokens(two_layer_model)[0][0], :2] = 0xFF
    else:
        rows[-1, :4] = [0, 0, 0xFF, 0xFF] if tensor.data.dtype == np.float32 else [0xFF, 0xFF, 0, 0]
    reader.data.flush()
    if tensor_name == "token_embd":
        (message,) = emulator.generate_tokens(path, status=1)[1]
        assert "logits that are not finite" in message
    else:
        done = run("decode_logits", "-m", path, stdin="7\n", folder=DRIVER_DIRECTORY)
        assert np.isnan(np.load(io.BytesIO(done.stdout))).all()
    assert emulator.count_cooperative_launches() > 0


def is_ordered_within_blocks(task, dependent_task):
    """Whether each block of `dependent_task` uses only what the same block wrote in `task`, so that no wait is needed.

    With equal block ranges, that holds for a single block, for a task that assigns rows to blocks as the prepare task
    after it does, and for two matmuls that accumulate into the same tiles of the same output.
    """
    if any(task[key] != dependent_task[key] for key in ("first_block", "block_count")):
        return False
    if dependent_task["kind"] == "prepare" and task["kind"] in ("embed", "rows", "pair_nodes"):
        return True
    return task["block_count"] == 1 or task["accumulates_into"] == dependent_task["accumulates_into"] != 0


# Tasks without a list of their accesses conflict with all memory.  Each of these pairs shares none, once in a round.
CONSERVATIVE_DEPENDENCIES = [("cache_rows", "summarize_sample_slices")]


@pytest.mark.parametrize(
    ("gpu", "row_count", "uses_drafter"),
    [("toy86", 1, False), pytest.param("3090", 1, False, marks=slow), pytest.param("toy86", 8, True, marks=slow)],
)
def test_removing_any_dependency_causes_a_race(emulator, model, drafter, tmp_path, gpu, row_count, uses_drafter):
    emulator.configure(card=gpu, races="global")
    sequences, options = make_sequences(1, row_count), ["-r", row_count, *(["-d", drafter] * uses_drafter)]
    (expected,) = emulator.compute_logits(model, sequences, *options, "-t", tmp_path / "tasks")
    tasks = [json.loads(line) for line in (tmp_path / "tasks").read_text().splitlines()]
    words = sorted(word for kind, _, word in emulator.read_events() if kind == "wait")
    # The first counter that is waited for is that of task 0, the embedding.
    task_indices = {words[0] + task["counter_offset"]: index for index, task in enumerate(tasks)}
    command = [str(argument) for argument in (DRIVER_DIRECTORY / "decode_logits", "-m", model, *options)]
    race_count, unnecessary_dependencies = 0, []
    for word in words:
        emulator.configure(skip_wait=word)
        done = subprocess.run(command, input=lines_of(*sequences).encode(), capture_output=True, timeout=300)
        if b"data race" in done.stderr:
            race_count += 1
            continue
        index = task_indices[word]
        dependent_tasks = [task for task in tasks if index + 1 in (task["dependency"], task["early_dependency"])]
        assert dependent_tasks
        if not all(is_ordered_within_blocks(tasks[index], task) for task in dependent_tasks):
            unnecessary_dependencies.append((tasks[index]["kind"], dependent_tasks[0]["kind"]))
        assert done.returncode == 0, done.stderr
        assert_same_bits([np.load(io.BytesIO(done.stdout))], [expected])
    assert Counter(unnecessary_dependencies) <= Counter(CONSERVATIVE_DEPENDENCIES * uses_drafter)
    assert race_count > 0.8 * len(words)


def test_automatic_selection_keeps_a_correct_persistent_kernel(emulator, two_layer_model):
    expected = emulator.generate_expected_tokens(two_layer_model)
    emulator.configure(executor="auto")
    assert emulator.generate_tokens(two_layer_model, "--draft", "copy") == (expected, [])
    # Three passes for each of the three classes of batch size, then those of the request.
    assert emulator.count_cooperative_launches() == 9 + TOKEN_COUNT - 1


@pytest.mark.parametrize(
    ("executor", "fault", "message_pattern", "launch_count"),
    [
        ("auto", {"broken": "persistent"}, "results differ from the graph executor's at batch size 1; using", 0),
        ("auto", {"refuse": "persistent"}, r"refused the persistent kernel \(too many blocks .*\); using", 0),
        ("persistent", {"refuse": "persistent"}, r"refused the persistent kernel \(too many blocks .*\); using", 0),
        ("auto", {"stall": 2, **AFTER_TIMEOUT}, TIMEOUT_MESSAGE, 2),
    ],
    ids=["mismatch", "refusal", "forced-refusal", "timeout"],
)
def test_fault_at_startup_selects_the_graph_executor(
    emulator, two_layer_model, executor, fault, message_pattern, launch_count
):
    expected = emulator.generate_expected_tokens(two_layer_model)
    emulator.configure(executor=executor, **fault)
    actual, (message,) = emulator.generate_tokens(two_layer_model)
    assert actual == expected
    assert re.search(message_pattern, message)
    assert "using the graph executor" in message
    assert emulator.count_cooperative_launches() == launch_count


def test_timeout_fails_the_request(emulator, two_layer_model):
    (expected,) = emulator.generate_expected_tokens(two_layer_model)
    emulator.configure(stall=2, **AFTER_TIMEOUT)
    (actual,), messages = emulator.generate_tokens(two_layer_model, status=1)
    assert messages == [f"bolt-run: {TIMEOUT_MESSAGE}"]
    assert actual == expected[:2]


def test_server_continues_after_a_timeout(emulator, two_layer_model):
    # The prompt is long enough for the prefix cache, which must not keep the state of the failed pass.
    request = {"prompt": [7] * 20, "max_tokens": 5, "seed": 5, "ignore_eos": True}
    options = ["--device", "cuda", "-j", 2, "-c", 64]
    emulator.configure(executor="graph")
    with Server(two_layer_model, *options, folder=EMULATED) as server:
        expected = server.json("/v1/completions", request)["choices"]
    emulator.configure(executor="persistent", stall=2, **AFTER_TIMEOUT)
    with Server(two_layer_model, *options, folder=EMULATED) as server:
        assert server.refusal("/v1/completions", request, 503) == TIMEOUT_MESSAGE
        assert server.json("/v1/completions", request)["choices"] == expected
        assert server.log.read_text().count(f"bolt-serve: {TIMEOUT_MESSAGE}") == 1
        assert server.process.poll() is None


@pytest.mark.parametrize("executor", ["graph", "persistent"])
def test_profile_times_each_operation_inside_the_pass(emulator, model, executor):
    emulator.configure(executor=executor, races="none")
    arguments = ["-m", model, "--device", "cuda", "micro", "-p", 2, "-n", 1, "-r", 1, "--profile"]
    decode, rows8, prefill = map(json.loads, run("bolt-bench", *arguments, folder=EMULATED).stdout.splitlines())
    assert "executor" not in prefill
    for record in (decode, rows8):
        assert record["executor"] == executor
        assert list(record["profile_floor"]) == list(record["profile"])
        for operation in ("ssm_in", "convolution and scan", "routed experts", "attention", "output"):
            assert record["profile"][operation] > 0  # the emulated timer advances at each reading
        assert record["profile_floor"]["ssm_in"] > record["profile_floor"]["other operations"] == 0
    assert rows8["profile_floor"]["ssm_in"] == decode["profile_floor"]["ssm_in"]
    assert rows8["profile_floor"]["routed experts"] > decode["profile_floor"]["routed experts"]


@slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize("architecture", ["86", "89", "90", "120"])
def test_inner_loops_do_not_spill(architecture):
    done = subprocess.run([TESTS.parent / "scripts/count-instructions", architecture], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^Nvfp4 +\d\.\d\d$", done.stdout, re.MULTILINE)


def test_unknown_executor_is_rejected(emulator, two_layer_model):
    emulator.configure(executor="fastest")
    message = refusal("bolt-run", "-m", two_layer_model, "--device", "cuda", "-p", "hi", folder=EMULATED)
    assert "BOLT_CUDA_EXECUTOR is 'fastest', expected auto, persistent or graph" in message


@pytest.mark.parametrize("executor", ["auto", "persistent"])
def test_unsupported_weight_type_uses_the_graph_executor(emulator, two_layer_model, tmp_path, executor):
    run("bolt-convert", two_layer_model, "-r", "Q4_K", "-o", tmp_path / "model.gguf")
    expected = emulator.generate_expected_tokens(tmp_path / "model.gguf")
    emulator.configure(executor=executor)
    assert emulator.generate_tokens(tmp_path / "model.gguf") == (expected, [])
    assert emulator.count_cooperative_launches() == 0


@pytest.mark.parametrize("executor", ["auto", "persistent"])
def test_offloaded_experts_give_the_same_tokens(emulator, tiny, executor):
    """With auto the graph executor runs them.  If forced, the persistent kernel takes the parts that it supports."""
    options = [*SHORT, "--memory", f"{least_memory(tiny, '--tokens', *SHORT) + 2}M"]
    expected = emulator.generate_expected_tokens(tiny, *options)
    emulator.configure(executor=executor)
    actual, (message,) = emulator.generate_tokens(tiny, *options)
    assert actual == expected
    assert "stay in system memory" in message
    assert executor == "persistent" or emulator.count_cooperative_launches() == 0
