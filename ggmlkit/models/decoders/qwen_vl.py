"""The language models inside Qwen2-VL, Qwen2.5-VL and Qwen3-VL.

Their rope gives each section of a head its own kind of position: time, row or column. For text all
three are the token's, so they compute what Qwen 2 and 3 do, and become those in a folder without
their tower.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...checkpoint import Tensor
from ...graph.ops import Angles
from ...nn import Gap, Keys, Part, Values, Weights, setting
from ...nn.rope_keys import RopeKeys
from ...quant import Array
from .qwen2 import Qwen, Qwen2
from .qwen3 import Qwen3

VISION = Part("vision", ("visual", "vision_tower"))
SECTIONS = "rope.dimension_sections"
HARMLESS = ("vision_*", "rope_parameters.mrope_interleaved")


def sections_from_hf(section: Keys) -> Values:
    """GGUF has four, and config.json three."""
    sizes = section.items("mrope_section", int)
    return {"rope_sections": (*sizes, 0, 0, 0)[:4]} if sizes else {}


def interleaved_axes(sections: tuple[int, ...], pairs: int) -> Array:
    """The pairs take time, row and column by turns, until the last two have had their sections."""
    rounds, axes = np.divmod(np.arange(pairs), 3)
    return np.where(rounds < np.array((*sections, 0, 0, 0))[axes], axes, 0)


class QwenVl(Qwen):
    gguf = Qwen.gguf.extend(required=(SECTIONS,))
    hf_rope_keys = RopeKeys(kinds={"mrope": "default"})
    parts = (VISION,)

    rope_sections: tuple[int, ...] = setting(
        gguf=SECTIONS, default=lambda config: (config.head_size // 2, 0, 0, 0), may_be_zero=True
    )

    def rope_axes(self) -> Array:
        return interleaved_axes(self.rope_sections, self.rotated_size // 2)

    def angles(self, w: Weights) -> Angles:
        return replace(super().angles(w), axes=self.rope_axes())

    def rope_from_hf(self, section: Keys, keys: Keys) -> Values:
        return super().rope_from_hf(section, keys) | sections_from_hf(section)

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "hf":
            yield Gap(
                f"the folder holds the language model alone, as {self.hf.class_name}", is_minor=True
            )


class Qwen2Vl(QwenVl, Qwen2):
    name = "qwen2vl"
    hf = Qwen2.hf.extend(
        model_types=("qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text"),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80},
        harmless=HARMLESS,
    )
    gguf = QwenVl.gguf.extend(defaulted=("attention.layer_norm_rms_epsilon",))

    def rope_axes(self) -> Array:
        """Its sections follow each other."""
        ends = np.cumsum(self.rope_sections[:2])
        return np.searchsorted(ends, np.arange(self.rotated_size // 2), "right")

    def to_hf(self) -> Values:
        return super().to_hf() | {"model_type": "qwen2"}


class Deepstacked(QwenVl):
    deepstack_layers: int = setting(gguf="n_deepstack_layers", default=0, may_be_zero=True)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        """The first layers take features from inside the tower. llama.cpp must know how many."""
        taps = keys.section("vision_config").items("deepstack_visual_indexes", int)
        return super().from_hf(keys, tensors) | {"deepstack_layers": len(taps)}


class Qwen3Vl(Deepstacked, Qwen3):
    name = "qwen3vl"
    hf = Qwen3.hf.extend(
        model_types=("qwen3_vl", "qwen3_vl_text"),
        defaults={"max_position_embeddings": 128000, "rope_theta": 5e5},
        harmless=HARMLESS,
    )

    def to_hf(self) -> Values:
        return super().to_hf() | {"model_type": "qwen3"}
