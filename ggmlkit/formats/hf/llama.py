"""LlamaForCausalLM and MistralForCausalLM, to and from our config and names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...errors import DamagedError
from ...registry import Checkpoint, Tensor, assumed
from ...schemas import Llama
from ..llama_limits import with_named_scaling
from ..llama_names import EMBEDDING, HF, OUTPUT, ROPE_DIVISORS, reorder_heads
from ..reading.documents import Document
from ..state_dicts import StateDict, dimension, tied_if_shared
from ..writing.target import Request

MISTRAL_WINDOW = 4096  # where the key is absent; null turns it off
_SIZES = {
    "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
    "layer_count": "num_hidden_layers", "head_count": "num_attention_heads",
}  # fmt: skip
_WITH_DEFAULTS = {"context_length": ("max_position_embeddings", 2048), "norm_eps": ("rms_norm_eps", 1e-6)}
_SCALING_KEYS = {
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_low_frequency_factor": "low_freq_factor",
        "rope_high_frequency_factor": "high_freq_factor",
        "rope_original_context_length": "original_max_position_embeddings",
    },
}


def read(plain: Checkpoint, state: StateDict, config: Document) -> Checkpoint:
    tensors = tied_if_shared(HF.adopt(state.unwrapped(HF.theirs(EMBEDDING))))
    if not tensors:
        return replace(plain, config={}, obstacles=(f"it has no {HF.theirs(EMBEDDING)}",))
    rope = Document(config.get("rope_parameters", {}) | config.get("rope_scaling", {}), config.origin)
    scaling = rope.get("rope_type", rope.get("type", "default"))
    sizes = {ours: config.size(theirs) for ours, theirs in _SIZES.items()}
    values: dict[str, Any] = sizes | {ours: config.get(*theirs) for ours, theirs in _WITH_DEFAULTS.items()}
    for ours, theirs in _SCALING_KEYS.get(scaling, {}).items():
        values[ours] = rope.need(theirs, type(getattr(Llama, ours)))
    window = config.maybe("sliding_window", int) if "sliding_window" in config.values else MISTRAL_WINDOW
    llama = Llama(
        **values,
        vocab_size=dimension(tensors, EMBEDDING, 0, plain.name),
        kv_head_count=config.size("num_key_value_heads", sizes["head_count"]),
        head_size=config.size("head_dim", sizes["embedding_length"] // sizes["head_count"]),
        rope_base=rope.get("rope_theta", config.get("rope_theta", 10000.0)),
        rope_scaling=scaling if scaling in _SCALING_KEYS else None,
        sliding_window=window if plain.architecture == "mistral" else None,
    )
    notes = [
        assumed(ours, default, f"config.json has no {theirs}")
        for ours, (theirs, default) in _WITH_DEFAULTS.items()
        if theirs not in config
    ]
    if "rope_theta" not in rope and "rope_theta" not in config:
        notes.append(assumed("rope_base", 10000, "config.json has no rope_theta"))
    if config.get("vocab_size", llama.vocab_size) != llama.vocab_size:
        notes.append(
            f"config.json gives vocab_size {config.values['vocab_size']}; the tensors' {llama.vocab_size} is used."
        )
    found = replace(plain, architecture="llama", config=llama.as_config()).noting(*notes)
    if obstacles := [*_obstacles(config, rope, scaling), *llama.obstacles(tensors)]:
        return replace(found, obstacles=tuple(obstacles))  # under its own names, so that it can be copied
    if misfit := llama.misfit(tensors):
        raise DamagedError(f"{plain.name} does not match its config.json: {misfit}. Take both from one download.")
    tensors = _tied(tensors, config, stored=HF.theirs(OUTPUT) in state.unwrapped(HF.theirs(EMBEDDING)))
    in_order = {name: tensors[name] for name in llama.shapes() if name in tensors}  # files put 10 before 2
    return replace(found, tensors=reorder_heads(in_order, llama.head_size, to_hf=False))


def _obstacles(config: Document, rope: Document, scaling: str) -> Iterator[str]:
    if scaling not in ("default", *_SCALING_KEYS):
        yield f"its rope scaling is of the kind {scaling}, which ggmlkit does not compute"
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        yield f"its activation is {activation}"
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)) != 1:
        yield "it rotates only a part of each head"
    if "quantization_config" in config:
        yield "it was quantised by another library"


def _tied(tensors: dict[str, Tensor], config: Document, *, stored: bool) -> dict[str, Tensor]:
    """A stored output matrix is dropped only if it repeats the embedding."""
    if not config.get("tie_word_embeddings", False):
        if not stored:
            raise DamagedError(
                f"the weights lack {HF.theirs(OUTPUT)}, and {config.origin} does not tie it to the embedding. "
                "Download them again, or set tie_word_embeddings."
            )
    elif OUTPUT in tensors and tensors[OUTPUT].same_bytes(tensors[EMBEDDING]):
        del tensors[OUTPUT]
    return tensors


def describe(checkpoint: Checkpoint, request: Request) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """config.json and the state dict. Rope settings go where transformers 4 looks, and where 5 does."""
    llama = with_named_scaling(checkpoint, request)
    keys = _SCALING_KEYS.get(llama.rope_scaling or "", {})
    rope = {"rope_type": llama.rope_scaling or "default"} | {
        theirs: getattr(llama, ours) for ours, theirs in keys.items()
    }
    family = "Mistral" if llama.sliding_window else "Llama"
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": llama.vocab_size,
        **{theirs: getattr(llama, ours) for ours, theirs in _SIZES.items()},
        **{theirs: getattr(llama, ours) for ours, (theirs, _) in _WITH_DEFAULTS.items()},
        "num_key_value_heads": llama.kv_head_count,
        "head_dim": llama.head_size,
        "hidden_act": "silu",
        "tie_word_embeddings": OUTPUT not in checkpoint.tensors,
        "rope_theta": llama.rope_base,
        "rope_scaling": rope | {"rope_theta": llama.rope_base} if llama.rope_scaling else None,
        "rope_parameters": rope | {"rope_theta": llama.rope_base},
        **({"sliding_window": llama.sliding_window} if llama.sliding_window else {}),
    }
    weights = {name: tensor for name, tensor in checkpoint.tensors.items() if name != ROPE_DIVISORS}
    return config, HF.give(reorder_heads(weights, llama.head_size, to_hf=True))
