"""A tower whose rope turns half its pairs by a patch's row, and half by its column."""

from collections.abc import Mapping

import numpy as np

from ..checkpoint import Tensor
from ..graph.ops import Node
from ..images.patches import Grid
from ..quant import Array
from .architecture import Values
from .keys import Keys
from .patch_layers import ANGLES, given
from .rope import frequencies
from .rope_keys import usual_section
from .settings import SettingError, setting
from .tower import VISION, Tower
from .weights import Weights


class RotaryTower(Tower):
    rope_base: float = setting(hf=f"{VISION}.rope_theta", default=10000.0)

    def check(self) -> None:
        super().check()
        if self.heads.size % 4:
            raise SettingError(f"rope cannot share a head of {self.heads.size} between two axes")

    def angles(self, w: Weights) -> Node:
        return given(ANGLES, self.heads.size, w)

    def turns(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """The angles of the first half of the pairs, and of the second."""
        speeds = frequencies(self.rope_base, self.heads.size // 2)
        return np.outer(rows, speeds), np.outer(columns, speeds)

    def position_inputs(self, grid: Grid, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        angles = np.concatenate(self.turns(*grid.places()), axis=1)
        return {ANGLES: np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)}

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        section = usual_section(keys.part_at(VISION))
        section.expect("rope_type", "axial", "default")
        base = section.get("rope_theta", self.rope_base)
        return super().from_hf(keys, tensors) | {"rope_base": base}
