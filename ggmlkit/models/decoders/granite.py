"""Granite: LLaMA with constant factors on the embedding, scores, branches and logits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...checkpoint import Tensor
from ...formats.reading.documents import Document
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

HYBRID = "granitemoehybrid"
HAS_ROPE = "rope.scaling.finetuned"  # which llama.cpp takes so for Granite


def has_mamba(config: Document) -> bool:
    """Granite 4 has one model type, whatever its layers are."""
    kinds = config.items("layer_types", str) or config.items("layers_block_type", str)
    only_attends = bool(kinds) and set(kinds) <= {"attention", "full_attention"}
    has_rope = config.get("position_embedding_type", "") == "rope"
    return config.get("model_type", "") == HYBRID and not (only_attends and has_rope)


def has_experts(config: Document) -> bool:
    return (
        config.get(
            "num_local_experts", 0 if config.get("model_type", "granite") == "granite" else 8
        )
        > 0
    )


@dataclass(frozen=True)
class SharedMlp(GatedFeedForward):
    """As Granite 4 has it in a folder, with gate and up as one matrix."""

    def packings(self) -> list[Packing]:
        widening = (row for row in self.matrices if not row.name.startswith("ffn_down"))
        ours = {f"{row.name}.weight": row.shape for row in widening}
        return [splitting("shared_mlp.input_linear.weight", ours)]


class Multiplied(Decoder):
    """What all Granites share."""

    hf = Decoder.hf.extend(
        defaults={"attention_multiplier": 1.0},
        harmless=(
            "mamba_*", "init_method", "time_step_*", "shared_intermediate_size", "layer_types",
            "layers_block_type", "num_experts_per_tok", "*logits_to_keep",
        ),
    )  # fmt: skip
    gguf = Decoder.gguf.extend(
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

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.embedding_scale)

    def block(self, index: int) -> Block:
        return replace(super().block(index), residual_scale=self.residual_scale)

    def attention(self, index: int) -> SelfAttention:
        bias = self.attention_bias
        matrices = self.attention_matrices(index, qkv_bias=bias, output_bias=bias)
        return replace(super().attention(index), matrices=matrices, scale=self.attention_scale)

    def head(self) -> LanguageHead:
        return replace(super().head(), input_scale=1 / self.logit_divisor)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        keys.expect("normalization_function", "rmsnorm")
        keys.expect("position_embedding_type", "rope")
        return super().from_hf(keys, tensors)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect(HAS_ROPE, True)
        has_bias = any(name.endswith("attn_q.bias") for name in tensors)
        return super().from_gguf(keys, tensors) | {"attention_bias": has_bias}


class Granite(Multiplied):
    name = "granite"
    hf = Multiplied.hf.extend(
        model_types=("granite", HYBRID),
        class_name="GraniteForCausalLM",
        takes=lambda config: not (has_mamba(config) or has_experts(config)),
        renames={"shared_mlp.output_linear": "mlp.down_proj"},
    )
    feed_forward_bias: bool = setting(hf="mlp_bias", default=False)

    def feed_forward(self, index: int) -> GatedFeedForward:
        sizes = self.embedding_length, self.feed_forward_length
        return SharedMlp.of(*sizes, bias=self.feed_forward_bias)

    def packings(self) -> list[Packing]:
        return [packing.only_read() for packing in super().packings()]

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        if keys.get("model_type", "") == HYBRID:
            values["feed_forward_length"] = keys.get("shared_intermediate_size", 1024)
        return values

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        has_bias = "blk.0.ffn_up.bias" in tensors
        return super().from_gguf(keys, tensors) | {"feed_forward_bias": has_bias}
