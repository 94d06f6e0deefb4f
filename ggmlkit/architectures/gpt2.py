"""GPT-2, and Cerebras-GPT: positions are a learned table."""

import re

from ..formats.legacy import Header
from ..graph.ops import AddPositions, Node
from ..registry.views import TRANSPOSED
from .base import GgmlFile, Gpt, Keys, Names, Values, Weight, Weights, setting
from .base.gpt import gelu_from_hf

GGML_FIELDS = ("vocab_size", "context_length", "embedding_length", "head_count", "layer_count")


def _tensorflow_name(hf: str) -> str:
    """`model/h0/ln_1/g` for `transformer.h.0.ln_1.weight`."""
    module, _, kind = hf.removeprefix("transformer.").rpartition(".")
    path = "model/" + re.sub(r"^h\.", "h", module).replace(".", "/")
    if module in ("wte", "wpe", "lm_head"):
        return path
    return path + ("/b" if kind == "bias" else "/g" if "ln_" in module else "/w")


class OpenAiKeys(Gpt):
    """The names in config.json, which GPT-J shares."""

    hf_prefix, hf_layers = "transformer.", "transformer.h."
    hf_buffers = ("*.attn.bias", "*.attn.masked_bias")
    hf_harmless = ("n_ctx", "summary_*", "reorder_and_upcast_attn", "rotary", "predict_special_tokens")
    hf_fixed = {"scale_attn_weights": (True,)}

    context_length: int = setting(hf="n_positions")
    embedding_length: int = setting(hf="n_embd")
    feed_forward_length: int = setting(hf="n_inner")
    layer_count: int = setting(hf="n_layer")
    head_count: int = setting(hf="n_head")

    def from_hf(self, keys: Keys) -> Values:
        return gelu_from_hf(keys, "activation_function")

    def to_hf(self) -> Values:
        return {"activation_function": "gelu" if self.exact_gelu else "gelu_new", "n_ctx": self.context_length}


class Gpt2(OpenAiKeys):
    names = Names("gpt2", hf=("gpt2",), hf_class="GPT2LMHeadModel")
    ggml = GgmlFile((Header("gpt2", GGML_FIELDS, "model/", counted=True),), _tensorflow_name, as_hf=False)
    hf_defaults = {"n_embd": 768, "n_layer": 12, "n_head": 12, "tie_word_embeddings": True}

    context_length: int = setting(measured=("position_embd.weight", 0))

    def input_weights(self) -> list[Weight]:
        return [
            Weight("token_embd", (self.vocab_size, self.embedding_length), "transformer.wte"),
            Weight("position_embd", (self.context_length, self.embedding_length), "transformer.wpe"),
        ]

    def layer_weights(self, index: int) -> list[Weight]:
        width, hidden = self.embedding_length, self.feed_forward_length
        return [
            Weight("attn_norm", (width,), "ln_1", bias=True),
            Weight("attn_qkv", (3 * width, width), "attn.c_attn", TRANSPOSED, bias=True),
            Weight("attn_output", (width, width), "attn.c_proj", TRANSPOSED, bias=True),
            Weight("ffn_norm", (width,), "ln_2", bias=True),
            Weight("ffn_up", (hidden, width), "mlp.c_fc", TRANSPOSED, bias=True),
            Weight("ffn_down", (width, hidden), "mlp.c_proj", TRANSPOSED, bias=True),
        ]

    def output_weights(self) -> list[Weight]:
        return [
            Weight("output_norm", (self.embedding_length,), "transformer.ln_f", bias=True),
            Weight("output", (self.vocab_size, self.embedding_length), "lm_head", optional=True),
        ]

    def embed(self, w: Weights) -> Node:
        return AddPositions(super().embed(w), w.values("position_embd"))
