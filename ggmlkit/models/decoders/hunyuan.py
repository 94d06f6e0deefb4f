"""Hunyuan's dense models: Qwen 3, but that the norms of the heads follow the rope."""

from dataclasses import replace

from ...nn import Decoder, Keys, SelfAttention, Values, head_norms, rope_keys, setting

# Of the makers' own class, which has experts and a classifier too.
_UNUSED = (
    "attention_head_dim", "cla_share_factor", "dense_list", "pool_type", "*_id", "org_vocab_size",
    "rope_parameters.beta_*", "rope_parameters.mscale*", "rope_parameters.factor",
)  # fmt: skip


class Hunyuan(Decoder):
    name = "hunyuan-dense"
    hf = Decoder.hf.extend(
        model_types=("hunyuan_v1_dense",),
        class_name="HunYuanDenseV1ForCausalLM",
        defaults={"rms_norm_eps": 1e-5},
        fixed={
            "use_qk_norm": (True,),
            "use_rotary_pos_emb": (True,),
            "norm_type": ("rms", "hf_rms"),
        },
        harmless=_UNUSED,
    )
    rope_halves = True
    sliding_window: int | None = setting(gguf=False, hf=None)

    def attention(self, index: int) -> SelfAttention:
        norms = head_norms(self.head_size, self.norm_eps, hf=("query_layernorm", "key_layernorm"))
        return replace(super().attention(index), norms=norms, norms_last=True)

    def rope_from_hf(self, section: Keys, keys: Keys) -> Values:
        """With an alpha, its dynamic scaling is only another base."""
        alpha = section.get("alpha", 0.0)
        if section.get("rope_type", "") != "dynamic" or alpha <= 0 or self.head_size <= 2:
            return super().rope_from_hf(section, keys)
        base = rope_keys.base_from_hf(self, section, keys)["rope_base"]
        return {"rope_base": base * alpha ** (self.head_size / (self.head_size - 2))}
