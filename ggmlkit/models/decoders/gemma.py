"""Gemma 2 and 3: norms after each half of a block too, GELU, and a window in most layers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

from ...checkpoint import Tensor
from ...checkpoint.views import PLUS_ONE, View
from ...graph.ops import GeGlu
from ...nn import (
    Block,
    Decoder,
    Embedding,
    FolderRules,
    GatedFeedForward,
    Keys,
    LanguageHead,
    Part,
    SelfAttention,
    Values,
    head_norms,
    setting,
)
from ...nn.gpt import gelu_from_hf
from ...nn.two_ropes import TwoRopes

QUERY_SCALAR = "query_pre_attn_scalar"


def _usual_query_scalar(config: "Gemma") -> float:
    """GGUF has no key for it. llama.cpp knows the 27B models, which differ, by their depth."""
    is_27b = config.layer_count == config.layers_of_27b
    return config.embedding_length // config.head_count if is_27b else config.head_size


class Gemma(Decoder):
    hf = FolderRules(
        defaults={
            "rms_norm_eps": 1e-6,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            QUERY_SCALAR: 256,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        harmless=("hidden_act", "sliding_window_size"),
    )
    layers_of_27b: ClassVar[int]
    norm_view: ClassVar[View | None] = PLUS_ONE  # a folder has each gain less one
    rope_halves = True

    # The scores are divided by its root.
    query_scalar: float = setting(hf=QUERY_SCALAR, default=_usual_query_scalar)
    logit_cap: float | None = setting(
        gguf="final_logit_softcapping", hf="final_logit_softcapping", default=None
    )
    exact_gelu: bool = setting(default=False, minor=True)

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.embedding_length**0.5)

    def block(self, index: int) -> Block:
        return Block(
            mixer_norm=self.norm("attn_norm", "input_layernorm"),
            mixer=self.attention(index),
            mixer_post_norm=self.norm("post_attention_norm", "post_attention_layernorm"),
            ffn_norm=self.norm("ffn_norm", "pre_feedforward_layernorm"),
            feed_forward=self.feed_forward(index),
            ffn_post_norm=self.norm("post_ffw_norm", "post_feedforward_layernorm"),
        )

    def attention(self, index: int) -> SelfAttention:
        return replace(super().attention(index), scale=self.query_scalar**-0.5)

    def hidden_length(self, index: int) -> int:
        return self.feed_forward_length

    def feed_forward(self, index: int) -> GatedFeedForward:
        plain = GatedFeedForward.of(self.embedding_length, self.hidden_length(index))
        return replace(plain, activation=partial(GeGlu, exact=self.exact_gelu))

    def head(self) -> LanguageHead:
        return replace(super().head(), cap=self.logit_cap)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        usual = self.periodic(keys.get("sliding_window_pattern", self.window_period))
        values = super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, usual)
        return values | gelu_from_hf(keys, "hidden_activation")

    def to_hf(self) -> Values:
        values = super().to_hf() | self.layer_types_to_hf()
        values["hidden_activation"] = "gelu" if self.exact_gelu else "gelu_pytorch_tanh"
        if self.settings["query_scalar"].hf and self.query_scalar.is_integer():
            values[QUERY_SCALAR] = int(self.query_scalar)
        # transformers builds the mask of a window even if no layer has one.
        values["sliding_window"] = self.sliding_window or self.context_length
        return values


class Gemma2(Gemma):
    """It has soft caps on the attention scores and on the logits."""

    name = "gemma2"
    hf = Gemma.hf.extend(
        model_types=("gemma2",),
        class_name="Gemma2ForCausalLM",
        defaults={"max_position_embeddings": 8192},
    )
    gguf = Gemma.gguf.extend(output="never")
    layers_of_27b = 46
    window_period = 2

    sliding_window: int | None = setting(default=4096)
    logit_cap: float | None = setting(default=30.0)
    attention_cap: float | None = setting(
        gguf="attn_logit_softcapping", hf="attn_logit_softcapping", default=50.0
    )

    def attention(self, index: int) -> SelfAttention:
        return replace(super().attention(index), cap=self.attention_cap)


class Gemma3(TwoRopes, Gemma):
    """It has a norm on each head. Layers with a window have a rope of their own, never scaled."""

    name = "gemma3"
    hf = Gemma.hf.extend(
        model_types=("gemma3_text", "gemma3"),
        class_name="Gemma3ForCausalLM",
        defaults={"max_position_embeddings": 131072, "rope_theta": 1e6},
    )
    parts = (Part("vision", ("vision_tower", "multi_modal_projector")),)
    layers_of_27b = 62
    window_period = 6

    sliding_rope_base: float = setting(hf="rope_local_base_freq")

    def attention(self, index: int) -> SelfAttention:
        norms = head_norms(self.head_size, self.norm_eps, PLUS_ONE)
        return replace(super().attention(index), norms=norms)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        return values | self.sliding_base_from_hf(keys, self.sliding_rope_base)

    def to_hf(self) -> Values:
        return super().to_hf() | self.ropes_to_hf()

    def to_gguf(self) -> Values:
        """llama.cpp would apply an amplitude to the layers with a window too, so none is stored."""
        return super().to_gguf() | {"rope.scaling.attn_factor": None}
