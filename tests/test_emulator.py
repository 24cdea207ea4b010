"""Cooperative launches in the emulator, tested with the kernel of tests/emu/pipeline.cu."""

import os
import re
import signal
import subprocess

import pytest
from conftest import EMULATED, SEED

PIPELINE = EMULATED.parent / "tests/emu/pipeline"
pytestmark = pytest.mark.skipif(not PIPELINE.exists(), reason="make emu has not been run")

GLOBAL_RACE = r"data race \(read after write\) in global memory at 0x\w+.* read by block \d+ .* write by block \d+"


def run_pipeline(defect="none", task_count=4, gpu="toy", seed=SEED, **settings):
    environment = {f"BOLT_EMU_{name.upper()}": str(value) for name, value in {"card": gpu, **settings}.items()}
    return subprocess.run(
        [PIPELINE, defect, str(task_count)],
        env=os.environ | environment | {"BOLT_TEST_SEED": str(seed)},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def get_launch_results(*arguments, **settings):
    process = run_pipeline(*arguments, **settings)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.splitlines()


def get_error_report(*arguments, **settings):
    process = run_pipeline(*arguments, **settings)
    assert process.returncode == -signal.SIGABRT, process.stdout
    return process.stderr


@pytest.mark.parametrize("gpu", ["3090", "4090", "5090", "H100"])
def test_correct_pipeline_passes_on_each_gpu(gpu):
    assert get_launch_results(gpu=gpu, task_count=3) == ["ok", "ok"]


def test_correct_pipeline_passes_in_many_schedules():
    for seed in range(SEED, SEED + 20):
        assert get_launch_results(task_count=20, seed=seed) == ["ok", "ok"]


@pytest.mark.parametrize("gpu", ["toy", "3090"])
@pytest.mark.parametrize(
    ("defect", "expected_report"),
    [
        ("missing_increment", r"deadlock:\n.*\n *warp 0: lane 0 polling word 1 .*; lanes 1-31 at barrier 1 "),
        ("missing_barrier_warp", r"deadlock:\n.*\n *warps 0-7: lanes 0-31 at barrier 2 \(256 of 288 threads"),
        ("missing_arrival", r"deadlock:(.|\n)*warp 8: lanes 0-31 testing parity 0 of the mbarrier .* 7 of 8 arrivals"),
        ("missing_acquire", GLOBAL_RACE),
        ("missing_fence", GLOBAL_RACE),
        ("early_fence", GLOBAL_RACE),
        ("producer_reads_ahead", r"data race .* in global memory .* read by block \d+ warp 8 "),
        ("in_place_output", r"data race \((write after read|read after write)\) in global memory"),
        ("float_atomic", r"data race .* in global memory"),
        ("struct_copy", r"data race \(write after write\) in global memory"),
        ("memcpy_call", r"data race \(write after write\) in global memory"),
        ("early_slot_release", r"data race \((write after read|read after write)\) in shared memory"),
        ("missing_slot_wait", r"over-arrival|data race .* in shared memory"),
        ("extra_arrival", r"over-arrival"),
        ("copy_in_flight", r"exits with \d+ asynchronous copies in flight"),
        ("misaligned_copy", r"is not aligned"),
    ],
)
def test_defect_is_reported(defect, expected_report, gpu):
    assert re.search(expected_report, get_error_report(defect, gpu=gpu))


def test_low_counter_threshold_is_reported():
    """Only a schedule in which one block is late exposes this defect, so the launch is long."""
    assert "data race" in get_error_report("low_threshold", task_count=500)


def test_early_slot_reuse_poisons_the_result_without_race_detection():
    assert "wrong result" in get_launch_results("early_slot_release", task_count=200, races="none")


def test_bulk_copy_needs_compute_capability_9():
    assert "needs compute capability 9.0" in get_error_report("unsupported_copy", gpu="4090")


def test_each_skipped_wait_is_reported(tmp_path):
    get_launch_results(trace=tmp_path / "trace")
    word_indices = re.findall(r"^wait pipeline (\d+)$", (tmp_path / "trace").read_text(), re.MULTILINE)
    assert word_indices == ["0", "1", "2"] * 2
    for word_index in word_indices[:3]:
        assert "data race" in get_error_report(skip_wait=word_index)


@pytest.mark.parametrize("gpu", ["toy", "3090"])
def test_stalled_block_causes_timeout(gpu):
    assert get_launch_results(gpu=gpu, stall=1) == ["timeout", "ok"]
    assert get_launch_results(gpu=gpu, stall=2) == ["ok", "timeout"]


def test_launch_is_rejected():
    expected = ["too many blocks in cooperative launch"] * 2
    assert get_launch_results("oversized_grid") == expected
    assert get_launch_results(refuse="pipeline") == expected
