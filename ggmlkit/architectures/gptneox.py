"""GPT-NeoX: Pythia, StableLM alpha, RedPajama and Dolly. Rope turns a part of each head."""

from ..formats.legacy import Header
from ..graph.ops import Node
from ..registry.views import regrouped
from .base import GgmlFile, Gpt, Keys, Layer, Names, Values, Weight, setting
from .base.gpt import gelu_from_hf
from .base.rope_keys import RotaryWithKeys
from .gpt2 import GGML_FIELDS

_FIELDS, _NAMES = (*GGML_FIELDS, "rotary_size"), r"gpt_neox\.|embed_out"


class GptNeoX(Gpt, RotaryWithKeys):
    names = Names("gptneox", hf=("gpt_neox",), hf_class="GPTNeoXForCausalLM")
    # Files from before 13 May 2023 have the shorter header.
    ggml = GgmlFile((Header("gptneox", (*_FIELDS, "parallel_residual"), _NAMES), Header("gptneox", _FIELDS, _NAMES)))
    stored_output = {"gguf": "always", "ggml": "always"}
    rope_halves = True
    hf_prefix, hf_layers, hf_rope_base = "gpt_neox.", "gpt_neox.layers.", "rotary_emb_base"
    hf_buffers = ("*.attention.bias", "*.attention.masked_bias")
    hf_defaults = {"rotary_pct": 0.25}
    hf_fixed = {"attention_bias": (True,)}
    hf_harmless = ("rope_theta", "partial_rotary_factor")  # copies that transformers 4 made of the older keys

    norm_eps: float = setting(hf="layer_norm_eps")
    exact_gelu: bool = setting(default=True)
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size)
    parallel_residual: bool = setting(
        gguf="use_parallel_residual", hf="use_parallel_residual", default=True, noted=True
    )

    @property
    def rotated_size(self) -> int:
        return self.rotary_size

    def input_weights(self) -> list[Weight]:
        return [Weight("token_embd", (self.vocab_size, self.embedding_length), "gpt_neox.embed_in")]

    def layer_weights(self, index: int) -> list[Weight]:
        width, hidden = self.embedding_length, self.feed_forward_length
        by_kind = regrouped(self.head_count, 3, self.head_size)  # from each head's Q, K and V together
        return [
            Weight("attn_norm", (width,), "input_layernorm", bias=True),
            Weight("ffn_norm", (width,), "post_attention_layernorm", bias=True),
            Weight("attn_qkv", (3 * width, width), "attention.query_key_value", by_kind, bias=True),
            Weight("attn_output", (width, width), "attention.dense", bias=True),
            Weight("ffn_up", (hidden, width), "mlp.dense_h_to_4h", bias=True),
            Weight("ffn_down", (width, hidden), "mlp.dense_4h_to_h", bias=True),
        ]

    def output_weights(self) -> list[Weight]:
        return [
            Weight("output_norm", (self.embedding_length,), "gpt_neox.final_layer_norm", bias=True),
            Weight("output", (self.vocab_size, self.embedding_length), "embed_out", optional=True),
        ]

    def block(self, x: Node, w: Layer) -> Node:
        attended = x + self.attention(self.norm(x, w, "attn_norm"), w)
        return attended + self.feed_forward(self.norm(x if self.parallel_residual else attended, w, "ffn_norm"), w)

    def rope_from_hf(self, rope: Keys, keys: Keys) -> Values:
        return super().rope_from_hf(rope, keys) | self.rotary_size_from_hf(rope, keys, "rotary_pct")

    def rope_to_hf(self) -> Values:
        return super().rope_to_hf() | {"partial_rotary_factor": self.rotary_share()}

    def from_hf(self, keys: Keys) -> Values:
        return super().from_hf(keys) | gelu_from_hf(keys, "hidden_act")

    def to_hf(self) -> Values:
        activation = "gelu" if self.exact_gelu else "gelu_fast"
        return super().to_hf() | {"hidden_act": activation, "rotary_pct": self.rotary_share()}
