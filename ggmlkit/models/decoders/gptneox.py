"""GPT-NeoX: Pythia, StableLM alpha, RedPajama and Dolly. Rope turns a part of each head."""

from collections.abc import Mapping

from ...checkpoint import Tensor
from ...checkpoint.views import regrouped
from ...formats.legacy import Header
from ...nn import (
    Block,
    Embedding,
    FolderRules,
    GgmlFile,
    Gpt,
    Keys,
    LanguageHead,
    Order,
    SelfAttention,
    Values,
    Weight,
    setting,
)
from ...nn.gpt import gelu_from_hf
from ...nn.rope_keys import SHARE, RopeKeys
from ...nn.rotary import Rotary
from .gpt2 import GGML_FIELDS

_FIELDS = (*GGML_FIELDS, "rotary_size")
_NAMES = r"gpt_neox\.|embed_out"
_HEADERS = (
    Header("gptneox", (*_FIELDS, "parallel_residual"), _NAMES),
    Header("gptneox", _FIELDS, _NAMES),  # from before 13 May 2023
)


class GptNeoX(Gpt, Rotary):
    name = "gptneox"
    hf = FolderRules(
        model_types=("gpt_neox",),
        class_name="GPTNeoXForCausalLM",
        prefix="gpt_neox.",
        layers="gpt_neox.layers.",
        renames={  # mlx-lm's
            "model.h.": "gpt_neox.layers.",
            "model.embed_in": "gpt_neox.embed_in",
            "model.embed_out": "embed_out",
            "model.final_layer_norm": "gpt_neox.final_layer_norm",
        },
        buffers=("*.attention.bias", "*.attention.masked_bias"),
        defaults={"rotary_pct": 0.25},
        fixed={"attention_bias": (True,)},
        harmless=("rope_theta", SHARE),  # copies that transformers 4 made of the older keys
    )
    gguf = Gpt.gguf.extend(output="always", required=("use_parallel_residual",))
    ggml = GgmlFile(_HEADERS, output="always")
    rope_halves = True
    hf_rope_keys = RopeKeys(base="rotary_emb_base", share="rotary_pct")

    norm_eps: float = setting(hf="layer_norm_eps")
    exact_gelu: bool = setting(default=True)
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size)
    parallel_residual: bool = setting(
        gguf="use_parallel_residual", hf="use_parallel_residual", default=True, noted=True
    )

    def embedding(self) -> Embedding:
        return self.token_embedding("gpt_neox.embed_in")

    def block(self, index: int) -> Block:
        width = self.embedding_length
        by_kind = regrouped(self.head_count, 3, self.head_size)  # from each head's Q, K and V
        matrices = [
            Weight("attn_qkv", (3 * width, width), "attention.query_key_value", by_kind, bias=True),
            Weight("attn_output", (width, width), "attention.dense", bias=True),
        ]
        return Block(
            mixer_norm=self.norm("attn_norm", "input_layernorm", order=Order.FIRST),
            mixer=SelfAttention(heads=self.heads(index), matrices=matrices, rope=self.rope(index)),
            ffn_norm=self.norm("ffn_norm", "post_attention_layernorm", order=Order.FIRST),
            feed_forward=self.mlp("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
            parallel=self.parallel_residual,
        )

    def head(self) -> LanguageHead:
        return self.language_head(
            self.norm("output_norm", "gpt_neox.final_layer_norm"), "embed_out"
        )

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        return super().from_hf(keys, tensors) | gelu_from_hf(keys, "hidden_act")

    def to_hf(self) -> Values:
        activation = "gelu" if self.exact_gelu else "gelu_fast"
        return super().to_hf() | {"hidden_act": activation, "rotary_pct": self.rope_to_hf()[SHARE]}
