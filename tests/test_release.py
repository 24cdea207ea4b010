"""What is installed, away from the checkout; and the examples of the manual."""

import os
import re
import shutil
import struct
import subprocess
import tarfile

import pytest
import sights
from conftest import BIN, EMULATED, TESTS, run
from serving import Server

ROOT = TESTS.parent
PAGES = sorted((ROOT / "man").iterdir())
NAME = "NVIDIA-Nemotron-3.5-Bolt-74B-A9B-24GB"


def make(*arguments):
    subprocess.run(["make", "-s", "-C", ROOT, "-o", "all", f"B={BIN.parent}", *arguments], check=True)


def shell(script, programs, folder):
    environment = os.environ | {"PATH": f"{programs}:/usr/bin:/bin", "no_proxy": "*"}
    command = ["bash", "-eo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=200, check=False)
    assert done.returncode == 0, script + done.stderr.decode()
    return done.stdout.decode(errors="replace")


def assert_works(prefix, tiny, folder):
    assert "tok_s" in shell(f"bolt-bench -m {tiny} ladder --test prefill -p 200 -r 1", prefix / "bin", folder)
    for page in PAGES:
        assert shell(f"man -w {page.suffix[1:]} {page.stem}", prefix / "bin", folder).startswith(str(prefix))


def test_install_and_uninstall(tiny, tmp_path):
    where, prefix = [f"DESTDIR={tmp_path}/stage", "PREFIX=/opt/b"], tmp_path / "stage/opt/b"
    make("install", *where)
    assert_works(prefix, tiny, tmp_path)
    for program, word, before, offered in [
        ("bolt-run", "--no-", "x", "--no-think"),
        ("bolt-serve", "c", "--device", "cpu cuda"),
        ("bolt-bench", "", "bolt-bench", "micro ladder needle perplexity kl report"),
        ("bolt-run", "", "--image", ""),
    ]:
        script = f'. {prefix}/share/bash-completion/completions/{program}; set +e; _bolt {program} "{word}" {before}'
        assert shell(script + '; echo "${COMPREPLY[*]}"', prefix / "bin", tmp_path).strip() == offered
    make("uninstall", *where)
    assert [path for path in prefix.rglob("*") if not path.is_dir()] == []


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="dpkg-dev is not installed")
def test_package(tiny, tmp_path):
    make("deb")
    package = max(BIN.parent.glob("bolt-llm_*.deb"), key=os.path.getmtime)
    assert "libjansson" in shell(f"dpkg-deb -x {package} . && dpkg-deb -f {package} Depends", BIN, tmp_path)
    assert_works(tmp_path / "usr", tiny, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a checkout")
def test_tarball():
    make("dist")
    name = "bolt-" + run("bolt-run", "--version").stdout.split()[-1].decode()
    with tarfile.open(BIN.parent / f"{name}.tar.gz") as archive:
        assert {f"{name}/Makefile", f"{name}/share/prompts/prose.txt"} <= set(archive.getnames())


def examples():
    for page in PAGES:
        section = re.search(r"^\.Sh EXAMPLES\n(.*?)^\.Sh", page.read_text(), re.M | re.S)
        found = re.findall(r"^\.Dl ([^\n]*)|^\.Bd[^\n]*\n(.*?)^\.Ed", section[1] if section else "", re.M | re.S)
        for index, (line, block) in enumerate(found):
            if "pip install" not in block:
                yield pytest.param((line or block).replace("\\e", "\\"), id=f"{page.name}-{index + 1}")


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """A stand-in where the download of Bolt would be, with a context that ends its replies soon."""
    cache = tmp_path_factory.mktemp("hub")
    folder = cache / f"models--nvidia--{NAME}-GGUF/snapshots/e0fecb69cb3e5e4c5e8a056fa2aec98c78e91246"
    folder.mkdir(parents=True)
    model, key = folder / f"{NAME}.gguf", b"context_length" + struct.pack("<I", 4)
    run("bolt-convert", "--stand-in", "tiny", "--vocab", 1280, "-o", model, "--vision", folder / f"mmproj-{NAME}.gguf")
    model.write_bytes(model.read_bytes().replace(key + struct.pack("<I", 1 << 18), key + struct.pack("<I", 9000)))
    return cache


@pytest.mark.parametrize("script", list(examples()))
def test_example(hub_cache, tmp_path, monkeypatch, script):
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_cache))
    for name in ("a.c", "notes.md", "notes.txt", "text"):
        (tmp_path / name).write_text("int n = 1;\n")
    (tmp_path / "wiki.test.raw").write_text((ROOT / "README").read_text())
    (tmp_path / "asks.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n')
    sights.write_case(tmp_path, "tiny").rename(tmp_path / "chart.png")
    if "clip.mp4" in script:
        sights.write_video(tmp_path / "clip.mp4", sights.frames(32, 32, 4), 2, "-c:v", "mpeg4")
    if "git diff" in script:
        shell("git init -q && git add -N a.c", BIN, tmp_path)
    if "--cache 8" in script and not EMULATED.exists():
        pytest.skip("make emu has not been run")
    if ":808" not in script:
        assert shell(script, EMULATED if "--cache 8" in script else BIN, tmp_path)
        return
    with Server("bolt") as s:
        assert shell(re.sub(r":808\d", f":{s.port}", script), BIN, tmp_path)
        assert s.metric("new_tokens_total") > 0
