"""Command R7B, Command A and Aya: one LayerNorm feeds both halves of a block, side by side.

Only the layers with a window have rope.
"""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Block, Decoder, Keys, LanguageHead, LayerNorm, Rope, Values, Weight, setting


class Cohere2(Decoder):
    name = "cohere2"
    hf = Decoder.hf.extend(
        model_types=("cohere2",),
        class_name="Cohere2ForCausalLM",
        defaults={
            "max_position_embeddings": 8192,
            "layer_norm_eps": 1e-5,
            "sliding_window": 4096,
            "logit_scale": 0.0625,
            "tie_word_embeddings": True,
        },
        fixed={
            "rotary_pct": (1.0,),
            "position_embedding_type": ("rope_gptj",),
            "order_of_interleaved_layers": ("local_attn_first",),
            "use_gated_activation": (True,),
            "use_parallel_block": (True,),
        },
        harmless=("layer_switch", "use_embedding_sharing", "use_parallel_embedding"),
    )
    gguf = Decoder.gguf.extend(output="never", required=("attention.sliding_window", "logit_scale"))
    folder_halves = False
    window_period = 4
    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one
    norm_eps: float = setting(gguf="attention.layer_norm_epsilon", hf="layer_norm_eps")
    logit_scale: float = setting(gguf=True, hf="logit_scale")

    def layer_norm(self, name: str, hf: str) -> LayerNorm:
        return LayerNorm(Weight(name, (self.embedding_length,), hf), self.norm_eps)

    def block(self, index: int) -> Block:
        norm = self.layer_norm("attn_norm", "input_layernorm")
        return replace(super().block(index), mixer_norm=norm, ffn_norm=norm, parallel=True)

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.window(index) else None

    def head(self) -> LanguageHead:
        norm = self.layer_norm("output_norm", "model.norm")
        return replace(super().head(), norm=norm, input_scale=self.logit_scale)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        usual = self.periodic(keys.get("sliding_window_pattern", self.window_period))
        return super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, usual)

    def to_hf(self) -> Values:
        return super().to_hf() | self.layer_types_to_hf()
