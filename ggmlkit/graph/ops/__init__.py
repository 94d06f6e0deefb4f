"""The nodes of a graph. Each stands for a float32 matrix with a row for each token of a batch.

An op's `formula` is NumPy, and defines it. The jit backend's kernels are tested against that.
Its `gradient` serves calibration, and is tested against differences of the formula.
"""

from .activations import (
    Clamp,
    ClampedSwiGlu,
    Gate,
    GatedAdd,
    GeGlu,
    Gelu,
    ReluSquared,
    SoftCap,
    SwiGlu,
)
from .attention import Attention, Caching, ChooseBlocks
from .basic import (
    Bias,
    Constant,
    Embed,
    Gain,
    Gradients,
    MatMul,
    Mix,
    Node,
    Outputs,
    Product,
    Rotate,
    Scale,
    Slice,
    Times,
)
from .experts import Combine, Deal, ExpertBias, ExpertGain, ExpertMatMul, Route, by_expert
from .inputs import Input, IsText, PictureBounds, PictureRows
from .ngrams import NgramEmbed
from .norms import ClipLength, LayerNorm, RmsNorm
from .positions import AddPositions, Angles, Rope, SmoothTemperature, Temperature
from .recurrent import Convolution, DeltaRule, Recurrent, Scan
from .runs import Agreement, GatedCopies, Join, Pool, Repeat, SumOfRuns
from .texts import Lookup, PoolTexts, TextBounds

__all__ = [
    "AddPositions",
    "Agreement",
    "Angles",
    "Attention",
    "Bias",
    "Caching",
    "ChooseBlocks",
    "Clamp",
    "ClampedSwiGlu",
    "ClipLength",
    "Combine",
    "Constant",
    "Convolution",
    "Deal",
    "DeltaRule",
    "Embed",
    "ExpertBias",
    "ExpertGain",
    "ExpertMatMul",
    "Gain",
    "Gate",
    "GatedAdd",
    "GatedCopies",
    "GeGlu",
    "Gelu",
    "Gradients",
    "Input",
    "IsText",
    "Join",
    "LayerNorm",
    "Lookup",
    "MatMul",
    "Mix",
    "NgramEmbed",
    "Node",
    "Outputs",
    "PictureBounds",
    "PictureRows",
    "Pool",
    "PoolTexts",
    "Product",
    "Recurrent",
    "ReluSquared",
    "Repeat",
    "RmsNorm",
    "Rope",
    "Rotate",
    "Route",
    "Scale",
    "Scan",
    "Slice",
    "SmoothTemperature",
    "SoftCap",
    "SumOfRuns",
    "SwiGlu",
    "Temperature",
    "TextBounds",
    "Times",
    "by_expert",
]
