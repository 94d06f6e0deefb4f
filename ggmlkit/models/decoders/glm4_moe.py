"""GLM 4.5 to 4.7: DeepSeek V3's experts, with ordinary attention of which rope turns a part."""

from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Block, Keys, SelfAttention, Values, head_norms, setting
from ...nn.drafting import Drafting
from ...nn.mixture import GATING, SIGMOID, GroupedMixture
from ...nn.rope_keys import SHARE


class Glm4Moe(GroupedMixture, Drafting):
    name = "glm4moe"
    hf = GroupedMixture.hf.extend(
        model_types=("glm4_moe",),
        class_name="Glm4MoeForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "num_key_value_heads": 8,
            "n_shared_experts": 1,
            "first_k_dense_replace": 1,
            "norm_topk_prob": True,
            SHARE: 0.5,
        },
        harmless=Drafting.hf.harmless,
    )
    gguf = GroupedMixture.gguf.extend(
        keeps_drafts=False, fixed={GATING: (SIGMOID,)}, required=("expert_shared_count",)
    )
    rope_halves = True
    sliding_window: int | None = setting(gguf=False, hf=None)
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size)
    qkv_bias: bool = setting(hf="attention_bias", default=False)
    qk_norm: bool = setting(hf="use_qk_norm", default=False)

    def block(self, index: int) -> Block:
        norm = self.norm("post_attention_norm", "post_attention_layernorm")
        return replace(super().block(index), ffn_norm=norm)

    def attention(self, index: int) -> SelfAttention:
        matrices = self.attention_matrices(index, qkv_bias=self.qkv_bias)
        attention = replace(super().attention(index), matrices=matrices)
        if not self.qk_norm:
            return attention
        return replace(attention, norms=head_norms(self.head_size, self.norm_eps))

    def to_hf(self) -> Values:
        values = super().to_hf() | {SHARE: self.rope_to_hf()[SHARE]}
        return values | {"num_nextn_predict_layers": self.prediction_layers}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {
            "qkv_bias": "blk.0.attn_q.bias" in tensors,
            "qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        }

    def to_gguf(self) -> Values:
        return super().to_gguf() | {GATING: SIGMOID}
