"""The ops that sum up the tokens so far in a state of a fixed size."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch, Span
from .activations import sigmoid, silu
from .basic import Node


@dataclass(eq=False)
class Recurrent(Node):
    """Its state is zero at the start of a sequence."""

    needs_every_token = True

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def advance(self, *state_and_inputs: Any, **_: Any) -> Array:
        """The rows of one sequence. It changes the state in place."""
        raise NotImplementedError

    def formula(self, batch: Batch, *inputs: Array) -> Array:
        return batch.by_span(self._advance_span, *inputs)

    def _advance_span(self, span: Span, *inputs: Array) -> Array:
        if span.cache is None:
            return self.advance(np.zeros(self.state_shape, np.float32), *inputs)
        return self.advance(span.cache.states.of(self), *inputs)


@dataclass(eq=False)
class Convolution(Recurrent):
    """Each column's weighted sum over the last few tokens, whose rows are its state."""

    x: Node
    taps: Floats  # [tokens, columns], the oldest first
    bias: Floats | None = None
    activated: bool = True  # by silu
    dilation: int = 1  # from each of those tokens to the next
    # What a token adds to the taps of each head's columns: [heads, tokens], the newest first.
    own_taps: Node | None = None

    def _width(self) -> int:
        assert self.taps.shape[1] == self.x.width and self.x.width % self.heads == 0
        return self.x.width

    @property
    def heads(self) -> int:
        return self.own_taps.width // len(self.taps) if self.own_taps else 1

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (len(self.taps) - 1) * self.dilation + 1, self.width

    def advance(self, state: Array, x: Array, own_taps: Array | None = None) -> Array:
        rows = np.concatenate([state[1:], x])
        state[:] = rows[-len(state) :]
        total = np.zeros_like(x) + (0 if self.bias is None else self.bias)
        for age, tap in enumerate(self.taps):
            if own_taps is not None:
                by_head = own_taps.reshape(len(x), self.heads, -1)[..., -1 - age]
                tap = tap + by_head.repeat(self.width // self.heads, axis=1)
            total += tap * rows[age * self.dilation :][: len(x)]
        return silu(total) if self.activated else total


@dataclass(eq=False)
class DeltaRule(Recurrent):
    """Gated delta-rule attention. Each value head keeps a matrix S that maps keys to values:

        S *= exp(rate * softplus(alpha))                forget
        S += k (v - k S) sigmoid(beta)                  correct what S says of this key
        out = q S / sqrt(key size)

    q and k are scaled to length 1. Value heads go round the key heads, or are `grouped` by them.
    """

    qkv: Node
    alpha: Node
    beta: Node
    rates: Floats
    key_heads: int
    key_size: int
    grouped: bool = False

    def _width(self) -> int:
        assert self.alpha.width == self.beta.width == len(self.rates)
        return self.qkv.width - 2 * self.key_heads * self.key_size

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.rates), self.key_size, self.width // len(self.rates)

    def _unit_rows(self, x: Array) -> Array:
        """[token, value head, 1, key size]"""
        heads = np.arange(len(self.rates)) % self.key_heads
        if self.grouped:
            heads.sort()
        rows = x.reshape(len(x), self.key_heads, 1, -1)[:, heads]
        unit: Array = rows / np.sqrt(np.sum(rows * rows, axis=-1, keepdims=True) + 1e-6)
        return unit

    def advance(self, state: Array, qkv: Array, alpha: Array, beta: Array) -> Array:
        key_width = self.key_heads * self.key_size
        q, k, v = np.split(qkv, [key_width, 2 * key_width], axis=1)
        q = self._unit_rows(q) * self.key_size**-0.5
        k = self._unit_rows(k)
        v = v.reshape(len(v), len(state), 1, -1)
        kept = np.exp(self.rates * np.logaddexp(0, alpha))[..., None, None]
        strength = sigmoid(beta)[..., None, None]
        out = np.empty_like(v)
        for t in range(len(v)):
            state *= kept[t]
            state += k[t].swapaxes(1, 2) * ((v[t] - k[t] @ state) * strength[t])
            out[t] = q[t] @ state
        return out.reshape(len(v), -1)


@dataclass(eq=False)
class Scan(Recurrent):
    """Mamba 2's state space. Each head keeps a matrix S, and its group of heads shares b and c:

    dt = softplus(step), within the limits
    S = S exp(rate * dt) + b x dt
    out = c S + skip * x
    """

    xbc: Node  # each head's x, each group's b, and each group's c
    steps: Node
    rates: Floats
    skips: Floats
    groups: int
    state_size: int
    least_step: float = 0.0
    greatest_step: float = math.inf

    def _width(self) -> int:
        assert self.steps.width == len(self.rates) == len(self.skips)
        assert len(self.rates) % self.groups == 0
        return self.xbc.width - 2 * self.groups * self.state_size

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.rates), self.state_size, self.width // len(self.rates)

    def _by_head(self, of_groups: Array) -> Array:
        """[token, head, 1, state size]"""
        rows = of_groups.reshape(len(of_groups), self.groups, 1, self.state_size)
        return rows.repeat(len(self.rates) // self.groups, axis=1)

    def advance(self, state: Array, xbc: Array, steps: Array) -> Array:
        x = xbc[:, : self.width].reshape(len(xbc), len(state), 1, -1)
        b, c = map(self._by_head, np.split(xbc[:, self.width :], 2, axis=1))
        dt = np.clip(np.logaddexp(0, steps), self.least_step, self.greatest_step)
        kept = np.exp(self.rates * dt)[..., None, None]
        added = x * dt[..., None, None]
        out: Array = x * self.skips[:, None, None]
        for t in range(len(x)):
            state *= kept[t]
            state += b[t].swapaxes(1, 2) * added[t]
            out[t] += c[t] @ state
        return out.reshape(len(x), -1)
