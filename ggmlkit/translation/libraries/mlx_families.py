"""What mlx-lm makes of each family: the keys that it needs, and what it takes for granted."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from ...checkpoint import Checkpoint
from ...checkpoint.names import EMBEDDING
from ...errors import UnsupportedError
from ...formats.writing.target import StoredOutput
from ...models.decoders.nanochat import IN_TRANSFORMERS
from ...nn import Packing, Values

USUAL_SCALINGS = ("linear", "llama3", "yarn")
NANOCHAT_EPS = 1e-5
_IN_WHOLE = {"^": "language_model."}


@dataclass(frozen=True)
class InMlx:
    # From the family's settings, and the config.json that transformers would get.
    keys: Callable[[Any, Values], Values] = field(default=lambda config, keys: {})
    assumes: Callable[[Any], Values] = field(default=lambda config: {})
    lacks: Callable[[Any, Checkpoint], Iterable[str]] = field(default=lambda config, model: ())
    forgoes: Values = field(default_factory=dict)  # roundings that it does without
    packings: Callable[[Any], Iterable[Packing]] = field(default=lambda config: ())
    scalings: tuple[str, ...] = ()  # of rope, that it computes
    has_windows: bool = False
    reads_head_size: bool = True
    output: StoredOutput = "optional"
    renames: Mapping[str, str] = field(default_factory=dict)  # by patterns
    whole_type: str = ""  # if it knows the family only as a part of a multimodal model
    splits_latent: Callable[[Any], bool] = field(default=lambda config: False)  # as we do
    shifts_gains: bool = False  # it stores them with their one added
    overflows_f16: bool = False

    def heeds_window(self, config: Any) -> bool:
        """Some layer must be without one."""
        return self.has_windows and not all(_windows(config))


def _windows(config: Any) -> list[bool]:
    everywhere = [True] * config.layer_count
    return [bool(config.sliding_window) and each for each in config.sliding_layers or everywhere]


def _period(flags: Sequence[bool]) -> int:
    """In a pattern whose every nth layer is the other kind."""
    return [*flags, False].index(False) + 1


def _irregular(flags: Sequence[bool], what: str) -> Iterator[str]:
    if any(flag != bool((index + 1) % _period(flags)) for index, flag in enumerate(flags)):
        yield f"mlx-lm has {what} only in a regular pattern of layers"


def _layer_types(config: Any, keys: Values) -> Values:
    kinds = ["sliding_attention" if each else "full_attention" for each in _windows(config)]
    return {"layer_types": kinds} if len(set(kinds)) > 1 else {}


def _llama_keys(config: Any, keys: Values) -> Values:
    naming = {"model_type": "mistral"} if keys["model_type"] == "ministral" else {}
    return _layer_types(config, keys) | naming


def _exaone_keys(config: Any, keys: Values) -> Values:
    pattern = "".join("GL"[each] for each in _windows(config)) if config.sliding_window else None
    return {"sliding_window": config.sliding_window, "sliding_window_pattern": pattern}


def _lfm2_keys(config: Any, keys: Values) -> Values:
    return {
        "block_dim": config.embedding_length,
        "block_ff_dim": config.feed_forward_length,
        "block_multiple_of": 1,
        "block_ffn_dim_multiplier": None,
    }


def _nemotron_keys(config: Any, keys: Values) -> Values:
    return {
        "attention_bias": False,
        "mamba_proj_bias": config.projection_bias,
        "mlp_bias": config.feed_forward_bias,
        "intermediate_size": config.feed_forward_length,
    } | _time_steps(config, keys)


def _time_steps(config: Any, keys: Values) -> Values:
    return {"time_step_limit": [config.least_time_step, config.greatest_time_step or float("inf")]}


def _hybrid_keys(config: Any, keys: Values) -> Values:
    return {
        "full_attention_interval": _period(config.recurrent_layers),
        "partial_rotary_factor": keys["rope_parameters"]["partial_rotary_factor"],
        "intermediate_size": config.feed_forward_length,
    }


def _gemma4_keys(config: Any, keys: Values) -> Values:
    return {
        "global_head_dim": config.full_head_size,
        "num_global_key_value_heads": config.full_kv_head_count,
    }


def _routing_assumes(config: Any) -> Values:
    """It does not scale the share of a single expert to 1."""
    alone = {"expert_weights_norm": False} if config.expert_used_count == 1 else {}
    return alone | {"sigmoid_routing": True}


def _deepseek_assumes(config: Any) -> Values:
    if config.sigmoid_routing:
        return _routing_assumes(config) | {"rope_neighbours": True}
    return {"rope_neighbours": True, "expert_weights_norm": False, "rope_scaling": "yarn"}


def _gemma4_assumes(config: Any) -> Values:
    return {} if config.keys_as_values else {"full_kv_head_count": config.kv_head_count}


def _llama4_assumes(config: Any) -> Values:
    rope_layers = tuple(bool((index + 1) % 4) for index in range(config.layer_count))
    return {"expert_used_count": 1, "rope_layers": rope_layers}


def _olmo_assumes(config: Any) -> Values:
    return {"sliding_rope_base": config.rope_base} if config.sliding_window else {}


def _nanochat_lacks(config: Any, model: Checkpoint) -> Iterator[str]:
    """Another epsilon does not show beside the squares that a trained model's norms meet."""
    if config.residual_scalars:
        raise UnsupportedError("mlx-lm runs only the nanochat of October 2025. Choose gguf.")
    squares = [
        np.square(tensor.rows(0, min(256, tensor.shape[0]))).mean()
        * (1 if name == EMBEDDING else tensor.width)
        for name, tensor in model.tensors.items()
        if name.endswith((EMBEDDING, "attn_q.weight", "attn_k.weight"))
    ]
    if abs(config.norm_eps - NANOCHAT_EPS) > 1e-4 * min(squares):
        yield f"mlx-lm takes norm_eps to be {NANOCHAT_EPS}, and it is {config.norm_eps}"


def _ernie_lacks(config: Any, model: Checkpoint) -> Iterator[str]:
    if any(each.numpy().any() for name, each in model.tensors.items() if "exp_probs_b" in name):
        yield "mlx-lm drops the bias by which this family chooses its experts"


def _needs_window(config: Any, model: Checkpoint) -> Iterator[str]:
    if not any(_windows(config)):
        yield "mlx-lm runs this family only with a window"


def _granite_packings(config: Any) -> Iterator[Packing]:
    """It has a dense hybrid's gate and up apart."""
    roles = () if config.expert_count else ("gate", "up", "down")
    for index, role in product(range(config.layer_count), roles):
        row = config.table[f"blk.{index}.ffn_{role}.weight"]
        theirs = {f"model.layers.{index}.mlp.{role}_proj.weight": row.shape}
        yield Packing((row.name,), theirs, list, list)


def _gpt_assumes(config: Any) -> Values:
    return {"feed_forward_length": 4 * config.embedding_length}


def _periodic_windows(rules: InMlx) -> InMlx:
    return replace(
        rules,
        keys=lambda config, keys: {"sliding_window_pattern": _period(_windows(config))},
        lacks=lambda config, model: _irregular(_windows(config), "windows"),
        has_windows=True,
    )


def _assuming(**settings: Any) -> Callable[[Any], Values]:
    return lambda config: settings


def _adding(**more: Any) -> Callable[[Any, Values], Values]:
    return lambda config, keys: more


_SCALED = InMlx(scalings=USUAL_SCALINGS)
_NARROW = replace(_SCALED, reads_head_size=False)
_WINDOWED = replace(_SCALED, keys=_layer_types, has_windows=True)
_GEMMA = InMlx(output="never", overflows_f16=True)
_GPT = InMlx(assumes=_gpt_assumes, reads_head_size=False, output="always")
_QWEN_HYBRID = replace(
    _SCALED,
    keys=_hybrid_keys,
    lacks=lambda config, model: _irregular(config.recurrent_layers, "attention"),
    shifts_gains=True,
)
_NEMOTRON = InMlx(keys=_nemotron_keys, output="always")
_LFM2 = InMlx(reads_head_size=False, output="never")

IN_MLX = {
    "cohere2": _periodic_windows(InMlx(output="never", reads_head_size=False)),
    "deepseek2": InMlx(
        assumes=_deepseek_assumes,
        scalings=("yarn",),
        output="always",
        splits_latent=lambda config: config.sigmoid_routing,
    ),
    "ernie4_5": InMlx(keys=_adding(use_bias=False)),
    "ernie4_5-moe": InMlx(keys=_adding(use_bias=False), lacks=_ernie_lacks),
    "exaone4": replace(_WINDOWED, keys=_exaone_keys),
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3": _periodic_windows(
        replace(_SCALED, assumes=_assuming(logit_cap=None), overflows_f16=True)
    ),
    "gemma4": InMlx(
        keys=_gemma4_keys, assumes=_gemma4_assumes, has_windows=True, overflows_f16=True
    ),
    "glm4": InMlx(output="always"),
    "glm4moe": InMlx(assumes=_routing_assumes, output="always"),
    "gpt-oss": replace(
        _WINDOWED,
        assumes=_assuming(swiglu_slope=1.702, swiglu_limit=7.0, fused_experts=False),
        lacks=_needs_window,
        output="always",
    ),
    "gpt2": replace(_GPT, output="never", renames={r"^transformer\.": "model."}),
    "gptj": replace(_GPT, renames={r"^transformer\.": "model."}),
    "gptneox": replace(
        _GPT, renames={r"^gpt_neox\.layers": "model.h", r"^gpt_neox\.|^(?=embed_out)": "model."}
    ),
    "granite": _NARROW,
    "granitehybrid": InMlx(keys=_time_steps, packings=_granite_packings, reads_head_size=False),
    "granitemoe": replace(_NARROW, assumes=_assuming(expert_shared_feed_forward_length=0)),
    "hunyuan-dense": InMlx(),
    "lfm2": replace(_LFM2, keys=_lfm2_keys),
    "lfm2moe": replace(
        _LFM2,
        renames={
            rf"(?<=feed_forward\.)w{n}": f"{role}_proj"
            for n, role in enumerate(("gate", "down", "up"), 1)
        },
    ),
    "llama": replace(_WINDOWED, keys=_llama_keys),
    "llama4": replace(
        _WINDOWED,
        keys=_adding(attention_bias=False),
        assumes=_llama4_assumes,
        lacks=_needs_window,
        output="always",
        whole_type="llama4",
        renames=_IN_WHOLE,
    ),
    "minimax-m2": InMlx(keys=_adding(shared_intermediate_size=0)),
    "mistral3": _WINDOWED,
    "mistral4": InMlx(scalings=("yarn",), splits_latent=lambda config: True),
    "mixtral": InMlx(reads_head_size=False),
    "muse-glimmer": InMlx(has_windows=True, whole_type="muse_glimmer"),
    "nanochat": InMlx(
        lacks=_nanochat_lacks,
        forgoes={"rope_bf16": False},
        reads_head_size=False,
        output="always",
        renames={re.escape(usual): own for own, usual in IN_TRANSFORMERS.items()},
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": replace(_NEMOTRON, assumes=_routing_assumes),
    "olmo2": replace(_WINDOWED, assumes=_olmo_assumes),
    "olmoe": _SCALED,
    "phi3": InMlx(reads_head_size=False),
    "qwen2": _NARROW,
    "qwen2moe": InMlx(
        assumes=_assuming(expert_weights_norm=False, qkv_bias=True, dense_layers=()),
        reads_head_size=False,
        output="always",
    ),
    "qwen2vl": _NARROW,
    "qwen3": _SCALED,
    "qwen35": replace(_QWEN_HYBRID, whole_type="qwen3_5", renames=_IN_WHOLE),
    "qwen35moe": replace(_QWEN_HYBRID, whole_type="qwen3_5_moe", renames=_IN_WHOLE),
    "qwen3moe": InMlx(),
    "qwen3next": _QWEN_HYBRID,
    "qwen3vl": _SCALED,
    "qwen3vlmoe": InMlx(),
    "seed_oss": _SCALED,
    "smollm3": _WINDOWED,
}
