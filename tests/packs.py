"""The published forms of a model, made from the same weights: GGUFs of any type, NVIDIA's pack and EXL3."""

import checkpoints
import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
CONFIG = checkpoints.CONFIGS["latent"] | {
    "hybrid_override_pattern": "ME*EM",
    "hidden_size": 256,
    "vocab_size": 384,
    "head_dim": 64,
    "mamba_num_heads": 128,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_routed_experts": 3,
    "moe_latent_size": 256,
    "moe_intermediate_size": 256,
    "moe_shared_expert_intermediate_size": 256,
}
Q2_0 = 42


def is_matrix(name, w):
    return w.ndim > 1 and not any(word in name for word in ("conv1d", "gate.weight", "gate_inp"))


def decode(blocks, kind):
    """By the gguf package, save for the one type that it lacks."""
    if kind != Q2_0:
        return gguf.dequantize(blocks, kind)
    parts = blocks.reshape(-1, 18)
    codes = (parts[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64).astype(np.float32)
    return (parts[:, :2].copy().view("<f2") * (codes - 1)).reshape(*blocks.shape[:-1], -1)


def random_blocks(rng, kind, shape):
    """Random bytes, of which those blocks are kept whose weights are of a likely size."""
    weights, size = (64, 18) if kind == Q2_0 else gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (600_000 // size, size), np.uint8)
    with np.errstate(all="ignore"):
        rms = np.sqrt((decode(blocks, kind).astype(float) ** 2).mean(1) * shape[-1])
    good = blocks[(rms > 0.2) & (rms < 1.5)]
    return good[rng.integers(0, len(good), np.prod(shape) // weights)].reshape(*shape[:-1], -1)


def read(path):
    return {t.name: t for t in gguf.GGUFReader(path).tensors}


def pack_of(config, weights, tensors):
    """NVIDIA's form of the tensors of a GGUF.  What is not quantised there is taken from `weights`."""
    pack = {}
    for name, own, shape in checkpoints.parts(config):
        t = tensors[own]
        data = t.data[int(name.split(".")[5])] if "_exps" in own else t.data
        if t.tensor_type == Type.NVFP4:
            blocks = data.reshape(shape[0], -1, 36)
            runs = blocks[..., 4:].reshape(shape[0], -1, 8)
            codes = np.concatenate([runs & 15, runs >> 4], -1).reshape(shape)
            pack[name] = codes[:, ::2] | codes[:, 1::2] << 4
            pack[f"{name}_scale"] = ("F8_E4M3", blocks[..., :4].reshape(shape[0], -1))
            pack[f"{name}_scale_2"] = ("F32", tensors[own.replace("weight", "scale")].data.reshape(()))
        elif t.tensor_type in (Type.Q8_0, Type.IQ2_XXS):
            pack[name] = data.reshape(shape[0], -1, gguf.GGML_QUANT_SIZES[t.tensor_type][1])
        else:
            pack[name] = weights[name]
    return {f"language_model.{name}": w for name, w in pack.items()}


def hadamard(size):
    index = np.arange(size)
    return (1 - 2 * (np.vectorize(int.bit_count)((index[:, None] & index).astype(object)) % 2)) / np.sqrt(size)


RUN, GROUP = hadamard(128), hadamard(256)


def exl3_values(states, codebook):
    factor, more = {"mul1": (0x83DCD12D, 0), "mcg": (0xCBAC1FED, 0), "3inst": (89226354, 64248484)}[codebook]
    x = np.ascontiguousarray(states.astype(np.uint32) * np.uint32(factor) + np.uint32(more))[..., None]
    if codebook == "mul1":
        return ((1774.0 * x.view(np.uint8).sum(-1) - 905216) / 262144).astype(np.float16)
    return ((x & np.uint32(0x8FFF8FFF)) ^ np.uint32(0x3B603B60)).view(np.float16).astype(float).sum(-1).astype("<f2")


def exl3_layer(rng, shape, bits, codebook):
    """Its tensors by suffix, and the matrix that they stand for."""
    (outs, ins), t = shape, np.arange(256)
    trellis = rng.integers(-(2**15), 2**15, (ins // 16, outs // 16, int(16 * bits)), np.int16)
    stream = np.unpackbits(trellis.view("<u4").astype(">u4").view(np.uint8), axis=-1)
    window = (np.floor((t + 1) * bits).astype(int)[:, None] + np.arange(-16, 0)) % stream.shape[-1]
    states = np.ascontiguousarray(np.packbits(stream[..., window], axis=-1)).view(">u2")[..., 0]
    tiles = np.empty((ins // 16, outs // 16, 16, 16))
    tiles[..., 8 * (t >> 1 & 1) + 2 * (t >> 3 & 3) + t % 2, 8 * (t >> 2 & 1) + (t >> 5)] = exl3_values(states, codebook)
    turned = (RUN @ tiles.swapaxes(1, 2).reshape(-1, 128, outs)).reshape(ins, -1, 128) @ RUN
    suh, svh = (rng.normal(0, ins**-0.25, n).astype(np.float16) for n in (ins, outs))
    parts = {"trellis": trellis, "suh": suh, "svh": svh}
    marker = {} if codebook == "3inst" else {codebook: np.array(1, np.int32)}
    return parts | marker, (suh[:, None] * turned.reshape(ins, outs) * svh).T


def exl3_table(rng, shape, bits):
    records = rng.integers(-(2**15), 2**15, (shape[0], shape[1] // 256, 1 + 16 * bits), np.int16)
    scales = rng.uniform(0.03, 0.1, records.shape[:2]).astype(np.float16)
    records[..., 0] = scales.view(np.int16)
    stream = np.unpackbits(records[..., 1:].copy().view(np.uint8), axis=-1, bitorder="little")
    symbols = stream.reshape(*scales.shape, 256, bits) @ (1 << np.arange(bits))
    states = sum(np.roll(symbols, i, -1) << i * bits for i in range(-(-16 // bits))) & 0xFFFF
    signs = rng.choice(np.float16([-1, 1]), (shape[1] // 256, 256))
    table = exl3_values(states, "mul1").astype(float) * scales[..., None] @ GROUP * signs
    return {"trellis": records.reshape(shape[0], -1), "signs": signs}, table.reshape(shape)


def exl3_pack(rng, weights):
    """Every matrix is replaced, with bits and codebooks that change from one to the next."""
    pack, dense = {}, dict(weights)
    for i, (name, w) in enumerate(weights.items()):
        if not is_matrix(name, w):
            pack[name] = w
            continue
        bits = [1, 2, 2.5, 3, 4, 5, 6, 7, 8, 1.5, 3.5][i % 11]
        codebook = ["mul1", "mcg", "3inst"][i % 3] if bits % 1 == 0 else "mul1"
        table = "embeddings" in name
        parts, matrix = exl3_table(rng, w.shape, 6) if table else exl3_layer(rng, w.shape, bits, codebook)
        dense[name] = np.ascontiguousarray(matrix, np.float32)
        pack |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    return pack, dense
