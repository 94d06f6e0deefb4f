"""The block that most families have taken from LLaMA: RMS norms, rope, grouped queries, a gated feed-forward."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ...graph.ops import Node, RmsNorm, SwiGlu
from ...registry import Tensor
from ...registry.views import regrouped
from .architecture import Values
from .keys import Keys
from .rope_keys import RotaryWithKeys
from .settings import SettingError, setting
from .weights import Layer, Weight, Weights

SLIDING, FULL = "sliding_attention", "full_attention"
PATTERN = "attention.sliding_window_pattern"


class Decoder(RotaryWithKeys):
    hf_defaults = {"rms_norm_eps": 1e-6}
    hf_fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {"hidden_act": ("silu", "swish")}
    # Where llama.cpp applies the window, and no key says otherwise, one layer in this many has none.
    window_period: ClassVar[int] = 0

    # The keys that a position sees, itself included, and the layers in which that holds if it is not all.
    sliding_window: int | None = setting(gguf="attention.sliding_window", hf="sliding_window", default=None)
    sliding_layers: tuple[bool, ...] | None = setting(default=None)

    def check(self) -> None:
        super().check()
        layers = self.sliding_layers
        if layers is not None and len(layers) != self.layer_count:
            raise SettingError(f"the config gives the kinds of {len(layers)} layers, and there are {self.layer_count}")
        # One spelling for each meaning.
        if layers is not None and not any(layers):
            self.sliding_window = None
        if self.sliding_window is None or all(layers or ()):
            self.sliding_layers = None

    def input_weights(self) -> list[Weight]:
        return [Weight("token_embd", (self.vocab_size, self.embedding_length), "model.embed_tokens")]

    def layer_weights(self, index: int) -> list[Weight]:
        return [
            Weight("attn_norm", (self.embedding_length,), "input_layernorm"),
            *self.attention_weights(),
            Weight("ffn_norm", (self.embedding_length,), "post_attention_layernorm"),
            *self.feed_forward_weights(),
        ]

    def attention_weights(self, *, qkv_bias: bool = False, output_bias: bool = False) -> list[Weight]:
        width = self.embedding_length
        # Hugging Face's rope always pairs the halves of a head. Where ours pairs neighbours, the rows differ.
        rope_order = None if self.rope_halves else regrouped(2, self.head_size // 2)
        return [
            Weight("attn_q", (self.query_width, width), "self_attn.q_proj", rope_order, qkv_bias),
            Weight("attn_k", (self.key_width, width), "self_attn.k_proj", rope_order, qkv_bias),
            Weight("attn_v", (self.key_width, width), "self_attn.v_proj", bias=qkv_bias),
            Weight("attn_output", (width, self.query_width), "self_attn.o_proj", bias=output_bias),
        ]

    def feed_forward_weights(self, *, bias: bool = False) -> list[Weight]:
        width, hidden = self.embedding_length, self.feed_forward_length
        return [
            Weight("ffn_gate", (hidden, width), "mlp.gate_proj", bias=bias),
            Weight("ffn_down", (width, hidden), "mlp.down_proj", bias=bias),
            Weight("ffn_up", (hidden, width), "mlp.up_proj", bias=bias),
        ]

    def output_weights(self) -> list[Weight]:
        """Without an output matrix, the embedding serves. The divisors are GGUF's form of Llama 3's rope scaling."""
        divisors = Weight("rope_freqs", (self.rotated_size // 2,), optional=True)
        return [
            Weight("output_norm", (self.embedding_length,), "model.norm"),
            Weight("output", (self.vocab_size, self.embedding_length), "lm_head", optional=True),
            *([divisors] if "llama3" in self.rope_scalings else []),
        ]

    def norm(self, x: Node, w: Weights, name: str) -> Node:
        return RmsNorm(x, w.values(name), self.norm_eps)

    def feed_forward(self, x: Node, w: Layer) -> Node:
        return w.linear(SwiGlu(w.linear(x, "ffn_gate"), w.linear(x, "ffn_up")), "ffn_down")

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.sliding_layers is None or self.sliding_layers[index] else None

    # Which layers have the window.

    def periodic(self, period: int) -> tuple[bool, ...]:
        """All layers but the last of every `period`."""
        return tuple(period <= 0 or (index + 1) % period > 0 for index in range(self.layer_count))

    def windowed(self) -> tuple[bool, ...]:
        return tuple(self.window(index) is not None for index in range(self.layer_count))

    def layer_types_from_hf(self, keys: Keys, otherwise: Sequence[bool]) -> Values:
        kinds = keys.items("layer_types", str)
        if not set(kinds) <= {SLIDING, FULL}:
            keys.unsupported.append(f"its layer_types has {min(set(kinds) - {SLIDING, FULL})}")
        return {"sliding_layers": tuple(kind == SLIDING for kind in kinds) or tuple(otherwise)}

    def layer_types_to_hf(self) -> Values:
        return {"layer_types": [SLIDING if sliding else FULL for sliding in self.windowed()]}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        listed = keys.values[PATTERN] if PATTERN in keys else None
        layers = map(bool, listed) if isinstance(listed, list) else self.periodic(keys.get(PATTERN, self.window_period))
        return super().from_gguf(keys, tensors) | {"sliding_layers": tuple(layers)}

    def to_gguf(self) -> Values:
        is_usual = self.sliding_window is None or self.windowed() == self.periodic(self.window_period)
        return super().to_gguf() | {PATTERN: None if is_usual else self.windowed()}

    def caveats(self, to: str) -> Iterator[str]:
        yield from super().caveats(to)
        if to == "gguf" and self.sliding_window and not self.window_period:
            yield f"the sliding window is stored, but llama.cpp's {self.names.ours} architecture does not apply it."
        elif to == "gguf" and self.to_gguf()[PATTERN]:
            yield f"the window is in unusual layers, and an older llama.cpp passes over {PATTERN}. Use a recent one."
