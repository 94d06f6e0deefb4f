"""Qwen 2 and 3 with experts. The first has a shared expert too."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Keys, Mixture, Module, SelfAttention, SettingError, Values, head_norms, setting
from .qwen2 import Qwen


class QwenMoe(Mixture, Qwen):
    hf = Qwen.hf.extend(
        defaults={"norm_topk_prob": False}, aliases={"num_local_experts": "num_experts"}
    )

    expert_weights_norm: bool = setting(hf="norm_topk_prob")
    dense_layers: tuple[int, ...] = setting(default=(), may_be_zero=True)  # llama.cpp has none

    def check(self) -> None:
        super().check()
        if max(self.dense_layers, default=0) >= self.layer_count:
            raise SettingError(f"there is no layer {max(self.dense_layers)} to be dense")

    def feed_forward(self, index: int) -> Module:
        return super().feed_forward(index) if index in self.dense_layers else self.experts()

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        named = keys.items("mlp_only_layers", int)
        step = keys.size("decoder_sparse_step", 1)
        dense = [index for index in range(self.layer_count) if index in named or (index + 1) % step]
        return super().from_hf(keys, tensors) | {"dense_layers": dense}

    def to_hf(self) -> Values:
        return super().to_hf() | {"mlp_only_layers": self.dense_layers, "decoder_sparse_step": 1}


class Qwen2Moe(QwenMoe):
    name = "qwen2moe"
    hf = QwenMoe.hf.extend(
        model_types=("qwen2_moe",),
        class_name="Qwen2MoeForCausalLM",
        defaults={
            "num_key_value_heads": 16,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        },
    )
    gguf = QwenMoe.gguf.extend(output="always")

    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one
    sliding_window: int | None = setting(may_be_zero=True)  # transformers saves none as 0
    expert_weights_norm: bool = setting(default=False)
    expert_shared_feed_forward_length: int = setting(
        gguf=True,
        hf="shared_expert_intermediate_size",
        default=lambda config: config.feed_forward_length,
    )
    qkv_bias: bool = setting(hf="qkv_bias", default=True, by_tensors=True)

    def check(self) -> None:
        self.sliding_window = self.sliding_window or None
        super().check()

    def attention(self, index: int) -> SelfAttention:
        matrices = self.attention_matrices(index, qkv_bias=self.qkv_bias)
        return replace(super().attention(index), matrices=matrices)

    def feed_forward(self, index: int) -> Module:
        if index in self.dense_layers:
            return super().feed_forward(index)
        return self.with_gated_shared_expert(self.expert_shared_feed_forward_length)

    def has_window(self, index: int, max_window_layers: int) -> bool:
        return index % 2 == 0 and index < max_window_layers

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {"qkv_bias": "blk.0.attn_q.bias" in tensors}


class Qwen3Moe(QwenMoe):
    name = "qwen3moe"
    hf = QwenMoe.hf.extend(
        model_types=("qwen3_moe",),
        class_name="Qwen3MoeForCausalLM",
        harmless=("use_qk_norm",),  # it always has those norms
        defaults={
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
    )

    def attention(self, index: int) -> SelfAttention:
        return replace(super().attention(index), norms=head_norms(self.head_size, self.norm_eps))

    def layer_types_from_hf(self, keys: Keys, otherwise: Sequence[bool]) -> Values:
        """Every layer has the window, or none, whatever the config lists."""
        keys.items("layer_types", str)
        return {"sliding_layers": None}
