"""Our GGUF of each sample against llama.cpp's converter's, both as the gguf package reads them.

Reading our own files with our own tables would let a misspelt key or a wrong row order cancel out.
"""

import gguf
import numpy as np
import pytest
from make_upstream import NOT_CONVERTED, contents, digest
from support import FAMILIES, SAMPLES, expected, written

import ggmlkit

UPSTREAM = expected("upstream")
# Keys that the converter leaves to llama.cpp's defaults, and that we state.
ALWAYS_STATED = {
    "vocab_size",
    "rope.freq_base",
    "rope.dimension_count",
    "attention.key_length",
    "attention.value_length",
}
# Where we mean to differ: each key or tensor as we have it. None is one that we leave out.
DEPARTURES = {
    "gpt-oss": {"rope.scaling.yarn_truncate": ["bool", True]},
    "gptneox-serial": {"output.weight": UPSTREAM["gptneox-serial"]["tensors"]["token_embd.weight"]},
    # llama.cpp reads attn_factor for these, and neither of the converter's keys.
    "llama-yarn": {
        "rope.scaling.attn_factor": ["float32", pytest.approx(1.3 / 1.1386294)],
        "rope.scaling.yarn_attn_factor": None,
    },
    "mistral3": {
        "rope.scaling.attn_factor": ["float32", pytest.approx(1 / 1.1386294)],
        "rope.scaling.yarn_log_multiplier": None,
    },
    "phi3": {"attention.sliding_window": None},
    "qwen2-window": {
        "attention.sliding_window": ["uint32", 7],
        "attention.sliding_window_pattern": ["bool", [False, True]],
    },
    "qwen3.5": {"full_attention_interval": ["uint32", 2]},
    "qwen3.5-moe": {"full_attention_interval": ["uint32", 2], "feed_forward_length": None},
}


def flat(found):
    keys = {key.partition(".")[2]: value for key, value in found["keys"].items()}
    return keys | found["tensors"]


def fuse(digests, path):
    """The converter joins matrices that older runtimes, Ollama among them, only know apart."""
    rows = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for fused, pair in pairs.items():
        names = [f"blk.0.{name}.weight" for name in pair]
        digests[f"blk.0.{fused}.weight"] = digest(np.concatenate([rows[name] for name in names]))
        for name in names:
            del digests[name]


def test_every_sample_is_pinned():
    assert UPSTREAM.keys() == set(SAMPLES) - set(NOT_CONVERTED)


@pytest.mark.parametrize("sample", UPSTREAM)
def test_keys_and_tensors_are_the_converters(sample, out):
    ours = contents(written(FAMILIES / sample, out, "gguf", outtype="f32", lossy=True))
    if sample == "qwen3.5":
        fuse(ours["tensors"], out)
    assert ours["architecture"] == UPSTREAM[sample]["architecture"]
    wanted = flat(UPSTREAM[sample]) | DEPARTURES.get(sample, {})
    wanted = {name: value for name, value in wanted.items() if value is not None}
    unstated = ALWAYS_STATED - wanted.keys()
    assert {name: value for name, value in flat(ours).items() if name not in unstated} == wanted
    assert ggmlkit.load(out).metadata["general.file_type"] == 0
