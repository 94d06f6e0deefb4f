"""The language model inside Qwen3-VL with experts. For text it computes what Qwen 3 does."""

from dataclasses import dataclass

from ...nn import Experts, Packing, Values, setting
from .qwen_moe import Qwen3Moe
from .qwen_vl import HARMLESS, Deepstacked, QwenVl


@dataclass(frozen=True, kw_only=True)
class TransposedExperts(Experts):
    """They are published as two stacks of [in, out]. transformers tells that by their shapes."""

    def packings(self) -> list[Packing]:
        transposed = self.stacked_and_transposed().only_read()
        return [transposed, self.stacked(), self.apart(), self.as_in_mlx()]


class Qwen3VlMoe(Deepstacked, Qwen3Moe):
    name = "qwen3vlmoe"
    hf = Qwen3Moe.hf.extend(
        model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
        defaults={"max_position_embeddings": 128000, "rope_theta": 5e5, "norm_topk_prob": True},
        fixed={"norm_topk_prob": (True,)},
        harmless=HARMLESS,
    )
    gguf = QwenVl.gguf.extend(defaulted=("feed_forward_length",))
    expert_weights_norm: bool = setting(hf=None)

    def experts(self) -> Experts:
        return TransposedExperts(**vars(super().experts()))

    def to_hf(self) -> Values:
        return super().to_hf() | {"model_type": "qwen3_moe"}
