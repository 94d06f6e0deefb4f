"""The nodes of a graph. Each stands for a float32 matrix with a row for each token of a batch.

An op's `formula` is NumPy, and defines it. The jit backend's kernels are tested against that.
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
from .attention import Attention
from .basic import Bias, Embed, Gain, MatMul, Mix, Node, Outputs, Product, Rotate, Scale, Slice
from .experts import Combine, ExpertBias, ExpertMatMul, Route, by_expert
from .norms import LayerNorm, RmsNorm
from .positions import AddPositions, Angles, Rope, Temperature
from .recurrent import Convolution, DeltaRule, Recurrent

__all__ = [
    "AddPositions",
    "Angles",
    "Attention",
    "Bias",
    "Clamp",
    "ClampedSwiGlu",
    "Combine",
    "Convolution",
    "DeltaRule",
    "Embed",
    "ExpertBias",
    "ExpertMatMul",
    "Gain",
    "Gate",
    "GatedAdd",
    "GeGlu",
    "Gelu",
    "LayerNorm",
    "MatMul",
    "Mix",
    "Node",
    "Outputs",
    "Product",
    "Recurrent",
    "ReluSquared",
    "RmsNorm",
    "Rope",
    "Rotate",
    "Route",
    "Scale",
    "Slice",
    "SoftCap",
    "SwiGlu",
    "Temperature",
    "by_expert",
]
