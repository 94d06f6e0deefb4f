"""SmolLM3: LLaMA in which every fourth layer has no rope."""

from collections.abc import Iterator, Mapping

from ...checkpoint import Tensor
from ...nn import Decoder, Gap, Keys, Rope, Values, setting

PERIOD = 4


class SmolLm3(Decoder):
    name = "smollm3"
    hf = Decoder.hf.extend(
        model_types=("smollm3",),
        class_name="SmolLM3ForCausalLM",
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        harmless=("max_window_layers",),
    )

    rope_layers: tuple[bool, ...] = setting(
        gguf="attention.rope_pattern", default=lambda config: config.periodic(PERIOD)
    )

    def check(self) -> None:
        super().check()
        self.require_one_for_each_layer("rope", self.rope_layers)

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.rope_layers[index] else None

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        usual = self.periodic(keys.size("no_rope_layer_interval", PERIOD))
        stated = keys.items("no_rope_layers", int)  # in spite of its name, 1 is a layer with rope
        rope_layers = tuple(map(bool, stated[: self.layer_count])) or usual
        uses_window = keys.get("use_sliding_window", False)
        windowed = [uses_window and not has_rope for has_rope in rope_layers]
        values = super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, windowed)
        return values | {"rope_layers": rope_layers}

    def to_hf(self) -> Values:
        values = super().to_hf() | self.layer_types_to_hf()
        values["no_rope_layers"] = list(map(int, self.rope_layers))
        values["use_sliding_window"] = bool(self.sliding_window)
        return values

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf" and self.rope_layers != self.periodic(PERIOD):
            yield Gap("llama.cpp takes every fourth layer to be without rope, whatever a file says")
