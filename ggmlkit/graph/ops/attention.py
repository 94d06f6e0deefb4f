"""Causal attention over a cache of keys and values."""

from dataclasses import dataclass

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch, Span
from .basic import Node


@dataclass(eq=False)
class Attention(Node):
    """It first adds k and v to the cache. Nodes with the same k and v share theirs."""

    needs_every_token = True

    q: Node
    k: Node
    v: Node
    head_size: int
    scale: float  # of the scores
    window: int | None = None  # keys that a token sees, its own included
    cap: float | None = None  # a soft cap on the scores
    slopes: Floats | None = None  # ALiBi: what each head's scores lose for each step of distance
    sinks: Floats | None = None  # for each head, the score of one more key, whose value is zero

    def _width(self) -> int:
        assert self.k.width == self.v.width
        assert self.k.width % self.head_size == 0 and self.q.width % self.k.width == 0
        return self.q.width

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size

    def formula(self, batch: Batch, q: Array, k: Array, v: Array) -> Array:
        return batch.by_span(self._attend, q, k, v)

    def _attend(self, span: Span, q: Array, k: Array, v: Array) -> Array:
        start = span.places.start
        stop = span.places.stop
        window = self.window or stop
        new = np.arange(start, stop)
        seen = np.arange(max(0, start + 1 - window), stop)
        keys, values = self._remember(span, k, v)
        seen_slots = seen % keys.shape[1]

        distance = (new[:, None] - seen).astype(np.float32)
        is_visible = (distance >= 0) & (distance < window)
        mask = np.where(is_visible, np.float32(0), np.float32(-np.inf))
        # [key/value head, query head, token, value]
        queries = q.reshape(len(q), self.kv_heads, -1, self.head_size).transpose(1, 2, 0, 3)
        out = np.empty_like(queries)
        for head in range(self.kv_heads):
            scores = queries[head] * self.scale @ keys[head, seen_slots].T
            odds, total = self._odds(head, scores, distance, mask)
            out[head] = odds @ values[head, seen_slots] / total
        return out.transpose(2, 0, 1, 3).reshape(q.shape)

    def _remember(self, span: Span, k: Array, v: Array) -> tuple[Array, Array]:
        """All the keys and values, as [head, slot, value]."""
        if span.cache is None:
            keys, values = np.empty((2, self.kv_heads, len(k), self.head_size), np.float32)
        else:
            keys, values = span.cache.keys_and_values(self)
        slots = np.array(span.places) % keys.shape[1]
        keys[:, slots] = k.reshape(len(k), -1, self.head_size).swapaxes(0, 1)
        values[:, slots] = v.reshape(len(v), -1, self.head_size).swapaxes(0, 1)
        return keys, values

    def _odds(self, head: int, scores: Array, distance: Array, mask: Array) -> tuple[Array, Array]:
        """A softmax before its division, and what to divide by."""
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        if self.slopes is not None:
            scores -= self.slopes.reshape(self.kv_heads, -1, 1, 1)[head] * distance
        scores += mask
        largest = scores.max(axis=-1, keepdims=True)
        scores -= largest
        odds = np.exp(scores, out=scores)
        total = odds.sum(axis=-1, keepdims=True)
        if self.sinks is not None:
            total += np.exp(self.sinks.reshape(self.kv_heads, -1, 1, 1)[head] - largest)
        return odds, total
