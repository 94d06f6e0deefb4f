"""Granite 4: Mamba 2 in most layers, and mostly no rope. The small models have no experts."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Block, Keys, Module, Rope, Values, setting
from ...nn.mamba import Mamba, MambaHybrid
from .granite import HAS_ROPE, HYBRID, has_mamba
from .granite_moe import GraniteMoe

POSITIONS = "position_embedding_type"


class GraniteHybrid(GraniteMoe, MambaHybrid):
    name = "granitehybrid"
    hf = GraniteMoe.hf.extend(
        model_types=(HYBRID,),
        class_name="GraniteMoeHybridForCausalLM",
        takes=has_mamba,
        defaults={"shared_intermediate_size": 1024, "mamba_d_conv": 4, "mamba_n_groups": 1},
        aliases={"layers_block_type": "layer_types"},
        renames={
            ".mlp.down_proj": ".shared_mlp.output_linear",
            ".mlp.": ".shared_mlp.",
        },  # mlx-lm's
    )
    gguf = MambaHybrid.gguf
    expert_count: int = setting(default=0, may_be_zero=True)
    expert_used_count: int = setting(default=0, may_be_zero=True)
    convolution_length: int = setting(hf="mamba_d_conv")
    state_size: int = setting(hf="mamba_d_state")
    state_groups: int = setting(hf="mamba_n_groups")
    state_heads: int = setting(hf="mamba_n_heads")
    convolution_bias: bool = setting(hf="mamba_conv_bias")
    projection_bias: bool = setting(hf="mamba_proj_bias")
    uses_rope: bool = setting(gguf=HAS_ROPE, default=True)

    def check(self) -> None:
        if not self.expert_count:  # the shared feed-forward is then the dense one
            self.expert_used_count = 0
            hidden = self.expert_shared_feed_forward_length or self.feed_forward_length
            self.feed_forward_length = self.expert_shared_feed_forward_length = hidden
        super().check()

    def block(self, index: int) -> Block:
        block = super().block(index)
        return block if self.has_attention(index) else replace(block, mixer=Mamba(self, "mamba"))

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.uses_rope else None

    def feed_forward(self, index: int) -> Module:
        if self.expert_count:
            return super().feed_forward(index)
        return self.shared_mlp(self.feed_forward_length, "")

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        keys.expect(POSITIONS, "rope", "nope")
        recurrent = self.layers_among(keys, "layer_types", ["mamba", "linear_attention"])
        return super().from_hf(keys, tensors) | {
            "recurrent_layers": recurrent or (True,) * self.layer_count,
            "state_head_size": keys.size("mamba_expand", 2)
            * self.embedding_length
            // self.state_heads,
            "uses_rope": keys.get(POSITIONS, "") == "rope",
        }

    def to_hf(self) -> Values:
        return super().to_hf() | {
            "layer_types": ["mamba" if each else "attention" for each in self.recurrent_layers],
            "mamba_d_head": self.state_head_size,
            "mamba_expand": self.state_heads * self.state_head_size // self.embedding_length,
            POSITIONS: "rope" if self.uses_rope else "nope",
        }

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect(HAS_ROPE, True, False)
        return super().from_gguf(keys, tensors)
