"""GPT-2, and Cerebras-GPT: positions are a learned table."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...checkpoint.views import TRANSPOSED
from ...formats.legacy import Header
from ...nn import (
    Block,
    Embedding,
    FolderRules,
    GgmlFile,
    Gpt,
    Keys,
    LanguageHead,
    SelfAttention,
    Values,
    Weight,
    setting,
)
from ...nn.gpt import gelu_from_hf

_OF_MLX = re.compile(r"model\.h\.\d+\.(attn|mlp)\.c_\w+\.weight")
GGML_FIELDS = ("vocab_size", "context_length", "embedding_length", "head_count", "layer_count")


def _tensorflow_name(hf: str) -> str:
    """`model/h0/ln_1/g` for `transformer.h.0.ln_1.weight`."""
    module, _, kind = hf.removeprefix("transformer.").rpartition(".")
    path = "model/" + re.sub(r"^h\.", "h", module).replace(".", "/")
    if module in ("wte", "wpe", "lm_head"):
        return path
    if kind == "bias":
        return f"{path}/b"
    return f"{path}/g" if "ln_" in module else f"{path}/w"


class OpenAiKeys(Gpt):
    """The names in config.json, which GPT-J shares."""

    hf = FolderRules(
        prefix="transformer.",
        layers="transformer.h.",
        buffers=("*.attn.bias", "*.attn.masked_bias"),
        harmless=(
            "n_ctx",
            "summary_*",
            "reorder_and_upcast_attn",
            "rotary",
            "predict_special_tokens",
        ),
        fixed={"scale_attn_weights": (True,)},
    )

    context_length: int = setting(hf="n_positions")
    embedding_length: int = setting(hf="n_embd")
    feed_forward_length: int = setting(hf="n_inner")
    layer_count: int = setting(hf="n_layer")
    head_count: int = setting(hf="n_head")

    def embedding(self) -> Embedding:
        return self.token_embedding("transformer.wte")

    def head(self) -> LanguageHead:
        return self.language_head(self.norm("output_norm", "transformer.ln_f"))

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        return gelu_from_hf(keys, "activation_function")

    def to_hf(self) -> Values:
        activation = "gelu" if self.exact_gelu else "gelu_new"
        return {"activation_function": activation, "n_ctx": self.context_length}


class Gpt2(OpenAiKeys):
    name = "gpt2"
    hf = OpenAiKeys.hf.extend(
        model_types=("gpt2",),
        class_name="GPT2LMHeadModel",
        renames={
            f"model.{name}": f"transformer.{name}" for name in ("h.", "wte", "wpe", "ln_f")
        },  # mlx-lm's
        defaults={"n_embd": 768, "n_layer": 12, "n_head": 12, "tie_word_embeddings": True},
    )
    ggml = GgmlFile(
        (Header("gpt2", GGML_FIELDS, "model/", counted=True),), _tensorflow_name, as_hf=False
    )

    context_length: int = setting(measured=("position_embd.weight", 0))

    @classmethod
    def plain_folder_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under its own names, mlx-lm has each matrix as [out, in]."""
        for name in filter(_OF_MLX.fullmatch, tensors):
            if len(tensors[name].shape) == 2:
                tensors[name] = TRANSPOSED.undo(tensors[name])
        return tensors

    def embedding(self) -> Embedding:
        shape = (self.context_length, self.embedding_length)
        return replace(
            super().embedding(), positions=Weight("position_embd", shape, "transformer.wpe")
        )

    def block(self, index: int) -> Block:
        width = self.embedding_length
        matrices = [
            Weight("attn_qkv", (3 * width, width), "attn.c_attn", TRANSPOSED, bias=True),
            Weight("attn_output", (width, width), "attn.c_proj", TRANSPOSED, bias=True),
        ]
        return Block(
            mixer_norm=self.norm("attn_norm", "ln_1"),
            mixer=SelfAttention(heads=self.heads(index), matrices=matrices),
            ffn_norm=self.norm("ffn_norm", "ln_2"),
            feed_forward=self.mlp("mlp.c_fc", "mlp.c_proj", TRANSPOSED),
        )
