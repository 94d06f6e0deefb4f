"""ERNIE 4.5 with experts, which a softmax and a bias choose. Shared ones may stand beside them."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...checkpoint.stacks import reshaped
from ...nn import Keys, Mixture, Module, Part, SharedExpert, Values, setting
from ...nn.experts import Routing, choice_bias
from .ernie45 import Ernie45

SHARED_LENGTH = "expert_shared_feed_forward_length"


class Ernie45Moe(Mixture, Ernie45):
    name = "ernie4_5-moe"
    hf = Ernie45.hf.extend(
        model_types=("ernie4_5_moe",),
        class_name="Ernie4_5_MoeForCausalLM",
        defaults={"head_dim": None, "moe_num_shared_experts": 2, "moe_layer_start_index": 1},
        aliases={"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
        fixed={"moe_use_aux_free": (True,), "moe_gate": ("topk",)},
        harmless=("moe_norm_min", "moe_capacity", "num_nextn_predict_layers"),
    )
    parts = (Part("draft", ("mtp_block", "mtp_emb_norm", "mtp_hidden_norm", "mtp_linear_proj")),)
    gguf = Mixture.gguf.extend(required=("interleave_moe_layer_step",))
    expert_count: int = setting(hf="moe_num_experts")
    expert_used_count: int = setting(hf="moe_k")
    expert_shared_count: int = setting(
        gguf=True, hf="moe_num_shared_experts", default=0, may_be_zero=True
    )
    expert_layer_step: int = setting(
        gguf="interleave_moe_layer_step", hf="moe_layer_interval", default=1
    )
    leading_dense_layers: int = setting(
        gguf="leading_dense_block_count", hf="moe_layer_start_index", default=0, may_be_zero=True
    )

    def feed_forward(self, index: int) -> Module:
        if index < self.leading_dense_layers or (index + 1) % self.expert_layer_step:
            return super().feed_forward(index)
        bias = choice_bias(self.expert_count, "mlp.moe_statics.e_score_correction_bias")
        bias = replace(bias, hf_shape=(1, self.expert_count), optional=True)  # mlx-lm drops it
        routed = replace(self.experts(), routing=Routing(bias=bias))
        hidden = self.expert_shared_count * self.expert_feed_forward_length
        shared = self.shared_feed_forward(hidden, "mlp.shared_experts")
        return SharedExpert(routed, shared) if hidden else routed

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        keys.expect("moe_layer_end_index", -1, self.layer_count - 1, self.layer_count)
        return super().from_hf(keys, tensors)

    def to_hf(self) -> Values:
        return super().to_hf() | {"moe_layer_end_index": self.layer_count - 1}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        for name in [name for name in tensors if name.endswith("exp_probs_b.bias")]:
            tensors[name] = reshaped(tensors[name], (tensors[name].size,))
        shared = keys.get(SHARED_LENGTH, 0) // self.expert_feed_forward_length
        values = {"expert_shared_count": self.expert_shared_count or shared}
        return super().from_gguf(keys, tensors) | values

    def to_gguf(self) -> Values:
        hidden = self.expert_shared_count * self.expert_feed_forward_length
        return super().to_gguf() | {SHARED_LENGTH: hidden or None}
