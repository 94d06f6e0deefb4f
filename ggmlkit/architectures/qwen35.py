"""Qwen 3.5, dense and with experts. Most layers have the gated delta rule in place of attention. The rest gate it.

Its rope has sections for rows and columns of images, which for text are all the token's position.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ..graph.ops import Bias, Convolution, DeltaRule, Gate, Node, SwiGlu
from ..quant import Array
from ..registry import Tensor
from ..registry.stacks import fused, rows_of
from ..registry.views import NEGATED_EXP, PLUS_ONE, chained, reordered
from .base import Decoder, Keys, Layer, Names, Packing, SettingError, Values, Weight, WithSharedExpert, setting
from .base.decoder import FULL
from .base.packing import Tensors

LINEAR, SHARE, PERIOD = "linear_attention", "partial_rotary_factor", 4
RECURRENT, PREDICTING = "attention.recurrent_layers", "nextn_predict_layers"
MAX_LINEAR_WIDTH = 1 << 16
_PREDICTION_LAYER = re.compile(r"mtp\.layers\.(\d+)\.")


def _fusing(name: str, parts: Sequence[Weight]) -> Packing:
    ends = np.cumsum([part.shape[0] for part in parts]).tolist()

    def split(tensors: Tensors) -> Tensors:
        return [rows_of(tensors[0], range(start, stop)) for start, stop in zip([0, *ends], ends)]

    theirs = {f"{part.hf}.weight": part.shape for part in parts}
    return Packing((f"{name}.weight",), theirs, lambda tensors: [fused(tensors)], split)


class Qwen35(Decoder):
    names = Names("qwen35", hf=("qwen3_5_text", "qwen3_5"), hf_class="Qwen3_5ForCausalLM")
    rope_halves = True
    hf_defaults = Decoder.hf_defaults | {
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, SHARE: 0.25,
    }  # fmt: skip
    hf_fixed = {**Decoder.hf_fixed, "attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}
    hf_harmless: ClassVar[tuple[str, ...]] = ("rope_parameters.mrope_interleaved", "mtp_num_hidden_layers")

    sliding_window: int | None = setting(gguf=False, hf=None)
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size // 4)
    rope_sections: tuple[int, ...] = setting(gguf="rope.dimension_sections", default=(11, 11, 10, 0), may_be_zero=True)
    recurrent_layers: tuple[bool, ...] = setting(default=lambda config: config.periodic(PERIOD))
    convolution_length: int = setting(gguf="ssm.conv_kernel", hf="linear_conv_kernel_dim", default=4)
    linear_key_size: int = setting(gguf="ssm.state_size", hf="linear_key_head_dim", default=128)
    linear_value_size: int = setting(hf="linear_value_head_dim", default=128)
    linear_key_heads: int = setting(gguf="ssm.group_count", hf="linear_num_key_heads", default=16)
    linear_value_heads: int = setting(gguf="ssm.time_step_rank", hf="linear_num_value_heads", default=32)
    fused_inputs: bool = setting(default=True, by_tensors=True)  # a recurrent layer's four matrices are two
    # Layers that guess a further token, for speculative decoding. They are converted, and never run here.
    prediction_layers: int = setting(default=0, may_be_zero=True, by_tensors=True)

    @property
    def rotated_size(self) -> int:
        return self.rotary_size

    def check(self) -> None:
        super().check()
        if len(self.recurrent_layers) != self.layer_count:
            count = len(self.recurrent_layers)
            raise SettingError(f"the config gives the kinds of {count} layers, and there are {self.layer_count}")
        if self.linear_value_heads % self.linear_key_heads:
            raise SettingError(f"{self.linear_value_heads} value heads cannot share {self.linear_key_heads} key heads")
        if self.linear_value_heads * max(self.linear_key_size, self.linear_value_size) > MAX_LINEAR_WIDTH:
            raise SettingError(f"the recurrent layers are more than {MAX_LINEAR_WIDTH:,} wide")

    def is_recurrent(self, index: int) -> bool:
        return index < self.layer_count and self.recurrent_layers[index]

    def share_in_use(self, name: str) -> float:
        is_predicting = name.startswith("blk.") and int(name.split(".")[1]) >= self.layer_count
        return 0 if is_predicting else 1

    # The table of weights.

    def hf_blocks(self) -> list[str]:
        return [*super().hf_blocks(), *(f"mtp.layers.{n}." for n in range(self.prediction_layers))]

    def weights(self) -> list[Weight]:
        """Hugging Face stores each norm's gain less one, but for that of a recurrent layer's output."""
        width = self.embedding_length
        prediction = [
            Weight("eh_proj", (width, 2 * width), "fc"),
            Weight("enorm", (width,), "pre_fc_norm_embedding"),
            Weight("hnorm", (width,), "pre_fc_norm_hidden"),
            Weight("shared_head_norm", (width,), "norm"),
        ]
        rows = super().weights()
        rows += [row.under(f"blk.{self.layer_count}.nextn.", "mtp.") for row in prediction if self.prediction_layers]
        return [replace(row, view=PLUS_ONE) if re.search("(?<!ssm_)norm$", row.name) else row for row in rows]

    def layer_weights(self, index: int) -> list[Weight]:
        return [
            Weight("attn_norm", (self.embedding_length,), "input_layernorm"),
            *(self.recurrent_weights() if self.is_recurrent(index) else self.attention_weights()),
            Weight("post_attention_norm", (self.embedding_length,), "post_attention_layernorm"),
            *self.feed_forward_weights(),
        ]

    def attention_weights(self, **biases: bool) -> list[Weight]:
        """Each head's query is followed by its gate."""
        queries, *others = super().attention_weights()
        norms = [Weight(f"attn_{x}_norm", (self.head_size,), f"self_attn.{x}_norm") for x in "qk"]
        return [replace(queries, shape=(2 * self.query_width, self.embedding_length)), *others, *norms]

    def _value_order(self, size: int) -> Array:
        """A folder has the value heads of one key head together. GGUF has them once round all key heads at a time."""
        grid = np.arange(self.linear_value_heads * size).reshape(self.linear_key_heads, -1, size)
        return grid.swapaxes(0, 1).ravel()

    def _inputs(self) -> dict[str, list[tuple[Weight, Array]]]:
        """The matrices that read a recurrent layer's input, with the order of their rows, by their names when fused."""
        keys, values = 2 * self.linear_key_heads * self.linear_key_size, self._value_order(self.linear_value_size)
        heads = self._value_order(1)

        def matrix(name: str, hf: str, order: Array) -> tuple[Weight, Array]:
            return Weight(name, (len(order), self.embedding_length), f"linear_attn.{hf}", reordered(order)), order

        return {
            "attn_qkv_gate": [
                matrix("attn_qkv", "in_proj_qkv", np.concatenate([np.arange(keys), keys + values])),
                matrix("attn_gate", "in_proj_z", values),
            ],
            "ssm_beta_alpha": [matrix("ssm_beta", "in_proj_b", heads), matrix("ssm_alpha", "in_proj_a", heads)],
        }

    def recurrent_weights(self) -> list[Weight]:
        inputs, width, taps = [], self.embedding_length, self.convolution_length
        for name, ((first, before), (second, after)) in self._inputs().items():
            order = np.concatenate([before, len(before) + after])
            inputs += (
                [Weight(name, (len(order), width), None, reordered(order))] if self.fused_inputs else [first, second]
            )
        (qkv, channels), (_, values) = self._inputs()["attn_qkv_gate"]
        heads, by_head = (self.linear_value_heads,), reordered(self._value_order(1))
        return [
            *inputs,
            Weight(
                "ssm_conv1d", (len(channels), taps), "linear_attn.conv1d", qkv.view, hf_shape=(len(channels), 1, taps)
            ),
            Weight("ssm_a", heads, "linear_attn.A_log", chained(by_head, NEGATED_EXP), suffix=""),
            Weight("ssm_dt.bias", heads, "linear_attn.dt_bias", by_head, suffix=""),
            Weight("ssm_norm", (self.linear_value_size,), "linear_attn.norm"),
            Weight("ssm_out", (width, len(values)), "linear_attn.out_proj", reordered(values, columns=True)),
        ]

    def layer_packings(self, index: int) -> list[Packing]:
        inputs = self._inputs() if self.fused_inputs and self.is_recurrent(index) else {}
        own = [_fusing(name, [weight for weight, _ in parts]) for name, parts in inputs.items()]
        return super().layer_packings(index) + own

    # The forward pass.

    def block(self, x: Node, w: Layer) -> Node:
        mixer = self.recurrence if self.is_recurrent(w.index) else self.attention
        x += mixer(self.norm(x, w, "attn_norm"), w)
        return x + self.feed_forward(self.norm(x, w, "post_attention_norm"), w)

    def attention(self, x: Node, w: Layer) -> Node:
        gated, k, v = self.project(x, w)
        q, gate = gated.split(self.head_size, self.head_size)
        q, k = self.rotate(self.norm(q, w, "attn_q_norm"), self.norm(k, w, "attn_k_norm"), w)
        return Gate(self.attend(q, k, v, w), gate) @ w["attn_output"]

    def recurrence(self, x: Node, w: Layer) -> Node:
        heads, values = self.linear_value_heads, w["ssm_out"].width
        if self.fused_inputs:
            qkv, gate = (x @ w["attn_qkv_gate"]).split(w["ssm_conv1d"].shape[0], values)
            beta, alpha = (x @ w["ssm_beta_alpha"]).split(heads, heads)
        else:
            qkv, gate, beta, alpha = (x @ w[name] for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"))
        qkv = Convolution(qkv, np.ascontiguousarray(w.values("ssm_conv1d").T))
        alpha = Bias(alpha, w.values("ssm_dt.bias"))
        recalled = DeltaRule(qkv, alpha, beta, w.values("ssm_a"), self.linear_key_heads, self.linear_key_size)
        return SwiGlu(gate, self.norm(recalled, w, "ssm_norm")) @ w["ssm_out"]

    # What is not stored key for key.

    def rope_from_hf(self, rope: Keys, keys: Keys) -> Values:
        sections = rope.items("mrope_section", int)
        own = {"rope_sections": (*sections, 0, 0, 0)[:4]} if sections else {}
        return super().rope_from_hf(rope, keys) | self.rotary_size_from_hf(rope, keys, SHARE) | own

    def rope_to_hf(self) -> Values:
        own = {SHARE: self.rotary_share(), "mrope_section": self.rope_sections[:3], "mrope_interleaved": True}
        return super().rope_to_hf() | own

    def from_hf(self, keys: Keys) -> Values:
        kinds, usual = keys.items("layer_types", str), self.periodic(keys.size("full_attention_interval", PERIOD))
        if others := set(kinds) - {LINEAR, FULL}:
            keys.unsupported.append(f"its layer_types has {min(others)}")
        return super().from_hf(keys) | {"recurrent_layers": tuple(kind == LINEAR for kind in kinds) or usual}

    @classmethod
    def hf_spelling(cls, name: str) -> str:
        return name.replace("model.mtp.", "mtp.")

    def from_hf_tensors(self, tensors: Mapping[str, Tensor], keys: Keys) -> Values:
        """A fine-tune has mostly lost its prediction layers, though its config still counts them."""
        count = len({found[1] for name in tensors if (found := _PREDICTION_LAYER.match(name))})
        if count:
            keys.notes.append("its multi-token-prediction weights are converted, but ggmlkit does not run them.")
        return {"prediction_layers": count}

    def to_hf(self) -> Values:
        kinds = [LINEAR if recurrent else FULL for recurrent in self.recurrent_layers]
        return super().to_hf() | {"layer_types": kinds, "mtp_num_hidden_layers": self.prediction_layers}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """The prediction layers count as blocks."""
        return {**keys.values, "block_count": keys.need("block_count", int) - keys.get(PREDICTING, 0)}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        usual = self.periodic(keys.size("full_attention_interval", PERIOD))
        value_size, uneven = divmod(keys.size("ssm.inner_size"), self.linear_value_heads)
        if uneven:
            raise keys.wrong("ssm.inner_size", "a multiple of ssm.time_step_rank")
        separate = any(name.endswith("attn_qkv.weight") for name in tensors)
        return super().from_gguf(keys, tensors) | {
            "recurrent_layers": tuple(keys.items(RECURRENT, bool)[: self.layer_count]) or usual,
            "linear_value_size": value_size,
            "fused_inputs": not separate,
            "prediction_layers": keys.get(PREDICTING, 0),
        }

    def to_gguf(self) -> Values:
        first_full = (*self.recurrent_layers, False).index(False)
        return super().to_gguf() | {
            "block_count": self.layer_count + self.prediction_layers,
            PREDICTING: self.prediction_layers or None,
            RECURRENT: self.recurrent_layers + (False,) * self.prediction_layers,
            "full_attention_interval": first_full + 1,
            "ssm.inner_size": self.linear_value_heads * self.linear_value_size,
        }

    def caveats(self, to: str) -> Iterator[str]:
        yield from super().caveats(to)
        if to == "gguf" and self.linear_key_size != self.linear_value_size:
            yield "its recurrent layers' keys and values differ in size. That is stored, but llama.cpp cannot run it."


class Qwen35Moe(WithSharedExpert, Qwen35):
    names = Names("qwen35moe", hf=("qwen3_5_moe_text", "qwen3_5_moe"), hf_class="Qwen3_5MoeForCausalLM")
    hf_defaults = Qwen35.hf_defaults | {
        "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }  # fmt: skip
    hf_fixed = {**Qwen35.hf_fixed, "norm_topk_prob": (True,)}
    hf_harmless = (*Qwen35.hf_harmless, *WithSharedExpert.hf_harmless, "intermediate_size")
    gguf_harmless = ("feed_forward_length",)

    feed_forward_length: int = setting(gguf=False, hf=None, default=1)
    fused_inputs: bool = setting(default=False)

    def check(self) -> None:
        super().check()
        self.feed_forward_length = self.expert_feed_forward_length  # it has no dense feed-forward
