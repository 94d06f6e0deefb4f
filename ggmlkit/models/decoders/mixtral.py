"""Mixtral: Mistral with experts. In GGUF it is a LLaMA that has an expert count."""

from dataclasses import replace

from ...checkpoint import Tensor
from ...checkpoint.stacks import stack
from ...nn import Experts, Keys, Mixture, Values, setting
from ...nn.mixture import PureMixture


def with_mixtral_names(experts: Experts) -> Experts:
    return replace(
        experts,
        hf_router="block_sparse_moe.gate",
        hf_experts="block_sparse_moe.experts",
        hf_matrices=("w1", "w3", "w2"),
        mlx_experts="block_sparse_moe.switch_mlp",
    )


class Mixtral(PureMixture):
    name = "mixtral"
    hf = Mixture.hf.extend(
        model_types=("mixtral",),
        class_name="MixtralForCausalLM",
        aliases={"num_experts": "num_local_experts"},
        # transformers calls the block `mlp` in memory, and so do its adapters and some folders.
        renames={".mlp.": ".block_sparse_moe."},
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
    )
    gguf = Mixture.gguf.extend(shared_name="llama", marker="expert_count")
    rope_scalings = ("linear", "llama3", "yarn")

    expert_count: int = setting(hf="num_local_experts")

    def feed_forward(self, index: int) -> Experts:
        return with_mixtral_names(self.experts())

    def _stack_experts(self, layer: int, tensors: dict[str, Tensor]) -> None:
        for role, shape in self.experts().shapes.items():
            stem = f"blk.{layer}.ffn_{role}"
            names = [f"{stem}.{expert}.weight" for expert in range(self.expert_count)]
            if all(name in tensors and tensors[name].shape == shape for name in names):
                tensors[f"{stem}_exps.weight"] = stack([tensors.pop(name) for name in names])

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        """The first files had a matrix for each expert."""
        if "blk.0.ffn_gate.0.weight" in tensors:
            for layer in range(self.layer_count):
                self._stack_experts(layer, tensors)
        return super().from_gguf(keys, tensors)
