"""Mixtral: Mistral with experts. In GGUF it is a LLaMA that has an expert count."""

from ..registry import Checkpoint, Tensor
from ..registry.stacks import stack
from .base import Keys, Mixture, Names, Values, setting


class Mixtral(Mixture):
    names = Names("mixtral", hf=("mixtral",), hf_class="MixtralForCausalLM", gguf_name="llama")
    rope_scalings = ("linear", "llama3", "yarn")
    hf_experts, hf_router = "block_sparse_moe.experts", "block_sparse_moe.gate"
    hf_matrices = {"gate": "w1", "up": "w3", "down": "w2"}
    hf_aliases = {"num_experts": "num_local_experts"}
    hf_defaults = {
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }  # fmt: skip

    expert_count: int = setting(hf="num_local_experts")
    expert_feed_forward_length: int = setting(gguf=False, hf=None)

    def check(self) -> None:
        super().check()
        self.expert_feed_forward_length = self.feed_forward_length  # no format has a key for it

    @classmethod
    def hf_spelling(cls, name: str) -> str:
        """transformers calls the block `mlp` in memory, and so do its adapters and some folders."""
        return name.replace(".mlp.", ".block_sparse_moe.")

    @classmethod
    def claims_gguf(cls, values: Values) -> bool:
        return bool(values.get("expert_count"))

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        """The first files had a matrix for each expert."""
        for layer in range(self.layer_count if "blk.0.ffn_gate.0.weight" in tensors else 0):
            for role, shape in self.expert_shapes().items():
                names = [f"blk.{layer}.ffn_{role}.{expert}.weight" for expert in range(self.expert_count)]
                if all(name in tensors and tensors[name].shape == shape for name in names):
                    tensors[f"blk.{layer}.ffn_{role}_exps.weight"] = stack([tensors.pop(name) for name in names])
        return super().from_gguf(keys, tensors)

    @classmethod
    def loads_canonical(cls, listed: Checkpoint, translated: Checkpoint | None = None) -> bool:
        """The first release listed such a GGUF as a LLaMA, with our config keys."""
        return listed.format == "gguf" and translated is None
