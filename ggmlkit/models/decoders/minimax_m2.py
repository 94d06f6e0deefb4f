"""MiniMax M2: Mixtral with sigmoid routing, norms across all heads, and rope for a part of each."""

from dataclasses import replace

from ...nn import Experts, Keys, SelfAttention, Values, setting
from ...nn.attention import norms_across_heads
from ...nn.experts import Routing, choice_bias
from ...nn.mixture import GATING, SIGMOID, PureMixture
from .mixtral import Mixtral, with_mixtral_names


class MiniMaxM2(PureMixture):
    name = "minimax-m2"
    hf = Mixtral.hf.extend(
        model_types=("minimax_m2",),
        class_name="MiniMaxM2ForCausalLM",
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 5e6, "head_dim": 128},
        fixed={
            "scoring_func": ("sigmoid",),
            "use_routing_bias": (True,),
            "use_qk_norm": (True,),
            "qk_norm_type": ("per_layer",),
        },
        # These are of MiniMax 01, or of draft layers that were never published.
        harmless=(
            "attn_type_list",
            "layernorm_*_beta",
            "mlp_intermediate_size",
            "*mtp*",
            "shared_moe_mode",
        ),
    )
    gguf = PureMixture.gguf.extend(output="always", fixed={GATING: (SIGMOID,)}, required=(GATING,))
    rope_halves = True
    sliding_window: int | None = setting(gguf=False, hf=None)
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size)
    expert_count: int = setting(hf="num_local_experts")
    expert_feed_forward_length: int = setting(gguf=True)

    def attention(self, index: int) -> SelfAttention:
        norms = norms_across_heads(self.heads(index), self.norm_eps)
        return replace(super().attention(index), norms=norms)

    def feed_forward(self, index: int) -> Experts:
        bias = choice_bias(self.expert_count, "block_sparse_moe.e_score_correction_bias")
        return replace(with_mixtral_names(self.experts()), routing=Routing(True, bias))

    def rope_from_hf(self, section: Keys, keys: Keys) -> Values:
        values = super().rope_from_hf(section, keys)
        return values | {"rotary_size": keys.size("rotary_dim", values["rotary_size"])}

    def to_hf(self) -> Values:
        return super().to_hf() | {"rotary_dim": self.rotary_size}

    def to_gguf(self) -> Values:
        return super().to_gguf() | {GATING: SIGMOID}
