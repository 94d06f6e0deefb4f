"""Our GGUF of each sample against llama.cpp's converter's, both as the gguf package reads them.

Reading our own files with our own tables would let a misspelt key or a wrong row order cancel out.
"""

import pytest
from make_upstream import NOT_CONVERTED, contents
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
NEMOTRON = {
    "attention.layer_norm_rms_epsilon": ["float32", pytest.approx(1e-5)],
    "rope.dimension_count": None,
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
    "qwen3-next": {"full_attention_interval": ["uint32", 2], "feed_forward_length": None},
    "qwen4-exp": {"full_attention_interval": ["uint32", 2], "feed_forward_length": None},
    # Without this key, llama.cpp guesses how experts are scored.
    "deepseek-v2": {
        "expert_gating_func": ["uint32", 1],
        "expert_weights_norm": ["bool", False],
        "attention.q_lora_rank": ["uint32", 0],
    },
    "deepseek-v3": {"expert_gating_func": ["uint32", 2]},
    "glm4-moe-lite": {"expert_gating_func": ["uint32", 2]},
    "minimax-m2": {"expert_gating_func": ["uint32", 2]},
    # The converter loses the growth of the queries.
    "mistral4": {
        "expert_gating_func": ["uint32", 1],
        "attention.temperature_scale": ["float32", 0.5],
        "attention.temperature_length": ["uint32", 32],
    },
    "llama4-chunked": {"attention.sliding_window_pattern": ["bool", [True, False]]},
    # The converter knows the feed-forward layers only by an older key.
    "nemotron-h": NEMOTRON | {"feed_forward_length": ["int32", [0, 0, 32]]},
    "olmo3": {"attention.sliding_window_pattern": None},  # which is llama.cpp's default
    "nemotron-h-moe": NEMOTRON,
    "granite-moe": {"expert_shared_feed_forward_length": ["uint32", 0]},
    # These say nothing.
    "cohere2": dict.fromkeys(
        ["attention.key_length", "attention.value_length", "rope.scaling.type"]
    ),
    "hunyuan": {
        "context_length": ["uint32", 32768],
        **dict.fromkeys(
            f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length")
        ),
    },
}
# The converter joins matrices that older runtimes, Ollama among them, only know apart.
FUSED = {
    "qwen3.5": {"fused_inputs": True},
    "qwen4-exp": {"fused_inputs": True},
    "mistral4": {"fused_experts": True},
}


def flat(found):
    keys = {key.partition(".")[2]: value for key, value in found["keys"].items()}
    return keys | found["tensors"]


def test_every_sample_is_pinned():
    assert UPSTREAM.keys() == set(SAMPLES) - set(NOT_CONVERTED)


@pytest.mark.parametrize("sample", UPSTREAM)
def test_keys_and_tensors_are_the_converters(sample, out):
    source = ggmlkit.load(FAMILIES / sample, config=FUSED.get(sample))
    ours = contents(written(source, out, "gguf", outtype="f32", lossy=True))
    assert ours["architecture"] == UPSTREAM[sample]["architecture"]
    wanted = flat(UPSTREAM[sample]) | DEPARTURES.get(sample, {})
    wanted = {name: value for name, value in wanted.items() if value is not None}
    unstated = ALWAYS_STATED - wanted.keys()
    assert {name: value for name, value in flat(ours).items() if name not in unstated} == wanted
    assert ggmlkit.load(out).metadata["general.file_type"] == 0
