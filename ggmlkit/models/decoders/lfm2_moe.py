"""LFM2 with experts after its first layers. Their scores are sigmoids."""

from dataclasses import replace

from ...nn import Mixture, Module, Values, setting
from ...nn.experts import Routing, choice_bias
from ...nn.mixture import GATING, SIGMOID
from .lfm2 import MATRICES, Liquid


class Lfm2Moe(Mixture, Liquid):
    name = "lfm2moe"
    hf = Liquid.hf.extend(
        model_types=("lfm2_moe",),
        class_name="Lfm2MoeForCausalLM",
        defaults={"num_dense_layers": 2},
        # mlx-lm's names for the dense matrices.
        renames={
            f"feed_forward.{role}_proj.": f"feed_forward.{name}."
            for role, name in zip(("gate", "up", "down"), MATRICES)
        },
    )
    gguf = Liquid.gguf.extend(
        fixed={GATING: (SIGMOID,), "expert_weights_scale": (1.0,)}, required=(GATING,)
    )
    leading_dense_layers: int = setting(
        gguf="leading_dense_block_count", hf="num_dense_layers", default=0, may_be_zero=True
    )
    # llama.cpp has these three fixed.
    expert_weights_norm: bool = setting(hf="norm_topk_prob")
    expert_weights_scale: float = setting(hf="routed_scaling_factor", default=1.0)
    routing_bias: bool = setting(hf="use_expert_bias", default=True)

    def feed_forward(self, index: int) -> Module:
        if index < self.leading_dense_layers:
            return super().feed_forward(index)
        bias = choice_bias(self.expert_count, "feed_forward.expert_bias")
        return replace(
            self.experts(),
            routing=Routing(True, bias if self.routing_bias else None, self.expert_weights_scale),
            hf_router="feed_forward.gate",
            hf_experts="feed_forward.experts",
            hf_matrices=MATRICES,
            mlx_experts="feed_forward.switch_mlp",
        )

    def to_gguf(self) -> Values:
        return super().to_gguf() | {GATING: SIGMOID}
