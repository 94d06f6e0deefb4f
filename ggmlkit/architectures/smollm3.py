"""SmolLM3: LLaMA in which every fourth layer has no rope."""

from collections.abc import Iterator, Sequence

from ..graph.ops import Angles
from .base import Decoder, Keys, Names, SettingError, Values, Weights, setting

PERIOD = 4


class SmolLm3(Decoder):
    names = Names("smollm3", hf=("smollm3",), hf_class="SmolLM3ForCausalLM")
    hf_defaults = Decoder.hf_defaults | {
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True,
    }  # fmt: skip
    hf_harmless = ("max_window_layers",)

    rope_layers: tuple[bool, ...] = setting(
        gguf="attention.rope_pattern", default=lambda config: config.periodic(PERIOD)
    )

    def check(self) -> None:
        super().check()
        if len(self.rope_layers) != self.layer_count:
            raise SettingError(
                f"the config gives the rope of {len(self.rope_layers)} layers, not of {self.layer_count}"
            )

    def layer_angles(self, w: Weights) -> Sequence[Angles | None]:
        angles = self.angles(w)
        return [angles if has_rope else None for has_rope in self.rope_layers]

    def from_hf(self, keys: Keys) -> Values:
        usual = self.periodic(keys.size("no_rope_layer_interval", PERIOD))
        listed = keys.items("no_rope_layers", int)  # in spite of its name, 1 is a layer with rope
        rope_layers = tuple(map(bool, listed[: self.layer_count])) or usual
        uses_window = keys.get("use_sliding_window", False)
        sliding = self.layer_types_from_hf(keys, [uses_window and not has_rope for has_rope in rope_layers])
        return super().from_hf(keys) | sliding | {"rope_layers": rope_layers}

    def to_hf(self) -> Values:
        own = {"no_rope_layers": list(map(int, self.rope_layers)), "use_sliding_window": bool(self.sliding_window)}
        return super().to_hf() | self.layer_types_to_hf() | own

    def caveats(self, to: str) -> Iterator[str]:
        yield from super().caveats(to)
        if to == "gguf" and self.rope_layers != self.periodic(PERIOD):
            yield "the layers without rope are stored, but llama.cpp takes every fourth, and will compute other logits."
