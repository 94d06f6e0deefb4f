"""The settings of a family whose feed-forward is a mixture of experts."""

from ..checkpoint import Tensor
from ..checkpoint.stacks import reshaped
from .architecture import Values
from .decoder import Decoder
from .experts import GATE_UP, Experts
from .keys import Keys
from .settings import SettingError, setting

MAX_EXPERTS = 1024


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

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """A model that has only experts need not give the size of a dense feed-forward."""
        values = super().plain_gguf_keys(keys)
        return {"feed_forward_length": values.get("expert_feed_forward_length"), **values}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("expert_weights_norm", self.expert_weights_norm)
        for name, tensor in tensors.items():
            if name.endswith("ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1:
                tensors[name] = reshaped(tensor, (1, tensor.width))  # older files have a vector
        values = super().from_gguf(keys, tensors)
        if self.expert_count:
            values["fused_experts"] = any(name.endswith(f"{GATE_UP}.weight") for name in tensors)
        return values
