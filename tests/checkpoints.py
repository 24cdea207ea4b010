"""Small random checkpoints of each family that Bolt loads, as safetensors and as GGUF.

Every weight is a small integer times a power of two, so F32, F16 and BF16 hold the same model.
data/NAME.npy has transformers' logits for every fifth of TOKENS; scripts/compare-transformers --record writes them.
"""

import json
import struct

import numpy as np

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
HIDDEN_BYTES = [b for b in range(256) if b not in PRINTABLE]
LETTERS = [chr(b if b in PRINTABLE else 256 + HIDDEN_BYTES.index(b)) for b in range(256)]
SPELLINGS = [*SPECIAL, *LETTERS, "zq"]
VOCAB = 288  # more than the tokenizer has, as in many real models
TOKENS = [int(t) for t in np.random.RandomState(0).randint(0, VOCAB, 150)]

COMMON = {"vocab_size": VOCAB, "hidden_size": 96, "max_position_embeddings": 4096, "intermediate_size": 160}
NEMOTRON = COMMON | {
    "model_type": "nemotron_h",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 80,
    "ssm_state_size": 24,
    "n_groups": 2,
    "conv_kernel": 4,
    "time_step_limit": [0.0, float("inf")],
    "layer_norm_epsilon": 1e-5,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 72,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "dense": NEMOTRON | {"hybrid_override_pattern": "M-M*-"},
    "experts": NEMOTRON | {"hybrid_override_pattern": "MEM*E"},
    "latent": NEMOTRON | {"hybrid_override_pattern": "ME*EM", "moe_latent_size": 32},
    "llama": COMMON
    | {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rope_theta": 5e4,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
}


def attention_parts(c, prefix):
    hidden, width = c["hidden_size"], c.get("head_dim", c["hidden_size"] // c["num_attention_heads"])
    queries, keys = c["num_attention_heads"] * width, c["num_key_value_heads"] * width
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    for letter, shape in shapes.items():
        gguf = "attn_output" if letter == "o" else f"attn_{letter}"
        yield f"{prefix}.{letter}_proj.weight", f"{gguf}.weight", shape
        if c.get("attention_bias"):
            yield f"{prefix}.{letter}_proj.bias", f"{gguf}.bias", shape[:1]


def mlp_parts(prefix, gguf, width, ins):
    yield f"{prefix}.up_proj.weight", f"ffn_up{gguf}.weight", (width, ins)
    yield f"{prefix}.down_proj.weight", f"ffn_down{gguf}.weight", (ins, width)


def mamba_parts(c):
    heads, inner = c["mamba_num_heads"], c["mamba_num_heads"] * c["mamba_head_dim"]
    channels = inner + 2 * c["n_groups"] * c["ssm_state_size"]
    yield "mixer.in_proj.weight", "ssm_in.weight", (inner + channels + heads, c["hidden_size"])
    yield "mixer.conv1d.weight", "ssm_conv1d.weight", (channels, 1, c["conv_kernel"])
    yield "mixer.conv1d.bias", "ssm_conv1d.bias", (channels,)
    yield from [("mixer.dt_bias", "ssm_dt.bias", (heads,)), ("mixer.A_log", "ssm_a", (heads,))]
    yield from [("mixer.D", "ssm_d", (heads,)), ("mixer.norm.weight", "ssm_norm.weight", (inner,))]
    yield "mixer.out_proj.weight", "ssm_out.weight", (c["hidden_size"], inner)


def expert_parts(c):
    hidden, latent = c["hidden_size"], c.get("moe_latent_size")
    yield "mixer.gate.weight", "ffn_gate_inp.weight", (c["n_routed_experts"], hidden)
    yield "mixer.gate.e_score_correction_bias", "exp_probs_b.bias", (c["n_routed_experts"],)
    for e in range(c["n_routed_experts"]):
        yield from mlp_parts(f"mixer.experts.{e}", "_exps", c["moe_intermediate_size"], latent or hidden)
    yield from mlp_parts("mixer.shared_experts", "_shexp", c["moe_shared_expert_intermediate_size"], hidden)
    if latent:
        yield "mixer.fc1_latent_proj.weight", "ffn_latent_down.weight", (latent, hidden)
        yield "mixer.fc2_latent_proj.weight", "ffn_latent_up.weight", (hidden, latent)


def layer_parts(c, kind):
    hidden, width = c["hidden_size"], c["intermediate_size"]
    if kind == "L":
        yield "input_layernorm.weight", "attn_norm.weight", (hidden,)
        yield "post_attention_layernorm.weight", "ffn_norm.weight", (hidden,)
        yield "mlp.gate_proj.weight", "ffn_gate.weight", (width, hidden)
        yield from [*attention_parts(c, "self_attn"), *mlp_parts("mlp", "", width, hidden)]
        return
    yield "norm.weight", "attn_norm.weight", (hidden,)
    mixers = {"M": mamba_parts(c), "*": attention_parts(c, "mixer"), "E": expert_parts(c)}
    yield from mixers.get(kind, mlp_parts("mixer", "", width, hidden))


def pattern(c):
    return c.get("hybrid_override_pattern") or "L" * c["num_hidden_layers"]


def parts(c):
    """Each tensor's name in a checkpoint, its name in a GGUF, and its shape."""
    llama, table = c["model_type"] == "llama", (c["vocab_size"], c["hidden_size"])
    trunk = "model" if llama else "backbone"
    yield f"{trunk}.{'embed_tokens' if llama else 'embeddings'}.weight", "token_embd.weight", table
    yield f"{trunk}.{'norm' if llama else 'norm_f'}.weight", "output_norm.weight", table[1:]
    if not c["tie_word_embeddings"]:
        yield "lm_head.weight", "output.weight", table
    for index, kind in enumerate(pattern(c)):
        for name, gguf, shape in layer_parts(c, kind):
            yield f"{trunk}.layers.{index}.{name}", f"blk.{index}.{gguf}", shape


def random_weights(c):
    rng, weights = np.random.RandomState(1), {}
    for name, _, shape in parts(c):
        step = 2.0 ** -round(np.log2(73 * np.sqrt(shape[-1]))) if len(shape) > 1 else 2.0**-7
        values = rng.randint(64, 192, shape) if "norm" in name else rng.randint(-127, 128, shape)
        weights[name] = (values * step * (4 if name.endswith(("A_log", "dt_bias")) else 1)).astype(np.float32)
    return weights


def write_shard(path, weights, dtype):
    """Float32 becomes `dtype`.  A pair is a type's name and its data."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, given in weights.items():
        if isinstance(given, tuple):
            kind, w = given
        elif given.dtype != np.float32:
            kind, w = f"{given.dtype.kind.upper()}{8 * given.itemsize}", given
        elif dtype == "BF16":
            kind, w = dtype, (given.view("<u4") >> 16).astype("<u2")
        else:
            kind, w = dtype, given.astype({"F32": "<f4", "F16": "<f2"}[dtype])
        header[name] = {"dtype": kind, "shape": w.shape, "data_offsets": [len(data), len(data) + w.nbytes]}
        data += w.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)  # so that no tensor is aligned
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_folder(folder, config, weights, dtype="F32", shards=1, words=(), whole=True):
    """`words` are more tokens, each taken whole; one in angle brackets is an added token."""
    spellings = [*SPELLINGS, *("".join(LETTERS[b] for b in word.encode()) for word in words)]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = {
        "added_tokens": [{"id": i, "content": name} for i, name in enumerate(spellings) if name[0] + name[-1] == "<>"],
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {
            "type": "BPE",
            "vocab": {s: i for i, s in enumerate(spellings)},
            "merges": ["z q"],
            "ignore_merges": bool(words) and whole,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    where = {
        name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(weights)
    }
    for shard in set(where.values()):
        write_shard(folder / shard, {name: w for name, w in weights.items() if where[name] == shard}, dtype)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


def gguf_keys(c, predictors):
    kinds = pattern(c) + "*" * predictors
    keys = {
        "block_count": len(kinds),
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": [c["num_key_value_heads"] * (kind in "*L") for kind in kinds],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "feed_forward_length": [c["intermediate_size"] * (kind in "-EL") for kind in kinds],
    }
    if c["model_type"] == "llama":
        return keys | {"rope.freq_base": c["rope_theta"]}
    return keys | {
        "nextn_predict_layers": predictors,
        "attention.key_length": c["head_dim"],
        "ssm.conv_kernel": c["conv_kernel"],
        "ssm.inner_size": c["mamba_num_heads"] * c["mamba_head_dim"],
        "ssm.state_size": c["ssm_state_size"],
        "ssm.group_count": c["n_groups"],
        "ssm.time_step_rank": c["mamba_num_heads"],
        "expert_feed_forward_length": c["moe_intermediate_size"],
        "expert_used_count": c["num_experts_per_tok"],
        "expert_shared_feed_forward_length": c["moe_shared_expert_intermediate_size"],
        "expert_weights_norm": True,
        "expert_weights_scale": c["routed_scaling_factor"],
        "moe_latent_size": c.get("moe_latent_size", 0),
    }


def gguf_tensors(c, weights):
    """What llama.cpp's converter does to each tensor."""
    stacks = {}
    for name, gguf, _ in parts(c):
        w = weights[name]
        if c["model_type"] == "llama" and ("q_proj" in name or "k_proj" in name):
            half = c["hidden_size"] // c["num_attention_heads"] // 2
            w = w.reshape(-1, 2, half, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)
        stacks.setdefault(gguf, []).append(-np.exp(w) if name.endswith("A_log") else w.squeeze())
    return {name: np.stack(stack) if len(stack) > 1 else stack[0] for name, stack in stacks.items()}


def write_gguf(path, config, weights, architecture=None, predictors=0, blocks=(), rename=str, **splitting):
    """`blocks` has the bytes and the type of each tensor that is quantised."""
    import gguf

    usual = config["model_type"] + ("_moe" if "E" in pattern(config) else "")
    writer = gguf.GGUFWriter(path, architecture or usual, **splitting)
    for key, value in gguf_keys(config, predictors).items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(SPELLINGS)
    writer.add_token_types([3 if s in SPECIAL else 1 for s in SPELLINGS])
    writer.add_token_merges(["z q"])
    for name, w in gguf_tensors(config, weights).items():
        if name in blocks:
            writer.add_tensor(name, blocks[name][0], raw_dtype=blocks[name][1])
        else:
            writer.add_tensor(rename(name), w.astype(np.float16) if w.ndim > 1 else w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def token(spelling):
    return SPECIAL.index(spelling) if spelling in SPECIAL else len(SPECIAL) + ord(spelling)


def write_scripted(folder, *chains):
    """A recurrent model in which each token of a chain is always followed by the next."""
    config = NEMOTRON | {"hybrid_override_pattern": "M*", "hidden_size": VOCAB, "max_position_embeddings": 1 << 18}
    weights = {
        name: w * 0 if "out_proj" in name or "o_proj" in name else w for name, w in random_weights(config).items()
    }
    weights["backbone.embeddings.weight"] = np.eye(VOCAB, dtype=np.float32)
    weights["lm_head.weight"] *= 0
    for chain in chains:
        for before, after in zip(chain, chain[1:], strict=False):
            weights["lm_head.weight"][token(after), token(before)] = 8
    return write_folder(folder, config, weights)
