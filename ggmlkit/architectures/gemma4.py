"""Gemma 4. Its layers without a window have larger heads, and turn only a part of each. The small models give each
layer an embedding of its own, and their last layers reuse earlier keys and values. The large ones take keys for
values, and may have experts beside the dense feed-forward.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from ..graph.ops import Angles, Attention, Embed, GeGlu, Node, RmsNorm, Route
from ..registry import Tensor
from ..registry.names import ROPE_DIVISORS
from .base import Keys, Layer, Mixture, Names, Packing, SettingError, Values, Weight, Weights, setting
from .base.architecture import Tensors
from .base.decoder import FULL, PATTERN, SLIDING
from .base.rope import frequencies
from .base.rope_keys import rope_section, share_of
from .gemma import Gemma

SHARE, KV_HEADS, HIDDEN = "partial_rotary_factor", "attention.head_count_kv", "feed_forward_length"
STILL = 1e30  # GGUF's divisor for a pair that does not turn
# Keys that no file has. They hold the second value of a list.
FULL_KV_HEADS, SHARING_HIDDEN = "attention.head_count_kv_full", "feed_forward_length_sharing"
_USUAL_ROPE: dict[str, Values] = {
    FULL: {"rope_type": "proportional", SHARE: 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}


def _by_kind(keys: Keys, key: str, kinds: Sequence[bool]) -> dict[bool, int]:
    """A key's one value for each of two kinds of layer."""
    values = keys.items(key, int)
    pairs = set(zip(kinds, values * len(kinds) if len(values) == 1 else values))
    if len(pairs) > len(dict(pairs)):
        keys.unsupported.append(f"its layers differ in {key} in a way that Gemma 4's do not")
    return dict.fromkeys((False, True), values[0]) | dict(pairs) if values else {}


class Gemma4(Gemma, Mixture):
    names = Names("gemma4", hf=("gemma4_text", "gemma4"), hf_class="Gemma4ForCausalLM")
    window_period, rope_scalings, norm_view = 6, (), None
    merged_pieces = True
    hf_rope_aliases = {"proportional": "default"}
    hf_experts, hf_router = "experts", "router.proj"
    hf_aliases = {"expert_intermediate_size": "moe_intermediate_size"}
    hf_harmless = ("hidden_act", "vocab_size_per_layer_input")
    gguf_required = (*Mixture.gguf_required, "attention.sliding_window", "rope.dimension_count_swa")
    hf_defaults = Gemma.hf_defaults | {
        "num_hidden_layers": 30, "max_position_embeddings": 131072, "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }  # fmt: skip

    sliding_window: int | None = setting(default=512, noted=True)
    # This and kv_head_count are the sizes in layers with a window.
    head_size: int = setting(gguf="attention.key_length_swa")
    query_scalar: float = setting(hf=None, default=1.0)
    expert_count: int = setting(default=0, may_be_zero=True)
    expert_used_count: int = setting(hf="top_k_experts", default=0, may_be_zero=True)
    fused_experts: bool = setting(default=True)
    sliding_rope_base: float = setting(gguf="rope.freq_base_swa", default=10000.0)
    full_head_size: int = setting(gguf="attention.key_length", default=512)
    full_kv_head_count: int = setting(gguf=FULL_KV_HEADS, default=lambda config: config.kv_head_count)
    rotary_size: int = setting(default=lambda config: config.full_head_size, may_be_zero=True)  # of a full head
    keys_as_values: bool = setting(hf="attention_k_eq_v", default=False)  # in layers without a window
    shared_kv_layers: int = setting(
        gguf="attention.shared_kv_layers", hf="num_kv_shared_layers", default=0, may_be_zero=True
    )
    sharing_feed_forward_length: int = setting(gguf=SHARING_HIDDEN, default=lambda config: config.feed_forward_length)
    layer_input_length: int = setting(
        gguf="embedding_length_per_layer_input", hf="hidden_size_per_layer_input", default=0, may_be_zero=True
    )

    def check(self) -> None:
        super().check()
        if self.head_count % self.full_kv_head_count:
            raise SettingError(f"{self.head_count} heads cannot share {self.full_kv_head_count} key/value heads evenly")
        if self.rotary_size % 2 or self.full_head_size % 2 or self.rotary_size > self.full_head_size:
            raise SettingError(
                f"rope cannot turn {self.rotary_size} values of a head of {self.full_head_size} in pairs"
            )
        if set(self.windowed()[: max(0, self.first_sharing)]) != set(self.windowed()):
            raise SettingError(f"the last {self.shared_kv_layers} layers have none of their kind to take keys from")
        # One spelling for each meaning.
        if not self.shared_kv_layers:
            self.sharing_feed_forward_length = self.feed_forward_length
        if not self.expert_count:
            self.expert_feed_forward_length = self.feed_forward_length

    @property
    def first_sharing(self) -> int:
        return self.layer_count - self.shared_kv_layers

    def at(self, index: int) -> Self:
        """With one layer's sizes, as if all had them."""
        layer = copy(self)
        if self.window(index) is None:
            layer.head_size, layer.kv_head_count = self.full_head_size, self.full_kv_head_count
        if index >= self.first_sharing:
            layer.feed_forward_length = self.sharing_feed_forward_length
        return layer

    def has_values(self, index: int) -> bool:
        return not (self.keys_as_values and self.window(index) is None)

    # The table of weights.

    def input_weights(self) -> list[Weight]:
        all_layers = self.layer_count * self.layer_input_length
        own = [
            Weight("per_layer_token_embd", (self.vocab_size, all_layers), "model.embed_tokens_per_layer"),
            Weight("per_layer_model_proj", (all_layers, self.embedding_length), "model.per_layer_model_projection"),
            Weight("per_layer_proj_norm", (self.layer_input_length,), "model.per_layer_projection_norm"),
        ]
        return super().input_weights() + (own if all_layers else [])

    def layer_weights(self, index: int) -> list[Weight]:
        layer, width, own = self.at(index), self.embedding_length, self.layer_input_length
        rows = Gemma.layer_weights(layer, index)
        rows += [Weight(f"attn_{x}_norm", (layer.head_size,), f"self_attn.{x}_norm") for x in "qk"]
        rows += [Weight("layer_output_scale", (1,), "layer_scalar", hf_suffix="")]
        rows += self.expert_weights() if self.expert_count else []
        if own:
            rows += [
                Weight("inp_gate", (own, width), "per_layer_input_gate"),
                Weight("proj", (width, own), "per_layer_projection"),
                Weight("post_norm", (width,), "post_per_layer_input_norm"),
            ]
        # Published models have keys and values in the layers that share too, which nothing reads.
        unread = ("attn_k", "attn_v", "attn_k_norm") if index >= self.first_sharing else ()
        present = (row for row in rows if row.name != "attn_v" or self.has_values(index))
        return [replace(row, optional=row.name in unread) for row in present]

    def expert_weights(self, *, bias: bool = False) -> list[Weight]:
        width = (self.embedding_length,)
        return [
            *super().expert_weights(),
            Weight("ffn_gate_inp.scale", width, "router.scale", suffix=""),
            Weight("ffn_down_exps.scale", (self.expert_count,), "router.per_expert_scale", suffix=""),
            Weight("pre_ffw_norm_2", width, "pre_feedforward_layernorm_2"),
            *(Weight(f"post_ffw_norm_{n}", width, f"post_feedforward_layernorm_{n}") for n in (1, 2)),
        ]

    def expert_packings(self) -> list[Packing]:
        """transformers takes only the stacked form."""
        return super().expert_packings()[::-1]

    # The forward pass.

    def forward(self, w: Weights) -> Node:
        x, latest = self.embed(w), dict[int | None, Attention]()
        inputs = self.layer_inputs(x, w) if self.layer_input_length else []
        for index, angles in enumerate(self.layer_angles(w)):
            layer, window = w.layer(index, angles), self.window(index)
            latest[window] = self.at(index).attended(self.norm(x, layer, "attn_norm"), layer, latest.get(window))
            x += self.norm(latest[window] @ layer["attn_output"], layer, "post_attention_norm")
            x += self.norm(self.feed_forwards(x, layer), layer, "post_ffw_norm")
            if inputs:
                own = GeGlu(x @ layer["inp_gate"], inputs[index], self.exact_gelu) @ layer["proj"]
                x += self.norm(own, layer, "post_norm")
            x *= float(layer.values("layer_output_scale")[0])
            w.hidden_states.append(x)
        return self.logits(self.norm(x, w, "output_norm"), w)

    def layer_inputs(self, x: Node, w: Weights) -> list[Node]:
        looked_up: Node = Embed(w["per_layer_token_embd"]) * self.layer_input_length**0.5
        projected: Node = self.norm(
            x @ w["per_layer_model_proj"] * self.embedding_length**-0.5, w, "per_layer_proj_norm"
        )
        return ((looked_up + projected) * math.sqrt(0.5)).split(*[self.layer_input_length] * self.layer_count)

    def layer_angles(self, w: Weights) -> Sequence[Angles]:
        turning = np.arange(self.full_head_size // 2) < self.rotary_size // 2
        full = Angles(frequencies(self.rope_base, self.full_head_size) * turning)
        sliding = Angles(frequencies(self.sliding_rope_base, self.head_size))
        return [sliding if windowed else full for windowed in self.windowed()]

    def attended(self, x: Node, w: Layer, earlier: Attention | None) -> Attention:
        q = self.norm(x @ w["attn_q"], w, "attn_q_norm")
        if earlier and w.index >= self.first_sharing:
            return replace(earlier, q=self.rotate(q, q, w)[0])
        k = x @ w["attn_k"]
        v = RmsNorm(x @ w["attn_v"] if self.has_values(w.index) else k, np.ones(self.head_size, "f4"), self.norm_eps)
        q, k = self.rotate(q, self.norm(k, w, "attn_k_norm"), w)
        return self.attend(q, k, v, w)

    def feed_forwards(self, x: Node, w: Layer) -> Node:
        dense = self.feed_forward(self.norm(x, w, "ffn_norm"), w)
        if not self.expert_count:
            return dense
        sparse = self.experts(self.norm(x, w, "pre_ffw_norm_2"), self.route(x, w), w)
        return self.norm(dense, w, "post_ffw_norm_1") + self.norm(sparse, w, "post_ffw_norm_2")

    def route(self, x: Node, w: Layer) -> Route:
        normed = self.norm(x, w, "ffn_gate_inp.scale") * self.embedding_length**-0.5
        return replace(super().route(normed, w), gains=w.values("ffn_down_exps.scale"))

    def expert_activation(self, gate: Node, up: Node) -> Node:
        return GeGlu(gate, up, self.exact_gelu)

    # What is not stored key for key.

    def _rope_of(self, kind: str, keys: Keys) -> Keys:
        parameters, _ = keys.locate(f"rope_parameters.{kind}")
        return rope_section(parameters, kind, parameters.get(kind, _USUAL_ROPE[kind]))

    def hf_rope(self, keys: Keys) -> Keys:
        return self._rope_of(FULL, keys)

    def _full_sizes_from_hf(self, keys: Keys, sliding: Sequence[bool]) -> Values:
        """From the two keys of the published configs, or from the list that transformers makes of them."""
        kv_heads = keys.get("num_global_key_value_heads", self.kv_head_count)
        full = keys.get("global_head_dim", 512), kv_heads if self.keys_as_values else self.kv_head_count
        if "per_layer_config" in keys:
            listed, usual = keys.section("per_layer_config"), (self.head_size, self.kv_head_count)
            parts = {name: keys.part(f"per_layer_config.{name}", listed.get(name, {})) for name in listed.values}
            by_layer = {str(name).lstrip("0") or "0": part for name, part in parts.items()}
            layers = [by_layer.get(str(index), Keys({}, keys.origin)) for index in range(len(sliding))]
            sizes = [(each.get("head_dim", usual[0]), each.get("num_key_value_heads", usual[1])) for each in layers]
            full = sizes[-1]
            if sizes != [usual if windowed else full for windowed in sliding]:
                keys.refuse("per_layer_config")
        return {"full_head_size": full[0], "full_kv_head_count": full[1]}

    def from_hf(self, keys: Keys) -> Values:
        values = super().from_hf(keys)
        values["sliding_layers"] = (*values["sliding_layers"][:-1], False)  # transformers overrules the last
        values |= self._full_sizes_from_hf(keys, values["sliding_layers"])
        full, sliding = self._rope_of(FULL, keys), self._rope_of(SLIDING, keys)
        sliding.expect("rope_type", "default")
        keys.expect("use_bidirectional_attention", "vision")  # which leaves text causal
        share = full.get(SHARE, 1.0) if full.get("rope_type", "") == "proportional" else 1.0
        if not keys.get("enable_moe_block", False):
            values |= {"expert_count": 0, "expert_used_count": 0}
        return values | {
            "rotary_size": int(share * values["full_head_size"] // 2) * 2,
            "sliding_rope_base": sliding.get("rope_theta", self.sliding_rope_base),
            "sharing_feed_forward_length": self.feed_forward_length * (1 + keys.get("use_double_wide_mlp", False)),
        }

    def to_hf(self) -> Values:
        full = {"rope_type": "proportional", SHARE: share_of(self.rotary_size, self.full_head_size)}
        sizes = {"head_dim": self.full_head_size, "num_key_value_heads": self.full_kv_head_count}
        return {key: value for key, value in super().to_hf().items() if key not in ("rope_theta", "rope_scaling")} | {
            "rope_parameters": {
                FULL: full | {"rope_theta": self.rope_base},
                SLIDING: {"rope_type": "default", "rope_theta": self.sliding_rope_base},
            },
            "per_layer_config": {str(index): sizes for index, windowed in enumerate(self.windowed()) if not windowed},
            "global_head_dim": self.full_head_size,
            "num_global_key_value_heads": self.full_kv_head_count,
            "use_double_wide_mlp": self.sharing_feed_forward_length != self.feed_forward_length,
            "vocab_size_per_layer_input": self.vocab_size,
            "enable_moe_block": self.expert_count > 0,
            "num_experts": self.expert_count or None,
            "top_k_experts": self.expert_used_count or None,
        }

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        sliding = keys.items(PATTERN, bool)
        sharing = [index >= len(sliding) - keys.get("attention.shared_kv_layers", 0) for index in range(len(sliding))]
        kv_heads, hidden = _by_kind(keys, KV_HEADS, sliding), _by_kind(keys, HIDDEN, sharing)
        heads = {KV_HEADS: kv_heads.get(True), FULL_KV_HEADS: kv_heads.get(False)}
        return {**keys.values, **heads, HIDDEN: hidden.get(False), SHARING_HIDDEN: hidden.get(True)}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        for suffix, size in (("", self.full_head_size), ("_swa", self.head_size)):
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                keys.expect(key + suffix, size)
        divisors = tensors.pop(ROPE_DIVISORS).numpy().ravel() if ROPE_DIVISORS in tensors else None
        turning = self.full_head_size // 2 if divisors is None else int(np.sum(divisors == 1))
        if divisors is not None and (len(divisors) != self.full_head_size // 2 or np.any(divisors[turning:] < 1e20)):
            keys.unsupported.append(f"its {ROPE_DIVISORS} scales the rope, which ggmlkit does not compute for it")
        values = super().from_gguf(keys, tensors)
        first_full = (*values["sliding_layers"], False).index(False)
        return values | {"rotary_size": 2 * turning, "keys_as_values": f"blk.{first_full}.attn_v.weight" not in tensors}

    def to_gguf(self) -> Values:
        layers = [self.at(index) for index in range(self.layer_count)]
        lists = {
            KV_HEADS: [each.kv_head_count for each in layers],
            HIDDEN: [each.feed_forward_length for each in layers],
        }
        stored = {key: tuple(values) if len(set(values)) > 1 else values[0] for key, values in lists.items()}
        for suffix, size in (("", self.full_head_size), ("_swa", self.head_size)):
            stored |= {f"attention.value_length{suffix}": size, f"rope.dimension_count{suffix}": size}
        absent = [FULL_KV_HEADS, SHARING_HIDDEN]
        absent += [] if self.expert_count else ["expert_count", "expert_used_count", "expert_feed_forward_length"]
        return super().to_gguf() | stored | {PATTERN: self.windowed()} | dict.fromkeys(absent)

    def gguf_tensors(self, tensors: Tensors) -> dict[str, Tensor]:
        turning = np.arange(self.full_head_size // 2) < self.rotary_size // 2
        return {ROPE_DIVISORS: Tensor.of(np.where(turning, 1.0, STILL), ROPE_DIVISORS)}

    def caveats(self, to: str) -> Iterator[str]:
        if to == "gguf" and self.shared_kv_layers and self.windowed()[: self.first_sharing][-2:] != (True, False):
            yield "llama.cpp shares the keys of the last two layers that have any, and will compute other logits."
