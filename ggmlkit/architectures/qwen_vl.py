"""The language models inside Qwen2-VL, Qwen2.5-VL and Qwen3-VL.

Their rope gives each section of a head its own kind of position: time, row or column. For text all three are the
token's, so they compute what Qwen 2 and 3 do, and become those in a folder of their own. GGUF keeps the sections,
which llama.cpp needs beside a vision projector.
"""

from collections.abc import Iterator

from .base import Keys, Names, Values, setting
from .qwen2 import Qwen, Qwen2
from .qwen3 import Qwen3


class QwenVl(Qwen):
    hf_rope_aliases = {"mrope": "default"}
    hf_harmless = ("vision_*", "rope_parameters.mrope_interleaved")

    rope_sections: tuple[int, ...] = setting(
        gguf="rope.dimension_sections", default=lambda config: (config.head_size // 2, 0, 0, 0), may_be_zero=True
    )

    def rope_from_hf(self, rope: Keys, keys: Keys) -> Values:
        sections = rope.items("mrope_section", int)
        return super().rope_from_hf(rope, keys) | ({"rope_sections": (*sections, 0, 0, 0)[:4]} if sections else {})

    def caveats(self, to: str) -> Iterator[str]:
        yield from super().caveats(to)
        if to == "hf":
            yield f"the folder holds the language model alone, as {self.names.hf_class}."


class Qwen2Vl(QwenVl, Qwen2):
    names = Names(
        "qwen2vl", hf=("qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text"), hf_class="Qwen2ForCausalLM"
    )
    hf_defaults = Qwen2.hf_defaults | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
    gguf_defaulted = ("attention.layer_norm_rms_epsilon",)

    def to_hf(self) -> Values:
        return super().to_hf() | {"model_type": "qwen2"}


class Qwen3Vl(QwenVl, Qwen3):
    names = Names("qwen3vl", hf=("qwen3_vl", "qwen3_vl_text"), hf_class="Qwen3ForCausalLM")
    hf_defaults = Qwen3.hf_defaults | {"max_position_embeddings": 128000, "rope_theta": 5e5}

    deepstack_layers: int = setting(gguf="n_deepstack_layers", default=0, may_be_zero=True)

    def from_hf(self, keys: Keys) -> Values:
        """The first layers take features from inside the vision model, and llama.cpp must know how many."""
        taps = keys.section("vision_config").items("deepstack_visual_indexes", int)
        return super().from_hf(keys) | {"deepstack_layers": len(taps)}

    def to_hf(self) -> Values:
        return super().to_hf() | {"model_type": "qwen3"}
