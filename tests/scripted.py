"""A model that says what it is told to, so that tests need no hook in the programs.

Its Mamba layers have a time step of zero, which leaves only their convolutions: it sees the last 19 tokens and no
more.  The head is then solved for, so that each such window of a script is followed by the script's next token.
"""

import json
import re

import numpy as np
from checkpoints import NEMOTRON, SPECIAL, random_weights, write_folder
from conftest import ids_of, logits, run

WIDTH = 1024
END = SPECIAL.index("<|im_end|>")
CONFIG = NEMOTRON | {
    "hybrid_override_pattern": "MMMMMM*",
    "hidden_size": WIDTH,
    "vocab_size": WIDTH,
    "max_position_embeddings": 1 << 16,
    "eos_token_id": END,
}


def call(name, **arguments):
    """As Bolt writes one."""
    values = {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>\n"


def write(folder, scripts):
    """Each script is a request, of which only the end counts, and the text of its reply."""
    replies = [reply for _, reply in scripts]
    words = sorted(set(re.findall(r" ?[A-Za-z]{3,}", "\n".join([*replies, "assistant"]), re.ASCII)))
    words += ["<tool_response>", "</tool_response>"]
    weights = random_weights(CONFIG)
    for name, w in weights.items():
        w[...] = -200 if "dt_bias" in name else w * 0 if "o_proj" in name else w * 4 if "out_proj" in name else w
    weights["lm_head.weight"] = np.eye(WIDTH, dtype=np.float32)
    write_folder(folder, CONFIG, weights, words=words)

    requests = "".join(json.dumps(request) + "\n" for request, _ in scripts)
    prompts = ids_of(run("bolt-tokenize", "-m", folder, "--chat", stdin=requests).stdout)
    replies = [ids_of(run("bolt-tokenize", "-m", folder, stdin=reply).stdout)[0] for reply in replies]
    hidden = logits(folder, *(p + r for p, r in zip(prompts, replies, strict=True)))
    windows = np.concatenate([h[len(p) - 1 :] for h, p in zip(hidden, prompts, strict=True)]).astype(np.float64)
    wanted = 40 * np.eye(WIDTH)[[token for reply in replies for token in [*reply, END]]]
    head = np.linalg.lstsq(windows, wanted, rcond=1e-7)[0].T.astype(np.float32)
    assert np.abs(windows @ head.T - wanted).max() < 5, "two scripts go on differently from the same window"
    return write_folder(folder, CONFIG, weights | {"lm_head.weight": head}, words=words)
