"""Qwen 3.5, dense and with experts."""

from ...checkpoint.views import PLUS_ONE
from ...nn import Values, Weight
from ...nn.drafting import Drafting
from .qwen_hybrid import QwenHybrid, QwenHybridMoe

SILU_GATE = {"output_gate_type": ("swish", "silu")}


class QwenDrafting(Drafting):
    """A folder has its draft layers in a module of their own, where they share what joins them."""

    def draft_prefix(self, number: int) -> str:
        return f"mtp.layers.{number}."

    def joining_weights(self, number: int) -> list[Weight]:
        width = self.embedding_length
        rows = [
            Weight("eh_proj", (width, 2 * width), "mtp.fc"),
            Weight("enorm", (width,), "mtp.pre_fc_norm_embedding", PLUS_ONE),
            Weight("hnorm", (width,), "mtp.pre_fc_norm_hidden", PLUS_ONE),
            Weight("shared_head_norm", (width,), "mtp.norm", PLUS_ONE),
        ]
        return rows if number == 0 else []

    def to_hf(self) -> Values:
        return super().to_hf() | {"mtp_num_hidden_layers": self.prediction_layers}


class Qwen35(QwenHybrid, QwenDrafting):
    name = "qwen35"
    hf = QwenHybrid.hf.extend(
        model_types=("qwen3_5_text", "qwen3_5"), class_name="Qwen3_5ForCausalLM", fixed=SILU_GATE
    )


class Qwen35Moe(QwenHybridMoe, QwenDrafting):
    name = "qwen35moe"
    hf = QwenHybridMoe.hf.extend(
        model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
        class_name="Qwen3_5MoeForCausalLM",
        defaults={"num_experts": 256, "num_experts_per_tok": 8},
        fixed={**SILU_GATE, "norm_topk_prob": (True,)},
    )
