"""GPT-J: attention and the feed-forward read one norm side by side. Rope turns a part of a head."""

from dataclasses import replace

from ...formats.legacy import Header
from ...graph.ops import Angles
from ...nn import (
    Block,
    GgmlFile,
    GgufRules,
    LanguageHead,
    Rope,
    SelfAttention,
    Weight,
    Weights,
    setting,
)
from ...nn.rope import frequencies, require_pairs
from .gpt2 import GGML_FIELDS, OpenAiKeys

ROPE_BASE = 10000.0
_HEADER = Header("gptj", (*GGML_FIELDS, "rotary_size"), r"transformer\.|lm_head", counted=True)


class GptJ(OpenAiKeys):
    name = "gptj"
    hf = OpenAiKeys.hf.extend(
        model_types=("gptj",),
        class_name="GPTJForCausalLM",
        defaults={"rotary_dim": 64},
        renames={
            f"model.{name}": f"transformer.{name}" for name in ("h.", "wte", "ln_f")
        },  # mlx-lm's
    )
    gguf = GgufRules(is_possible=False)
    ggml = GgmlFile((_HEADER,), output="always")

    rotary_size: int = setting(hf="rotary_dim")

    def check(self) -> None:
        super().check()
        require_pairs(self.rotary_size, self.head_size)

    def angles(self, w: Weights) -> Angles:
        return Angles(frequencies(ROPE_BASE, self.rotary_size))

    def block(self, index: int) -> Block:
        square = (self.embedding_length, self.embedding_length)
        matrices = [Weight(f"attn_{role}", square, f"attn.{role}_proj") for role in "kvq"]
        matrices.append(Weight("attn_output", square, "attn.out_proj"))
        norm = self.norm("attn_norm", "ln_1")
        return Block(
            mixer_norm=norm,
            mixer=SelfAttention(heads=self.heads(index), matrices=matrices, rope=Rope(self.angles)),
            ffn_norm=norm,
            feed_forward=self.mlp("mlp.fc_in", "mlp.fc_out"),
            parallel=True,
        )

    def head(self) -> LanguageHead:
        return replace(
            super().head(), bias=Weight("output", (self.vocab_size,), "lm_head", suffix=".bias")
        )
