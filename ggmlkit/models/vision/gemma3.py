"""Gemma 3's eyes: SigLIP on one square, and the mean of each few patches."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.views import PLUS_ONE, TRANSPOSED
from ...graph.ops import Attention, Node
from ...nn import Keys, Module, RmsNorm, Values, Weight, Weights, setting
from ...nn.blocks import Chain, Linear
from ...nn.patch_layers import Mean
from ...nn.rules import Whole
from ...nn.tower import ENCODED, PROCESSOR, VISION, Pieces
from .siglip import Siglip

if TYPE_CHECKING:
    from PIL.Image import Image

START = "<start_of_image>"
END = "<end_of_image>"
PLACEHOLDER = "<image_soft_token>"
BILINEAR = 2


class _TransposedLinear(Linear):
    def __call__(self, x: Node, w: Weights) -> Node:
        return x @ TRANSPOSED.apply(w[self.matrix.name])


class Gemma3Vision(Siglip):
    name = "gemma3_vision"
    projector_type = "gemma3"
    wholes = (Whole("gemma3", "gemma3", "Gemma3ForConditionalGeneration", "language_model.model."),)
    hf = Siglip.hf.extend(
        fixed={f"{PROCESSOR}.do_pan_and_scan": (False,)},
        harmless=("pan_and_scan_*", "image_seq_length"),
    )
    hf_tower = "vision_tower.vision_model."
    marker = START
    placeholder = PLACEHOLDER
    token_keys: ClassVar = {"boi_token_index": START, "eoi_token_index": END}
    token_roles: ClassVar = {"boi_token": START, "eoi_token": END, "image_token": PLACEHOLDER}
    transposed = ("mm.input_projection.weight",)

    merge: int = setting(default=4)
    placeholder_id: int | None = setting(hf="image_token_index")
    resample: int = setting(default=BILINEAR)

    @classmethod
    def before_hf(cls, keys: Keys) -> Values:
        vision = keys.section(VISION)
        side = vision.size("image_size", 224) // vision.size("patch_size")
        return {"merge": max(1, side // math.isqrt(keys.size("mm_tokens_per_image", 256)))}

    def projectors(self) -> dict[str, Module]:
        hf = "multi_modal_projector.mm_"
        gain = Weight("mm.soft_emb_norm", (self.embedding_length,), f"{hf}soft_emb_norm", PLUS_ONE)
        shape = (self.embedding_length, self.output_length)
        matrix = Weight("mm.input_projection", shape, f"{hf}input_projection", hf_suffix="_weight")
        steps = Mean(self.merge**2), RmsNorm(gain, self.norm_eps), _TransposedLinear(matrix)
        return {ENCODED: Chain(*steps)}

    def pieces(self, picture: "Image") -> Pieces:
        square = picture.resize((self.image_size, self.image_size), self.resample)
        return ["\n\n", START, square, END, "\n\n"]

    def is_mutual(self, attention: Attention) -> bool:
        return True

    @property
    def most_mutual_tokens(self) -> int:
        return self.view_tokens

    def stand_in(self, language: Checkpoint) -> int | None:
        """Some GGUFs end before the placeholder's row, which is never used."""
        return 0

    def _size(self) -> Values:
        return {"height": self.image_size, "width": self.image_size}

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        keys.expect("mm_tokens_per_image", self.view_tokens)
        keys.part_at(PROCESSOR).expect("size", self._size(), self.image_size)
        return super().from_hf(keys, tensors)

    def to_hf(self) -> Values:
        return super().to_hf() | {
            "mm_tokens_per_image": self.view_tokens,
            f"{VISION}.model_type": "siglip_vision_model",
            f"{VISION}.vision_use_head": False,
            f"{PROCESSOR}.image_processor_type": "Gemma3ImageProcessor",
            f"{PROCESSOR}.size": self._size(),
            f"{PROCESSOR}.image_seq_length": self.view_tokens,
        }

    def processor_keys(self) -> Values:
        return {"processor_class": "Gemma3Processor", "image_seq_length": self.view_tokens}
