"""Drafting through the programs: against the float64 drafter, and against replies without drafts."""

import json
import shutil
import struct
import sys
from subprocess import run as run_tool

import numpy as np
import pytest
from conftest import BIN, EMULATED, SEED, ids_of, lines_of, refusal, run, slow
from test_logits import prompt

needs_emulator = pytest.mark.skipif(not (EMULATED / "bolt-draft").exists(), reason="make emu has not been run")


@pytest.fixture(scope="session")
def outside_drafter(shared, tmp_path_factory):
    import standin_drafter

    path = tmp_path_factory.mktemp("drafter") / "drafter.gguf"
    standin_drafter.write(path, "tiny", SEED)
    return path


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Our own model and drafter, side by side."""
    folder = tmp_path_factory.mktemp("pair")
    run("bolt-convert", "--stand-in", "tiny", "--vocab", 1280, "-o", folder / "m.gguf", "--drafter", folder / "d.gguf")
    return folder / "m.gguf", folder / "d.gguf"


def prefixes(lengths, vocab):
    ids = prompt(max(lengths), vocab)
    return lines_of(*(ids[:n] for n in lengths))


def check_drafts(shared, model, drafter, lines, tmp_path, limit, options=(), folder=BIN):
    (tmp_path / "got").write_bytes(
        run("bolt-draft", "-m", model, "--draft", drafter, *options, stdin=lines, folder=folder).stdout
    )
    command = [
        sys.executable,
        shared / "tools/reference_drafter.py",
        model,
        drafter,
        "--check",
        tmp_path / "got",
        "--limit",
        str(limit),
    ]
    done = run_tool(command, input=lines, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("options", "limit"), [(["--kernels", "plain"], 0.95), (["--chunk", 20], 0.65)])
def test_reference(shared, outside_tiny, outside_drafter, tmp_path, options, limit):
    lines = prefixes([1, 2, 31, 32, 33, *range(34, 150, 4), 140, 70, 5], 131072)
    check_drafts(shared, outside_tiny, outside_drafter, lines, tmp_path, limit, options)


@needs_emulator
@slow
def test_reference_on_the_emulated_card(shared, outside_tiny, outside_drafter, tmp_path):
    lines = prefixes([1, 9, 33, 34, 66, 110, 111, 135], 131072)
    check_drafts(
        shared, outside_tiny, outside_drafter, lines, tmp_path, 0.9, ["--device", "cuda", "--cache", 8], EMULATED
    )


def test_reference_on_our_stand_in(shared, pair, tmp_path):
    check_drafts(shared, *pair, prefixes(range(1, 200, 9), 1280), tmp_path, 0.95, ["--kernels", "plain"])


def official_tensors(shared):
    return [line.split("\t") for line in (shared / "data/drafter/gguf-tensors.tsv").read_text().splitlines()[1:]]


def test_stand_in_has_the_official_tensors(shared, pair):
    import reference

    table = reference.Model(pair[1]).table
    want = {name: (kind, len(json.loads(size))) for name, kind, size, *_ in official_tensors(shared)}
    assert {name: (reference.KIND[kind], len(size)) for name, (size, kind, _) in table.items()} == want


def as_checkpoint(shared, gguf, folder):
    """The same weights under the names, and in the layouts, of NVIDIA's safetensors."""
    import reference

    m, tensors = reference.Model(gguf), {}
    for name, kind, _, _, theirs in official_tensors(shared):
        size, _, offset = m.table[name]
        if kind == "NVFP4":
            blocks = m.data[offset : offset + size[0] * size[1] // 64 * 36].reshape(size[1], -1, 36)
            codes = blocks[..., 4:].reshape(size[1], -1, 8)
            codes = np.concatenate([codes & 15, codes >> 4], -1).reshape(size[1], -1)
            tensors[theirs] = "U8", codes[:, ::2] | codes[:, 1::2] << 4
            tensors[theirs + "_scale"] = "F8_E4M3", blocks[..., :4].reshape(size[1], -1)
        elif kind == "BF16":
            tensors[theirs] = "BF16", (m.tensor(name).astype("<f4").view("<u4") >> 16).astype("<u2")
        elif " + " in theirs:
            table = m.tensor(name)[:, ::8, ::8].astype("<f4")
            apart = np.zeros((len(table), 15), "<f4")
            apart[:, 8:14], apart[:, 1:7] = table[:, 1:, 0], table[:, 0, :0:-1]
            tensors |= dict(zip(theirs.split(" + "), [("F32", apart), ("F32", table[:, 0, 0])], strict=True))
        else:
            tensors[theirs] = "F32", m.tensor(name).astype("<f4")
    listed = (shared / "data/drafter/safetensors-tensors.tsv").read_text().splitlines()[1:]
    assert set(tensors) == {line.split("\t")[0] for line in listed}

    header, data = {}, b""
    for name, (dtype, values) in tensors.items():
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()
    config = json.loads((shared / "data/drafter/config.json").read_text())
    config |= {"hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 768, "sliding_window": 32}
    config["dflash_config"] |= {"lilicorr_hidden_size": 512, "lilicorr_factor_dim": 512, "lilicorr_num_heads": 4}
    config["dflash_config"]["target_layer_ids"] = [layer - 1 for layer in m.keys["dflash.target_layers"]]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder


def test_safetensors_draft_as_the_gguf_does(shared, outside_tiny, outside_drafter, tmp_path):
    folder, lines = (
        as_checkpoint(shared, outside_drafter, tmp_path / "Bolt-LiLiCorr"),
        prefixes(range(1, 80, 6), 131072),
    )
    (tmp_path / "m.gguf").symlink_to(outside_tiny)
    want = run("bolt-draft", "-m", outside_tiny, "--draft", outside_drafter, stdin=lines).stdout
    assert run("bolt-draft", "-m", tmp_path / "m.gguf", stdin=lines).stdout == want
    run("bolt-convert", folder, "-m", outside_tiny, "-o", tmp_path / "d.gguf")
    assert run("bolt-draft", "-m", outside_tiny, "--draft", tmp_path / "d.gguf", stdin=lines).stdout == want
    assert "takes its model's tokenizer" in refusal("bolt-convert", folder, "-o", tmp_path / "d.gguf")

    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('"intermediate_size": 768', '"intermediate_size": 512'))
    assert "is not 256 x 512 of NVFP4" in refusal("bolt-draft", "-m", outside_tiny, "--draft", folder, stdin=lines)


def replies(model, lines, tmp_path, *options, count=70, folder=BIN):
    (tmp_path / "timing").unlink(missing_ok=True)
    done = run(
        "bolt-run",
        "-m",
        model,
        "--tokens",
        "-n",
        count,
        "--seed",
        SEED,
        "--timing",
        tmp_path / "timing",
        *options,
        stdin=lines,
        folder=folder,
    )
    return ids_of(done.stdout), [json.loads(line) for line in (tmp_path / "timing").read_text().splitlines()]


@pytest.mark.parametrize(
    "settings",
    [
        ["--temp", 0],
        ["--ignore-eos"],
        ["--ignore-eos", "--top-k", 3, "--presence-penalty", 1],
        ["--think-budget", 9, "--ignore-eos"],
        ["--stop", "e"],
    ],
)
def test_no_source_changes_a_reply(pair, tmp_path, settings):
    lines = lines_of(prompt(5, 1280), prompt(30, 1280) * 4, [], [*prompt(80, 1280), 12])
    want, timings = replies(pair[0], lines, tmp_path, "--draft", "off", *settings)
    assert all(t["drafted"] == 0 for t in timings)
    (tmp_path / "right").write_text(lines_of(*want))
    (tmp_path / "partly").write_text(
        lines_of(*([1 if i % 13 == 7 else id for i, id in enumerate(ids)] for ids in want))
    )
    for sources in (
        [],
        ["--draft", "copy"],
        ["--draft", pair[1], "--predict", tmp_path / "partly"],
        ["--draft", "off", "--predict", tmp_path / "right"],
    ):
        for together in (1, 4):
            got, timings = replies(pair[0], lines, tmp_path, *sources, *settings, "-j", together)
            assert got == want, (sources, together)
            assert all(t["rounds"] + t["accepted"] + 1 - t["new_tokens"] in (0, 1) for t in timings)
    if "--ignore-eos" in settings:
        assert sum(t["accepted"] for t in timings) > 20


def test_a_prediction_of_text_may_be_saved_any_way(outside_tiny, tmp_path):
    arguments = ["-m", outside_tiny, "-p", "hi", "--no-think", "-n", 60, "--seed", 3, "--timing", "-"]
    want = run("bolt-run", *arguments, "--draft", "off").stdout
    (tmp_path / "guess").write_bytes(b"\xef\xbb\xbf" + want.replace(b"\n", b"\r\n"))
    done = run("bolt-run", *arguments, "--predict", tmp_path / "guess")
    assert done.stdout == want
    assert json.loads(next(line for line in done.stderr.splitlines() if line.startswith(b"{")))["accepted"] > 5


@needs_emulator
def test_a_round_on_a_card_is_one_graph(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("BOLT_CUDA_EXECUTOR", "graph")
    monkeypatch.setenv("BOLT_EMU_TRACE", str(tmp_path / "trace"))
    run("bolt-bench", "-m", pair[0], "--draft", "auto", "micro", "-p", 0, "-n", 24, "-r", 1, folder=EMULATED)
    events = [line.split()[:2] for line in (tmp_path / "trace").read_text().splitlines()]
    operations = [event for event in events if event[0] != "synchronize"]
    assert operations[-3:] == [["launch", "exchange"], ["replay", "kernels"], ["launch", "exchange"]]


def test_copy_drafts_and_scores(pair, tmp_path):
    loop = prompt(40, 1280)
    lines = lines_of(loop + loop[:10], [], [5, 6, 7], [5, 5, 5])
    assert ids_of(run("bolt-draft", "-m", pair[0], "--draft", "copy", stdin=lines).stdout) == [
        loop[10:17],
        [],
        [],
        [5] * 7,
    ]

    (tmp_path / "guess").write_text(lines_of(loop))
    done = run(
        "bolt-draft", "-m", pair[0], "--score", "--skip", 40, "--predict", tmp_path / "guess", stdin=lines_of(loop * 2)
    )
    scores = {s["source"]: s for s in map(json.loads, done.stdout.splitlines())}
    assert [scores[source]["tokens"] for source in ("copy", "predict", "drafter")] == [39] * 3
    assert scores["predict"]["rounds"] == 2
    assert scores["predict"]["acceptance"] == [1] * 31
    assert scores["copy"]["tokens_per_round"] > 9
    assert scores["drafter"]["tokens_per_round"] < 1.2


def test_drafters_that_cannot_be_used(pair, tiny, tmp_path):
    model, drafter = pair
    assert "not a LiLiCorr drafter" in refusal("bolt-run", "-m", model, "--draft", model, "-p", "a")
    assert "No such file" in refusal("bolt-run", "-m", model, "--draft", tmp_path / "none.gguf", "-p", "a")
    assert "No such file" in refusal("bolt-run", "-m", model, "--predict", tmp_path / "none", "-p", "a")
    assert "no drafter lies beside it" in refusal("bolt-draft", "-m", tiny, stdin="1\n")
    assert "line 2" in run("bolt-draft", "-m", model, "--device", "cpu", stdin="1\nx\n", status=1).stderr.decode()

    shutil.copy(drafter, tmp_path)
    for change, cause in (["--hidden", 512], "of width 256"), (["--layers", 4], "reads layer"):
        run("bolt-convert", "--stand-in", "tiny", "-o", tmp_path / "other.gguf", *change)
        assert cause in refusal("bolt-run", "-m", tmp_path / "other.gguf", "--draft", drafter, "-p", "a")
        assert replies(tmp_path / "other.gguf", "1 2\n", tmp_path, count=3)[1][0]["drafted"] == 0


def test_the_drafter_gives_way_when_memory_is_short(pair, tmp_path):
    def messages(memory, *options):
        command = [BIN / "bolt-run", "-m", pair[0], "--tokens", "-n", 2, "-c", 64, "--memory", f"{memory}M", *options]
        return run_tool(list(map(str, command)), input="1\n", capture_output=True, text=True, check=False).stderr

    enough = next(memory for memory in range(60, 200, 2) if "memory" not in messages(memory, "--draft", "copy"))
    assert "drafter beside the model is not used" in messages(enough)
    assert "memory" not in messages(enough + 40)


@needs_emulator
def test_only_the_last_window_of_a_prompt_reaches_the_drafter(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("BOLT_EMU_TRACE", str(tmp_path / "trace"))
    rows = []
    for length in (30, 64, 150):
        replies(pair[0], lines_of(prompt(length, 1280)), tmp_path, "--chunk", 50, count=1, folder=EMULATED)
        loaded = (tmp_path / "trace").read_text().split("launch repack")[-1]
        rows.append(sum(int(line.split()[2]) for line in loaded.splitlines() if "trail_rows" in line))
    assert rows == [30, 64, 64]
