"""Mamba 2 in place of attention, and the settings of a family that has it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..checkpoint import Tensor
from ..checkpoint.views import NEGATED_EXP
from ..graph import ops
from ..graph.ops import Node
from .architecture import Values
from .blocks import Module
from .hybrid import Hybrid
from .keys import Keys
from .norms import RmsNorm
from .settings import MAX_FLOAT, SettingError, setting
from .short_convolution import convolved, taps_weight
from .weights import Weight, Weights

LIMITS = "time_step_limit"
INFINITY = {"__float__": "Infinity"}  # as transformers saves it
MAX_STATE = 1 << 26  # values in one layer


@dataclass(frozen=True)
class Mamba(Module):
    config: "MambaHybrid"
    hf: str

    @property
    def inner(self) -> int:
        return self.config.state_heads * self.config.state_head_size

    @property
    def channels(self) -> int:
        """Of x, b and c, which the convolution takes together."""
        return self.inner + 2 * self.config.state_groups * self.config.state_size

    def _norm(self) -> RmsNorm:
        groups = self.config.state_groups
        gain = Weight("ssm_norm", (groups, self.inner // groups), "norm", hf_shape=(self.inner,))
        return RmsNorm(gain, self.config.norm_eps, groups)

    def weights(self) -> list[Weight]:
        config = self.config
        width = config.embedding_length
        heads = config.state_heads
        projected = self.inner + self.channels + heads
        taps = config.convolution_length
        rows = [
            Weight("ssm_in", (projected, width), "in_proj", bias=config.projection_bias),
            taps_weight("ssm_conv1d", "conv1d", self.channels, taps, bias=config.convolution_bias),
            Weight("ssm_dt.bias", (heads,), "dt_bias", suffix=""),
            Weight("ssm_a", (heads, 1), "A_log", NEGATED_EXP, suffix="", hf_shape=(heads,)),
            Weight("ssm_d", (heads, 1), "D", suffix="", hf_shape=(heads,)),
            self._norm().gain,
            Weight("ssm_out", (width, self.inner), "out_proj", bias=config.projection_bias),
        ]
        return [row.under("", f"{self.hf}.") for row in rows]

    def __call__(self, x: Node, w: Weights) -> Node:
        config = self.config
        gate, xbc, steps = w.linear(x, "ssm_in").split(
            self.inner, self.channels, config.state_heads
        )
        recalled = ops.Scan(
            convolved(xbc, w, "ssm_conv1d"),
            ops.Bias(steps, w.values("ssm_dt.bias")),
            w.values("ssm_a").ravel(),
            w.values("ssm_d").ravel(),
            config.state_groups,
            config.state_size,
            config.least_time_step,
            config.greatest_time_step or math.inf,
        )
        return w.linear(self._norm()(ops.SwiGlu(gate, recalled), w), "ssm_out")


class MambaHybrid(Hybrid):
    gguf = Hybrid.gguf.extend(required=("ssm.*",))
    convolution_length: int = setting(gguf="ssm.conv_kernel")
    state_size: int = setting(gguf="ssm.state_size")
    state_groups: int = setting(gguf="ssm.group_count")
    state_heads: int = setting(gguf="ssm.time_step_rank")
    state_head_size: int = setting(default=1)
    convolution_bias: bool = setting(default=True)
    # llama.cpp has none of these.
    projection_bias: bool = setting(default=False)
    least_time_step: float = setting(default=0.0, may_be_zero=True)
    greatest_time_step: float | None = setting(default=None)

    def check(self) -> None:
        super().check()
        if self.state_heads % self.state_groups:
            raise SettingError(f"{self.state_heads} heads cannot form {self.state_groups} groups")
        if self.state_heads * self.state_head_size * self.state_size > MAX_STATE:
            raise SettingError(f"a Mamba layer's state has more than {MAX_STATE:,} values")

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        limits = keys.get(LIMITS, [0.0, INFINITY])
        if len(limits) != 2:
            raise keys.wrong(LIMITS, "two numbers")
        least, greatest = limits
        is_endless = greatest == INFINITY or (type(greatest) is float and greatest > MAX_FLOAT)
        return super().from_hf(keys, tensors) | {
            "least_time_step": least,
            "greatest_time_step": None if is_endless else greatest,
        }

    def to_hf(self) -> Values:
        if not (self.least_time_step or self.greatest_time_step):
            return super().to_hf()
        limits = [self.least_time_step, self.greatest_time_step or INFINITY]
        return super().to_hf() | {LIMITS: limits}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        head_size, uneven = divmod(keys.size("ssm.inner_size"), self.state_heads)
        if uneven:
            raise keys.wrong("ssm.inner_size", "a multiple of ssm.time_step_rank")
        return super().from_gguf(keys, tensors) | {
            "state_head_size": head_size,
            "convolution_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        }

    def to_gguf(self) -> Values:
        return super().to_gguf() | {"ssm.inner_size": self.state_heads * self.state_head_size}
