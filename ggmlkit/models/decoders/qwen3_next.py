"""Qwen3-Next: Qwen 3.5 with experts, before its rope had sections and its inputs four matrices."""

from ...checkpoint import Tensor
from ...checkpoint.names import layer_prefix
from ...nn import Keys, Values, rope_keys, setting
from ...nn.delta_net import GroupedDeltaNet
from .qwen35 import QwenDrafting
from .qwen_hybrid import QwenHybridMoe


class Qwen3Next(QwenHybridMoe, QwenDrafting):
    name = "qwen3next"
    hf = QwenHybridMoe.hf.extend(
        model_types=("qwen3_next",),
        class_name="Qwen3NextForCausalLM",
        defaults={"num_experts": 512, "num_experts_per_tok": 10},
        fixed={"decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
        harmless=("num_nextn_predict_layers",),
    )
    parts = ()
    rope_sections: tuple[int, ...] = setting(gguf=False)
    expert_weights_norm: bool = setting(hf="norm_topk_prob")

    def delta_net(self) -> GroupedDeltaNet:
        return GroupedDeltaNet(**vars(super().delta_net()))

    def rope_to_hf(self) -> Values:
        return rope_keys.to_hf(self)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        """The first files have a folder's one matrix for queries, keys, values and gates."""
        values = super().from_gguf(keys, tensors) | {"fused_inputs": False}
        (packing,) = self.changed(**values).delta_net().packings()
        for prefix in map(layer_prefix, range(self.layer_count)):
            whole = tensors.get(f"{prefix}ssm_in.weight")
            if whole and whole.shape in packing.theirs.values():
                del tensors[f"{prefix}ssm_in.weight"]
                tensors.update(zip(packing.under(prefix, "").ours, packing.unpack([whole])))
        return values
