"""Gemma 4. Its layers without a window have larger heads, and turn only a part of each.

The small models give each layer an embedding of its own, and their last layers reuse earlier keys
and values. The large ones take keys for values, and may have experts beside the dense feed-forward.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.names import ROPE_DIVISORS
from ...graph.ops import Angles, Node
from ...nn import (
    IDENTITY,
    Block,
    Embedding,
    Gap,
    Keys,
    Mixture,
    Module,
    Part,
    Rope,
    SelfAttention,
    SettingError,
    TokenizerRules,
    Values,
    Weights,
    head_norms,
    rope_keys,
    setting,
)
from ...nn.attention import Heads
from ...nn.decoder import FULL, PATTERN, SLIDING, by_kind
from ...nn.rope import frequencies, require_pairs
from ...nn.rope_keys import SHARE
from ...quant import Array
from .gemma import Gemma
from .gemma4_layers import (
    AddLayerEmbedding,
    DenseBesideExperts,
    Gemma4Attention,
    Gemma4Block,
    LayerEmbeddings,
)

KV_HEADS = "attention.head_count_kv"
HIDDEN = "feed_forward_length"
# Keys that no file has. They hold the second value of a list.
FULL_KV_HEADS = "attention.head_count_kv_full"
SHARING_HIDDEN = "feed_forward_length_sharing"
STILL = 1e30  # GGUF's divisor for a pair that does not turn
_USUAL_ROPE: dict[str, Values] = {
    FULL: {"rope_type": "proportional", SHARE: 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}


def _one_or_each(values: list[int]) -> int | tuple[int, ...]:
    return tuple(values) if len(set(values)) > 1 else values[0]


def _rope_of(kind: str, keys: Keys) -> Keys:
    parameters, _ = keys.locate(f"rope_parameters.{kind}")
    return rope_keys.merged_section(parameters, kind, parameters.get(kind, _USUAL_ROPE[kind]))


class Gemma4(Gemma, Mixture):
    name = "gemma4"
    hf = Gemma.hf.extend(
        model_types=("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
        class_name="Gemma4ForCausalLM",
        defaults={
            "num_hidden_layers": 30,
            "max_position_embeddings": 131072,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
        },
        aliases={"expert_intermediate_size": "moe_intermediate_size"},
        harmless=("vocab_size_per_layer_input",),
    )
    gguf = Mixture.gguf.extend(
        required=(
            "attention.sliding_window",
            "attention.*_length_swa",
            "rope.dimension_count_swa",
            "embedding_length_per_layer_input",
        ),
        unadapted=("ffn_down_exps",),  # it adds the adapter after each expert's scale
    )
    tokenizer = TokenizerRules(merged_pieces=True)
    parts = (
        Part("vision", ("vision_tower", "embed_vision", "vision_embedder")),
        Part("audio", ("audio_tower", "embed_audio")),
    )
    window_period = 6
    rope_scalings = ()
    norm_view = None

    sliding_window: int | None = setting(default=512, noted=True)
    # This and kv_head_count are the sizes in layers with a window.
    head_size: int = setting(gguf="attention.key_length_swa")
    query_scalar: float = setting(hf=None, default=1.0)
    expert_count: int = setting(default=0, may_be_zero=True)
    expert_used_count: int = setting(hf="top_k_experts", default=0, may_be_zero=True)
    fused_experts: bool = setting(default=True)
    sliding_rope_base: float = setting(gguf="rope.freq_base_swa", default=10000.0)
    # These four are of the layers without a window.
    full_head_size: int = setting(gguf="attention.key_length", default=512)
    full_kv_head_count: int = setting(
        gguf=FULL_KV_HEADS, default=lambda config: config.kv_head_count
    )
    rotary_size: int = setting(default=lambda config: config.full_head_size, may_be_zero=True)
    keys_as_values: bool = setting(hf="attention_k_eq_v", default=False)
    shared_kv_layers: int = setting(
        gguf="attention.shared_kv_layers", hf="num_kv_shared_layers", default=0, may_be_zero=True
    )
    sharing_feed_forward_length: int = setting(
        gguf=SHARING_HIDDEN, default=lambda config: config.feed_forward_length
    )
    layer_input_length: int = setting(
        gguf="embedding_length_per_layer_input",
        hf="hidden_size_per_layer_input",
        default=0,
        may_be_zero=True,
    )

    def check(self) -> None:
        super().check()
        if self.head_count % self.full_kv_head_count:
            raise SettingError(
                f"{self.head_count} heads cannot share {self.full_kv_head_count} key/value heads "
                "evenly"
            )
        require_pairs(self.full_head_size, self.full_head_size)
        require_pairs(self.rotary_size, self.full_head_size)
        if set(self.windowed()[: max(0, self.first_sharing)]) != set(self.windowed()):
            raise SettingError(
                f"the last {self.shared_kv_layers} layers have none of their kind to take keys from"
            )
        # One spelling for each meaning.
        if not self.shared_kv_layers:
            self.sharing_feed_forward_length = self.feed_forward_length
        if not self.expert_count:
            self.expert_feed_forward_length = self.feed_forward_length

    @property
    def rotated_size(self) -> int:
        return self.head_size

    @property
    def first_sharing(self) -> int:
        return self.layer_count - self.shared_kv_layers

    def heads(self, index: int) -> Heads:
        if self.window(index):
            return super().heads(index)
        return Heads(self.head_count, self.full_kv_head_count, self.full_head_size)

    def hidden_length(self, index: int) -> int:
        is_sharing = index >= self.first_sharing
        return self.sharing_feed_forward_length if is_sharing else self.feed_forward_length

    # The modules.

    def layer_embeddings(self) -> LayerEmbeddings:
        return LayerEmbeddings(
            **vars(super().embedding()),
            layers=self.layer_count,
            size=self.layer_input_length,
            eps=self.norm_eps,
        )

    def embedding(self) -> Embedding:
        return self.layer_embeddings() if self.layer_input_length else super().embedding()

    def _embeddings_for_layers(self, w: Weights) -> list[Node]:
        return self.layer_embeddings().for_layers(w)

    def _add_layer_embedding(self) -> Module:
        if not self.layer_input_length:
            return IDENTITY
        sizes = self.embedding_length, self.layer_input_length
        norm = self.norm("post_norm", "post_per_layer_input_norm")
        return AddLayerEmbedding(self._embeddings_for_layers, *sizes, norm, self.exact_gelu)

    def block(self, index: int) -> Block:
        block = Gemma4Block(
            **vars(super().block(index)), layer_embedding=self._add_layer_embedding()
        )
        if not self.expert_count:
            return block
        experts = replace(
            self.experts(),
            activation=self.feed_forward(index).activation,
            hf_router="router.proj",
            hf_experts="experts",
            hf_stacks=True,
            mlx_experts="experts.switch_glu",
        )
        both = DenseBesideExperts(block.ffn_norm, block.feed_forward, experts, self.norm_eps)
        return replace(block, ffn_norm=IDENTITY, feed_forward=both)

    def _source_of_keys(self, index: int) -> int | None:
        """The last layer of the same kind that has keys and values of its own."""
        if index < self.first_sharing:
            return None
        earlier = reversed(range(self.first_sharing))
        return next(other for other in earlier if self.window(other) == self.window(index))

    def attention(self, index: int) -> SelfAttention:
        plain = super().attention(index)
        plain = replace(plain, norms=head_norms(plain.heads.size, self.norm_eps))
        if self.keys_as_values and not self.window(index):
            plain = replace(plain, matrices=[row for row in plain.matrices if row.name != "attn_v"])
        return Gemma4Attention(**vars(plain), eps=self.norm_eps, source=self._source_of_keys(index))

    def rope(self, index: int) -> Rope:
        return Rope(self.sliding_angles if self.window(index) else self.angles, halves=True)

    def _turning(self) -> Array:
        """For each pair of a full head, whether rope turns it."""
        return np.arange(self.full_head_size // 2) < self.rotary_size // 2

    def angles(self, w: Weights) -> Angles:
        return Angles(frequencies(self.rope_base, self.full_head_size) * self._turning())

    def sliding_angles(self, w: Weights) -> Angles:
        return Angles(frequencies(self.sliding_rope_base, self.head_size))

    # config.json

    def hf_rope(self, keys: Keys) -> Keys:
        return _rope_of(FULL, keys)

    def rope_from_hf(self, section: Keys, keys: Keys) -> Values:
        sliding = _rope_of(SLIDING, keys)
        sliding.expect("rope_type", "default")
        section.expect("rope_type", "default", "proportional")
        values = rope_keys.base_from_hf(self, section, keys)
        return values | {"sliding_rope_base": sliding.get("rope_theta", self.sliding_rope_base)}

    def _sizes_by_layer(self, keys: Keys) -> list[tuple[int, int]]:
        """The size and the number of the key heads, from transformers' per_layer_config."""
        sizes = [(self.head_size, self.kv_head_count)] * self.layer_count
        stated = keys.section("per_layer_config")
        for name in stated.values:
            layer = keys.part(f"per_layer_config.{name}", stated.get(name, {}))
            if name.isdecimal() and len(name) < 6 and int(name) < self.layer_count:
                sizes[int(name)] = (
                    layer.get("head_dim", self.head_size),
                    layer.get("num_key_value_heads", self.kv_head_count),
                )
        return sizes

    def _full_sizes_from_hf(self, keys: Keys, sliding: Sequence[bool]) -> tuple[int, int]:
        """From the two keys of the published configs, or from transformers' list."""
        size = keys.get("global_head_dim", 512)
        kv_heads = keys.get("num_global_key_value_heads", self.kv_head_count)
        if "per_layer_config" not in keys:
            return size, kv_heads if self.keys_as_values else self.kv_head_count
        sizes = self._sizes_by_layer(keys)
        usual = self.head_size, self.kv_head_count
        if sizes != [usual if windowed else sizes[-1] for windowed in sliding]:
            keys.refuse("per_layer_config")
        return sizes[-1]

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        sliding = (*values["sliding_layers"][:-1], False)  # transformers overrules the last
        size, kv_heads = self._full_sizes_from_hf(keys, sliding)
        section = self.hf_rope(keys)
        share = 1.0
        if section.get("rope_type", "") == "proportional":
            share = rope_keys.share_from_hf(section, keys)
        if keys.get("model_type", "").startswith("gemma4_unified"):
            values["layer_input_length"] = 0
        keys.expect("use_bidirectional_attention", "vision")  # which leaves text causal
        if not keys.get("enable_moe_block", False):
            values |= {"expert_count": 0, "expert_used_count": 0}
        widening = 2 if keys.get("use_double_wide_mlp", False) else 1
        return values | {
            "sliding_layers": sliding,
            "full_head_size": size,
            "full_kv_head_count": kv_heads,
            "rotary_size": int(share * size // 2) * 2,
            "sharing_feed_forward_length": self.feed_forward_length * widening,
        }

    def to_hf(self) -> Values:
        values = super().to_hf()
        del values["rope_theta"], values["rope_scaling"]
        share = rope_keys.share_of(self.rotary_size, self.full_head_size)
        sizes = {"head_dim": self.full_head_size, "num_key_value_heads": self.full_kv_head_count}
        full_layers = [index for index in range(self.layer_count) if not self.window(index)]
        return values | {
            "rope_parameters": {
                FULL: {"rope_type": "proportional", SHARE: share, "rope_theta": self.rope_base},
                SLIDING: {"rope_type": "default", "rope_theta": self.sliding_rope_base},
            },
            "per_layer_config": {str(index): sizes for index in full_layers},
            "global_head_dim": self.full_head_size,
            "num_global_key_value_heads": self.full_kv_head_count,
            "use_double_wide_mlp": self.sharing_feed_forward_length != self.feed_forward_length,
            "vocab_size_per_layer_input": self.vocab_size,
            "enable_moe_block": self.expert_count > 0,
            "num_experts": self.expert_count or None,
            "top_k_experts": self.expert_used_count or None,
        }

    # GGUF

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        sliding = keys.items(PATTERN, bool)
        first_sharing = len(sliding) - keys.get("attention.shared_kv_layers", 0)
        kv_heads = by_kind(keys, KV_HEADS, sliding)
        hidden = by_kind(keys, HIDDEN, [index >= first_sharing for index in range(len(sliding))])
        return {
            **keys.values,
            KV_HEADS: kv_heads.get(True),
            FULL_KV_HEADS: kv_heads.get(False),
            HIDDEN: hidden.get(False),
            SHARING_HIDDEN: hidden.get(True),
        }

    def _turning_pairs(self, keys: Keys, tensors: dict[str, Tensor]) -> int:
        pairs = self.full_head_size // 2
        if ROPE_DIVISORS not in tensors:
            return pairs
        divisors = tensors.pop(ROPE_DIVISORS).numpy().ravel()
        turning = int(np.sum(divisors == 1))
        if len(divisors) != pairs or np.any(divisors[turning:] < 1e20):
            keys.unsupported.append(
                f"its {ROPE_DIVISORS} scales the rope, which ggmlkit does not compute for it"
            )
        return turning

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        for suffix, size in (("", self.full_head_size), ("_swa", self.head_size)):
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                keys.expect(key + suffix, size)
        values = super().from_gguf(keys, tensors)
        first_full = (*values["sliding_layers"], False).index(False)
        values["rotary_size"] = 2 * self._turning_pairs(keys, tensors)
        values["keys_as_values"] = f"blk.{first_full}.attn_v.weight" not in tensors
        return values

    def to_gguf(self) -> Values:
        layers = range(self.layer_count)
        values = super().to_gguf() | {FULL_KV_HEADS: None, SHARING_HIDDEN: None}
        values[KV_HEADS] = _one_or_each([self.heads(index).keys for index in layers])
        values[HIDDEN] = _one_or_each([self.hidden_length(index) for index in layers])
        for suffix, size in (("", self.full_head_size), ("_swa", self.head_size)):
            values[f"attention.value_length{suffix}"] = size
            values[f"rope.dimension_count{suffix}"] = size
        values[PATTERN] = self.windowed()
        if not self.expert_count:
            values |= dict.fromkeys(
                ["expert_count", "expert_used_count", "expert_feed_forward_length"]
            )
        return values

    def gguf_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {ROPE_DIVISORS: Tensor.of(np.where(self._turning(), 1.0, STILL), ROPE_DIVISORS)}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        last_with_keys = self.windowed()[: self.first_sharing][-2:]
        if to == "gguf" and self.shared_kv_layers and last_with_keys != (True, False):
            yield Gap(
                "llama.cpp shares the keys of the last two layers that have any, of whichever kind"
            )
