"""Gemma 2 and 3: norms after each part of a block too, GELU, and a window in most layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from ..graph.ops import Angles, Attention, GeGlu, Node, SoftCap
from ..registry.views import PLUS_ONE, View
from .base import Decoder, Keys, Layer, Names, Values, Weight, Weights, setting
from .base.decoder import FULL, SLIDING
from .base.gpt import gelu_from_hf
from .base.rope import frequencies
from .base.rope_keys import rope_section

QUERY_SCALAR = "query_pre_attn_scalar"


def _usual_query_scalar(config: "Gemma") -> float:
    """GGUF has no key for it. llama.cpp knows the 27B models, which differ, by their depth."""
    is_27b = config.layer_count == config.layers_of_27b
    return config.embedding_length // config.head_count if is_27b else config.head_size


class Gemma(Decoder):
    layers_of_27b: ClassVar[int]
    norm_view: ClassVar[View | None] = PLUS_ONE  # Hugging Face stores each norm's gain less one
    rope_halves = True
    hf_defaults = Decoder.hf_defaults | {
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "tie_word_embeddings": True,
    }  # fmt: skip
    hf_fixed = {}
    hf_harmless = ("hidden_act", "sliding_window_size")

    query_scalar: float = setting(hf=QUERY_SCALAR, default=_usual_query_scalar)  # scores are over its root
    logit_cap: float | None = setting(gguf="final_logit_softcapping", hf="final_logit_softcapping", default=None)
    exact_gelu: bool = setting(default=False, minor=True)

    def weights(self) -> list[Weight]:
        return [replace(row, view=self.norm_view) if row.name.endswith("_norm") else row for row in super().weights()]

    def layer_weights(self, index: int) -> list[Weight]:
        width = (self.embedding_length,)
        return [
            Weight("attn_norm", width, "input_layernorm"),
            *self.attention_weights(),
            Weight("post_attention_norm", width, "post_attention_layernorm"),
            Weight("ffn_norm", width, "pre_feedforward_layernorm"),
            *self.feed_forward_weights(),
            Weight("post_ffw_norm", width, "post_feedforward_layernorm"),
        ]

    def embed(self, w: Weights) -> Node:
        return super().embed(w) * float(self.embedding_length**0.5)

    def block(self, x: Node, w: Layer) -> Node:
        x += self.norm(self.attention(self.norm(x, w, "attn_norm"), w), w, "post_attention_norm")
        return x + self.norm(self.feed_forward(self.norm(x, w, "ffn_norm"), w), w, "post_ffw_norm")

    def attend(self, q: Node, k: Node, v: Node, w: Layer) -> Attention:
        return replace(super().attend(q, k, v, w), scale=self.query_scalar**-0.5)

    def feed_forward(self, x: Node, w: Layer) -> Node:
        return GeGlu(x @ w["ffn_gate"], x @ w["ffn_up"], self.exact_gelu) @ w["ffn_down"]

    def logits(self, x: Node, w: Weights) -> Node:
        logits = super().logits(x, w)
        return SoftCap(logits, self.logit_cap, self.vocab_size) if self.logit_cap else logits

    def from_hf(self, keys: Keys) -> Values:
        usual = self.periodic(keys.get("sliding_window_pattern", self.window_period))
        return super().from_hf(keys) | self.layer_types_from_hf(keys, usual) | gelu_from_hf(keys, "hidden_activation")

    def to_hf(self) -> Values:
        scalar = int(self.query_scalar) if self.query_scalar.is_integer() else self.query_scalar
        activation = "gelu" if self.exact_gelu else "gelu_pytorch_tanh"
        own = {"hidden_activation": activation} | ({QUERY_SCALAR: scalar} if self.settings["query_scalar"].hf else {})
        # transformers builds the mask of a window even if no layer has one.
        window = {"sliding_window": self.sliding_window or self.context_length}
        return super().to_hf() | self.layer_types_to_hf() | own | window


class Gemma2(Gemma):
    """It has soft caps on the attention scores and on the logits."""

    names = Names("gemma2", hf=("gemma2",), hf_class="Gemma2ForCausalLM")
    layers_of_27b, window_period = 46, 2
    stored_output = {"gguf": "never"}
    hf_defaults = Gemma.hf_defaults | {"max_position_embeddings": 8192}

    sliding_window: int | None = setting(default=4096)
    logit_cap: float | None = setting(default=30.0)
    attention_cap: float | None = setting(gguf="attn_logit_softcapping", hf="attn_logit_softcapping", default=50.0)

    def attend(self, q: Node, k: Node, v: Node, w: Layer) -> Attention:
        return replace(super().attend(q, k, v, w), cap=self.attention_cap)


class Gemma3(Gemma):
    """It has a norm on each head's queries and keys. Layers with a window have a rope of their own, never scaled."""

    names = Names("gemma3", hf=("gemma3_text", "gemma3"), hf_class="Gemma3ForCausalLM")
    layers_of_27b, window_period = 62, 6
    hf_defaults = Gemma.hf_defaults | {"max_position_embeddings": 131072, "rope_theta": 1e6}

    sliding_rope_base: float = setting(gguf="rope.freq_base_swa", hf="rope_local_base_freq", default=10000.0)

    def layer_weights(self, index: int) -> list[Weight]:
        norms = [Weight(f"attn_{x}_norm", (self.head_size,), f"self_attn.{x}_norm") for x in "qk"]
        return [*super().layer_weights(index), *norms]

    def layer_angles(self, w: Weights) -> Sequence[Angles]:
        full, sliding = self.angles(w), Angles(frequencies(self.sliding_rope_base, self.head_size))
        return [sliding if windowed else full for windowed in self.windowed()]

    def project(self, x: Node, w: Layer) -> list[Node]:
        q, k, v = super().project(x, w)
        return [self.norm(q, w, "attn_q_norm"), self.norm(k, w, "attn_k_norm"), v]

    def hf_rope(self, keys: Keys) -> Keys:
        parameters, _ = keys.locate(f"rope_parameters.{FULL}")
        return rope_section(parameters, FULL, parameters.get(FULL, {}), keys.get("rope_scaling", {}))

    def from_hf(self, keys: Keys) -> Values:
        parameters, _ = keys.locate(f"rope_parameters.{SLIDING}")
        sliding = rope_section(parameters, SLIDING, parameters.get(SLIDING, {}))
        sliding.expect("rope_type", "default")
        return super().from_hf(keys) | {"sliding_rope_base": sliding.get("rope_theta", self.sliding_rope_base)}

    def to_hf(self) -> Values:
        sliding = {"rope_type": "default", "rope_theta": self.sliding_rope_base}
        return super().to_hf() | {"rope_parameters": {FULL: self.rope_to_hf(), SLIDING: sliding}}

    def to_gguf(self) -> Values:
        """llama.cpp would apply an amplitude to the layers with a window too, so it cannot be stored."""
        return super().to_gguf() | {"rope.scaling.attn_factor": None}
