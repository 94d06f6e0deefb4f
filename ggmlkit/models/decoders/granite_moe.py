"""Granite with experts. A shared feed-forward may stand beside them."""

from dataclasses import dataclass, replace

from ...nn import Experts, Module, Packing, SharedExpert, Values, setting
from ...nn.mixture import PureMixture
from .granite import HYBRID, Multiplied, SharedMlp, has_experts, has_mamba

MOE = "block_sparse_moe"
SHARED_MATRICES = ("gate_proj", "up_proj", "output_linear")


@dataclass(frozen=True, kw_only=True)
class GraniteExperts(Experts):
    def packings(self) -> list[Packing]:
        """They are published as two stacks, under names of their own."""
        stacked = self.stacked()
        names = (f"{MOE}.input_linear.weight", f"{MOE}.output_linear.weight")
        published = replace(stacked, theirs=dict(zip(names, stacked.theirs.values())))
        return [published, stacked, self.as_in_mlx()]


class GraniteMoe(PureMixture, Multiplied):
    name = "granitemoe"
    hf = Multiplied.hf.extend(
        model_types=("granitemoe", "granitemoeshared", HYBRID),
        class_name="GraniteMoeForCausalLM",
        takes=lambda config: has_experts(config) and not has_mamba(config),
        defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
        renames={f"{MOE}.router.weight": f"{MOE}.router.layer.weight"},
    )
    gguf = Multiplied.gguf
    expert_count: int = setting(hf="num_local_experts")
    expert_shared_feed_forward_length: int = setting(
        gguf=True, hf="shared_intermediate_size", default=0, may_be_zero=True
    )

    def shared_mlp(self, hidden: int, ending: str) -> Module:
        width = self.embedding_length
        return SharedMlp.of(
            width, hidden, hf="shared_mlp", ending=ending, hf_matrices=SHARED_MATRICES
        )

    def feed_forward(self, index: int) -> Module:
        experts = replace(
            GraniteExperts(**vars(self.experts())),
            hf_router=f"{MOE}.router.layer",
            hf_experts=f"{MOE}.experts",
            mlx_experts=f"{MOE}.switch_mlp",
        )
        hidden = self.expert_shared_feed_forward_length
        return SharedExpert(experts, self.shared_mlp(hidden, "_shexp")) if hidden else experts

    def to_hf(self) -> Values:
        if self.hf.model_types[0] == HYBRID or not self.expert_shared_feed_forward_length:
            return super().to_hf()
        shared = {
            "architectures": ["GraniteMoeSharedForCausalLM"],
            "model_type": "granitemoeshared",
        }
        return super().to_hf() | shared
