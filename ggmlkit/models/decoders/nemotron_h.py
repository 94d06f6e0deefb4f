"""Nemotron-H and Nemotron 3. Each layer is Mamba 2, attention without rope, or a feed-forward."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...formats.reading.documents import Document
from ...nn import (
    Embedding,
    FeedForward,
    FolderRules,
    Keys,
    LanguageHead,
    Module,
    Part,
    SelfAttention,
    Values,
    setting,
)
from ...nn.blocks import HalfBlock
from ...nn.drafting import pass_over_drafts, without_draft_blocks
from ...nn.hybrid import KV_HEADS, one_size
from ...nn.mamba import Mamba, MambaHybrid

HIDDEN = "feed_forward_length"
RMS_EPS = "attention.layer_norm_rms_epsilon"
# Each kind of layer that a config may list, as its pattern has it.
_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def pattern_of(config: Document) -> str:
    kinds = config.items("layers_block_type", str) or config.items("layer_types", str)
    stated = config.get("hybrid_override_pattern", "")
    return "".join(_LETTERS.get(kind, "?") for kind in kinds) or stated


class NemotronH(MambaHybrid):
    name = "nemotron_h"
    hf = FolderRules(
        model_types=("nemotron_h",),
        class_name="NemotronHForCausalLM",
        takes=lambda config: "E" not in pattern_of(config),
        prefix="backbone.",
        layers="backbone.layers.",
        renames={
            "model.layers.": "backbone.layers.",
            "model.embeddings.": "backbone.embeddings.",
            "model.norm_f.": "backbone.norm_f.",
        },
        defaults={
            "max_position_embeddings": 4096,
            "num_hidden_layers": 1,  # the pattern overrules it
            "num_key_value_heads": 8,
            "head_dim": 128,
            "layer_norm_epsilon": 1e-5,
            "conv_kernel": 4,
            "ssm_state_size": 128,
            "n_groups": 8,
            "mamba_num_heads": 128,
            "mamba_head_dim": 64,
        },
        aliases={
            "attention_head_dim": "head_dim",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_conv_bias": "use_conv_bias",
            "mamba_dt_limit": "time_step_limit",
        },
        fixed={"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu", "swish")},
        harmless=(
            "rope_theta",
            "partial_rotary_factor",
            "norm_eps",
            "rms_norm_eps",
            "expand",
            "chunk_size",
            "time_step_*",
            "*residual*",
            "use_mamba_kernels",
            "num_logits_to_keep",
            "mtp_*",
            "num_nextn_predict_layers",
            "moe_*",
            "n_*_experts",
            "num_experts_per_tok",
            "n_group",
            "topk_group",
            "norm_topk_prob",
            "routed_scaling_factor",
        ),
    )
    gguf = MambaHybrid.gguf.extend(harmless=("rope.*",))
    parts = (Part("draft", ("mtp",)),)
    has_rope = False
    feed_forward_letter = "-"
    rope_base: float = setting(gguf=False, noted=False)
    norm_eps: float = setting(gguf="attention.layer_norm_epsilon", hf="layer_norm_epsilon")
    convolution_length: int = setting(hf="conv_kernel")
    state_size: int = setting(hf="ssm_state_size")
    state_groups: int = setting(hf="n_groups")
    state_heads: int = setting(hf="mamba_num_heads")
    state_head_size: int = setting(hf="mamba_head_dim")
    convolution_bias: bool = setting(hf="use_conv_bias")
    projection_bias: bool = setting(hf="use_bias")
    feed_forward_bias: bool = setting(hf="mlp_bias", default=False)
    feed_forward_layers: tuple[bool, ...] = setting(
        default=lambda config: (False,) * config.layer_count
    )

    def check(self) -> None:
        super().check()
        self.require_one_for_each_layer("kinds", self.feed_forward_layers)

    def has_attention(self, index: int) -> bool:
        return not (self.recurrent_layers[index] or self.feed_forward_layers[index])

    # The modules.

    def embedding(self) -> Embedding:
        return Embedding(replace(super().embedding().table, hf="backbone.embeddings"))

    def layer(self, index: int) -> HalfBlock:
        norm = self.norm("attn_norm", "norm")
        if self.recurrent_layers[index]:
            return HalfBlock(norm, Mamba(self, "mixer"))
        if self.feed_forward_layers[index]:
            return HalfBlock(norm, self.feed_forward(index))
        return HalfBlock(norm, self.attention(index))

    def attention(self, index: int) -> SelfAttention:
        rows = zip(self.attention_matrices(index), "qkvo")
        matrices = [replace(row, hf=f"mixer.{letter}_proj") for row, letter in rows]
        return replace(super().attention(index), matrices=matrices)

    def feed_forward(self, index: int) -> Module:
        sizes = self.embedding_length, self.feed_forward_length
        return FeedForward.relu_squared(*sizes, hf="mixer", bias=self.feed_forward_bias)

    def head(self) -> LanguageHead:
        return replace(super().head(), norm=self.norm("output_norm", "backbone.norm_f"))

    # What is not stored key for key.

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        pattern = pattern_of(keys) or "*"
        if not set(pattern) <= {"M", "*", self.feed_forward_letter}:
            keys.unsupported.append(f"its layers are {pattern:.40}, which ggmlkit does not compute")
        return super().from_hf(keys, tensors) | {
            "layer_count": len(pattern),
            "recurrent_layers": tuple(letter == "M" for letter in pattern),
            "feed_forward_layers": tuple(letter in "-E" for letter in pattern),
        }

    def to_hf(self) -> Values:
        letters = {(True, False): "M", (False, True): self.feed_forward_letter}
        kinds = zip(self.recurrent_layers, self.feed_forward_layers)
        pattern = "".join(letters.get(kind, "*") for kind in kinds)
        return super().to_hf() | {"hybrid_override_pattern": pattern}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        values = super().plain_gguf_keys(keys) | without_draft_blocks(keys) | one_size(keys, HIDDEN)
        return values | {
            "attention.layer_norm_epsilon": keys.maybe(RMS_EPS, float)
            or keys.maybe("attention.layer_norm_epsilon", float),
            RMS_EPS: None,
        }

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        pass_over_drafts(keys, tensors, self.layer_count)
        feeding = tuple(not lacks for lacks in self.layers_without(keys, HIDDEN))
        unattending = self.layers_without(keys, KV_HEADS)
        return super().from_gguf(keys, tensors) | {
            "recurrent_layers": tuple(a and not b for a, b in zip(unattending, feeding)),
            "feed_forward_layers": feeding,
            "feed_forward_bias": any(name.endswith("ffn_up.bias") for name in tensors),
        }

    def to_gguf(self) -> Values:
        return super().to_gguf() | {
            HIDDEN: tuple(self.feed_forward_length * each for each in self.feed_forward_layers),
            RMS_EPS: self.norm_eps,  # which older versions of llama.cpp read
            "rope.scaling.finetuned": False,
        }
