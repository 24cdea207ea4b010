import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parent
BIN = Path(os.environ.get("BOLT_BIN", TESTS.parent / "build" / "bin"))
EMULATED = BIN.parent / "emu" / "bin"
CHECKED = BIN.parent / "checked" / "bin"  # bolt-serve under AddressSanitizer, and under ThreadSanitizer
THREADED = BIN.parent / "threaded" / "bin"
SEED = int(os.environ.get("BOLT_TEST_SEED", "1"))
slow = pytest.mark.skipif(not os.environ.get("BOLT_TEST_ALL"), reason="until make test-all")


def run(program, *arguments, stdin=b"", status=0, folder=BIN, **options):
    data = stdin.encode() if isinstance(stdin, str) else stdin
    command = [folder / program, *map(str, arguments)]
    done = subprocess.run(command, input=data, capture_output=True, timeout=300, check=False, **options)
    assert done.returncode == status, done.stderr.decode(errors="replace")
    return done


def refusal(program, *arguments, **options):
    """The one line that a failure prints."""
    lines = run(program, *arguments, status=1, **options).stderr.decode(errors="replace").splitlines()
    assert len(lines) == 1, lines
    return lines[0]


def lines_of(*sequences):
    return "".join(" ".join(map(str, ids)) + "\n" for ids in sequences)


def ids_of(output):
    return [[int(word) for word in line.split()] for line in output.splitlines()]


def logits(model, *sequences, options=(), folder=BIN):
    done = run("bolt-run", "-m", model, "--logits", *options, stdin=lines_of(*sequences), folder=folder)
    stream = io.BytesIO(done.stdout)
    arrays = [np.load(stream) for _ in sequences]
    assert not stream.read()
    return arrays


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("XDG_", "HF_")) or name in ("BOLT_MODEL", "BOLT_CUDA_EXECUTOR", "NO_COLOR"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # a real card has scripts/gpu-check


@pytest.fixture(scope="session")
def shared():
    """NVIDIA's tokenizer and template, and the float64 reference."""
    folder = Path(os.environ.get("BOLT_TEST_DATA", "/nonexistent"))
    if not (folder / "tools").is_dir():
        pytest.skip("BOLT_TEST_DATA is not set")
    sys.path.insert(0, str(folder / "tools"))
    return folder


@pytest.fixture(scope="session")
def outside_tiny(shared, tmp_path_factory):
    """A stand-in that our code did not write, with the real tokenizer and template."""
    import standin

    path = tmp_path_factory.mktemp("outside") / "tiny.gguf"
    standin.write(path, standin.SHAPES["tiny"], SEED)
    return path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "tiny.gguf"
    run("bolt-convert", "--stand-in", "tiny", "-o", path)
    return path
