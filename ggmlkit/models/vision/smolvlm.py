"""The eyes of SmolVLM and Idefics 3: SigLIP on each tile of a picture, and on an overview."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...checkpoint import Tensor
from ...images.sizes import Size, in_tiles, with_edge
from ...nn import Keys, Module, Values, Weight, setting
from ...nn.blocks import Linear
from ...nn.rules import Whole
from ...nn.tower import ENCODED, PROCESSOR, VISION, Pieces
from .siglip import Siglip

if TYPE_CHECKING:
    from PIL.Image import Image

AROUND = "<fake_token_around_image>"
LONGEST_EDGE = 4096  # whatever the settings say
LANCZOS = 1


class SmolVlmVision(Siglip):
    name = "smolvlm_vision"
    projector_type = "idefics3"
    wholes = (
        Whole("llama", "idefics3", "Idefics3ForConditionalGeneration", "model.text_model."),
        Whole("llama", "smolvlm", "SmolVLMForConditionalGeneration", "model.text_model."),
    )
    hf = Siglip.hf.extend(
        harmless=("use_base_siglip", "video_sampling", f"{VISION}.*size", "return_row_col_info")
    )
    hf_tower = "model.vision_model."
    marker = placeholder = "<image>"

    embedding_length: int = setting(default=1152)
    head_count: int = setting(default=16)
    patch_size: int = setting(default=32)
    merge: int = setting(hf="scale_factor", default=2)
    resample: int = setting(default=LANCZOS)
    longest_edge: int = setting(
        gguf="vision.preproc_image_size", default=lambda config: 4 * config.image_size, minor=True
    )
    tiled: bool = setting(hf=f"{PROCESSOR}.do_image_splitting", default=True, minor=True)

    def projectors(self) -> dict[str, Module]:
        shape = (self.output_length, self.merged_length)
        hf = "model.connector.modality_projection.proj"
        return {ENCODED: Linear(Weight("mm.model.fc", shape, hf))}

    def _tiles(self, picture: "Image") -> Pieces:
        tile = self.image_size
        pieces: Pieces = []
        for row, top in enumerate(range(0, picture.height, tile), 1):
            for column, left in enumerate(range(0, picture.width, tile), 1):
                view = picture.crop((left, top, left + tile, top + tile))
                pieces += [AROUND, f"<row_{row}_col_{column}>", view]
            pieces.append("\n")
        return [*pieces, "\n"]

    def pieces(self, picture: "Image") -> Pieces:
        size = with_edge(Size(*picture.size), self.longest_edge, LONGEST_EDGE)
        picture = picture.resize(size, self.resample)
        if self.tiled:
            picture = picture.resize(in_tiles(size, self.image_size), self.resample)
        overview = picture.resize((self.image_size, self.image_size), self.resample)
        tiles = self._tiles(picture) if self.tiled and picture.size != overview.size else []
        return [*tiles, AROUND, "<global-img>", overview, AROUND]

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        processor = keys.part_at(PROCESSOR)
        processor.expect("max_image_size", {"longest_edge": self.image_size})
        longest = processor.part_at("size").size("longest_edge", self.longest_edge)
        return super().from_hf(keys, tensors) | {"longest_edge": longest}

    def to_hf(self) -> Values:
        return super().to_hf() | {
            f"{PROCESSOR}.image_processor_type": "Idefics3ImageProcessor",
            f"{PROCESSOR}.size": {"longest_edge": self.longest_edge},
            f"{PROCESSOR}.max_image_size": {"longest_edge": self.image_size},
        }

    def processor_keys(self) -> Values:
        return {"processor_class": "Idefics3Processor", "image_seq_len": self.view_tokens}
