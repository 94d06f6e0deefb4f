"""Granite: LLaMA with constant factors on the embedding, scores, branches and logits."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...checkpoint.names import layer_prefix
from ...nn import (
    Block,
    Decoder,
    Embedding,
    GatedFeedForward,
    Keys,
    LanguageHead,
    SelfAttention,
    Values,
    setting,
)
from ...nn.packing import Packing, splitting


class Granite(Decoder):
    name = "granite"
    hf = Decoder.hf.extend(
        model_types=("granite", "granitemoehybrid"),  # the second's dense models
        class_name="GraniteForCausalLM",
        defaults={"attention_multiplier": 1.0},
        renames={"shared_mlp.output_linear": "mlp.down_proj"},
        harmless=(
            "mamba_*",
            "init_method",
            "time_step_*",
            "shared_intermediate_size",
            "num_experts_per_tok",
            "num_logits_to_keep",
            "logits_to_keep",
        ),
    )
    gguf = Decoder.gguf.extend(
        fixed={"rope.scaling.finetuned": (True,)},  # llama.cpp takes false for "no rope"
        required=("logit_scale",),
        harmless=("ssm.*", "expert_shared_feed_forward_length"),  # of tensors that it lacks
    )
    rope_scalings = ("linear", "llama3", "yarn")

    sliding_window: int | None = setting(gguf=False, hf=None)
    embedding_scale: float = setting(gguf=True, hf="embedding_multiplier", default=1.0)
    attention_scale: float = setting(
        gguf="attention.scale",
        hf="attention_multiplier",
        default=lambda config: config.head_size**-0.5,
    )
    residual_scale: float = setting(gguf=True, hf="residual_multiplier", default=1.0)
    logit_divisor: float = setting(gguf="logit_scale", hf="logits_scaling", default=1.0)
    attention_bias: bool = setting(hf="attention_bias", default=False)
    feed_forward_bias: bool = setting(hf="mlp_bias", default=False)

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.embedding_scale)

    def block(self, index: int) -> Block:
        return replace(super().block(index), residual_scale=self.residual_scale)

    def attention(self, index: int) -> SelfAttention:
        bias = self.attention_bias
        matrices = self.attention_matrices(index, qkv_bias=bias, output_bias=bias)
        return replace(super().attention(index), matrices=matrices, scale=self.attention_scale)

    def feed_forward(self, index: int) -> GatedFeedForward:
        sizes = self.embedding_length, self.feed_forward_length
        return GatedFeedForward.of(*sizes, bias=self.feed_forward_bias)

    def head(self) -> LanguageHead:
        return replace(super().head(), input_scale=1 / self.logit_divisor)

    def packings(self) -> list[Packing]:
        widening = (self.feed_forward_length, self.embedding_length)
        ours = {"ffn_gate.weight": widening, "ffn_up.weight": widening}
        packing = splitting("shared_mlp.input_linear.weight", ours)
        return [
            packing.under(layer_prefix(index), hf) for index, hf in enumerate(self.stored_layers())
        ]

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        keys.expect("normalization_function", "rmsnorm")
        keys.expect("position_embedding_type", "rope")
        if keys.get("model_type", "") != "granitemoehybrid":
            return values
        kinds = keys.items("layer_types", str) or keys.items("layers_block_type", str)
        if not kinds or not set(kinds) <= {"attention", "full_attention"}:
            keys.unsupported.append("it has Mamba layers, which ggmlkit does not compute")
        if "position_embedding_type" not in keys:
            keys.unsupported.append("it has no rope (position_embedding_type)")
        return values | {"feed_forward_length": keys.get("shared_intermediate_size", 1024)}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "feed_forward_bias": "blk.0.ffn_up.bias" in tensors,
        }
