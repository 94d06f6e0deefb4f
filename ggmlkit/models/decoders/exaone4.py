"""EXAONE 4: norms after each half of a block. If some layers have a window, only they have rope."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Gap, Keys, Rope, SelfAttention, Values, head_norms
from ...nn.decoder import PostNormed

PATTERN = "sliding_window_pattern"
LAYERS_OF_32B = 64


class Exaone4(PostNormed):
    name = "exaone4"
    hf = PostNormed.hf.extend(
        model_types=("exaone4",),
        class_name="Exaone4ForCausalLM",
        defaults={"rms_norm_eps": 1e-5, "sliding_window": 4096},
    )
    rope_halves = True
    rope_scalings = ("linear", "llama3", "yarn")
    window_period = 4

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.window(index) or not self.sliding_window else None

    def attention(self, index: int) -> SelfAttention:
        return replace(super().attention(index), norms=head_norms(self.head_size, self.norm_eps))

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        """The pattern is a period, or a text such as LLLG."""
        is_text = PATTERN in keys and isinstance(keys.values[PATTERN], str)
        period = len(keys.values[PATTERN]) if is_text else keys.get(PATTERN, self.window_period)
        kinds = self.layer_types_from_hf(keys, self.periodic(period))
        if self.sliding_window and not any(kinds["sliding_layers"]):
            keys.unsupported.append("it has a sliding_window and no layer with one, and so no rope")
        return super().from_hf(keys, tensors) | kinds

    def to_hf(self) -> Values:
        return super().to_hf() | self.layer_types_to_hf()

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf" and bool(self.sliding_window) != (self.layer_count == LAYERS_OF_32B):
            yield Gap(
                f"llama.cpp gives EXAONE 4 windows if it has {LAYERS_OF_32B} layers, and only then"
            )
