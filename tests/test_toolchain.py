"""The Makefile's compiler checks, and its search for a host compiler that nvcc supports."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import TESTS

CUDA_OBJECT = "kernels/cuda/repack.cu.o"
UTILITIES = ["make", "sh", "sed", "grep", "sort", "cut", "head", "tr", "cmp", "mkdir", "rm", "ls", "pkg-config"]


@pytest.fixture
def binary_directory(tmp_path):
    """The only directory in the PATH of run_make(): it has the utilities and no compiler."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for name in UTILITIES:
        (directory / name).symlink_to(shutil.which(name))
    return directory


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_compiler(path, major_version, real_compiler="gcc"):
    """A compiler that reports GCC `major_version`."""
    options = f"-U__GNUC__ -D__GNUC__={major_version}"
    return write_script(path, f"PATH='{os.environ['PATH']}' exec '{shutil.which(real_compiler)}' {options} \"$@\"")


def run_make(binary_directory, *arguments):
    command = ["make", "-s", "-C", TESTS.parent, f"B={binary_directory.parent}", *arguments]
    return subprocess.run(command, env={"PATH": str(binary_directory)}, capture_output=True, text=True, check=False)


@pytest.fixture
def nvcc(binary_directory):
    """The toolkit's nvcc, without a wrapper that would choose its host compiler; the default compiler is GCC 99."""
    found = shutil.which("nvcc") or pytest.skip("nvcc is not installed")
    dry_run = subprocess.run([found, "--dryrun", "-c", "x.cu"], capture_output=True, text=True, check=False).stderr
    directory = Path(dry_run.split("_HERE_=")[1].splitlines()[0])
    for name in ("gcc", "g++"):
        write_compiler(binary_directory / name, 99, name)
    return next(path for path in sorted(directory.glob("nvcc*")) if path.read_bytes().startswith(b"\x7fELF"))


def test_make_rejects_old_gcc(binary_directory, tmp_path):
    write_compiler(binary_directory / "gcc", 15)
    result = run_make(binary_directory, "NVCC=")
    assert result.returncode != 0
    assert 'requires GCC 16 or later, but "gcc" is GCC 15' in result.stderr
    assert not list(tmp_path.rglob("*.o"))


def test_make_rejects_missing_gcc(binary_directory):
    result = run_make(binary_directory, "NVCC=")
    assert result.returncode != 0
    assert '"gcc" is missing' in result.stderr


def test_make_rejects_old_emulator_compiler(binary_directory):
    write_compiler(binary_directory / "gcc", 16)
    write_compiler(binary_directory / "g++", 15)
    assert '"g++" is GCC 15' in run_make(binary_directory, "EMULATE=1").stderr


def test_make_prefers_versioned_gcc(binary_directory):
    write_compiler(binary_directory / "gcc", 15)
    write_compiler(binary_directory / "gcc-16", 16)
    result = run_make(binary_directory, "NVCC=", "check-compilers")
    assert (result.returncode, result.stderr) == (0, "")


def test_make_names_the_missing_nvcc_host_compiler(binary_directory, nvcc):
    result = run_make(binary_directory, f"NVCC={nvcc}")
    assert result.returncode != 0
    assert "as its host compiler" in result.stderr
    assert "Install g++-" in result.stderr
    assert run_make(binary_directory, "NVCC=", "check-compilers").returncode == 0


def test_make_finds_nvcc_host_compiler(binary_directory, nvcc, tmp_path):
    command = [TESTS.parent / "scripts/find-nvcc-host", nvcc]
    option = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    supported = option.removeprefix("-ccbin ").strip() or os.environ.get("NVCC_CCBIN", "g++")
    write_compiler(binary_directory / "g++-98", 98, "g++")
    write_script(binary_directory / "g++-7", f"PATH='{os.environ['PATH']}' exec {supported} \"$@\"")
    result = run_make(binary_directory, f"NVCC={nvcc}", "ARCHS=90", tmp_path / CUDA_OBJECT)
    assert result.returncode == 0, result.stderr
    assert f"-ccbin '{binary_directory}/g++-7'" in (tmp_path / "back-end").read_text()
