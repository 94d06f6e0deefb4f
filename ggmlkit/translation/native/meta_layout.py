"""LLaMA's tensors under Meta's names, how shards split them, and what the formats of its first year
lack.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.names import EMBEDDING, OUTPUT, role
from ...errors import DamagedError, UsageError
from ...formats.writing.target import Request
from ...models.decoders.llama import Llama
from ..divisors import without_divisors
from .naming import Naming

# Our name, Meta's, and the axis on which shards split the tensor.
_OUTER = [
    ("token_embd", "tok_embeddings", 1),
    ("output_norm", "norm", None),
    ("output", "output", 0),
]
_IN_LAYER = [
    ("attn_q", "attention.wq", 0),
    ("attn_k", "attention.wk", 0),
    ("attn_v", "attention.wv", 0),
    ("attn_output", "attention.wo", 1),
    ("ffn_gate", "feed_forward.w1", 0),
    ("ffn_down", "feed_forward.w2", 1),
    ("ffn_up", "feed_forward.w3", 0),
    ("attn_norm", "attention_norm", None),
    ("ffn_norm", "ffn_norm", None),
]
META = Naming(
    {ours: meta for ours, meta, _ in _OUTER}
    | {"blk.{}." + ours: "layers.{}." + meta for ours, meta, _ in _IN_LAYER}
)
_AXES = {ours: axis for ours, _, axis in (*_OUTER, *_IN_LAYER)}


def meta_order(layer_count: int, *, norm_before_feed_forward: bool = False) -> list[str]:
    layer = [ours for ours, *_ in _IN_LAYER]
    if norm_before_feed_forward:
        layer.insert(4, layer.pop(7))
    in_layers = [f"blk.{n}.{name}.weight" for n in range(layer_count) for name in layer]
    return [EMBEDDING, "output_norm.weight", OUTPUT, *in_layers]


def join_shards(
    shards: Sequence[Mapping[str, Tensor]], paths: Sequence[Path], width: int
) -> dict[str, Tensor]:
    """Llama 3 splits its embedding by rows, which shows in that each shard has the model's whole
    width.
    """
    joined = {}
    for name in dict.fromkeys(name for shard in shards for name in shard):
        for shard, path in zip(shards, paths):
            if name not in shard:
                raise DamagedError(
                    f"{path} lacks {META.theirs(name)}, which another part has. Take a sound copy."
                )
        parts = [shard[name] for shard in shards]
        axis = 0 if name == EMBEDDING and parts[0].width == width else _AXES.get(role(name))
        joined[name] = parts[0] if axis is None else Tensor.join(parts, axis)
    return joined


def usual_hidden_width(width: int, multiple: int = 1, stretch: float = 1) -> int:
    """Meta's code rounds 8/3 of the width, times a multiplier, up to a multiple."""
    base = int(8 * width // 3 * stretch)
    return base + -base % multiple


def split_shard(
    name: str, tensor: Tensor, index: int, parts: int, *, embedding_axis: int = 1
) -> Tensor:
    axis = embedding_axis if name == EMBEDDING else _AXES[role(name)]
    if axis is None or parts == 1:
        return tensor
    if tensor.shape[axis] % (parts * (tensor.storage.block if axis else 1)):
        raise UsageError(
            f"{name} has {tensor.shape[axis]} {'columns' if axis else 'rows'}, which do not "
            f"divide into {parts} parts of whole {tensor.type} blocks. Choose another --parts."
        )
    return tensor.part(axis, index, parts)


def sizes_from(tensors: Mapping[str, Tensor], heads: int, origin: object) -> dict[str, Any]:
    """The sizes that headers leave out or get wrong."""

    def rows(name: str) -> int:
        if name not in tensors or len(tensors[name].shape) != 2:
            raise DamagedError(f"{origin} lacks the matrix {META.theirs(name)}. Take a sound copy.")
        return tensors[name].shape[0]

    head_size = rows("blk.0.attn_q.weight") // heads
    return {
        "vocab_size": rows(EMBEDDING),
        "feed_forward_length": rows("blk.0.ffn_gate.weight"),
        "kv_head_count": max(1, rows("blk.0.attn_k.weight") // max(1, head_size)),
        "head_size": head_size,
    }


def require_first_generation(checkpoint: Checkpoint, request: Request) -> Llama:
    """The config, for a format that has no room for anything that came after LLaMA 1."""
    llama = without_divisors(Llama.of(checkpoint), checkpoint.tensors, request)
    window = llama.sliding_window
    if llama.rope_base != 10000:
        request.cannot_store(f"a rope base of {llama.rope_base:g} (its readers use 10000)")
    if llama.rope_scaling:
        request.cannot_store(f"{llama.rope_scaling} rope scaling")
    if window and window < llama.context_length:
        request.cannot_store(f"a sliding window of {window}")
    if not llama.has_usual_head_size:
        request.cannot_store(
            f"a head size (head_dim) of {llama.head_size}, which is not the width over the heads"
        )
    return llama


def stated_multiple(checkpoint: Checkpoint) -> int:
    """What the source's header or arguments say that the hidden width is a multiple of."""
    arguments = checkpoint.metadata.get("model_args")
    multiple = (arguments if isinstance(arguments, dict) else checkpoint.metadata).get(
        "multiple_of"
    )
    return multiple if type(multiple) is int and multiple > 0 else 256
