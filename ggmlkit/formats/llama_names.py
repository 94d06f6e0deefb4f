"""LLaMA's tensors under Meta's and Hugging Face's names, and how their files arrange them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DamagedError, UsageError
from ..registry import Tensor
from .naming import Naming, role

# Ours, Meta's, Hugging Face's, and the axis on which Meta's shards split the tensor.
_TENSORS = [
    ("token_embd", "tok_embeddings", "model.embed_tokens", 1),
    ("output_norm", "norm", "model.norm", None),
    ("output", "output", "lm_head", 0),
    *(
        ("blk.{}." + ours, "layers.{}." + meta, "model.layers.{}." + hf, axis)
        for ours, meta, hf, axis in [
            ("attn_q", "attention.wq", "self_attn.q_proj", 0),
            ("attn_k", "attention.wk", "self_attn.k_proj", 0),
            ("attn_v", "attention.wv", "self_attn.v_proj", 0),
            ("attn_output", "attention.wo", "self_attn.o_proj", 1),
            ("ffn_gate", "feed_forward.w1", "mlp.gate_proj", 0),
            ("ffn_down", "feed_forward.w2", "mlp.down_proj", 1),
            ("ffn_up", "feed_forward.w3", "mlp.up_proj", 0),
            ("attn_norm", "attention_norm", "input_layernorm", None),
            ("ffn_norm", "ffn_norm", "post_attention_layernorm", None),
        ]
    ),
]
META = Naming({ours: meta for ours, meta, _, _ in _TENSORS})
HF = Naming({ours: hf for ours, _, hf, _ in _TENSORS})
_AXES = {ours.rpartition(".")[2]: axis for ours, _, _, axis in _TENSORS}
EMBEDDING, OUTPUT, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


def meta_order(layer_count: int, *, norm_before_feed_forward: bool = False) -> list[str]:
    layer = [role(ours) for ours, *_ in _TENSORS[3:]]
    if norm_before_feed_forward:
        layer.insert(4, layer.pop(7))
    in_layers = [f"blk.{n}.{name}.weight" for n in range(layer_count) for name in layer]
    return [EMBEDDING, "output_norm.weight", OUTPUT, *in_layers]


def join_shards(shards: Sequence[Mapping[str, Tensor]], paths: Sequence[Path], width: int) -> dict[str, Tensor]:
    """Llama 3 splits its embedding by rows, which shows in that each shard has the model's whole width."""
    joined = {}
    for name in dict.fromkeys(name for shard in shards for name in shard):
        for shard, path in zip(shards, paths):
            if name not in shard:
                raise DamagedError(f"{path} lacks {META.theirs(name)}, which another part has. Download it again.")
        parts = [shard[name] for shard in shards]
        axis = 0 if name == EMBEDDING and parts[0].width == width else _AXES.get(role(name))
        joined[name] = parts[0] if axis is None else Tensor.join(parts, axis)
    return joined


def usual_hidden_width(width: int, multiple: int = 1, stretch: float = 1) -> int:
    """Meta's code rounds 8/3 of the width, times a multiplier, up to a multiple."""
    base = int(8 * width // 3 * stretch)
    return base + -base % multiple


def split_shard(name: str, tensor: Tensor, index: int, parts: int, *, embedding_axis: int = 1) -> Tensor:
    axis = embedding_axis if name == EMBEDDING else _AXES[role(name)]
    if axis is None or parts == 1:
        return tensor
    if tensor.shape[axis] % (parts * (tensor.storage.block if axis else 1)):
        raise UsageError(
            f"{name} has {tensor.shape[axis]} {'columns' if axis else 'rows'}, which do not divide into "
            f"{parts} parts of whole {tensor.type} blocks. Choose another --parts."
        )
    return tensor.part(axis, index, parts)


def reorder_heads(tensors: Mapping[str, Tensor], head_size: int, *, to_hf: bool) -> dict[str, Tensor]:
    """Meta rotates adjacent pairs of a head, and Hugging Face its two halves, so Q's and K's rows differ."""
    head = (head_size // 2, 2) if to_hf else (2, head_size // 2)
    return {
        name: tensor.reordered(np.arange(tensor.shape[0]).reshape(-1, *head).swapaxes(1, 2).ravel())
        if role(name) in ("attn_q", "attn_k")
        else tensor
        for name, tensor in tensors.items()
    }


def sizes_from(tensors: Mapping[str, Tensor], heads: int, origin: object) -> dict[str, Any]:
    """The sizes that headers leave out or get wrong."""

    def rows(name: str) -> int:
        if name not in tensors or len(tensors[name].shape) != 2:
            raise DamagedError(f"{origin} lacks the matrix {META.theirs(name)}. Download it again.")
        return tensors[name].shape[0]

    head_size = rows("blk.0.attn_q.weight") // heads
    return {
        "vocab_size": rows(EMBEDDING),
        "feed_forward_length": rows("blk.0.ffn_gate.weight"),
        "kv_head_count": max(1, rows("blk.0.attn_k.weight") // max(1, head_size)),
        "head_size": head_size,
    }
