"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other layer.

A folder has each expert's gate and up rows by turns. As floats its matrices are transposed. In MXFP4 they are not,
and their codes and scales are tensors of their own.
"""

from dataclasses import replace

import numpy as np

from ..errors import UnsupportedError
from ..formats import hf
from ..formats.writing.target import Request
from ..graph.ops import Attention, ClampedSwiGlu, Node
from ..quant import HF_MXFP4, PLAIN, Bytes
from ..registry import Checkpoint, Tensor
from ..registry.sources import Computed, Planes
from ..registry.stacks import held, interleaved, reshaped, rows_of, stack, unstack
from ..registry.views import TRANSPOSED
from .base import Keys, Layer, Mixture, Names, Packing, Values, Weight, setting
from .base.packing import Tensors
from .base.rope_keys import ORIGINAL, rope_section

TRUNCATE = "rope.scaling.yarn_truncate"
_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}
_QUANTISATION = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def _dealt(matrix: Tensor, count: int) -> list[Tensor]:
    return [rows_of(matrix, range(first, matrix.shape[0], count)) for first in range(count)]


def _shuffled(matrices: Tensors) -> Tensor:
    return interleaved(*matrices) if len(matrices) > 1 else matrices[0]


def _apart(matrices: Tensors, count: int) -> Tensors:
    return [stack(role) for role in zip(*(_dealt(matrix, count) for matrix in matrices))]


def _together(stacks: Tensors) -> Tensors:
    return [_shuffled(roles) for roles in zip(*map(unstack, stacks))]


def _from_planes(codes: Tensor, scales: Tensor) -> Tensor:
    experts, rows, blocks = scales.shape
    areas = {"d": scales.source, "q": reshaped(codes, (experts, rows, blocks * codes.width)).source}
    shape = (experts, rows, blocks * HF_MXFP4.block)
    return Tensor(shape, HF_MXFP4, Planes(areas, experts * rows, blocks), codes.source_name)


def _plane(tensor: Tensor, area: str, shape: tuple[int, ...]) -> Tensor:
    def rows(start: int, stop: int) -> Bytes:
        blocks = tensor.raw(start, stop).reshape(stop - start, -1, HF_MXFP4.size)
        return np.ascontiguousarray(HF_MXFP4.layout.area(blocks, area)).reshape(stop - start, -1)

    width = tensor.width // HF_MXFP4.block * HF_MXFP4.layout.areas[area]
    return reshaped(Tensor((*tensor.shape[:-1], width), PLAIN["u8"], Computed(tensor.source.count, rows)), shape)


def _packings(theirs: str, roles: tuple[str, ...], experts: int, rows: int, width: int) -> list[Packing]:
    weights, biases = (tuple(f"ffn_{role}_exps.{kind}" for role in roles) for kind in ("weight", "bias"))
    count, turn = len(roles), TRANSPOSED.apply
    scales = (experts, count * rows, width // HF_MXFP4.block)
    codes = (*scales, HF_MXFP4.layout.areas["q"])

    def to_planes(stacks: Tensors) -> Tensors:
        whole = stack(_together(stacks))
        return [_plane(whole, "q", codes), _plane(whole, "d", scales)]

    return [
        Packing(
            weights, {theirs: (experts, width, count * rows)},
            unpack=lambda found: _apart([turn(matrix) for matrix in unstack(found[0])], count),
            pack=lambda stacks: [stack([turn(held(matrix)) for matrix in _together(stacks)])], transposes=True,
        ),
        Packing(
            weights, {f"{theirs}_blocks": codes, f"{theirs}_scales": scales},
            unpack=lambda found: _apart(unstack(_from_planes(*found)), count), pack=to_planes, quantised=True,
        ),
        Packing(
            biases, {f"{theirs}_bias": (experts, count * rows)},
            unpack=lambda found: [turn(role) for role in _dealt(turn(found[0]), count)],
            pack=lambda found: [turn(_shuffled([turn(role) for role in found]))],
        ),
    ]  # fmt: skip


class GptOss(Mixture):
    names = Names("gpt-oss", hf=("gpt_oss",), hf_class="GptOssForCausalLM")
    rope_halves, window_period = True, 2
    stored_output = {"gguf": "always"}
    hf_router = "mlp.router"
    hf_aliases = {"num_experts": "num_local_experts"}
    hf_quantised = {"mxfp4": HF_MXFP4}
    hf_harmless = (*Mixture.hf_harmless, "experts_per_token", "initial_context_length", "attention_bias")
    gguf_harmless = (TRUNCATE,)
    gguf_required = (*Mixture.gguf_required, "attention.sliding_window")
    hf_defaults = {
        "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 150000.0, "num_local_experts": 128, "num_experts_per_tok": 4,
    }  # fmt: skip

    sliding_window: int | None = setting(default=128, noted=True)
    expert_count: int = setting(hf="num_local_experts")
    expert_feed_forward_length: int = setting(hf=None)
    # llama.cpp has these two fixed.
    swiglu_slope: float = setting(hf="swiglu_alpha", default=1.702)
    swiglu_limit: float = setting(hf="swiglu_limit", default=7.0)

    def layer_weights(self, index: int) -> list[Weight]:
        return [
            Weight("attn_norm", (self.embedding_length,), "input_layernorm"),
            *self.attention_weights(qkv_bias=True, output_bias=True),
            Weight("attn_sinks", (self.head_count,), "self_attn.sinks", hf_suffix=""),
            Weight("post_attention_norm", (self.embedding_length,), "post_attention_layernorm"),
            *self.expert_weights(bias=True),
        ]

    def expert_packings(self) -> list[Packing]:
        count, width, hidden = self.expert_count, self.embedding_length, self.expert_feed_forward_length
        return [
            *_packings("mlp.experts.gate_up_proj", ("gate", "up"), count, hidden, width),
            *_packings("mlp.experts.down_proj", ("down",), count, width, hidden),
        ]

    def block(self, x: Node, w: Layer) -> Node:
        x += self.attention(self.norm(x, w, "attn_norm"), w)
        return x + self.feed_forward(self.norm(x, w, "post_attention_norm"), w)

    def attend(self, q: Node, k: Node, v: Node, w: Layer) -> Attention:
        return replace(super().attend(q, k, v, w), sinks=w.values("attn_sinks"))

    def expert_activation(self, gate: Node, up: Node) -> Node:
        return ClampedSwiGlu(gate, up, self.swiglu_slope, self.swiglu_limit)

    def hf_rope(self, keys: Keys) -> Keys:
        stated: list[Values] = [keys.get(name, {}) for name in ("rope_parameters", "rope_scaling")]
        return rope_section(keys, "rope_parameters", *(stated if any(stated) else [_USUAL_ROPE]))

    def from_hf(self, keys: Keys) -> Values:
        return super().from_hf(keys) | self.layer_types_from_hf(keys, self.periodic(self.window_period))

    def to_hf(self) -> Values:
        """transformers builds the mask of a window even if no layer has one."""
        window = {"sliding_window": self.sliding_window or self.context_length}
        return super().to_hf() | self.layer_types_to_hf() | window

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        documents = super().hf_documents(checkpoint, request)
        quantised = {tensor.storage.quantised for tensor in checkpoint.tensors.values() if len(tensor.shape) == 3}
        if len(quantised) > 1:
            raise UnsupportedError("a folder has all its experts in mxfp4, or none. Give --outtype mxfp4_moe or bf16.")
        documents[hf.CONFIG] |= {"quantization_config": _QUANTISATION} if all(quantised) else {}
        return documents

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """The published files are older than this key."""
        return {TRUNCATE: False, **keys.values}

    def to_gguf(self) -> Values:
        return super().to_gguf() | {TRUNCATE: self.rope_truncate is not False if self.rope_scaling == "yarn" else None}
