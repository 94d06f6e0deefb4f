"""The ops that sum up the tokens so far in a state of a fixed size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch, Span
from .activations import sigmoid, sigmoid_slope, silu, silu_slope
from .basic import Gradients, Node
from .norms import norm_gradient

SAVED_EVERY = 16  # tokens, of the states that a gradient goes back through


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

    def _backwards(
        self, step: Callable[[Array, int], object], count: int
    ) -> Iterator[tuple[int, Array, Array]]:
        """From the last token to the first, each with the state before it and that after.

        Only some are kept on the way there, and those between are computed again.
        """
        state = np.zeros(self.state_shape, np.float32)
        saved = {}
        for t in range(count):
            if t % SAVED_EVERY == 0:
                saved[t] = state.copy()
            step(state, t)
        while saved:
            first, state = saved.popitem()
            tokens = range(first, min(count, first + SAVED_EVERY))
            states = [state]
            for t in tokens:
                states.append(states[-1].copy())
                step(states[-1], t)
            yield from reversed([*zip(tokens, states, states[1:])])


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

    def _terms(self, count: int, own_taps: Array | None) -> Iterator[tuple[Array, slice]]:
        """Each tap, and what it weighs of the earlier rows followed by the new ones."""
        for age, tap in enumerate(self.taps):
            if own_taps is not None:
                by_head = own_taps.reshape(count, self.heads, -1)[..., -1 - age]
                tap = tap + by_head.repeat(self.width // self.heads, axis=1)
            yield tap, slice(age * self.dilation, age * self.dilation + count)

    def _sum(self, rows: Array, count: int, own_taps: Array | None) -> Array:
        total = np.zeros_like(rows[:count]) + (0 if self.bias is None else self.bias)
        for tap, weighed in self._terms(count, own_taps):
            total += tap * rows[weighed]
        return total

    def advance(self, state: Array, x: Array, own_taps: Array | None = None) -> Array:
        rows = np.concatenate([state[1:], x])
        state[:] = rows[-len(state) :]
        total = self._sum(rows, len(x), own_taps)
        return silu(total) if self.activated else total

    def gradient(
        self, batch: Batch, g: Array, x: Array, own_taps: Array | None = None
    ) -> Gradients:
        rows = np.pad(x, [(self.state_shape[0] - 1, 0), (0, 0)])
        if self.activated:
            g = g * silu_slope(self._sum(rows, len(x), own_taps))
        at_rows = np.zeros_like(rows)
        at_taps = []
        for tap, weighed in self._terms(len(x), own_taps):
            at_rows[weighed] += g * tap
            at_taps.append((g * rows[weighed]).reshape(len(x), self.heads, -1).sum(axis=2))
        yield self.x, at_rows[-len(x) :]
        if self.own_taps:
            yield self.own_taps, np.stack(at_taps[::-1], axis=2).reshape(len(x), -1)


def _by_head_dot(a: Array, b: Array) -> Array:
    dots: Array = np.vecdot(a.reshape(len(a), 1, 1, -1), b.reshape(len(b), 1, 1, -1))
    return dots


class _Delta(NamedTuple):
    """Each is [token, value head, 1, its size]."""

    q: Array
    k: Array
    v: Array
    kept: Array
    strength: Array

    def step(self, state: Array, t: int) -> None:
        state *= self.kept[t]
        state += self.k[t].mT * ((self.v[t] - self.k[t] @ state) * self.strength[t])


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

    @property
    def _key_head_of(self) -> Array:
        """For each value head."""
        heads = np.arange(len(self.rates)) % self.key_heads
        return np.sort(heads) if self.grouped else heads

    def _split(self, qkv: Array) -> list[Array]:
        key_width = self.key_heads * self.key_size
        return np.split(qkv, [key_width, 2 * key_width], axis=1)

    def _unit_rows(self, x: Array) -> Array:
        """[token, value head, 1, key size]"""
        rows = x.reshape(len(x), self.key_heads, 1, -1)[:, self._key_head_of]
        unit: Array = rows / np.sqrt(np.sum(rows * rows, axis=-1, keepdims=True) + 1e-6)
        return unit

    def _unit_gradient(self, g: Array, x: Array) -> Array:
        at_unit = np.zeros((len(x), self.key_heads, self.key_size), np.float32)
        for head, key_head in enumerate(self._key_head_of):
            at_unit[:, key_head] += g[:, head, 0]
        at_rows = norm_gradient(at_unit, x.reshape(at_unit.shape), 1e-6 / self.key_size)
        at_x: Array = at_rows.reshape(x.shape) * self.key_size**-0.5
        return at_x

    def _terms(self, qkv: Array, alpha: Array, beta: Array) -> _Delta:
        q, k, v = self._split(qkv)
        return _Delta(
            q=self._unit_rows(q) * self.key_size**-0.5,
            k=self._unit_rows(k),
            v=v.reshape(len(v), len(self.rates), 1, -1),
            kept=np.exp(self.rates * np.logaddexp(0, alpha))[..., None, None],
            strength=sigmoid(beta)[..., None, None],
        )

    def advance(self, state: Array, qkv: Array, alpha: Array, beta: Array) -> Array:
        terms = self._terms(qkv, alpha, beta)
        out = np.empty_like(terms.v)
        for t in range(len(out)):
            terms.step(state, t)
            out[t] = terms.q[t] @ state
        return out.reshape(len(out), -1)

    def gradient(self, batch: Batch, g: Array, qkv: Array, alpha: Array, beta: Array) -> Gradients:
        q, k, v, kept, strength = terms = self._terms(qkv, alpha, beta)
        at = _Delta(*map(np.empty_like, terms))
        at_state = np.zeros(self.state_shape, np.float32)
        g = g.reshape(v.shape)
        for t, before, after in self._backwards(terms.step, len(g)):
            at.q[t] = g[t] @ after.mT
            at_state += q[t].mT * g[t]
            miss = v[t] - k[t] @ before * kept[t]
            at_correction = k[t] @ at_state
            at.strength[t] = at_correction @ miss.mT
            at.v[t] = at_correction * strength[t]
            at.k[t] = (miss * strength[t]) @ at_state.mT - (at.v[t] * kept[t]) @ before.mT
            at_state -= k[t].mT * at.v[t]
            at.kept[t] = _by_head_dot(at_state, before)
            at_state *= kept[t]
        stored_q, stored_k, _ = self._split(qkv)
        at_q = self._unit_gradient(at.q * self.key_size**-0.5, stored_q)
        at_k = self._unit_gradient(at.k, stored_k)
        yield self.qkv, np.concatenate([at_q, at_k, at.v.reshape(len(g), -1)], axis=1)
        yield self.alpha, (at.kept * kept)[..., 0, 0] * self.rates * sigmoid(alpha)
        yield self.beta, at.strength[..., 0, 0] * sigmoid_slope(beta)


class _Mamba(NamedTuple):
    """Each is [token, head, 1, its size]."""

    x: Array
    b: Array
    c: Array
    dt: Array
    kept: Array

    def step(self, state: Array, t: int) -> None:
        state *= self.kept[t]
        state += self.b[t].mT * (self.x[t] * self.dt[t])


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

    def _by_group(self, of_heads: Array) -> Array:
        """The gradient of `_by_head`."""
        sums: Array = of_heads.reshape(len(of_heads), self.groups, -1, self.state_size).sum(axis=2)
        return sums.reshape(len(sums), -1)

    def _terms(self, xbc: Array, steps: Array) -> _Mamba:
        x = xbc[:, : self.width].reshape(len(xbc), len(self.rates), 1, -1)
        b, c = map(self._by_head, np.split(xbc[:, self.width :], 2, axis=1))
        dt = np.clip(np.logaddexp(0, steps), self.least_step, self.greatest_step)
        return _Mamba(x, b, c, dt[..., None, None], np.exp(self.rates * dt)[..., None, None])

    def advance(self, state: Array, xbc: Array, steps: Array) -> Array:
        terms = self._terms(xbc, steps)
        out: Array = terms.x * self.skips[:, None, None]
        for t in range(len(out)):
            terms.step(state, t)
            out[t] += terms.c[t] @ state
        return out.reshape(len(out), -1)

    def gradient(self, batch: Batch, g: Array, xbc: Array, steps: Array) -> Gradients:
        x, b, c, dt, kept = terms = self._terms(xbc, steps)
        at = _Mamba(*map(np.empty_like, terms))
        at_state = np.zeros(self.state_shape, np.float32)
        g = g.reshape(x.shape)
        for t, before, after in self._backwards(terms.step, len(g)):
            at.c[t] = g[t] @ after.mT
            at_state += c[t].mT * g[t]
            at_added = b[t] @ at_state
            at.x[t] = at_added * dt[t] + g[t] * self.skips[:, None, None]
            at.dt[t] = at_added @ x[t].mT
            at.b[t] = (x[t] * dt[t]) @ at_state.mT
            at.kept[t] = _by_head_dot(at_state, before)
            at_state *= kept[t]
        parts = [at.x.reshape(len(g), -1), self._by_group(at.b), self._by_group(at.c)]
        yield self.xbc, np.concatenate(parts, axis=1)
        at_dt = at.dt[..., 0, 0] + (at.kept * kept)[..., 0, 0] * self.rates
        is_free = dt[..., 0, 0] == np.logaddexp(0, steps)
        yield self.steps, at_dt * is_free * sigmoid(steps)
