"""MPT: no biases and no positions. With ALiBi, each head's scores fall with distance at a slope of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..formats.legacy import Header
from ..graph.ops import Attention, Clamp, Node
from ..quant import Floats
from ..registry import Tensor
from .base import GgmlFile, Gpt, Keys, Layer, Names, Values, Weight, setting

GGML_FIELDS = ("embedding_length", "context_length", "head_count", "layer_count", "vocab_size")
GGML_NAMES = r"transformer\.(wte|blocks|norm_f)"
_FLOATS = ("alibi_bias_max", "clip_qkv")
USUAL_BIAS = 8.0


class Mpt(Gpt):
    names = Names("mpt", hf=("mpt",), hf_class="MptForCausalLM")
    ggml = GgmlFile((Header("mpt", (*GGML_FIELDS, *_FLOATS), GGML_NAMES, floats=_FLOATS),), latin1_tokens=True)
    stored_output = {"ggml": "never"}
    hf_prefix, hf_layers = "transformer.", "transformer.blocks."
    hf_defaults = {"tie_word_embeddings": True}
    hf_fixed = {
        "expansion_ratio": (4,), "no_bias": (True,), "norm_type": ("low_precision_layernorm", "layernorm"),
        "attn_config.alibi": (True,), "attn_config.attn_type": ("multihead_attention",),
        "attn_config.qk_ln": (False,), "attn_config.prefix_lm": (False,),
    }  # fmt: skip
    hf_harmless = (
        "init_*", "verbose", "tokenizer_name", "learned_pos_emb", "embedding_fraction", "attn_config.attn_impl",
        "attn_config.attn_uses_sequence_id",
    )  # fmt: skip

    context_length: int = setting(hf="max_seq_len")
    embedding_length: int = setting(hf="d_model")
    feed_forward_length: int = setting(hf=None)
    layer_count: int = setting(hf="n_layers")
    head_count: int = setting(hf="n_heads")
    exact_gelu: bool = setting(default=True)
    alibi_bias_max: float = setting(
        gguf="attention.max_alibi_bias", hf="attn_config.alibi_bias_max", default=USUAL_BIAS
    )
    clip_qkv: float | None = setting(gguf="attention.clamp_kqv", hf="attn_config.clip_qkv", default=None)
    attention_scale: float | None = setting(hf="attn_config.softmax_scale", default=None)

    def input_weights(self) -> list[Weight]:
        return [Weight("token_embd", (self.vocab_size, self.embedding_length), "transformer.wte")]

    def layer_weights(self, index: int) -> list[Weight]:
        width, hidden = self.embedding_length, self.feed_forward_length
        return [
            Weight("attn_norm", (width,), "norm_1"),
            Weight("attn_qkv", (3 * width, width), "attn.Wqkv"),
            Weight("attn_output", (width, width), "attn.out_proj"),
            Weight("ffn_norm", (width,), "norm_2"),
            Weight("ffn_up", (hidden, width), "ffn.up_proj"),
            Weight("ffn_down", (width, hidden), "ffn.down_proj"),
        ]

    def output_weights(self) -> list[Weight]:
        return [
            Weight("output_norm", (self.embedding_length,), "transformer.norm_f"),
            Weight("output", (self.vocab_size, self.embedding_length), "lm_head", optional=True),
        ]

    def slopes(self) -> Floats:
        """A geometric series for the next power of two of heads. Fewer heads take every second one first."""
        count = 1 << (self.head_count - 1).bit_length()
        series = 2.0 ** (-self.alibi_bias_max * np.arange(1, count + 1) / count)
        if count > self.head_count:
            series = np.concatenate([series[1::2], series[::2]])
        return series[: self.head_count].astype(np.float32)

    def project(self, x: Node, w: Layer) -> Sequence[Node]:
        return [Clamp(part, self.clip_qkv) if self.clip_qkv else part for part in super().project(x, w)]

    def attend(self, q: Node, k: Node, v: Node, w: Layer) -> Attention:
        plain = super().attend(q, k, v, w)
        return replace(plain, scale=self.attention_scale or plain.scale, slopes=self.slopes())

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        if "attention.max_alibi_bias" not in keys:
            keys.unsupported.append("it has no attention.max_alibi_bias, and so no ALiBi")
        return super().from_gguf(keys, tensors)

    def to_hf(self) -> Values:
        bias = self.alibi_bias_max
        return {"attn_config.alibi_bias_max": int(bias) if bias.is_integer() else bias}

    def caveats(self, to: str) -> Iterator[str]:
        if to == "hf" and self.alibi_bias_max != USUAL_BIAS:
            yield "alibi_bias_max is stored, but transformers' own MPT always uses 8. MosaicML's code applies it."
