"""The settings of a family whose feed-forward is a mixture of experts."""

from dataclasses import replace

from ..checkpoint import Tensor
from .architecture import Values
from .blocks import Module
from .decoder import Decoder
from .experts import GATE_UP, Experts, Routing, SharedExpert, choice_bias
from .feed_forward import GatedFeedForward
from .keys import Keys
from .settings import SettingError, setting
from .weights import Weight

MAX_EXPERTS = 1024
GATING = "expert_gating_func"
SOFTMAX = 1
SIGMOID = 2


class Mixture(Decoder):
    gguf = Decoder.gguf.extend(defaulted=("feed_forward_length",))

    expert_count: int = setting(gguf=True, hf="num_experts")
    expert_used_count: int = setting(gguf=True, hf="num_experts_per_tok")
    expert_feed_forward_length: int = setting(
        gguf=True, hf="moe_intermediate_size", default=lambda config: config.feed_forward_length
    )
    # Whether the chosen experts' shares add up to 1. llama.cpp has it fixed for each architecture.
    expert_weights_norm: bool = setting(default=True)
    fused_experts: bool = setting(default=False, by_tensors=True)  # gate and up are one tensor

    def check(self) -> None:
        super().check()
        count = self.expert_count
        used = self.expert_used_count
        if count > MAX_EXPERTS:
            raise SettingError(
                f"the config has {count:,} experts, and ggmlkit takes {MAX_EXPERTS:,}"
            )
        if used > count or (count and not used):
            raise SettingError(f"the router cannot choose {used} of {count} experts")

    def experts(self) -> Experts:
        return Experts(
            count=self.expert_count,
            used=self.expert_used_count,
            width=self.embedding_length,
            hidden=self.expert_feed_forward_length,
            normalised=self.expert_weights_norm,
            fused=self.fused_experts,
        )

    def shared_feed_forward(self, hidden: int, hf: str) -> GatedFeedForward:
        return GatedFeedForward.of(self.embedding_length, hidden, hf=hf, ending="_shexp")

    def with_gated_shared_expert(self, hidden: int) -> SharedExpert:
        gate = Weight("ffn_gate_inp_shexp", (1, self.embedding_length), "mlp.shared_expert_gate")
        shared = self.shared_feed_forward(hidden, "mlp.shared_expert")
        return SharedExpert(self.experts(), shared, gate)

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """A model that has only experts need not give the size of a dense feed-forward."""
        values = super().plain_gguf_keys(keys)
        return {"feed_forward_length": values.get("expert_feed_forward_length"), **values}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("expert_weights_norm", self.expert_weights_norm)
        values = super().from_gguf(keys, tensors)
        if self.expert_count:
            values["fused_experts"] = any(name.endswith(f"{GATE_UP}.weight") for name in tensors)
        return values


class PureMixture(Mixture):
    """It has no dense layers, so the size of a feed-forward is that of an expert."""

    expert_feed_forward_length: int = setting(gguf=False, hf=None)

    def check(self) -> None:
        super().check()
        self.expert_feed_forward_length = self.feed_forward_length

    def feed_forward(self, index: int) -> Module:
        return self.experts()


class GroupedMixture(Mixture):
    """DeepSeek V3's: the first layers are dense, and the rest have shared experts too.

    Scores are sigmoids, and the choice goes by a bias, within the best groups.
    """

    hf = Mixture.hf.extend(
        aliases={"num_local_experts": "n_routed_experts"},
        fixed={"moe_layer_freq": (1,)},
        harmless=("ep_size", "aux_loss_alpha", "seq_aux"),
    )
    expert_count: int = setting(hf="n_routed_experts")
    expert_weights_norm: bool = setting(gguf=True, hf="norm_topk_prob", default=False)
    expert_weights_scale: float = setting(gguf=True, hf="routed_scaling_factor", default=1.0)
    expert_group_count: int = setting(gguf=True, hf="n_group", default=1, may_be_zero=True)
    expert_group_used_count: int = setting(gguf=True, hf="topk_group", default=1, may_be_zero=True)
    expert_shared_count: int = setting(
        gguf=True, hf="n_shared_experts", default=0, may_be_zero=True
    )
    leading_dense_layers: int = setting(
        gguf="leading_dense_block_count", hf="first_k_dense_replace", default=0, may_be_zero=True
    )
    sigmoid_routing: bool = setting(default=True)  # or else a softmax, with no bias

    def check(self) -> None:
        super().check()
        self.expert_group_count = groups = self.expert_group_count or 1
        self.expert_group_used_count = used = self.expert_group_used_count or groups
        size, uneven = divmod(self.expert_count, groups)
        has_room = used <= groups and self.expert_used_count <= used * size
        if uneven or not has_room or (used < groups and size < 2):
            raise SettingError(
                f"the router cannot choose {self.expert_used_count} of {self.expert_count} "
                f"experts from {used} of {groups} groups"
            )
        if used == groups:  # which llama.cpp takes only of one group
            self.expert_group_count = self.expert_group_used_count = 1

    def routing(self, hf_router: str = "mlp.gate") -> Routing:
        bias = choice_bias(self.expert_count, f"{hf_router}.e_score_correction_bias")
        return Routing(
            self.sigmoid_routing,
            bias if self.sigmoid_routing else None,
            self.expert_weights_scale,
            self.expert_group_count,
            self.expert_group_used_count,
        )

    def feed_forward(self, index: int) -> Module:
        if index < self.leading_dense_layers:
            return super().feed_forward(index)
        routed = replace(self.experts(), routing=self.routing())
        hidden = self.expert_shared_count * self.expert_feed_forward_length
        if not hidden:
            return routed
        return SharedExpert(routed, self.shared_feed_forward(hidden, "mlp.shared_experts"))
