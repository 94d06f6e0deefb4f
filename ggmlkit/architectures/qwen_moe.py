"""Qwen 2 and 3 with experts. The first has a shared expert too."""

from collections.abc import Sequence

from ..registry import Tensor
from .base import Keys, Mixture, Names, SettingError, Values, Weight, WithSharedExpert, setting
from .qwen2 import Qwen, Qwen2
from .qwen3 import Qwen3


class QwenMoe(Mixture, Qwen):
    hf_defaults = Qwen.hf_defaults | {"norm_topk_prob": False}

    expert_weights_norm: bool = setting(hf="norm_topk_prob")
    dense_layers: tuple[int, ...] = setting(default=(), may_be_zero=True)  # llama.cpp cannot have any

    def check(self) -> None:
        super().check()
        if max(self.dense_layers, default=0) >= self.layer_count:
            raise SettingError(f"there is no layer {max(self.dense_layers)} to be dense")

    def is_sparse(self, index: int) -> bool:
        return index not in self.dense_layers

    def from_hf(self, keys: Keys) -> Values:
        listed, step = keys.items("mlp_only_layers", int), keys.size("decoder_sparse_step", 1)
        dense = tuple(index for index in range(self.layer_count) if index in listed or (index + 1) % step)
        return super().from_hf(keys) | {"dense_layers": dense}

    def to_hf(self) -> Values:
        return super().to_hf() | {"mlp_only_layers": self.dense_layers, "decoder_sparse_step": 1}


class Qwen2Moe(WithSharedExpert, QwenMoe, Qwen2):
    names = Names("qwen2moe", hf=("qwen2_moe",), hf_class="Qwen2MoeForCausalLM")
    stored_output = {"gguf": "always"}
    hf_defaults = QwenMoe.hf_defaults | {
        "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    }  # fmt: skip

    sliding_window: int | None = setting(may_be_zero=True)  # transformers saves none as 0
    expert_weights_norm: bool = setting(default=False)
    qkv_bias: bool = setting(hf="qkv_bias", default=True, by_tensors=True)

    def check(self) -> None:
        self.sliding_window = self.sliding_window or None
        super().check()

    def attention_weights(self, **biases: bool) -> list[Weight]:
        return Qwen.attention_weights(self, qkv_bias=self.qkv_bias)

    def has_window(self, index: int, max_window_layers: int) -> bool:
        return index % 2 == 0 and index < max_window_layers

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {"qkv_bias": "blk.0.attn_q.bias" in tensors}


class Qwen3Moe(QwenMoe, Qwen3):
    names = Names("qwen3moe", hf=("qwen3_moe",), hf_class="Qwen3MoeForCausalLM")
    hf_defaults = QwenMoe.hf_defaults | {
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    }  # fmt: skip

    def layer_types_from_hf(self, keys: Keys, otherwise: Sequence[bool]) -> Values:
        """Every layer has the window, or none, whatever the config lists."""
        keys.items("layer_types", str)
        return {"sliding_layers": None}
