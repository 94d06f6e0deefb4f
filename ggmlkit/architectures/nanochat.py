"""nanochat: a decoder with no learned norms, normalised queries and keys, and a squared ReLU.

Its generations differ in constants and in which terms they have. The config holds both, and without the later
terms it is the first generation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..graph.ops import Angles, Embed, GatedAdd, Mix, Node, ReluSquared, RmsNorm, Rope, SoftCap
from ..registry import Checkpoint, Tensor
from ..registry.names import EMBEDDING, OUTPUT
from .base import Keys, Layer, Names, SettingError, Transformer, Values, Weight, Weights, setting
from .base.rope import frequencies
from .base.rope_keys import rope_section
from .base.settings import REQUIRED

FORMAT_VERSION = 1  # of its GGUF keys, which are ggmlkit's own: every field below and above, and no other


def _stored(**stated: Any) -> Any:
    return setting(gguf=True, **stated)


class Nanochat(Transformer):
    names = Names("nanochat", hf=("nanochat",), hf_class="NanoChatForCausalLM", llama_cpp=False)
    # transformers has the first generation.
    hf_constants = {
        "rope_base": 10000.0, "rope_bf16": False, "qk_multiplier": 1.0, "window_pattern": "L", "short_window": 0,
        "long_window": 0, "residual_scalars": False, "value_gate_channels": 0, "value_gate_range": 2.0,
        "smear_channels": 0, "logit_cap": 15.0,
    }  # fmt: skip
    hf_defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "final_logit_softcapping": 15.0}
    hf_fixed = {"hidden_act": ("relu2",)}
    tokenizer_folder = True  # its models lie in base_checkpoints/d20/, and its tokenizer in tokenizer/

    vocab_size: int = setting(measured=None)
    context_length: int = setting(default=REQUIRED)
    norm_eps: float = setting(default=REQUIRED)
    rope_base: float = setting(gguf="rope.freq_base")
    padded_vocab_size: int = _stored(hf="vocab_size")  # rows of the embeddings, of which `vocab_size` are tokens
    training_length: int = _stored(hf="max_position_embeddings")
    rope_bf16: bool = _stored()  # the rotary tables are rounded to bf16
    qk_multiplier: float = _stored()
    logit_cap: float = _stored()
    window_pattern: str = _stored()  # S or L for each layer, repeating; the last layer is always L
    short_window: int = _stored(may_be_zero=True)  # earlier positions that a position sees, or 0 for all
    long_window: int = _stored(may_be_zero=True)
    residual_scalars: bool = _stored()
    value_gate_channels: int = _stored(may_be_zero=True)  # 0 without value embeddings
    value_gate_range: float = _stored()
    smear_channels: int = _stored(may_be_zero=True)  # 0 without smear and backout

    def check(self) -> None:
        super().check()
        if self.head_size % 2:
            raise SettingError(f"rope cannot turn a head of {self.head_size} values in pairs")
        if not self.window_pattern or set(self.window_pattern.upper()) - set("SL"):
            raise SettingError(f"window_pattern cannot be {self.window_pattern!r}, only letters S and L")
        channels = max(self.value_gate_channels, self.smear_channels)
        if self.vocab_size > self.padded_vocab_size or channels > self.embedding_length:
            raise SettingError("the config's vocabulary or gates are larger than the tensors")

    def input_weights(self) -> list[Weight]:
        return [Weight("token_embd", (self.padded_vocab_size, self.embedding_length), "model.embed_tokens")]

    def layer_weights(self, index: int) -> list[Weight]:
        width, hidden = self.embedding_length, self.feed_forward_length
        value_embedding = [
            Weight("value_embd", (self.padded_vocab_size, self.key_width)),
            Weight("value_gate", (self.kv_head_count, self.value_gate_channels)),
        ]
        return [
            Weight("attn_q", (self.query_width, width), "self_attn.q_proj"),
            Weight("attn_k", (self.key_width, width), "self_attn.k_proj"),
            Weight("attn_v", (self.key_width, width), "self_attn.v_proj"),
            Weight("attn_output", (width, self.query_width), "self_attn.o_proj"),
            Weight("ffn_up", (hidden, width), "mlp.fc1"),
            Weight("ffn_down", (width, hidden), "mlp.fc2"),
            *(value_embedding if self.value_gate_channels and (self.layer_count - 1 - index) % 2 == 0 else []),
        ]

    def output_weights(self) -> list[Weight]:
        scalars = [Weight(name, (self.layer_count,), suffix="") for name in ("resid_lambdas", "x0_lambdas")]
        smear = [Weight(name, (1,), suffix="") for name in ("smear_lambda", "backout_lambda")]
        return [
            *(scalars if self.residual_scalars else []),
            *([Weight("smear_gate", (1, self.smear_channels)), *smear] if self.smear_channels else []),
            Weight("output", (self.padded_vocab_size, self.embedding_length), "lm_head"),
        ]

    def forward(self, w: Weights) -> Node:
        def scalar(name: str, index: int = 0) -> float:
            return float(w.values(name)[index])

        x = self.norm(self.embed(w), w, "")
        if self.smear_channels:  # a little of the token before
            previous = self.norm(Embed(w["token_embd"], previous=True), w, "")
            x = GatedAdd(x, previous, x, w.values("smear_gate"), scalar("smear_lambda"))
        first = middle = x
        angles = Angles(-frequencies(self.rope_base, self.head_size), bf16=self.rope_bf16)  # it turns the other way
        for index in range(self.layer_count):
            if self.residual_scalars:
                x = Mix(x, first, scalar("resid_lambdas", index), scalar("x0_lambdas", index))
            x = self.block(x, w.layer(index, angles))
            w.hidden_states.append(x)
            if index == self.layer_count // 2:
                middle = x
        if self.smear_channels:  # backout, which came with the smear
            x = Mix(x, middle, 1.0, -scalar("backout_lambda"))
        return SoftCap(self.norm(x, w, "") @ w["output"], self.logit_cap, self.vocab_size)

    def norm(self, x: Node, w: Weights, name: str) -> Node:
        return RmsNorm(x, np.ones(x.width, np.float32), self.norm_eps)

    def project(self, x: Node, w: Layer) -> Sequence[Node]:
        q, k, v = super().project(x, w)
        if "value_embd" in w:
            v = GatedAdd(v, Embed(w["value_embd"]), x, w.values("value_gate"), self.value_gate_range)
        return q, k, v

    def rotate(self, q: Node, k: Node, w: Layer) -> Sequence[Node]:
        assert w.angles
        gain = np.full(self.head_size, self.qk_multiplier, np.float32)
        return [RmsNorm(Rope(x, w.angles, self.head_size, halves=True), gain, self.norm_eps) for x in (q, k)]

    def window(self, index: int) -> int | None:
        letter = self.window_pattern[index % len(self.window_pattern)].upper()
        earlier = self.short_window if letter == "S" and index < self.layer_count - 1 else self.long_window
        return earlier + 1 if earlier else None

    def feed_forward(self, x: Node, w: Layer) -> Node:
        return ReluSquared(x @ w["ffn_up"]) @ w["ffn_down"]

    def from_hf(self, keys: Keys) -> Values:
        rope = rope_section(keys, "rope_parameters", keys.get("rope_parameters", {}), keys.get("rope_scaling", {}))
        rope.expect("rope_type", "default")
        if "final_logit_softcapping" not in keys:
            keys.refuse("final_logit_softcapping")
        base = rope.get("rope_theta", keys.get("rope_theta", self.rope_base))
        return {"rope_base": base, "logit_cap": keys.get("final_logit_softcapping", self.logit_cap)}

    def untied(self, tensors: dict[str, Tensor], keys: Keys) -> dict[str, Tensor]:
        """Its own formats always have both."""
        return {OUTPUT: replace(tensors[EMBEDDING]), **super().untied(tensors, keys)}

    @classmethod
    def admit_gguf(cls, keys: Keys) -> None:
        if "format_version" not in keys:
            keys.unsupported.append("another program wrote it, and its constants may mean other things")
        elif keys.need("format_version", int) > FORMAT_VERSION:
            raise UnsupportedError(f"{keys.origin} was written by a newer ggmlkit. Upgrade to read it.")

    def to_gguf(self) -> Values:
        return {"format_version": FORMAT_VERSION}

    def caveats(self, to: str) -> Iterator[str]:
        if to == "gguf":
            yield "llama.cpp does not run the nanochat architecture. This file runs with ggmlkit eval."

    @classmethod
    def loads_canonical(cls, listed: Checkpoint, translated: Checkpoint | None = None) -> bool:
        return listed.format != "hf"
