"""MPT: no biases and no positions. With ALiBi, each head's scores fall with distance."""

from collections.abc import Iterator

import numpy as np

from ...checkpoint import Tensor
from ...formats.legacy import Header
from ...nn import (
    Block,
    Embedding,
    FolderRules,
    Gap,
    GgmlFile,
    Gpt,
    Keys,
    LanguageHead,
    SelfAttention,
    Values,
    Weight,
    setting,
)
from ...quant import Floats

GGML_FIELDS = ("embedding_length", "context_length", "head_count", "layer_count", "vocab_size")
GGML_NAMES = r"transformer\.(wte|blocks|norm_f)"
_FLOATS = ("alibi_bias_max", "clip_qkv")
_HEADER = Header("mpt", (*GGML_FIELDS, *_FLOATS), GGML_NAMES, floats=_FLOATS)
USUAL_BIAS = 8.0


class Mpt(Gpt):
    name = "mpt"
    hf = FolderRules(
        model_types=("mpt",),
        class_name="MptForCausalLM",
        prefix="transformer.",
        layers="transformer.blocks.",
        defaults={"tie_word_embeddings": True},
        fixed={
            "expansion_ratio": (4,),
            "no_bias": (True,),
            "norm_type": ("low_precision_layernorm", "layernorm"),
            "attn_config.alibi": (True,),
            "attn_config.attn_type": ("multihead_attention",),
            "attn_config.qk_ln": (False,),
            "attn_config.prefix_lm": (False,),
        },
        harmless=(
            "init_*",
            "verbose",
            "tokenizer_name",
            "learned_pos_emb",
            "embedding_fraction",
            "attn_config.attn_impl",
            "attn_config.attn_uses_sequence_id",
        ),
    )
    ggml = GgmlFile((_HEADER,), latin1_tokens=True, output="never")

    context_length: int = setting(hf="max_seq_len")
    embedding_length: int = setting(hf="d_model")
    feed_forward_length: int = setting(hf=None)
    layer_count: int = setting(hf="n_layers")
    head_count: int = setting(hf="n_heads")
    exact_gelu: bool = setting(default=True)
    alibi_bias_max: float = setting(
        gguf="attention.max_alibi_bias", hf="attn_config.alibi_bias_max", default=USUAL_BIAS
    )
    clip_qkv: float | None = setting(
        gguf="attention.clamp_kqv", hf="attn_config.clip_qkv", default=None
    )
    attention_scale: float | None = setting(hf="attn_config.softmax_scale", default=None)

    def embedding(self) -> Embedding:
        return self.token_embedding("transformer.wte")

    def slopes(self) -> Floats:
        """A geometric series for the next power of two of heads. Fewer take every second first."""
        count = 1 << (self.head_count - 1).bit_length()
        series = 2.0 ** (-self.alibi_bias_max * np.arange(1, count + 1) / count)
        if count > self.head_count:
            series = np.concatenate([series[1::2], series[::2]])
        return series[: self.head_count].astype(np.float32)

    def block(self, index: int) -> Block:
        width = self.embedding_length
        attention = SelfAttention(
            heads=self.heads(index),
            matrices=[
                Weight("attn_qkv", (3 * width, width), "attn.Wqkv"),
                Weight("attn_output", (width, width), "attn.out_proj"),
            ],
            clip=self.clip_qkv,
            scale=self.attention_scale,
            slopes=self.slopes,
        )
        return Block(
            mixer_norm=self.norm("attn_norm", "norm_1", bias=False),
            mixer=attention,
            ffn_norm=self.norm("ffn_norm", "norm_2", bias=False),
            feed_forward=self.mlp("ffn.up_proj", "ffn.down_proj", bias=False),
        )

    def head(self) -> LanguageHead:
        return self.language_head(self.norm("output_norm", "transformer.norm_f", bias=False))

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        if "attention.max_alibi_bias" not in keys:
            keys.unsupported.append("it has no attention.max_alibi_bias, and so no ALiBi")
        return super().from_gguf(keys, tensors)

    def to_hf(self) -> Values:
        bias = self.alibi_bias_max
        return {"attn_config.alibi_bias_max": int(bias) if bias.is_integer() else bias}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        if to == "hf" and self.alibi_bias_max != USUAL_BIAS:
            yield Gap("transformers takes 8 for MPT's alibi_bias_max, whatever a folder says")
