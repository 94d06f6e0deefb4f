"""Gemma 1 and CodeGemma: LLaMA with GELU, a scaled embedding, and gains stored less one."""

from dataclasses import replace
from functools import partial

from ...checkpoint.views import PLUS_ONE
from ...graph.ops import GeGlu
from ...nn import Decoder, Embedding, FolderRules, GatedFeedForward, setting

GELU = "gelu_pytorch_tanh"


class Gemma1(Decoder):
    name = "gemma"
    hf = FolderRules(
        model_types=("gemma",),
        class_name="GemmaForCausalLM",
        defaults={
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-6,
            "head_dim": 256,
            "tie_word_embeddings": True,
        },
        # The first configs say gelu for the approximation too.
        fixed={"hidden_act": (GELU, "gelu"), "hidden_activation": (GELU,)},
    )
    gguf = Decoder.gguf.extend(output="never")
    norm_view = PLUS_ONE
    rope_halves = True
    sliding_window: int | None = setting(gguf=False, hf=None)

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.embedding_length**0.5)

    def feed_forward(self, index: int) -> GatedFeedForward:
        plain = GatedFeedForward.of(self.embedding_length, self.feed_forward_length)
        return replace(plain, activation=partial(GeGlu, exact=False))
