"""The ops that sum up the tokens so far in a state of a fixed size."""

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
    """silu of each column's weighted sum over the last few tokens, whose rows are its state."""

    x: Node
    taps: Floats  # [tokens, columns], the oldest first

    def _width(self) -> int:
        assert self.taps.shape[1] == self.x.width
        return self.x.width

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.taps.shape

    def advance(self, state: Array, x: Array) -> Array:
        rows = np.concatenate([state[1:], x])
        state[:] = rows[-len(state) :]
        terms = [tap * rows[age : age + len(x)] for age, tap in enumerate(self.taps)]
        return silu(np.sum(terms, axis=0))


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
        assert self.alpha.width == self.beta.width == len(self.rates)
        return self.qkv.width - 2 * self.key_heads * self.key_size

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.rates), self.key_size, self.width // len(self.rates)

    def _unit_rows(self, x: Array) -> Array:
        """[token, value head, 1, key size]"""
        heads = np.arange(len(self.rates)) % self.key_heads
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
