"""The nodes of a graph. Each stands for a float32 matrix with one row for each token of a batch."""

from dataclasses import dataclass

from ..quant import Array, Floats
from ..registry import Tensor


class Node:
    width: int

    def __post_init__(self) -> None:
        self.inputs = [value for value in vars(self).values() if isinstance(value, Node)]
        self.width = self._width()

    def _width(self) -> int:
        return self.inputs[0].width

    def __add__(self, other: "Node") -> "Node":
        return Mix(self, other)

    def __mul__(self, factor: float) -> "Node":
        return self if factor == 1 else Scale(self, float(factor))

    def __matmul__(self, weight: Tensor) -> "Node":
        return MatMul(self, weight)

    def split(self, *widths: int) -> list["Node"]:
        """Consecutive columns, such as the Q, K and V of a fused product. The pattern repeats to the last column."""
        runs = self.width // sum(widths)
        return [Slice(self, sum(widths[:n]), width, runs) for n, width in enumerate(widths)]


@dataclass(eq=False)
class Embed(Node):
    """Each token's row of a table; or the row of the token before it, and zeros for the first."""

    table: Tensor
    previous: bool = False

    def _width(self) -> int:
        return self.table.width


@dataclass(eq=False)
class Angles(Node):
    """The cosines, then the sines, of each token's position times each frequency, times an amplitude."""

    frequencies: Array
    amplitude: float = 1.0
    bf16: bool = False
    # LongRoPE: other frequencies serve all the positions of a sequence that is longer than this.
    training_length: int = 0
    long_frequencies: Array | None = None

    def _width(self) -> int:
        return 2 * len(self.frequencies)

    def is_long(self, length: int) -> bool:
        return self.long_frequencies is not None and length > self.training_length


@dataclass(eq=False)
class AddPositions(Node):
    """x plus the row of a learned table that belongs to each token's position."""

    x: Node
    table: Floats


@dataclass(eq=False)
class Product(Node):
    x: Node
    weight: Tensor


@dataclass(eq=False)
class MatMul(Product):
    """x times the transpose of a weight matrix [out, in]."""

    def _width(self) -> int:
        assert self.weight.width == self.x.width, "kernels trust the shapes"
        return self.weight.shape[0]


@dataclass(eq=False)
class Bias(Node):
    x: Node
    bias: Floats


@dataclass(eq=False)
class Gain(Node):
    x: Node
    gain: Floats


@dataclass(eq=False)
class Slice(Node):
    """`count` columns from `start` on, of each of some equal runs, such as heads."""

    x: Node
    start: int
    count: int
    runs: int = 1

    def _width(self) -> int:
        assert self.start + self.count <= self.x.width // self.runs, "kernels trust the shapes"
        return self.count * self.runs


@dataclass(eq=False)
class RmsNorm(Node):
    """Each run of len(gain) values over its root mean square, times the gain."""

    x: Node
    gain: Floats
    eps: float


@dataclass(eq=False)
class LayerNorm(Node):
    """x less its mean, over its standard deviation, times the gain, plus the bias."""

    x: Node
    gain: Floats
    bias: Floats
    eps: float


@dataclass(eq=False)
class Rope(Node):
    """Turns pairs of the first values of each head, one pair for each angle: neighbours, or one from each half."""

    x: Node
    angles: Node
    head_size: int
    halves: bool = False


@dataclass(eq=False)
class Attention(Node):
    """Causal attention over the cache, to which it first adds k and v. Nodes with the same k and v share theirs."""

    q: Node
    k: Node
    v: Node
    head_size: int
    scale: float  # of the scores
    window: int | None = None  # keys that a token sees, its own included
    cap: float | None = None  # a soft cap on the scores
    slopes: Floats | None = None  # ALiBi: what each query head's scores lose for each position of distance
    sinks: Floats | None = None  # for each query head, the score of one more key, whose value is zero

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size


class Recurrent(Node):
    """It sums up the tokens so far in a state of a fixed size, which is zero at the start of a sequence."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError


@dataclass(eq=False)
class Convolution(Recurrent):
    """silu of each column's weighted sum over the last few tokens. `taps` is [tokens, columns], the oldest first."""

    x: Node
    taps: Floats

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.taps.shape


@dataclass(eq=False)
class DeltaRule(Recurrent):
    """Gated delta-rule attention. Each value head keeps a matrix S that maps keys to values:

        S *= exp(rate * softplus(alpha))                forget
        S += k (v - k S) sigmoid(beta)                  correct what S says of this key
        out = q S / sqrt(key size)

    q and k are scaled to length 1. Value head h takes those of head h % key_heads.
    """

    qkv: Node
    alpha: Node
    beta: Node
    rates: Floats
    key_heads: int
    key_size: int

    def _width(self) -> int:
        return self.qkv.width - 2 * self.key_heads * self.key_size

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.rates), self.key_size, self.width // len(self.rates)


@dataclass(eq=False)
class Route(Node):
    """The numbers of the `used` experts with the highest logits, and then their shares.

    The shares are a softmax, over the chosen if `normalised` and otherwise over all, times each expert's gain.
    """

    logits: Node
    used: int
    normalised: bool
    gains: Floats

    def _width(self) -> int:
        assert self.used <= self.logits.width == len(self.gains), "kernels trust the shapes"
        return 2 * self.used


@dataclass(eq=False)
class ExpertMatMul(Product):
    """The products with the chosen matrices of [experts, out, in], side by side, each in a slot of its own.

    x is one input for them all, or has slots too.
    """

    route: Node

    @property
    def used(self) -> int:
        return self.route.width // 2

    @property
    def slots_in(self) -> int:
        return self.x.width // self.weight.width

    def _width(self) -> int:
        assert self.x.width in (self.weight.width, self.used * self.weight.width), "kernels trust the shapes"
        return self.used * self.weight.shape[1]


@dataclass(eq=False)
class ExpertBias(Node):
    """Each slot plus its expert's row."""

    x: Node
    route: Node
    biases: Floats


@dataclass(eq=False)
class Combine(Node):
    """The sum of the slots, each times its share."""

    x: Node
    route: Node

    def _width(self) -> int:
        return self.x.width // (self.route.width // 2)


@dataclass(eq=False)
class Mix(Node):
    x: Node
    y: Node
    x_share: float = 1.0
    y_share: float = 1.0


@dataclass(eq=False)
class Scale(Node):
    x: Node
    factor: float


@dataclass(eq=False)
class Temperature(Node):
    """x * (1 + strength * log(1 + position // period)), which keeps attention sharp in a long context."""

    x: Node
    strength: float
    period: int


@dataclass(eq=False)
class Clamp(Node):
    x: Node
    limit: float


@dataclass(eq=False)
class SwiGlu(Node):
    """gate * sigmoid(gate) * up"""

    gate: Node
    up: Node


@dataclass(eq=False)
class ClampedSwiGlu(Node):
    """gate * sigmoid(slope * gate) * (up + 1), with the gate at most `limit`, and up within it either way."""

    gate: Node
    up: Node
    slope: float
    limit: float


@dataclass(eq=False)
class Gate(Node):
    """x * sigmoid(gate). The gate has a value for each of x's, or one for them all."""

    x: Node
    gate: Node

    @property
    def shared(self) -> bool:
        return self.gate.width == 1


@dataclass(eq=False)
class GeGlu(Node):
    """gelu(gate) * up"""

    gate: Node
    up: Node
    exact: bool


@dataclass(eq=False)
class Gelu(Node):
    """x times the normal distribution function of x: exactly, or by the approximation with tanh."""

    x: Node
    exact: bool


@dataclass(eq=False)
class ReluSquared(Node):
    x: Node


@dataclass(eq=False)
class GatedAdd(Node):
    """x + gain * sigmoid(gates . the first values of control) * y, with one row of `gates` for each head."""

    x: Node
    y: Node
    control: Node
    gates: Floats
    gain: float


@dataclass(eq=False)
class SoftCap(Node):
    """cap * tanh(x / cap), of the first `count` values."""

    x: Node
    cap: float
    count: int

    def _width(self) -> int:
        return self.count


@dataclass(eq=False)
class Concatenation(Node):
    """Their columns side by side."""

    parts: tuple[Node, ...]

    def __post_init__(self) -> None:
        self.inputs, self.width = list(self.parts), sum(part.width for part in self.parts)


@dataclass(eq=False)
class Outputs(Node):
    """Only the last tokens of the batch, whose logits are wanted."""

    x: Node
