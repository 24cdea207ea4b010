"""A small random vision encoder in front of a model whose logits are its input rows; and pictures to show it.

data/vision.npz has some of transformers' rows for each of CASES; scripts/compare-transformers --record writes it.
"""

import subprocess

import checkpoints
import numpy as np
from PIL import Image

WORDS = ["<image>", "<img>", "</img>"]
IMAGE = len(checkpoints.SPELLINGS)
WIDTH, SIDE, EPSILON = 160, 24, 2.0**20
TEXT = checkpoints.NEMOTRON | {
    "hybrid_override_pattern": "M*",
    "hidden_size": checkpoints.VOCAB,
    "max_position_embeddings": 1 << 16,
    "layer_norm_epsilon": EPSILON,
    "num_nextn_predict_layers": 0,
}
CONFIG = {
    "model_type": "nemotron_h_omni",
    "llm_config": TEXT,
    "projector_hidden_size": 352,
    "vit_hidden_size": WIDTH,
    "img_context_token_id": IMAGE,
    "vision_config": {
        "model_type": "radio",
        "hidden_size": WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_img_size": 16 * SIDE,
        "video_temporal_patch_size": 2,
    },
}
# Width and height; with a count of frames, a video; and with a share to prune.
CASES = {
    "square": (512, 512),
    "wide": (1280, 720),
    "tall": (333, 1001),
    "tiny": (5, 3),
    "huge": (4000, 3000),
    "odd": (160, 90, 3),
    "pruned": (96, 128, 8, 0.6),
}


def vision_shapes():
    radio = "vision_model.radio_model.model"
    yield f"{radio}.patch_generator.embedder.weight", (WIDTH, 768)
    yield f"{radio}.patch_generator.video_embedder.weight", (WIDTH, 1536)
    yield f"{radio}.patch_generator.pos_embed", (1, SIDE * SIDE, WIDTH)
    yield f"{radio}.patch_generator.cls_token.token", (10, WIDTH)
    sizes = {
        "attn.qkv": (3, 1),
        "attn.proj": (1, 1),
        "mlp.fc1": (4, 1),
        "mlp.fc2": (1, 4),
        "norm1": (1,),
        "norm2": (1,),
    }
    for block in range(2):
        for name, size in sizes.items():
            yield f"{radio}.blocks.{block}.{name}.weight", tuple(WIDTH * n for n in size)
            yield f"{radio}.blocks.{block}.{name}.bias", (WIDTH * size[0],)
    yield from [("mlp1.0.weight", (4 * WIDTH,)), ("mlp1.1.weight", (352, 4 * WIDTH)), ("mlp1.3.weight", (288, 352))]


def weights():
    rng, text = np.random.RandomState(2), checkpoints.random_weights(TEXT)
    text = {name: w * 0 if "out_proj" in name or "o_proj" in name else w for name, w in text.items()}
    text["backbone.norm_f.weight"][:] = np.sqrt(EPSILON)
    text["lm_head.weight"] = np.eye(checkpoints.VOCAB, dtype=np.float32)
    every = {f"language_model.{name}": w for name, w in text.items()}
    for name, shape in vision_shapes():
        matrix = len(shape) == 2 and "cls_token" not in name
        step = 2.0 ** -round(np.log2(50 * np.sqrt(shape[-1]))) if matrix else 2.0**-7
        values = rng.randint(64, 192, shape) if len(shape) == 1 and "weight" in name else rng.randint(-127, 128, shape)
        every[name] = (values * step).astype(np.float32)
    return every


def write_model(folder, dtype="F32", **changed):
    return checkpoints.write_folder(folder, CONFIG, weights() | changed, dtype, words=WORDS, whole=False)


def picture(width, height, time=0):
    """Waves, hard edges, and a blot that moves."""
    y, x = np.ogrid[:height, :width]
    red, green = 128 + 127 * np.sin(x / 7 + y / 31), 255 * ((x // 11 + y // 5) % 2)
    pixels = np.stack(np.broadcast_arrays(red, green, (x * 5 + y * y // 9) % 256), -1).astype(np.uint8)
    pixels[height // 4 : height // 2, time * width // 9 : (time + 2) * width // 9] = 30 * time
    return pixels


def frames(width, height, count, _share=0):
    return np.stack([picture(width, height, time) // (time + 8) * 8 for time in range(count)])


def write_video(path, pixels, rate=2, *options):
    """Losslessly, unless the options say otherwise."""
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{pixels.shape[2]}x{pixels.shape[1]}", "-r", str(rate)]
    command = ["ffmpeg", "-v", "error", "-y", *source, "-i", "-", *(options or ["-c:v", "ffv1"]), path]
    subprocess.run(command, input=pixels.tobytes(), check=True)
    return path


def write_case(folder, name):
    if len(CASES[name]) > 2:
        return write_video(folder / f"{name}.mkv", frames(*CASES[name]))
    Image.fromarray(picture(*CASES[name])).save(folder / f"{name}.png", compress_level=1)
    return folder / f"{name}.png"


def sample(rows):
    return rows[np.linspace(0, len(rows) - 1, 41).astype(int), ::6]
