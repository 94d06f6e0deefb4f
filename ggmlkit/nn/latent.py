"""The settings of a family with DeepSeek's layers: latent attention and grouped experts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..checkpoint import Tensor
from ..checkpoint.names import layer_prefix
from ..checkpoint.stacks import transposed_stack
from . import rope_keys
from .architecture import Values
from .blocks import Block
from .drafting import Drafting
from .keys import Keys
from .latent_attention import EXPANDING, LatentAttention
from .mixture import GATING, SIGMOID, SOFTMAX, GroupedMixture
from .rope import Rope, yarn_amplitude
from .rules import Gap
from .settings import SettingError, setting

KEY_SIZE = "attention.key_length"
VALUE_SIZE = "attention.value_length"
KV_HEADS = "attention.head_count_kv"
QUERY_RANK = "attention.q_lora_rank"
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


class Latent(GroupedMixture, Drafting):
    hf = GroupedMixture.hf.extend(
        defaults={
            "n_shared_experts": 1,
            "norm_topk_prob": True,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
        },
        harmless=(*Drafting.hf.harmless, "head_dim", "qk_head_dim", "num_key_value_heads"),
    )
    gguf = GroupedMixture.gguf.extend(
        keeps_drafts=False,
        required=("attention.*_lora_rank", "attention.*_mla", "expert_shared_count"),
        unscaled=("attn_q", "output"),
        restated=(KV_HEADS, KEY_SIZE, VALUE_SIZE, f"{KEY_SIZE}_mla", f"{VALUE_SIZE}_mla"),
        unadapted=(
            "attn_q",
            "attn_q_a",
            "attn_q_b",
            "attn_kv_a_mqa",
            "attn_k_b",
            "attn_v_b",
            "output",
        ),
    )
    rope_scalings = ("yarn",)
    sliding_window: int | None = setting(gguf=False, hf=None)
    kv_head_count: int = setting(gguf=False, hf=None, default=1)
    head_size: int = setting(gguf=f"{KEY_SIZE}_mla", hf=None, default=1 << 16)  # of a query
    rotary_size: int = setting(gguf="rope.dimension_count", hf="qk_rope_head_dim")
    value_size: int = setting(gguf=f"{VALUE_SIZE}_mla", hf="v_head_dim")
    query_rank: int | None = setting(gguf=QUERY_RANK, hf="q_lora_rank", default=None)
    latent_size: int = setting(gguf="attention.kv_lora_rank", hf="kv_lora_rank")
    rope_neighbours: bool = setting(hf="rope_interleave", default=True)  # or else it pairs halves
    # With YaRN, scores are multiplied by the square of its amplitude at this strength.
    yarn_score_strength: float = setting(default=0.0, may_be_zero=True)

    def check(self) -> None:
        super().check()
        if self.head_size <= self.rotary_size:
            raise SettingError(f"rope cannot turn all {self.head_size} values of a latent head")

    def latent_attention(self) -> LatentAttention:
        sharpening = yarn_amplitude(self.rope_factor, self.yarn_score_strength) ** 2
        return LatentAttention(
            width=self.embedding_length,
            heads=self.head_count,
            query_rank=self.query_rank,
            latent_size=self.latent_size,
            plain_size=self.head_size - self.rotary_size,
            turned_size=self.rotary_size,
            value_size=self.value_size,
            rope=Rope(self.angles, halves=not self.rope_neighbours),
            scale=sharpening * self.head_size**-0.5,
        )

    def block(self, index: int) -> Block:
        return replace(super().block(index), mixer=self.latent_attention())

    # config.json

    def rope_from_hf(self, section: Keys, keys: Keys) -> Values:
        for holder in (section, keys):
            holder.get(rope_keys.SHARE, 1.0)  # which qk_rope_head_dim overrules
        values = rope_keys.base_from_hf(self, section, keys)
        values |= rope_keys.scaling_from_hf(self, section, keys)
        if values.get("rope_scaling"):
            values["yarn_score_strength"] = section.get("mscale_all_dim", 0.0)
        return values

    def rope_to_hf(self) -> Values:
        section = super().rope_to_hf()
        del section[rope_keys.SHARE]
        strength = self.yarn_score_strength
        if strength:
            section |= {"mscale": strength, "mscale_all_dim": strength}
            section["attention_factor"] = self.rope_amplitude()
        return section

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        head_size = keys.size("qk_nope_head_dim") + self.rotary_size
        return super().from_hf(keys, tensors) | {"head_size": head_size}

    def to_hf(self) -> Values:
        return super().to_hf() | {
            "qk_nope_head_dim": self.head_size - self.rotary_size,
            "num_key_value_heads": self.head_count,
            "num_nextn_predict_layers": self.prediction_layers,
        }

    # GGUF

    def _cache_keys(self) -> Values:
        key_size = self.latent_size + self.rotary_size
        return {KV_HEADS: 1, KEY_SIZE: key_size, VALUE_SIZE: self.latent_size}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """Older files give the sizes of a head, and newer ones those of the cache too."""
        values = super().plain_gguf_keys(keys)
        for key in (KEY_SIZE, VALUE_SIZE):
            values.setdefault(f"{key}_mla", values.get(key))
        return values | dict.fromkeys([KV_HEADS, KEY_SIZE, VALUE_SIZE])

    def _split_older_matrices(self, tensors: dict[str, Tensor]) -> None:
        """They are as in a folder. Some files have both forms."""
        packing = self.latent_attention().together()
        for prefix in map(layer_prefix, range(self.layer_count)):
            name = f"{prefix}attn_kv_b.weight"
            if name in tensors and tensors[name].shape in packing.theirs.values():
                for_keys, for_values = packing.unpack([tensors.pop(name)])
                tensors.setdefault(prefix + EXPANDING[0], transposed_stack(for_keys))
                tensors.setdefault(prefix + EXPANDING[1], for_values)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        self._split_older_matrices(tensors)
        values = super().from_gguf(keys, tensors)
        keys.expect(GATING, SOFTMAX, SIGMOID)
        has_bias = any(name.endswith("exp_probs_b.bias") for name in tensors)
        values["sigmoid_routing"] = keys.get(GATING, SIGMOID if has_bias else SOFTMAX) == SIGMOID
        if values.get("rope_scaling") == "yarn":
            strength = rope_keys.as_float32(10 * keys.get(LOG_MULTIPLIER, 0.0))
            values["yarn_score_strength"] = strength
            if strength:
                values["rope_attention_factor"] = keys.get("rope.scaling.attn_factor", 1.0)
        return values

    def to_gguf(self) -> Values:
        values = super().to_gguf() | self._cache_keys()
        values[QUERY_RANK] = self.query_rank or 0
        values[GATING] = SIGMOID if self.sigmoid_routing else SOFTMAX
        if self.yarn_score_strength:
            amplitude = self.rope_amplitude()
            values[LOG_MULTIPLIER] = self.yarn_score_strength / 10
            values["rope.scaling.attn_factor"] = None if amplitude == 1 else amplitude
        return values

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to != "gguf":
            return
        if not math.isclose(self.rope_amplitude(), 1, rel_tol=1e-6):
            yield Gap("llama.cpp applies YaRN's amplitude to the whole of a latent head's score")
        if self.query_rank and self.layer_count in (26, 27):
            cause = f"llama.cpp takes a model of {self.layer_count} layers for DeepSeek V2 Lite"
            yield Gap(cause, effect="not load it")
