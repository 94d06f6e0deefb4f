"""LFM2: gated short convolutions in place of most attention."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import (
    Block,
    GatedFeedForward,
    Keys,
    LanguageHead,
    Module,
    Part,
    SelfAttention,
    Values,
    head_norms,
    setting,
)
from ...nn.decoder import FULL
from ...nn.hybrid import Hybrid
from ...nn.short_convolution import ShortConvolution

MATRICES = ("w1", "w3", "w2")


class Liquid(Hybrid):
    hf = Hybrid.hf.extend(
        defaults={
            "max_position_embeddings": 128000,
            "norm_eps": 1e-5,
            "num_key_value_heads": 8,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        },
        aliases={"tie_embedding": "tie_word_embeddings", "theta": "rope_theta"},
        fixed={"block_use_swiglu": (True,), "use_pos_enc": (True,)},
        harmless=("block_*", "conv_dim*", "conv_use_xavier_init", "num_heads"),
    )
    gguf = Hybrid.gguf.extend(required=("shortconv.l_cache",))
    rope_halves = True
    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one
    norm_eps: float = setting(hf="norm_eps")
    convolution_length: int = setting(gguf="shortconv.l_cache", hf="conv_L_cache", default=3)
    convolution_bias: bool = setting(hf="conv_bias", default=False)

    def block(self, index: int) -> Block:
        taps = self.convolution_length
        convolution = ShortConvolution(self.embedding_length, taps, self.convolution_bias)
        return Block(
            mixer_norm=self.norm("attn_norm", "operator_norm"),
            mixer=self.attention(index) if self.has_attention(index) else convolution,
            ffn_norm=self.norm("ffn_norm", "ffn_norm"),
            feed_forward=self.feed_forward(index),
        )

    def attention(self, index: int) -> SelfAttention:
        *inputs, output = self.attention_matrices(index)
        matrices = [*inputs, replace(output, hf="self_attn.out_proj")]
        norms = head_norms(self.head_size, self.norm_eps, hf=("q_layernorm", "k_layernorm"))
        return replace(super().attention(index), matrices=matrices, norms=norms)

    def feed_forward(self, index: int) -> Module:
        sizes = self.embedding_length, self.feed_forward_length
        return GatedFeedForward.of(*sizes, hf="feed_forward", hf_matrices=MATRICES)

    def head(self) -> LanguageHead:
        return replace(super().head(), norm=self.norm("token_embd_norm", "model.embedding_norm"))

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        layers = range(self.layer_count)
        attending = keys.get("full_attn_idxs", list(layers))
        usual = tuple(index not in attending for index in layers)
        recurrent = self.layers_among(keys, "layer_types", ["conv"]) or usual
        return super().from_hf(keys, tensors) | {"recurrent_layers": recurrent}

    def to_hf(self) -> Values:
        kinds = ["conv" if recurrent else FULL for recurrent in self.recurrent_layers]
        return super().to_hf() | {"layer_types": kinds}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        if "output_norm.weight" in tensors:  # as some versions of the converter call it
            tensors.setdefault("token_embd_norm.weight", tensors.pop("output_norm.weight"))
        return super().from_gguf(keys, tensors)


class Lfm2(Liquid):
    name = "lfm2"
    hf = Liquid.hf.extend(
        model_types=("lfm2", "lfm2_vl"),
        class_name="Lfm2ForCausalLM",
        defaults={"intermediate_size": 12288},
    )
    parts = (Part("vision", ("vision_tower", "multi_modal_projector")),)

    def _real_hidden_length(self, keys: Keys) -> int:
        """The config may give the size from which Meta's rule for LLaMA makes it."""
        hidden = keys.size("block_ff_dim", self.feed_forward_length)
        if not keys.get("block_auto_adjust_ff_dim", True):
            return hidden
        hidden = 2 * hidden // 3
        if keys.values.get("block_ffn_dim_multiplier", 1.0) is None:
            return hidden
        hidden = int(keys.get("block_ffn_dim_multiplier", 1.0) * hidden)
        return hidden + -hidden % keys.size("block_multiple_of", 256)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        return values | {"feed_forward_length": self._real_hidden_length(keys)}

    def to_hf(self) -> Values:
        as_it_is = {"block_ff_dim": self.feed_forward_length, "block_auto_adjust_ff_dim": False}
        return super().to_hf() | as_it_is
