"""The settings of a family whose layers with a window have a rope of their own, never scaled."""

from ..graph.ops import Angles
from .architecture import Values
from .decoder import FULL, SLIDING, Decoder
from .keys import Keys
from .rope import Rope, frequencies
from .rope_keys import merged_section
from .settings import setting
from .weights import Weights


class TwoRopes(Decoder):
    sliding_rope_base: float = setting(gguf="rope.freq_base_swa", default=10000.0)

    def rope(self, index: int) -> Rope:
        return Rope(self.sliding_angles if self.window(index) else self.angles, self.rope_halves)

    def sliding_angles(self, w: Weights) -> Angles:
        return Angles(frequencies(self.sliding_rope_base, self.head_size))

    def hf_rope(self, keys: Keys) -> Keys:
        parameters = keys.part_at("rope_parameters")
        older: Values = keys.get("rope_scaling", {})
        return merged_section(parameters, FULL, parameters.get(FULL, {}), older)

    def sliding_base_from_hf(self, keys: Keys, otherwise: float) -> Values:
        parameters = keys.part_at("rope_parameters")
        sliding = merged_section(parameters, SLIDING, parameters.get(SLIDING, {}))
        sliding.expect("rope_type", "default")
        return {"sliding_rope_base": sliding.get("rope_theta", otherwise)}

    def ropes_to_hf(self) -> Values:
        sliding = {"rope_type": "default", "rope_theta": self.sliding_rope_base}
        return {"rope_parameters": {FULL: self.rope_to_hf(), SLIDING: sliding}}
