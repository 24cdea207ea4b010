"""Images and video: from the file to the model's input rows, through every program."""

import base64
import json
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import packs
import pexpect
import pytest
import sights
from conftest import BIN, CHECKED, EMULATED, TESTS, THREADED, ids_of, logits, refusal, run, slow
from PIL import Image, ImageOps
from serving import CHAT, Server, until, user

WANTED = np.load(TESTS / "data" / "vision.npz")


@pytest.fixture(scope="module")
def clear(tmp_path_factory):
    return sights.write_model(tmp_path_factory.mktemp("clear"))


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sighted")
    files = {"-o": "m.gguf", "--vision": "mmproj-m.gguf", "--drafter": "d.gguf"}
    run(
        "bolt-convert",
        "--stand-in",
        "tiny",
        *(word for option, name in files.items() for word in (option, folder / name)),
    )
    return folder / "m.gguf"


def is_video(path):
    return path.suffix in (".mkv", ".mp4", ".gif")


def request(*paths, text="What?"):
    parts = [{"type": "video" if is_video(path) else "image", "path": str(path)} for path in paths]
    return json.dumps({"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]})


def prompt(model, *paths, options=(), **how):
    return run(
        "bolt-tokenize", "-m", model, "--chat", "--template", "bolt", *options, stdin=request(*paths, **how)
    ).stdout


def showing(*paths):
    return [word for path in paths for word in ("--video" if is_video(path) else "--image", path)]


def rows(model, *paths, options=(), prune=0, **how):
    (ids,) = ids_of(prompt(model, *paths, options=["--prune", prune]))
    (got,) = logits(model, ids, options=[*showing(*paths), "--prune", prune, *options], **how)
    return got[np.abs(got).max(1) > 0.3]  # the embeddings of tokens are smaller


def assert_like_transformers(got, name, limit):
    assert len(got) == WANTED[f"{name}_count"]
    assert np.linalg.norm(sights.sample(got) - WANTED[name]) < limit * np.linalg.norm(WANTED[name])


@pytest.mark.parametrize("name", sights.CASES)
def test_rows(clear, tmp_path, name):
    got = rows(clear, sights.write_case(tmp_path, name), prune=(*sights.CASES[name], 0, 0)[3])
    assert_like_transformers(got, name, 3e-4)


def test_several_in_any_chunks(clear, tmp_path):
    paths = [sights.write_case(tmp_path, name) for name in ("tall", "odd", "tiny", "tall")]
    together = rows(clear, *paths, options=["--chunk", 97, "-t", 3])
    assert together.tobytes() == np.concatenate([rows(clear, path) for path in paths]).tobytes()


@pytest.mark.parametrize(("dtype", "kernels", "limit"), [("BF16", [], 1e-2), ("F16", ["--kernels", "plain"], 3e-4)])
def test_other_types_and_the_gguf(tmp_path, dtype, kernels, limit):
    image, model = sights.write_case(tmp_path, "tall"), sights.write_model(tmp_path / "m", dtype)
    assert_like_transformers(rows(model, image, options=kernels), "tall", limit)
    assert b"--vision" in run("bolt-convert", model, "-o", tmp_path / "m.gguf").stderr
    assert "no mmproj*.gguf" in refusal("bolt-run", "-m", tmp_path / "m.gguf", "--template", "bolt", "--image", image)
    run("bolt-convert", model, "--vision", tmp_path / "mmproj.gguf")
    split = rows(tmp_path / "m.gguf", image)
    assert_like_transformers(split, "tall", limit)

    reader, writer = gguf.GGUFReader(tmp_path / "mmproj.gguf"), gguf.GGUFWriter(tmp_path / "fused.gguf", "clip")
    for key in reader.fields.values():
        if key.name.startswith("clip."):
            writer.add_key_value(key.name, key.contents(), key.types[0])
    tensors = packs.read(tmp_path / "mmproj.gguf")
    for name, t in tensors.items():
        if "attn_q." in name:
            data = np.concatenate([tensors[name.replace("_q.", f"_{letter}.")].data for letter in "qkv"])
            writer.add_tensor(name.replace("_q.", "_qkv."), data, raw_dtype=t.tensor_type)
        elif "attn_k." not in name and "attn_v." not in name:
            writer.add_tensor(name, t.data, raw_dtype=t.tensor_type)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert rows(tmp_path / "m.gguf", image, options=["--vision", tmp_path / "fused.gguf"]).tobytes() == split.tobytes()


@pytest.mark.skipif(not (EMULATED / "bolt-run").exists(), reason="make emu has not been run")
@slow
def test_on_the_emulated_card(tmp_path):
    model, clip = sights.write_model(tmp_path / "m", "BF16"), sights.write_case(tmp_path, "odd")
    card = ["--device", "cuda", "-c", 1024, "--chunk", 400]
    resident = rows(model, clip, options=card, folder=EMULATED)
    assert_like_transformers(resident, "odd", 2e-3)
    full = [*card, "--memory", "600M"]
    plan = run("bolt-fit", "-m", model, *full, folder=EMULATED).stdout
    assert b"streamed" in plan
    assert rows(model, clip, options=full, folder=EMULATED).tobytes() == resident.tobytes()


def small(path, mode="RGB", **options):
    Image.fromarray(sights.picture(70, 45)).convert(mode).save(path, **options)
    return path


def assert_as_pillow_sees(model, path, tmp_path, limit=1e-5):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    Image.alpha_composite(white, image.convert("RGBA")).convert("RGB").save(tmp_path / "plain.png")
    got, want = np.split(rows(model, path, tmp_path / "plain.png"), 2)
    assert np.linalg.norm(got - want) <= limit * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("a.png", mode, {}) for mode in ("1", "L", "P")),
        ("a.png", "P", {"transparency": 17}),
        *(("a.jpg", mode, {"subsampling": 0}) for mode in ("RGB", "L", "CMYK")),
        ("named.png", "RGB", {"format": "JPEG", "progressive": True}),
        ("a.webp", "RGB", {"lossless": True}),
        *((name, "RGB", {}) for name in ("a.bmp", "a.tiff")),
    ],
)
def test_kinds_of_file(clear, tmp_path, name, mode, options):
    assert_as_pillow_sees(clear, small(tmp_path / name, mode, **options), tmp_path, 2e-3)


def test_alpha_and_sixteen_bits(clear, tmp_path):
    pixels = sights.picture(70, 45)
    for i, image in enumerate([pixels[..., [0, 1, 0, 2]], pixels[..., ::2], pixels[..., 0] * np.uint16(256) + 99]):
        Image.fromarray(np.ascontiguousarray(image)).save(tmp_path / f"{i}.png")
        assert_as_pillow_sees(clear, tmp_path / f"{i}.png", tmp_path)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation(clear, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    assert_as_pillow_sees(clear, small(tmp_path / ("a.png" if orientation % 2 else "a.jpg"), exif=exif), tmp_path, 3e-4)


def text_of(model, ids):
    return run("bolt-tokenize", "-m", model, "-d", stdin=ids).stdout.decode().replace("<image>", "")


def test_frames_and_their_labels(clear, tmp_path):
    frames = np.arange(50, dtype=np.uint8)[:, None, None, None] * 3 + sights.picture(32, 18) // 3
    clip = sights.write_video(tmp_path / "a.mkv", frames, 30)
    assert text_of(clear, prompt(clear, clip)).endswith(
        "user\nFrame 1 sampled at 0.00 seconds and frame 2 sampled at 0.49 seconds: <img></img>\n"
        "Frame 3 sampled at 0.99 seconds: <img></img>What?<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert rows(clear, clip).tobytes() == rows(clear, sights.write_video(tmp_path / "b.mkv", frames[:45:15])).tobytes()

    for name, seconds, rate, height, options, last in [
        ("a.mp4", 4, 25, 32, ["-c:v", "libx264", "-bf", "2"], "frame 8 sampled at 3.52"),
        ("a.mp4", 3, 4, 722, ["-c:v", "mpeg4"], "Frame 3 sampled at 2.00"),
        ("a.mkv", 300, 3, 16, [], "frame 256 sampled at 298.37"),
        ("a.gif", 5, 1, 16, ["-c:v", "gif"], "Frame 5 sampled at 4.00"),
    ]:
        clip = sights.write_video(tmp_path / name, np.zeros((seconds * rate, height, 32, 3), np.uint8), rate, *options)
        assert f"{last} seconds: <img></img>What?" in text_of(clear, prompt(clear, clip))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def bad_files(folder):
    jpeg, png = small(folder / "a.jpg").read_bytes(), small(folder / "a.png").read_bytes()
    billion = png[:8] + chunk(b"IHDR", struct.pack(">IIBBBBB", 40000, 25000, 8, 2, 0, 0, 0)) + png[33:]
    clip = sights.write_video(folder / "a.mp4", sights.frames(32, 32, 8), 2, "-c:v", "mpeg4")
    playlist = f"ffconcat version 1.0\nfile '{clip}'\n".encode()
    long = sights.write_video(folder / "a.mkv", np.zeros((700, 16, 16, 3), np.uint8), 1).read_bytes()
    Image.new("L", (300000, 1)).save(folder / "thin.png")
    return [
        ("image", jpeg[:-300], "a damaged JPEG"),
        ("image", png[:-300], "a damaged PNG"),
        ("image", billion, "40000 x 25000 pixels"),
        ("image", (folder / "thin.png").read_bytes(), "too thin"),
        ("image", b"<html>Not found</html>", "neither JPEG nor PNG"),
        ("image", b"", "empty"),
        ("image", b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        ("video", clip.read_bytes()[:-400], "ffmpeg cannot read it"),
        ("video", playlist, "not one of those allowed"),
        ("video", f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{clip}\n#EXT-X-ENDLIST\n".encode(), "ffmpeg cannot"),
        ("video", long, "longer than the limit of 10 minutes"),
    ]


def test_refusals(sighted, tiny, tmp_path):
    ask = ["bolt-run", "-m", sighted, "--device", "cpu", "-p", "a", "-n", 1]
    for kind, data, cause in bad_files(tmp_path):
        (tmp_path / "bad").write_bytes(data)
        message = refusal(*ask, f"--{kind}", tmp_path / "bad")
        assert message.startswith(f"bolt-run: {tmp_path}/bad: ")
        assert cause in message
    image, clip = tmp_path / "a.png", tmp_path / "a.mp4"
    assert "No such file" in refusal(*ask, "--image", tmp_path / "none")
    assert "needs ffmpeg" in refusal(*ask, "--video", clip, env=os.environ | {"PATH": "/nonexistent"})
    assert "its 273 tokens are more than the context of 200" in refusal(*ask, "--image", image, "-c", 200)
    assert "longer than the context of 300" in refusal(*ask, "--image", image, "--image", image, "-c", 300)
    assert "turned off" in refusal(*ask, "--image", image, "--vision", "off")
    assert "no vision encoder" in refusal(*ask, "--vision", tiny)
    assert "one for each image" in refusal(*ask, "--image", image, "-p", "<image><image>")
    assert "nothing is fetched" in refusal(
        "bolt-tokenize", "-m", sighted, "--chat", stdin=request(image).replace(str(image), "x://y")
    )

    lines = ["bolt-run", "-m", sighted, "--device", "cpu", "--tokens", "-n", 1, "--ignore-eos", "--image", image]
    assert "the prompt has one of 2" in refusal(*lines, stdin="5 18 18 6")
    assert "no line has" in run(*lines, stdin="", status=1).stderr.decode()

    name = "vision_model.radio_model.model.blocks.1.mlp.fc2.weight"
    damaged = sights.write_model(tmp_path / "m", **{name: np.full((160, 640), np.nan, np.float32)})
    assert "not finite" in refusal(*ask, "-m", damaged, "--template", "bolt", "--image", image)
    other = sights.write_model(tmp_path / "m", **{"vision_projector.vision_final_layernorm.weight": np.ones(160, "f")})
    assert "a norm after" in refusal(*ask, "-m", other, "--template", "bolt", "--image", image)


def test_lines_and_a_message_agree(sighted, tmp_path):
    first, second = small(tmp_path / "a.png"), small(tmp_path / "b.png", "L")
    common = ["-m", sighted, "-n", 12, "--seed", 3, "--ignore-eos", "--think-budget", 0]
    lines = b"".join(prompt(sighted, path) for path in (first, second, first))
    replies = run("bolt-run", *common, "--tokens", "-j", 2, *showing(first, second), stdin=lines).stdout.splitlines()
    assert replies[0] == replies[2] != replies[1]
    assert (
        run(
            "bolt-run", *common, "--tokens", "--draft", "off", "--image", second, stdin=prompt(sighted, second)
        ).stdout.strip()
        == replies[1]
    )
    said = run("bolt-run", *common, "-p", "What?", "--image", "/dev/stdin", stdin=second.read_bytes()).stdout
    assert (
        said.decode().strip()
        == json.loads(run("bolt-tokenize", "-m", sighted, "--chat", "-d", stdin=replies[1]).stdout)["content"].strip()
    )


def test_chat(sighted, tmp_path):
    small(tmp_path / "a b.png"), sights.write_case(tmp_path, "odd")
    arguments = ["-m", sighted, "-n", 4, "--no-think", "--timing", tmp_path / "timing"]
    chat = pexpect.spawn(str(BIN / "bolt-run"), list(map(str, arguments)), cwd=tmp_path, timeout=60)
    for typed, answer in [
        ("/image odd.none", "No such file"),
        ("/image 'a b.png'", "goes with your next"),
        ("What is it?", "tokens/s"),
        ("And its colour?", "tokens/s"),
        ("/video odd.mkv", "goes with your next"),
        ("And this?", "tokens/s"),
        ("/save talk.json", "saved 6"),
        ("/reset", "new conversation"),
        ("/load talk.json", "loaded 6"),
        ("Again?", "tokens/s"),
    ]:
        chat.expect_exact("> ")
        chat.sendline(typed)
        chat.expect_exact(answer)
    chat.close()
    records = [json.loads(line) for line in (tmp_path / "timing").read_text().splitlines()]
    assert [r["vision_ms"] > 0 for r in records] == [True, False, True, False]
    assert records[1]["cached_tokens"] > 256


def data_url(data):
    return "data:x/y;base64," + base64.b64encode(data).decode()


def asking(data, kind="image", **more):
    part = {"type": f"{kind}_url", f"{kind}_url": {"url": data if isinstance(data, str) else data_url(data)}}
    return {"messages": [user([part, {"type": "text", "text": "What?"}])], "max_tokens": 8, "seed": 1} | more


def test_a_picture_is_encoded_once_and_never_confused(sighted, tmp_path):
    pixels = sights.picture(64, 64)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(pixels).save(tmp_path / "same.png", compress_level=0)
    pixels[63, 63, 2] ^= 64
    Image.fromarray(pixels).save(tmp_path / "b.png")
    a, same, b = (asking((tmp_path / f"{name}.png").read_bytes(), logprobs=True) for name in ("a", "same", "b"))
    with Server(sighted, "--cache-dir", tmp_path / "cache", "--draft", sighted.with_name("d.gguf")) as s:
        first, other, again = (s.json(CHAT, body) for body in (a, b, same))
        assert first["choices"] == again["choices"] != other["choices"]
        assert (other["timings"]["cached_tokens"] < 16, other["timings"]["vision_ms"] > 0) == (True, True)
        assert (again["timings"]["cached_tokens"] > 256, again["timings"]["vision_ms"]) == (True, 0)
        elsewhere = s.json(CHAT, a | {"messages": [{"role": "system", "content": "Be brief."}, *a["messages"]]})
        assert (elsewhere["timings"]["cached_tokens"] < 16, elsewhere["timings"]["vision_ms"]) == (True, 0)
    with Server(sighted) as s:
        assert s.json(CHAT, b)["choices"] == other["choices"]


@pytest.mark.parametrize("folder", [CHECKED, THREADED], ids=["asan", "tsan"])
def test_the_server(sighted, tmp_path, folder):
    if not (folder / "bolt-serve").exists():
        pytest.skip("make test builds it")
    image = small(tmp_path / "a.png").read_bytes()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data_url(image)[16:]}}
    item = {"type": "input_image", "image_url": data_url(image)}
    same = {"max_tokens": 1, "temperature": 0, "thinking": {"type": "enabled"}}
    bodies = {
        CHAT: asking(image, max_tokens=1),
        "/v1/responses": {"input": [user([item, {"type": "input_text", "text": "What?"}])], "max_output_tokens": 1},
        "/v1/messages": {"messages": [user([block, {"type": "text", "text": "What?"}])]} | same,
    }
    count = len(prompt(sighted, tmp_path / "a.png").split())
    with Server(sighted, folder=folder) as s, ThreadPoolExecutor(3) as pool:
        s.send(CHAT, asking(small(tmp_path / "b.png", "L").read_bytes(), stream=True)).getresponse().close()
        list(pool.map(s.json, bodies, bodies.values()))
        until(lambda: all(any(r.get("prompt_tokens") == count for r in s.records(route)) for route in bodies))
        result = user([{"type": "tool_result", "tool_use_id": "a", "content": [block]}])
        assert s.json("/v1/messages/count_tokens", {"messages": [result]})["input_tokens"] > 256
        clip = sights.write_case(tmp_path, "odd")
        assert s.json("/tokenize", asking(clip.read_bytes(), "video"))["tokens"] == ids_of(prompt(sighted, clip))[0]

        for kind, data, cause in bad_files(tmp_path):
            assert cause in s.refusal(CHAT, asking(data, kind))
        for address in (f"{s.url}/health", str(tmp_path / "a.png"), f"file://{tmp_path}/a.png"):
            assert "fetches no URL and reads no file" in s.refusal(CHAT, asking(address))
        assert "not base64" in s.refusal(CHAT, asking("data:image/png;base64,%%%%"))
        assert "must come as a data URL" in s.refusal(CHAT, {"messages": [user([{"type": "image"}])]})
        assert s.json(CHAT, bodies[CHAT])["timings"]["vision_ms"] == 0


def test_a_server_that_cannot_see_carries_on(tiny, tmp_path):
    body, text = asking(small(tmp_path / "a.png").read_bytes()), {"messages": [user("a")], "max_tokens": 1}
    with Server(tiny) as s:
        assert "need a vision file" in s.refusal(CHAT, body)
    damaged = sights.write_model(tmp_path / "m", **{"mlp1.3.weight": np.full((288, 352), np.nan, np.float32)})
    with Server(damaged, "--template", "bolt") as s:
        assert "not finite" in s.refusal(CHAT, body, 500)
        assert s.json(CHAT, text)["choices"]
