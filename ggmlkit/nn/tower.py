"""The base of vision towers: patches go through blocks, and a projector merges them into tokens."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import layer_prefix
from ..graph import Graph, ops
from ..images.patches import Grid, patches
from ..images.sizes import Size
from ..quant import Array, Floats
from .architecture import Architecture, Values
from .attention import Heads
from .blocks import IDENTITY, Module
from .keys import Keys
from .norms import LayerNorm, RmsNorm
from .packing import Packing
from .patch_layers import ACTIVATIONS, PATCHES, TANH_GELU, WHOLE_BOUNDS
from .rope_keys import as_float32
from .rules import FolderRules, GgufRules, Whole
from .settings import SettingError, setting
from .transformer import EMBEDDED, LAYER_RESULT
from .weights import Weight, Weights

if TYPE_CHECKING:
    from PIL.Image import Image

PREFIX = "v."  # of all but the projector's tensors
ENCODED = "norm_out"  # the node that the projector reads
VISION = "vision_config"
PROCESSOR = "image_processor"
BICUBIC = 3  # as pillow and transformers number the filters
FILTERS = 6
MAX_SIDE = 1 << 14  # of a picture as it is prepared, where a setting gives that
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

Pieces: TypeAlias = "list[str | Image]"


class Graphs(NamedTuple):
    encoder: Graph  # has a row for each patch
    projector: Graph  # and this for each token. Its inputs are the other's outputs


class Tower(Architecture):
    """A setting is `minor` if a picture means the same to a runtime that passes over it."""

    projector_type: ClassVar[str]  # what an mmproj calls it
    wholes: ClassVar[tuple[Whole, ...]]  # of each family, the first is written
    hf_tower: ClassVar[str]  # what the names of its tensors start with in a folder
    hf_layers: ClassVar[str]  # and after that, those of the layers
    activations: ClassVar[Mapping[str, object]] = ACTIVATIONS
    marker: ClassVar[str]  # the token that a chat template gives for a picture
    frame: ClassVar[tuple[str, str]] = ("", "")  # and those that it gives around it
    placeholder: ClassVar[str]  # the token whose embedding each of the picture's replaces
    line_breaks: ClassVar[str] = ""  # a token that stands between the lines of its grid
    token_keys: ClassVar[Mapping[str, str]] = {}  # config.json's keys for the ids of other tokens
    token_roles: ClassVar[Mapping[str, str]] = {}  # and tokenizer_config.json's for their text
    normalises_by_default: ClassVar[bool] = True
    usual_gelu: ClassVar[str] = TANH_GELU  # since an mmproj does not say which
    transposed: ClassVar[tuple[str, ...]] = ()  # matrices that are [in, out], and so stay floats
    weights_type: ClassVar[type[Weights]] = Weights

    hf = FolderRules(
        fixed={
            f"{VISION}.num_channels": (3,),
            f"{PROCESSOR}.do_resize": (True,),
            f"{PROCESSOR}.do_rescale": (True,),
            f"{PROCESSOR}.rescale_factor": (1 / 255,),
            f"{PROCESSOR}.do_center_crop": (False,),
        },
        harmless=("*_type", "*_class", "do_convert_rgb", "do_pad", "d*_format", "default_to_*"),
    )
    gguf = GgufRules(harmless=("has_*", "audio.*", "*projector_type", "*_length", "use_*"))

    embedding_length: int = setting(gguf="vision.embedding_length", hf=f"{VISION}.hidden_size")
    feed_forward_length: int = setting(
        gguf="vision.feed_forward_length",
        hf=f"{VISION}.intermediate_size",
        measured=("v.blk.0.ffn_up.weight", 0),
    )
    layer_count: int = setting(gguf="vision.block_count", hf=f"{VISION}.num_hidden_layers")
    head_count: int = setting(
        gguf="vision.attention.head_count", hf=f"{VISION}.num_attention_heads"
    )
    norm_eps: float = setting(gguf="vision.attention.layer_norm_epsilon", default=1e-6)
    activation: str = setting(hf=f"{VISION}.hidden_act", default=TANH_GELU, minor=True)
    patch_size: int = setting(gguf="vision.patch_size", hf=f"{VISION}.patch_size")
    merge: int = setting(default=1)  # the side of the square of patches that makes a token
    output_length: int = setting(gguf="vision.projection_dim")  # the language model's width
    placeholder_id: int | None = setting(
        hf="image_token_id", default=None, may_be_zero=True, minor=True
    )
    resample: int = setting(
        hf=f"{PROCESSOR}.resample", default=BICUBIC, may_be_zero=True, minor=True
    )
    mean: tuple[float, ...] = setting(
        gguf="vision.image_mean", hf=f"{PROCESSOR}.image_mean", default=(0.5,) * 3, may_be_zero=True
    )
    std: tuple[float, ...] = setting(
        gguf="vision.image_std", hf=f"{PROCESSOR}.image_std", default=(0.5,) * 3
    )

    def check(self) -> None:
        self.mean = self._for_each_colour(self.mean)
        self.std = self._for_each_colour(self.std)
        if self.activation not in self.activations:
            raise SettingError(f"its activation cannot be {self.activation!r:.40}")
        if self.resample >= FILTERS:
            raise SettingError(f"pillow has no filter number {self.resample}")
        if self.embedding_length % self.head_count or self.unit > MAX_SIDE:
            raise SettingError("its heads do not divide its width, or its patches are too large")

    @staticmethod
    def _for_each_colour(values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) not in (1, 3):
            raise SettingError(f"a picture has 3 colours, and not {len(values)}")
        return tuple(map(as_float32, (values * 3)[:3]))

    @classmethod
    def implied_by(cls, language: Checkpoint) -> Values:
        """The settings that follow from the language model, where a file does not have them."""
        ids = language.vocabulary.ids if language.vocabulary else {}
        width = language.config["embedding_length"]
        return {"output_length": width, "placeholder_id": ids.get(cls.placeholder)}

    @property
    def families(self) -> list[str]:
        """Of the language models that it serves."""
        return list(dict.fromkeys(whole.family for whole in self.wholes))

    @property
    def unit(self) -> int:
        """The side of a token, in pixels."""
        return self.patch_size * self.merge

    @property
    def heads(self) -> Heads:
        return Heads(self.head_count, self.head_count, self.embedding_length // self.head_count)

    @property
    def merged_length(self) -> int:
        return self.embedding_length * self.merge**2

    def kernel(self, hf: str | None, *, bias: bool = False) -> Weight:
        shape = (self.embedding_length, 3, self.patch_size, self.patch_size)
        return Weight("patch_embd", shape, hf, bias=bias)

    # The modules.

    def rms_norm(self, name: str, hf: str) -> Module:
        return RmsNorm(Weight(name, (self.embedding_length,), hf), self.norm_eps)

    def layer_norm(self, name: str, hf: str, width: int = 0) -> Module:
        gain = Weight(name, (width or self.embedding_length,), hf, bias=True)
        return LayerNorm(gain, self.norm_eps)

    def embedding(self) -> Module:
        raise NotImplementedError

    def block(self, index: int) -> Module:
        raise NotImplementedError

    def last_norm(self) -> Module:
        """Its weights have whole names."""
        return IDENTITY

    def projectors(self) -> dict[str, Module]:
        """By the node that each reads. Their weights have whole names too."""
        raise NotImplementedError

    @cached_property
    def _parts(self) -> list[tuple[Module, str, str]]:
        """Each module, with what its names start with for us and in a folder."""
        layers = self.hf_tower + self.hf_layers
        return [
            (self.embedding(), PREFIX, self.hf_tower),
            *(
                (self.block(index), PREFIX + layer_prefix(index), f"{layers}{index}.")
                for index in range(self.layer_count)
            ),
            (self.last_norm(), "", ""),
            *((module, "", "") for module in self.projectors().values()),
        ]

    def weights(self) -> list[Weight]:
        return [row.under(ours, hf) for part, ours, hf in self._parts for row in part.weights()]

    def packings(self) -> list[Packing]:
        return [way.under(ours, hf) for part, ours, hf in self._parts for way in part.packings()]

    # The forward pass.

    def graphs(self, tensors: Mapping[str, Tensor]) -> Graphs:
        w = self.weights_type({name.removeprefix(PREFIX): each for name, each in tensors.items()})
        x = w.name(EMBEDDED, self.embedding()(ops.Input(3 * self.patch_size**2, PATCHES), w))
        for index in range(self.layer_count):
            layer = w.layer(index)
            x = layer.name(LAYER_RESULT, self.block(index)(x, layer))
        whole = self.weights_type(tensors)
        w.name(ENCODED, self.last_norm()(x, whole))
        projected = {
            name: projector(ops.Input(self.merged_length, name), whole)
            for name, projector in self.projectors().items()
        }
        return Graphs(Graph({name: w.nodes[name] for name in projected}, w.nodes), Graph(projected))

    def merged(self, rows: Floats) -> Floats:
        """From a row for each patch to one for each token."""
        return rows.reshape(-1, self.merged_length)

    def position_inputs(self, grid: Grid, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        raise NotImplementedError

    def inputs(self, pixels: Array, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        """For the bytes of a view, as [height, width, colour]."""
        grid = self.grid_of(pixels)
        mean, std = np.array([self.mean, self.std], np.float32)
        values = (pixels.astype(np.float32) / 255 - mean) / std
        return {
            PATCHES: patches(values, self.patch_size, grid),
            WHOLE_BOUNDS: grid._replace(window=None).bounds(),
            **self.position_inputs(grid, tensors),
        }

    # From a picture to a prompt.

    def grid(self, view: Size) -> Grid:
        return Grid(view.height // self.unit, view.width // self.unit, self.merge)

    def grid_of(self, pixels: Array) -> Grid:
        return self.grid(Size(pixels.shape[1], len(pixels)))

    def pieces(self, picture: "Image") -> Pieces:
        """What takes the marker's place: text, and the views that the tower is shown."""
        raise NotImplementedError

    def entries(self) -> Sequence[str]:
        """For each projector, the language model's node that takes its result."""
        return [EMBEDDED]

    def is_mutual(self, attention: ops.Attention) -> bool:
        """Whether a picture's tokens all see each other in that layer of the language model."""
        return False

    @property
    def most_mutual_tokens(self) -> int:
        """Of one picture. The language model takes them in one batch."""
        return 0

    def stand_in(self, language: Checkpoint) -> int | None:
        """The id under which the language model looks up a picture's tokens, if not their own."""
        return None

    # What is not stored key for key.

    @classmethod
    def before_hf(cls, keys: Keys) -> Values:
        """Settings without a key of their own, which the others cannot be checked without."""
        return {}

    def processor_keys(self) -> Values:
        """Those of processor_config.json, beside the settings for pictures."""
        raise NotImplementedError

    def language_tensors(self, language: Checkpoint) -> dict[str, Tensor]:
        """What an mmproj repeats of the language model."""
        return {}

    def misfits(self, language: Checkpoint) -> Iterator[str]:
        """Why it cannot be that model's tower."""
        width = language.config["embedding_length"]
        if language.architecture not in self.families:
            fitting = " or ".join(self.families)
            yield f"it is for {fitting}, and the model is {language.architecture}"
        elif width != self.output_length:
            yield f"it gives {self.output_length} values for a token, and the model takes {width}"

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        processor, key = keys.locate(f"{PROCESSOR}.do_normalize")
        if processor.get(key, self.normalises_by_default):
            return {}
        return {"mean": (0.0,) * 3, "std": (1.0,) * 3}

    def to_hf(self) -> Values:
        """By their paths. `from_hf` reads them."""
        return {f"{PROCESSOR}.do_normalize": (self.mean, self.std) != ((0,) * 3, (1,) * 3)}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        if keys.get("use_silu", False):
            return {"activation": "silu"}
        return {"activation": self.usual_gelu} if keys.get("use_gelu", False) else {}

    def to_gguf(self) -> Values:
        kind = "use_silu" if self.activation == "silu" else "use_gelu"
        return {"has_vision_encoder": True, "projector_type": self.projector_type, kind: True}
