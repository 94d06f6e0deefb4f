"""Llama 4. Most layers attend within chunks, and the rest have no rope.

An expert's input is scaled by its share, and not its result.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ...checkpoint import Tensor
from ...graph.ops import Deal, Node, SumOfRuns
from ...nn import (
    Experts,
    Gap,
    GatedFeedForward,
    Keys,
    Mixture,
    Module,
    Packing,
    Part,
    SelfAttention,
    SharedExpert,
    Values,
    Weights,
    setting,
)
from ...nn.attention import Temperature
from ...nn.decoder import FULL
from ...nn.experts import Routing
from ...nn.norms import UnlearnedRmsNorm

PERIOD = 4
STEP = "interleave_moe_layer_step"


@dataclass(frozen=True, kw_only=True)
class InputScaledExperts(Experts):
    hf_router: str = "feed_forward.router"
    hf_experts: str = "feed_forward.experts"
    mlx_experts: str = "feed_forward.experts"

    def mix(self, x: Node, route: Node, w: Weights) -> Node:
        return w.name("ffn_moe_out", SumOfRuns(self.results(Deal(x, route), route, w), self.used))

    def packings(self) -> list[Packing]:
        return [self.stacked_and_transposed(), self.apart(), self.as_in_mlx()]


class Llama4(Mixture):
    name = "llama4"
    hf = Mixture.hf.extend(
        model_types=("llama4_text", "llama4"),
        class_name="Llama4ForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "head_dim": 128,
            "num_key_value_heads": 8,
            "intermediate_size_mlp": 16384,
            "num_local_experts": 16,
            "num_experts_per_tok": 1,
            "use_qk_norm": True,
        },
        harmless=("for_llm_compressor",),
        hides_transposed_experts=True,
    )
    gguf = Mixture.gguf.extend(required=(STEP,))
    parts = (Part("vision", ("vision_model", "multi_modal_projector")),)
    rope_scalings = ("linear", "llama3", "yarn")
    folder_halves = False
    layer_kinds = ("chunked_attention", FULL)
    window_period = PERIOD
    feed_forward_length: int = setting(hf="intermediate_size_mlp")
    expert_count: int = setting(hf="num_local_experts")
    expert_feed_forward_length: int = setting(hf="intermediate_size")
    expert_weights_norm: bool = setting(default=False)
    expert_layer_step: int = setting(gguf=STEP, hf=STEP, default=1)
    rope_layers: tuple[bool, ...] = setting(
        gguf="attention.rope_pattern", default=lambda config: config.periodic(PERIOD)
    )
    # llama.cpp has these four fixed. The window is a chunk.
    sliding_window: int | None = setting(gguf=False, hf="attention_chunk_size", default=8192)
    attention_temperature: float = setting(hf="attn_scale", default=0.1, may_be_zero=True)
    temperature_period: int = setting(hf="floor_scale", default=8192)
    qk_norm: bool = setting(hf="use_qk_norm", default=lambda config: config.expert_count != 128)

    def check(self) -> None:
        super().check()
        self.require_one_for_each_layer("rope", self.rope_layers)

    def _expert_layers(self) -> list[int]:
        return list(range(self.expert_layer_step - 1, self.layer_count, self.expert_layer_step))

    def attention(self, index: int) -> SelfAttention:
        attention = replace(super().attention(index), chunked=True)
        if not self.rope_layers[index]:
            temperature = Temperature(self.attention_temperature, self.temperature_period, lead=1)
            return replace(attention, rope=None, temperature=temperature)
        norm = UnlearnedRmsNorm(self.head_size, self.norm_eps)
        return (
            replace(attention, norms=(norm, norm), norms_last=True) if self.qk_norm else attention
        )

    def feed_forward(self, index: int) -> Module:
        width = self.embedding_length
        if index not in self._expert_layers():
            return GatedFeedForward.of(width, self.feed_forward_length, hf="feed_forward")
        hidden = self.expert_feed_forward_length
        experts = InputScaledExperts(
            count=self.expert_count,
            used=self.expert_used_count,
            width=width,
            hidden=hidden,
            normalised=False,
            routing=Routing(sigmoid=True),
            fused=self.fused_experts,
        )
        return SharedExpert(experts, self.shared_feed_forward(hidden, "feed_forward.shared_expert"))

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        keys.expect("moe_layers", self._expert_layers())
        usual = self.periodic(keys.size("no_rope_layer_interval", PERIOD))
        stated = keys.items("no_rope_layers", int)  # in spite of its name, 1 is a layer with rope
        rope_layers = tuple(map(bool, stated[: self.layer_count])) or usual
        values = super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, rope_layers)
        # The first configs have a number here.
        if "attn_temperature_tuning" in keys and not keys.values["attn_temperature_tuning"]:
            values["attention_temperature"] = 0.0
        return values | {"rope_layers": rope_layers}

    def to_hf(self) -> Values:
        return (
            super().to_hf()
            | self.layer_types_to_hf()
            | {
                "no_rope_layers": list(map(int, self.rope_layers)),
                "moe_layers": self._expert_layers(),
                "attn_temperature_tuning": self.attention_temperature > 0,
            }
        )

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("attention.sliding_window", self.sliding_window)
        # These two are Ollama's.
        keys.expect("attention.chunk_size", self.sliding_window)
        keys.expect("use_qk_norm", self.qk_norm)
        return super().from_gguf(keys, tensors)

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf" and self.rope_layers != self.periodic(PERIOD):
            yield Gap("llama.cpp takes every fourth layer to be without rope, whatever a file says")
