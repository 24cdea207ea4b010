"""bolt-fit's plans, against what the programs then take."""

import json
import subprocess

import pytest
from conftest import EMULATED, refusal, run

GIB, MIB = 1 << 30, 1 << 20

# A card on which 100 MiB more are in use at every look but the first.
NVML = """
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, void **card) { return i > 0; }
int nvmlDeviceGetMemoryInfo(void *card, unsigned long long *m) { static int n; m[2] = (n++ ? 107 : 7) << 20; return 0; }
"""


def plan(*options, folder=EMULATED):
    return json.loads(run("bolt-fit", "--json", *options, folder=folder).stdout)


def sweep(*options, **how):
    return [json.loads(line) for line in run("bolt-fit", "--sweep", *options, **how).stdout.splitlines()]


def test_bolt_with_its_drafter_and_whole_context_fits_23_gib():
    p = plan("-m", "bolt", "--memory", "23G", "--bandwidth", 936)
    assert (p["assumed"], p["options"], p["chunk"], p["absent_expert_bytes"]) == (True, "-c 262144 --cache 8", 1024, 0)
    assert (p["parts"]["overhead"], p["parts"]["drafter"] > 0.9 * GIB) == (450 * MIB, True)
    assert sum(p["parts"].values()) == p["total_bytes"] <= 23 * GIB
    assert p["ceiling_tok_s"] == pytest.approx(186, rel=0.03)
    assert len(p["choices"]) == 12
    assert all(c["vision"] == "streamed" and c["context"] >= c["context_of_each"] for c in p["choices"])


def test_vision_costs_a_card_no_context():
    sighted, blind = (plan("-m", "bolt", "--memory", "22G", *more) for more in ([], ["--vision", "off"]))
    assert [c["context"] for c in sighted["choices"]] == [c["context"] for c in blind["choices"]]
    assert (sighted["vision_bytes"] > 1.5 * GIB, blind["vision_bytes"]) == (True, 0)
    assert plan("-m", "bolt", "--memory", "32G")["choices"][0]["vision"] == "resident"


def test_small_memories():
    assert plan("-m", "bolt", "--memory", "12G")["absent_expert_bytes"] > 8 * GIB
    assert b"are read from disk" in run("bolt-fit", "-m", "bolt", "--memory", "12G", "--device", "cpu").stdout
    assert "too little memory" in refusal("bolt-fit", "-m", "bolt", "--memory", "2G")
    assert "not downloaded" in refusal("bolt-fit", "-m", "bolt", "--sweep")


@pytest.mark.parametrize("options", [["--memory", "700M"], ["--memory", "800M", "--cache", 8, "-j", 4]])
def test_the_emulated_card_holds_what_was_planned(tmp_path, monkeypatch, options):
    model = tmp_path / "m.gguf"
    run("bolt-convert", "--stand-in", "tiny", "-o", model, "--drafter", tmp_path / "d.gguf")
    p = plan("-m", model, *options)
    monkeypatch.setenv("BOLT_EMU_TRACE", str(tmp_path / "trace"))
    advised = p["options"].split()
    run("bolt-run", "-m", model, "--tokens", "-n", 1, *options, *advised, stdin="5\n", folder=EMULATED)
    held = [
        int(line.split()[2]) for line in (tmp_path / "trace").read_text().splitlines() if line.startswith("holding")
    ]
    assert max(held) == pytest.approx(p["total_bytes"] - p["parts"]["overhead"], rel=0.02)


def test_a_sweep_ends_with_the_size_that_does_not_fit(tiny):
    needed = plan("-m", tiny, "--device", "cpu", "-c", 8192)
    memory = needed["total_bytes"] - needed["parts"]["routed_experts"] + MIB
    records = sweep("-m", tiny, "--device", "cpu", "--memory", memory)
    assert [r["context"] for r in records] == [4096, 8192, 16384]
    assert [r["prompt_tokens"] for r in records[:2]] == [3891, 7782]
    assert records[0]["peak_mib"] < records[1]["peak_mib"]
    assert "too little memory" in records[2]["error"]


def test_a_sweep_on_a_card_asks_the_driver(tiny, tmp_path, monkeypatch):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"], input=NVML.encode(), check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("BOLT_EMU_CARD", "toy86")
    (record,) = sweep("-m", tiny, "-c", 110, folder=EMULATED)
    assert (record["device"], record["peak_mib"]) == ("cuda", 100)
