"""params.json, as Meta, Mistral and llama2.c write it.

A key that changes the result is computed or refused.
"""

from ...checkpoint import assumed
from ...nn import Keys, Values
from ...nn.rope import yarn_amplitude
from ...nn.rope_keys import ORIGINAL, yarn_fields
from ..config import judge_unread

# The tensors tell these, or they are for training and serving.
_HARMLESS = (
    "dim", "hidden_dim", "head_dim", "n_heads", "n_kv_heads", "vocab_size", "multiple_of",
    "ffn_dim_multiplier", "max_batch_size", "dropout", "model_type", "tied_embeddings",
)  # fmt: skip
_FIXED = {"causal": (True,), "use_biases": (False,)}
_REFUSED = ("quantization", "quantization_args", "lora", "lora_args")


def usual_context(rope_base: float, scaled: bool, norm_eps: float) -> int:
    """Each generation is known by what it changed."""
    if scaled:  # Llama 3.1
        return 131072
    if rope_base == 500000:  # Llama 3
        return 8192
    return 4096 if norm_eps == 1e-5 else 2048  # Llama 2, and 1


def _windows(params: Keys, layers: int) -> Values:
    """A list repeats over the layers, and null in it is no window."""
    stated = params.values["sliding_window"] if "sliding_window" in params else None
    if not isinstance(stated, list):
        return {"sliding_window": params.maybe("sliding_window", int)}
    if not stated or not all(size is None or type(size) is int for size in stated):
        raise params.wrong("sliding_window", "a number, or a list of numbers and nulls")
    sizes = set(stated) - {None}
    if len(sizes) > 1:
        params.refuse("sliding_window")
    sliding = tuple(
        stated[index % len(stated)] is not None for index in range(min(layers, 1 << 16))
    )
    return {"sliding_window": min(sizes, default=None), "sliding_layers": sliding}


def _scaling(params: Keys) -> Values:
    if params.get("use_scaled_rope", False):
        if "rope_scaling_factor" not in params:
            reason = "Meta's code uses it; transformers uses 32 for Llama 3.2 1B and 3B"
            params.notes.append(assumed("rope_factor", 8, reason))
        factors = {
            "rope_factor": ("rope_scaling_factor", 8.0),
            "rope_high_frequency_factor": ("rope_high_freq_factor", 4.0),
        }
        return {"rope_scaling": "llama3"} | {
            name: params.get(*stated) for name, stated in factors.items()
        }
    if "yarn" not in params:
        return {}
    yarn = params.part("yarn", params.get("yarn", {}))
    factor = yarn.need("factor", float)
    ramp = Keys(
        {"beta_fast": yarn.get("beta", 32.0), "beta_slow": yarn.get("alpha", 1.0)}, params.origin
    )
    fields = yarn_fields(
        ramp, "", factor, yarn_amplitude(factor) if yarn.get("apply_scale", True) else 1.0
    )
    return {"rope_scaling": "yarn", "rope_original_context_length": yarn.size(ORIGINAL), **fields}


def settings(params: Keys, ignored: tuple[str, ...]) -> Values:
    """All but the sizes that tensors tell. Assumptions and refusals go to `params`."""
    rope_base = params.get("rope_theta", 10000.0)
    norm_eps = params.get("norm_eps", 1e-5)
    layers = params.size("n_layers")
    usual = usual_context(rope_base, params.get("use_scaled_rope", False), norm_eps)
    context = params.get("max_seq_len", params.get("max_position_embeddings", usual))
    if "max_seq_len" not in params and "max_position_embeddings" not in params:
        params.notes.append(assumed("context_length", context, "params.json does not give it"))
    if "norm_eps" not in params:
        params.notes.append(assumed("norm_eps", norm_eps, "params.json does not give it"))
    values = {
        "context_length": context,
        "layer_count": layers,
        "norm_eps": norm_eps,
        "rope_base": rope_base,
    }
    values |= _windows(params, layers) | _scaling(params)
    for key, computed in (_FIXED | dict.fromkeys(_REFUSED, ())).items():
        params.expect(key, *computed)
    judge_unread(params, _HARMLESS, ignored)
    return values
