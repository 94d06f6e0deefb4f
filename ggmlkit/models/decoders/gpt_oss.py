"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other
layer.

A folder has each expert's gate and up rows by turns. As floats its matrices are transposed. In
MXFP4 they are not, and their codes and scales are tensors of their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.sources import Computed, Planes
from ...checkpoint.stacks import held, interleaved, reshaped, rows_of, stack, unstack
from ...checkpoint.views import TRANSPOSED
from ...errors import UnsupportedError
from ...formats import hf
from ...formats.writing.target import Request
from ...graph.ops import ClampedSwiGlu
from ...nn import Block, Experts, Keys, Mixture, Packing, SelfAttention, Values, Weight, setting
from ...nn.packing import Tensors
from ...nn.rope_keys import ORIGINAL, merged_section
from ...quant import HF_MXFP4, PLAIN, Bytes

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
    return reshaped(
        Tensor((*tensor.shape[:-1], width), PLAIN["u8"], Computed(tensor.source.count, rows)), shape
    )


def _packings(
    theirs: str, roles: tuple[str, ...], experts: int, rows: int, width: int
) -> list[Packing]:
    """Of one of a folder's stacks, which has `rows` for each role."""
    count = len(roles)
    turn = TRANSPOSED.apply
    scales = (experts, count * rows, width // HF_MXFP4.block)
    codes = (*scales, HF_MXFP4.layout.areas["q"])

    def from_floats(found: Tensors) -> Tensors:
        return _apart([turn(matrix) for matrix in unstack(found[0])], count)

    def to_floats(stacks: Tensors) -> Tensors:
        return [stack([turn(held(matrix)) for matrix in _together(stacks)])]

    def from_planes(found: Tensors) -> Tensors:
        return _apart(unstack(_from_planes(*found)), count)

    def to_planes(stacks: Tensors) -> Tensors:
        whole = stack(_together(stacks))
        return [_plane(whole, "q", codes), _plane(whole, "d", scales)]

    def from_biases(found: Tensors) -> Tensors:
        return [turn(role) for role in _dealt(turn(found[0]), count)]

    def to_biases(found: Tensors) -> Tensors:
        return [turn(_shuffled([turn(role) for role in found]))]

    weights = tuple(f"ffn_{role}_exps.weight" for role in roles)
    biases = tuple(f"ffn_{role}_exps.bias" for role in roles)
    floats = {theirs: (experts, width, count * rows)}
    planes = {f"{theirs}_blocks": codes, f"{theirs}_scales": scales}
    return [
        Packing(weights, floats, from_floats, to_floats, transposes=True),
        Packing(weights, planes, from_planes, to_planes, quantised=True),
        Packing(biases, {f"{theirs}_bias": (experts, count * rows)}, from_biases, to_biases),
    ]


@dataclass(frozen=True, kw_only=True)
class InterleavedExperts(Experts):
    def packings(self) -> list[Packing]:
        count = self.count
        hidden = self.hidden
        width = self.width
        biases = {
            f"{self.mlx_experts}.{role}_proj.bias": (count, shape[0])
            for role, shape in self.shapes.items()
        }
        ours = tuple(f"ffn_{role}_exps.bias" for role in self.shapes)
        return [
            *_packings("mlp.experts.gate_up_proj", ("gate", "up"), count, hidden, width),
            *_packings("mlp.experts.down_proj", ("down",), count, width, hidden),
            self.as_in_mlx(),
            Packing(ours, biases, list, list, is_of_mlx=True),
        ]


class GptOss(Mixture):
    name = "gpt-oss"
    hf = Mixture.hf.extend(
        model_types=("gpt_oss",),
        class_name="GptOssForCausalLM",
        defaults={
            "head_dim": 64,
            "num_key_value_heads": 8,
            "sliding_window": 128,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        },
        aliases={"num_experts": "num_local_experts"},
        harmless=("experts_per_token", "initial_context_length", "attention_bias"),
        quantised={"mxfp4": HF_MXFP4},
    )
    gguf = Mixture.gguf.extend(
        output="always", harmless=(TRUNCATE,), required=("attention.sliding_window",)
    )
    rope_halves = True
    window_period = 2

    sliding_window: int | None = setting(default=128, noted=True)
    expert_count: int = setting(hf="num_local_experts")
    expert_feed_forward_length: int = setting(hf=None)
    # llama.cpp has these two fixed.
    swiglu_slope: float = setting(hf="swiglu_alpha", default=1.702)
    swiglu_limit: float = setting(hf="swiglu_limit", default=7.0)

    def block(self, index: int) -> Block:
        norm = self.norm("post_attention_norm", "post_attention_layernorm")
        return replace(super().block(index), ffn_norm=norm)

    def attention(self, index: int) -> SelfAttention:
        matrices = self.attention_matrices(index, qkv_bias=True, output_bias=True)
        sinks = Weight("attn_sinks", (self.head_count,), "self_attn.sinks", hf_suffix="")
        return replace(super().attention(index), matrices=matrices, sinks=sinks)

    def feed_forward(self, index: int) -> Experts:
        activation = partial(ClampedSwiGlu, slope=self.swiglu_slope, limit=self.swiglu_limit)
        experts = InterleavedExperts(**vars(self.experts()))
        return replace(
            experts,
            bias=True,
            activation=activation,
            hf_router="mlp.router",
            mlx_experts="mlp.experts",
        )

    def hf_rope(self, keys: Keys) -> Keys:
        stated: list[Values] = [keys.get(name, {}) for name in ("rope_parameters", "rope_scaling")]
        return merged_section(keys, "rope_parameters", *(stated if any(stated) else [_USUAL_ROPE]))

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        usual = self.periodic(self.window_period)
        return super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, usual)

    def to_hf(self) -> Values:
        """transformers builds the mask of a window even if no layer has one."""
        window = {"sliding_window": self.sliding_window or self.context_length}
        return super().to_hf() | self.layer_types_to_hf() | window

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        stacks = [tensor for tensor in checkpoint.tensors.values() if len(tensor.shape) == 3]
        quantised = [tensor.storage.quantised for tensor in stacks]
        if not any(quantised):
            return {}
        if not all(quantised):
            raise UnsupportedError(
                "a folder has all its experts in mxfp4, or none. Give --outtype mxfp4_moe or bf16."
            )
        return {hf.CONFIG: {"quantization_config": _QUANTISATION}}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """The published files are older than this key."""
        return {TRUNCATE: False, **super().plain_gguf_keys(keys)}

    def to_gguf(self) -> Values:
        values = super().to_gguf()
        if self.rope_scaling == "yarn":
            values[TRUNCATE] = self.rope_truncate is not False
        return values
