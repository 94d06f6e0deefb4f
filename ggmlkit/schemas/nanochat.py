"""nanochat. Its generations differ in constants and in which terms they have; the config holds both."""

from dataclasses import dataclass

from ..errors import DamagedError
from .base import Shapes, Transformer


@dataclass(frozen=True, kw_only=True)
class Nanochat(Transformer):
    may_be_zero = frozenset({"value_gate_channels", "smear_channels", "short_window", "long_window"})

    padded_vocab_size: int  # rows of the embeddings, of which `vocab_size` are tokens
    training_length: int
    rope_bf16: bool  # the rotary tables are rounded to bf16
    qk_multiplier: float
    logit_cap: float
    window_pattern: str  # S or L for each layer, repeating; the last layer is always L
    short_window: int  # earlier positions that a position sees, or 0 for all
    long_window: int
    residual_scalars: bool
    value_gate_channels: int  # 0 without value embeddings
    value_gate_range: float
    smear_channels: int  # 0 without smear and backout

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.window_pattern or set(self.window_pattern.upper()) - set("SL"):
            raise DamagedError(f"window_pattern cannot be {self.window_pattern!r}. Use the letters S and L.")
        channels = max(self.value_gate_channels, self.smear_channels)
        if self.vocab_size > self.padded_vocab_size or channels > self.embedding_length:
            raise DamagedError("the config's vocabulary or gates are larger than the tensors. Correct the config.")

    def has_value_embedding(self, layer: int) -> bool:
        return self.value_gate_channels > 0 and (self.layer_count - 1 - layer) % 2 == 0

    def window(self, layer: int) -> int | None:
        """The keys that a position sees in a layer, itself included."""
        letter = self.window_pattern[layer % len(self.window_pattern)].upper()
        earlier = self.short_window if letter == "S" and layer < self.layer_count - 1 else self.long_window
        return earlier + 1 if earlier else None

    def shapes(self) -> Shapes:
        width, hidden, rows = self.embedding_length, self.feed_forward_length, self.padded_vocab_size
        shapes: Shapes = {"token_embd.weight": (rows, width)}
        for n in range(self.layer_count):
            layer = {**self.attention_shapes(), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
            if self.has_value_embedding(n):
                layer["value_embd"] = (rows, self.kv_head_count * self.head_size)
                layer["value_gate"] = (self.kv_head_count, self.value_gate_channels)
            shapes |= {f"blk.{n}.{name}.weight": shape for name, shape in layer.items()}
        if self.residual_scalars:
            shapes |= {"resid_lambdas": (self.layer_count,), "x0_lambdas": (self.layer_count,)}
        if self.smear_channels:
            shapes |= {"smear_gate.weight": (1, self.smear_channels), "smear_lambda": (1,), "backout_lambda": (1,)}
        return shapes | {"output.weight": (rows, width)}
