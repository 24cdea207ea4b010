"""The order in which the programs submit passes to the emulated GPU and wait for them.  See also test_pipeline.c."""

import re

import pytest
from conftest import EMULATED, run
from serving import Server

pytestmark = pytest.mark.skipif(not (EMULATED / "bolt-run").exists(), reason="make emu has not been run")

SYMBOLS = {
    "launch exchange": "x",
    "replay kernels": "P",
    "launch persistent": "P",
    "synchronize event": "w",
    "synchronize stream": "S",
    "copy in": "c",
    "copy out": "c",
}
# Four times: the exchange kernel, one launch for a whole pass, and only then the wait for the previous pass.
PIPELINED = re.compile("(xPw){4}")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("pipeline") / "m.gguf"
    run("bolt-convert", "--stand-in", "tiny", "--layers", 2, "--experts", 2, "--vocab", 1280, "-o", path)
    return path


@pytest.fixture
def read_trace(tmp_path, monkeypatch):
    """Returns a function that gives the stream operations and waits as SYMBOLS, with "k" for any other kernel."""
    path = tmp_path / "trace"
    monkeypatch.setenv("BOLT_EMU_TRACE", str(path))
    monkeypatch.setenv("BOLT_EMU_CARD", "toy")

    def read_symbols():
        events = (line.rsplit(" ", 1)[0] for line in path.read_text().splitlines())
        return "".join(SYMBOLS.get(event, "k" if event.startswith("launch") else "") for event in events)

    return read_symbols


def test_run_queues_the_next_pass_before_it_waits(model, read_trace):
    arguments = ["-m", model, "--device", "cuda", "--tokens", "-n", 8, "--seed", 5, "--ignore-eos", "-j", 2]
    pipelined = run("bolt-run", *arguments, stdin="1 2\n3\n", folder=EMULATED)
    assert PIPELINED.search(read_trace())
    # This penalty is too small to change a logit, but it makes the host wait for each token.
    synchronous = run("bolt-run", *arguments, "--presence-penalty", 1e-30, stdin="1 2\n3\n", folder=EMULATED)
    assert pipelined.stdout == synchronous.stdout


def test_micro_benchmark_queues_the_next_pass_before_it_waits(model, read_trace):
    run("bolt-bench", "-m", model, "--device", "cuda", "micro", "-p", 0, "-n", 6, "-r", 1, folder=EMULATED)
    assert PIPELINED.search(read_trace())


def test_server_queues_the_next_pass_before_it_waits(model, read_trace):
    request = {"prompt": [1, 2], "max_tokens": 8, "seed": 5, "ignore_eos": True, "stop": "never generated"}
    with Server(model, "--device", "cuda", folder=EMULATED) as server:
        assert server.json("/v1/completions", request)["usage"]["completion_tokens"] == 8
    assert PIPELINED.search(read_trace())
