"""GPT-J: attention and the feed-forward read one norm side by side, and rope turns a part of each head."""

from collections.abc import Sequence

from ..formats.legacy import Header
from ..graph.ops import Angles, Bias, Node
from .base import GgmlFile, Layer, Names, SettingError, Weight, Weights, setting
from .base.rope import frequencies
from .gpt2 import GGML_FIELDS, OpenAiKeys

ROPE_BASE = 10000.0


class GptJ(OpenAiKeys):
    names = Names("gptj", hf=("gptj",), hf_class="GPTJForCausalLM", gguf=False)
    ggml = GgmlFile((Header("gptj", (*GGML_FIELDS, "rotary_size"), r"transformer\.|lm_head", counted=True),))
    stored_output = {"ggml": "always"}
    hf_defaults = {"rotary_dim": 64}

    rotary_size: int = setting(hf="rotary_dim")

    def check(self) -> None:
        super().check()
        if self.rotary_size % 2 or self.rotary_size > self.head_size:
            raise SettingError(f"rope cannot turn {self.rotary_size} values of a head of {self.head_size} in pairs")

    def input_weights(self) -> list[Weight]:
        return [Weight("token_embd", (self.vocab_size, self.embedding_length), "transformer.wte")]

    def layer_weights(self, index: int) -> list[Weight]:
        width, hidden = self.embedding_length, self.feed_forward_length
        return [
            Weight("attn_norm", (width,), "ln_1", bias=True),
            *(Weight(f"attn_{x}", (width, width), f"attn.{x}_proj") for x in "kvq"),
            Weight("attn_output", (width, width), "attn.out_proj"),
            Weight("ffn_up", (hidden, width), "mlp.fc_in", bias=True),
            Weight("ffn_down", (width, hidden), "mlp.fc_out", bias=True),
        ]

    def output_weights(self) -> list[Weight]:
        return [
            Weight("output_norm", (self.embedding_length,), "transformer.ln_f", bias=True),
            Weight("output", (self.vocab_size, self.embedding_length), "lm_head", optional=True),
            Weight("output", (self.vocab_size,), "lm_head", suffix=".bias"),
        ]

    def layer_angles(self, w: Weights) -> Sequence[Angles]:
        return [Angles(frequencies(ROPE_BASE, self.rotary_size))] * self.layer_count

    def block(self, x: Node, w: Layer) -> Node:
        normed = self.norm(x, w, "attn_norm")
        return x + self.attention(normed, w) + self.feed_forward(normed, w)

    def logits(self, x: Node, w: Weights) -> Node:
        return Bias(x @ w["output" if "output" in w else "token_embd"], w.values("output.bias"))
