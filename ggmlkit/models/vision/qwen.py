"""What Qwen's towers share: a picture of any size, taken as a film of two equal frames."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.stacks import rearranged
from ...errors import UnsupportedError
from ...graph.ops import Node
from ...images.sizes import Size, within_areas
from ...nn import FeedForward, Gap, Keys, Packing, SettingError, Values, Weight, Weights, setting
from ...nn.packing import Tensors
from ...nn.patch_layers import ACTIVATIONS, PatchEmbedding
from ...nn.rotary_tower import RotaryTower
from ...nn.tower import MAX_SIDE, PROCESSOR, VISION, Pieces

if TYPE_CHECKING:
    from PIL.Image import Image

FRAMES = ("patch_embd.weight", "patch_embd.weight.1")
MOST_OBLONG = 200
START = "<|vision_start|>"
END = "<|vision_end|>"


@dataclass(frozen=True)
class TwoFrames(PatchEmbedding):
    """A folder has one kernel for both."""

    def weights(self) -> list[Weight]:
        shape = self.kernel.shape
        frames = [Weight(name, shape, suffix="") for name in FRAMES]
        bias = Weight("patch_embd", shape[:1], "patch_embed.proj", suffix=".bias")
        return [*frames, *[bias] * self.kernel.bias, *super().weights()[1:]]

    def packings(self) -> list[Packing]:
        shape = self.kernel.shape
        both = (*shape[:2], 2, *shape[2:])

        def apart(whole: Tensors) -> Tensors:
            return [rearranged(whole, shape, partial(np.take, indices=n, axis=2)) for n in (0, 1)]

        def together(frames: Tensors) -> Tensors:
            return [rearranged(frames, both, lambda *arrays: np.stack(arrays, axis=2))]

        return [Packing(FRAMES, {"patch_embed.proj.weight": both}, apart, together)]

    def product(self, x: Node, w: Weights) -> Node:
        return x @ Tensor.of(sum(w.values(name).reshape(-1, x.width) for name in FRAMES))


class QwenTower(RotaryTower):
    hf = RotaryTower.hf.extend(
        fixed={
            f"{VISION}.in_channels": (3,),
            f"{VISION}.temporal_patch_size": (2,),
            f"{PROCESSOR}.temporal_patch_size": (2,),
        },
        harmless=("in_chans", "spatial_patch_size", "tokens_per_second"),
        renames={"vision_tower.": "visual."},
    )
    gguf = RotaryTower.gguf.extend(harmless=("vision.image_size",))
    hf_layers = "blocks."
    marker = placeholder = "<|image_pad|>"
    frame = (START, END)
    token_keys: ClassVar = {
        "vision_start_token_id": START,
        "vision_end_token_id": END,
        "video_token_id": "<|video_pad|>",
    }

    layer_count: int = setting(hf=f"{VISION}.depth")
    head_count: int = setting(hf=f"{VISION}.num_heads", default=16)
    merge: int = setting(hf=f"{VISION}.spatial_merge_size", default=2)
    output_length: int = setting(hf=f"{VISION}.out_hidden_size")
    min_pixels: int = setting(gguf="vision.image_min_pixels", minor=True)
    max_pixels: int = setting(gguf="vision.image_max_pixels", minor=True)

    def check(self) -> None:
        super().check()
        if self.min_pixels > min(self.max_pixels, MAX_SIDE**2):
            raise SettingError(f"its min_pixels cannot be {self.min_pixels:,}")

    def merger(self, ours: tuple[str, str], hf: tuple[str, str]) -> FeedForward:
        width = self.merged_length
        up = Weight(ours[0], (width, width), self.hf_tower + hf[0], bias=True)
        down = Weight(ours[1], (self.output_length, width), self.hf_tower + hf[1], bias=True)
        return FeedForward(up, down, ACTIVATIONS["gelu"])

    def pieces(self, picture: "Image") -> Pieces:
        size = Size(*picture.size)
        if max(size) > MOST_OBLONG * min(size):
            raise UnsupportedError(f"one side is over {MOST_OBLONG} times the other. Crop it.")
        size = within_areas(size, self.unit, self.min_pixels, self.max_pixels)
        return [picture.resize(size, self.resample)]

    def misfits(self, language: Checkpoint) -> Iterator[str]:
        yield from super().misfits(language)
        if not all(language.config.get("rope_sections", (1, 1, 1))[:3]):
            yield "the model's rope has no sections for rows and columns"

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        processor = keys.part_at(PROCESSOR)
        processor.expect("patch_size", self.patch_size)
        processor.expect("merge_size", self.merge)
        values = super().from_hf(keys, tensors)
        size = processor.part_at("size")
        for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            usual = size.size(edge, size.size(name, getattr(self, name)))
            values[name] = processor.size(name, usual)
        return values

    def to_hf(self) -> Values:
        size = {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}
        return super().to_hf() | {
            f"{PROCESSOR}.image_processor_type": "Qwen2VLImageProcessor",
            f"{PROCESSOR}.size": size,
            f"{PROCESSOR}.patch_size": self.patch_size,
            f"{PROCESSOR}.merge_size": self.merge,
        }

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        if self.merge != 2:
            yield Gap("llama.cpp merges Qwen's patches only two by two")
