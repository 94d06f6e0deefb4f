"""Muse Glimmer: Gemma's four norms a layer, gated attention, and rope only within windows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.names import layer_prefix
from ...checkpoint.views import PLUS_ONE
from ...nn import (
    Block,
    Decoder,
    Embedding,
    FolderRules,
    Gap,
    Keys,
    LanguageHead,
    Part,
    RmsNorm,
    SelfAttention,
    Values,
    Weight,
    setting,
)
from ...nn.norms import UnlearnedRmsNorm
from ...nn.rope_keys import as_float32

BASES = "layer_rope_theta"


class MuseGlimmer(Decoder):
    name = "muse-glimmer"
    hf = FolderRules(
        model_types=("muse_glimmer_text", "muse_glimmer"),
        class_name="MuseGlimmerForConditionalGeneration",
        whole_type="muse_glimmer",
        defaults={
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "sliding_window": 2048,
            "final_logit_softcapping": 20.0,
            "output_multiplier": 26**-0.5,
        },
        fixed={"hidden_activation": ("silu",)},
    )
    gguf = Decoder.gguf.extend(
        output="always", required=("attention.sliding_window", "logit_scale")
    )
    parts = (Part("vision", ("vision_tower", "vision_adapter", "vision_projection")),)
    norm_view = PLUS_ONE
    window_period = 4
    logit_scale: float = setting(gguf=True, hf="output_multiplier")
    logit_cap: float | None = setting(
        gguf="final_logit_softcapping", hf="final_logit_softcapping", default=None
    )
    query_gain: float = setting(hf="qk_scale_factor", default=3.87)
    post_norm_eps: float = setting(hf="post_norm_eps", default=1e-8)
    rope_layers: tuple[bool, ...] | None = setting(default=None)  # if not those with a window

    def check(self) -> None:
        super().check()
        self.require_one_for_each_layer("rope", self.rope_layers)
        if self.rope_layers == self.windowed():
            self.rope_layers = None

    def embedding(self) -> Embedding:
        norm = UnlearnedRmsNorm(self.embedding_length, self.norm_eps)
        return replace(super().embedding(), norm=norm)

    def _post_norm(self, name: str, hf: str) -> RmsNorm:
        return replace(self.norm(name, hf), eps=self.post_norm_eps)

    def block(self, index: int) -> Block:
        return replace(
            super().block(index),
            mixer_post_norm=self._post_norm("post_attention_norm", "post_attention_layernorm"),
            ffn_norm=self.norm("ffn_norm", "pre_feedforward_layernorm"),
            ffn_post_norm=self._post_norm("post_ffw_norm", "post_feedforward_layernorm"),
        )

    def attention(self, index: int) -> SelfAttention:
        plain = super().attention(index)
        norm = UnlearnedRmsNorm(self.head_size, self.norm_eps)
        return replace(
            plain,
            gate=Weight("attn_gate", plain.matrices[0].shape, "self_attn.gate_proj"),
            norms=(replace(norm, gain=self.query_gain), norm),
            rope=plain.rope if (self.rope_layers or self.windowed())[index] else None,
        )

    def head(self) -> LanguageHead:
        norm = RmsNorm(Weight("output_norm", (self.embedding_length,), "model.norm"), self.norm_eps)
        return replace(super().head(), norm=norm, input_scale=self.logit_scale, cap=self.logit_cap)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        usual = tuple(left % 4 > 0 for left in reversed(range(self.layer_count)))
        values = super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, usual)
        bases = keys.items(BASES, float)
        if not set(bases) <= {0, values["rope_base"]}:
            keys.refuse(BASES)
        return values | {"rope_layers": tuple(map(bool, bases)) or usual}

    def to_hf(self) -> Values:
        bases = [self.rope_base * turns for turns in self.rope_layers or self.windowed()]
        return super().to_hf() | self.layer_types_to_hf() | {BASES: bases}

    def gguf_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """GGUF has the gains of the queries and keys as weights."""
        gains = {"attn_q_norm.weight": self.query_gain, "attn_k_norm.weight": 1.0}
        return {
            layer_prefix(index) + name: Tensor.of(np.full(self.head_size, gain))
            for index in range(self.layer_count)
            for name, gain in gains.items()
        }

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("rope.freq_base_swa", self.rope_base)
        first = tensors.get("blk.0.attn_q_norm.weight")
        gain = as_float32(first.numpy().ravel()[0]) if first and first.size else self.query_gain
        for name, wanted in self.changed(query_gain=gain).gguf_tensors({}).items():
            if name in tensors and np.array_equal(tensors[name].numpy(), wanted.numpy()):
                del tensors[name]
        return super().from_gguf(keys, tensors) | {"query_gain": gain}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "hf":
            cause = "transformers has no class for its text alone, and will make up a vision tower"
            yield Gap(cause, is_minor=True)
