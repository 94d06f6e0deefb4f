"""DeepSeek V3 and R1, Kimi K2 and GLM 4.7 Flash. DeepSeek V2 routes by a softmax, with no bias."""

from collections.abc import Mapping

from ...checkpoint import Tensor
from ...nn import Keys, Part, Values
from ...nn.latent import Latent

KINDS = "mlp_layer_types"
_V3 = {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 3}
_V3 |= {"n_group": 8, "topk_group": 4, "max_position_embeddings": 4096}
_V2: Values = {"n_shared_experts": 2, "norm_topk_prob": False, "routed_scaling_factor": 1.0}
_V2 |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
_GLM = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "first_k_dense_replace": 1}
_GLM |= {"n_group": 1, "topk_group": 1, "max_position_embeddings": 202752}


class DeepSeek(Latent):
    name = "deepseek2"
    hf = Latent.hf.extend(
        model_types=("deepseek_v3", "deepseek_v2", "glm4_moe_lite", "kimi_k2", "kimi_k25"),
        class_name="DeepseekV3ForCausalLM",
        defaults={**_V3, "routed_scaling_factor": 2.5},
        variants={
            "deepseek_v2": _V2,
            "glm4_moe_lite": {**_GLM, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5},
        },
    )
    parts = (Part("vision", ("vision_tower", "mm_projector")),)

    def _routing_keys(self, sigmoid: bool) -> Values:
        if sigmoid:
            return {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        return {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        sigmoid = values["sigmoid_routing"] = keys.get("model_type", "") != "deepseek_v2"
        for key, computed in self._routing_keys(sigmoid).items():
            keys.expect(key, computed)
        if not sigmoid:
            values |= {"expert_group_count": 1, "expert_group_used_count": 1}
        if KINDS in keys:
            dense = values["leading_dense_layers"] = keys.items(KINDS, str).count("dense")
            keys.expect(KINDS, ["dense"] * dense + ["sparse"] * (self.layer_count - dense))
        return values

    def to_hf(self) -> Values:
        values = super().to_hf() | self._routing_keys(self.sigmoid_routing)
        if self.sigmoid_routing:
            return values
        return values | {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}
