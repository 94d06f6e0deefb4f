"""Attention over a cache of keys and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch, Span
from .activations import softmax_gradient
from .basic import Gradients, Node
from .runs import Join

QUERIES = 256  # that are scored together, so that memory does not grow with a square


class _Part(NamedTuple):
    """What some tokens make of the keys of one key/value head."""

    tokens: slice
    head: int
    slots: Array  # of the keys that any of them sees
    distance: Array  # [token, key]
    odds: Array  # [query head, token, key]
    total: Array


@dataclass(eq=False)
class Attention(Node):
    """It first adds k and v to the cache. Nodes with the same k and v share theirs."""

    needs_every_token = True
    q: Node
    k: Node
    v: Node
    head_size: int  # of the queries and keys
    scale: float  # of the scores
    window: int | None = None  # keys that a token sees, its own included
    cap: float | None = None  # a soft cap on the scores
    slopes: Floats | None = None  # ALiBi: what each head's scores lose for each step of distance
    sinks: Node | None = None  # for each head, the score of one more key, whose value is zero
    chunked: bool = False  # the window does not slide: it starts anew each time that it is full
    # A score gains the product of its head's `relative` with the column for the key's distance.
    relative: Node | None = None
    by_distance: Floats | None = None
    # A token sees only these blocks of keys, and those after the last whole block.
    chosen: Node | None = None
    block: int = 0
    # Each token's first and last position. It sees none before the first, and ahead to the last.
    bounds: Node | None = None
    is_kept: bool = True  # or else the batch is all there is, and layers take turns at one cache

    def _width(self) -> int:
        assert self.k.width % self.head_size == 0 and self.q.width % self.k.width == 0
        assert self.v.width % self.kv_heads == 0
        assert self.sinks is None or self.sinks.width == self.heads
        return self.heads * self.value_size

    @property
    def heads(self) -> int:
        return self.q.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size

    @property
    def value_size(self) -> int:
        return self.v.width // self.kv_heads

    @property
    def is_latent(self) -> bool:
        """Whether each value is the start of its key, so that only the keys need a cache."""
        starts_key = isinstance(self.k, Join) and self.k.x is self.v
        return starts_key and self.kv_heads == 1 and self.window is None

    @property
    def cached_value_size(self) -> int:
        return 0 if self.is_latent else self.value_size

    @property
    def cached(self) -> object:
        return (self.k, self.v, self.window) if self.is_kept else (self.k.width, self.v.width)

    def slots(self, positions: int) -> int:
        return positions

    def formula(self, batch: Batch, *inputs: Array) -> Array:
        return batch.by_span(self._attend, *inputs)

    def _by_head(self, x: Array) -> Array:
        """[key/value head, query head, token, value]"""
        sharing = self.heads // self.kv_heads
        return x.reshape(len(x), self.kv_heads, sharing, -1).transpose(1, 2, 0, 3)

    def _attend(self, span: Span, *inputs: Array) -> Array:
        keys, values = self._remember(span, *inputs[1:3])
        out = np.empty((len(span.places), self.width), np.float32)
        for part in self._parts(span, inputs, keys):
            mixed = part.odds @ values[part.head, part.slots] / part.total
            self._by_head(out[part.tokens])[part.head] = mixed
        return out

    def gradient(self, batch: Batch, g: Array, *inputs: Array) -> Gradients:
        (span,) = batch.spans
        keys, values = self._remember(span, *inputs[1:3])
        at_keys, at_values = (np.zeros(each.shape, np.float32) for each in (keys, values))
        by_token = filter(None, (self.q, self.sinks, self.relative))
        at = {node: np.zeros((len(g), node.width), np.float32) for node in by_token}
        for tokens, head, slots, distance, odds, total in self._parts(span, inputs, keys):
            queries = self._by_head(inputs[0][tokens])[head] * self.scale
            at_mixed = self._by_head(g[tokens])[head]
            shares = np.divide(odds, total, out=odds)
            at_values[head, slots] += np.tensordot(shares, at_mixed, ((0, 1), (0, 1)))
            at_scores = softmax_gradient(at_mixed @ values[head, slots].T, shares)
            if self.sinks:  # raising all scores and the sink alike would change nothing
                self._by_head(at[self.sinks][tokens])[head] = -at_scores.sum(-1, keepdims=True)
            if self.relative and self.by_distance is not None:
                padded = np.pad(self.by_distance.T, [(0, 1), (0, 0)])
                columns = padded.take(distance, 0, mode="clip")
                at_relative = np.einsum("htk,tkw->htw", at_scores, columns)
                self._by_head(at[self.relative][tokens])[head] = at_relative
            if self.cap:
                at_scores *= 1 - np.tanh(queries @ keys[head, slots].T / self.cap) ** 2
            self._by_head(at[self.q][tokens])[head] = at_scores @ keys[head, slots] * self.scale
            at_keys[head, slots] += np.tensordot(at_scores, queries, ((0, 1), (0, 1)))
        yield from at.items()
        yield self.k, at_keys.swapaxes(0, 1).reshape(len(g), -1)
        yield self.v, at_values.swapaxes(0, 1).reshape(len(g), -1)

    def _seen(self, places: range, given: dict[Node, Array]) -> Array:
        """The positions that any of those may see."""
        oldest = max(0, places.start + 1 - (self.window or places.stop))
        if not self.bounds:
            return np.arange(oldest, places.stop)
        firsts, lasts = given[self.bounds].astype(np.int64).T
        return np.arange(max(oldest, firsts.min()), max(places.stop, lasts.max() + 1))

    def _parts(self, span: Span, inputs: Sequence[Array], keys: Array) -> Iterator[_Part]:
        for start in range(0, len(span.places), QUERIES):
            tokens = slice(start, start + QUERIES)
            given = {node: rows[tokens] for node, rows in zip(self.inputs, inputs)}
            new = np.array(span.places[tokens])[:, None]
            seen = self._seen(span.places[tokens], given)
            slots = seen % keys.shape[1]
            distance = new - seen
            mask = np.where(self._visible(new, seen, given), np.float32(0), np.float32(-np.inf))
            for head, queries in enumerate(self._by_head(given[self.q])):
                scores = queries * self.scale @ keys[head, slots].T
                scores = self._adjusted(scores, head, distance, given)
                scores += mask
                largest = scores.max(axis=-1, keepdims=True)
                scores -= largest
                odds = np.exp(scores, out=scores)
                total = odds.sum(axis=-1, keepdims=True)
                if self.sinks:
                    total += np.exp(self._by_head(given[self.sinks])[head] - largest)
                yield _Part(tokens, head, slots, distance, odds, total)

    def _remember(self, span: Span, k: Array, v: Array) -> tuple[Array, Array]:
        """All the keys and values, as [head, slot, value]."""
        new_keys = k.reshape(len(k), self.kv_heads, -1).swapaxes(0, 1)
        new_values = v.reshape(len(v), self.kv_heads, -1).swapaxes(0, 1)
        if span.cache is None:
            return new_keys, new_values
        keys, values = span.cache.keys_and_values(self)
        slots = np.array(span.places) % keys.shape[1]
        keys[:, slots] = new_keys
        if self.is_latent:
            return keys, keys[..., : self.value_size]
        values[:, slots] = new_values
        return keys, values

    def _visible(self, new: Array, seen: Array, given: dict[Node, Array]) -> Array:
        is_visible: Array = seen <= new
        if self.bounds:
            first, last = np.split(given[self.bounds], 2, axis=1)
            is_visible = (is_visible | (seen <= last)) & (seen >= first)
        if self.window and self.chunked:
            is_visible &= seen // self.window == new // self.window
        elif self.window:
            is_visible &= seen > new - self.window
        if self.chosen:
            blocks = seen // self.block
            is_chosen = np.array([np.isin(blocks, row) for row in given[self.chosen]])
            is_visible &= is_chosen | (blocks >= (new + 1) // self.block)
        return is_visible

    def _adjusted(
        self, scores: Array, head: int, distance: Array, given: dict[Node, Array]
    ) -> Array:
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        if self.slopes is not None:
            slopes = self.slopes.reshape(self.kv_heads, -1, 1, 1)[head]
            scores -= slopes * distance.astype(np.float32)
        if self.relative and self.by_distance is not None:
            extent = self.by_distance.shape[1]
            biases = self._by_head(given[self.relative])[head] @ self.by_distance
            near = np.take_along_axis(biases, np.clip(distance, 0, extent - 1)[None], axis=2)
            scores += near * (distance < extent)
        return scores


@dataclass(eq=False)
class ChooseBlocks(Node):
    """The numbers, in order, of the `count` whole blocks of tokens that best answer the queries.

    A block's key is its last token's k, and is cached. Its score is the sum of relu(q . k).
    """

    needs_every_token = True
    kv_heads = 1
    value_size = cached_value_size = 0
    window = None
    q: Node
    k: Node
    block: int
    count: int

    def _width(self) -> int:
        assert self.q.width % self.k.width == 0
        return self.count

    @property
    def head_size(self) -> int:
        return self.k.width

    @property
    def cached(self) -> object:
        return self

    def slots(self, positions: int) -> int:
        return positions // self.block

    def formula(self, batch: Batch, q: Array, k: Array) -> Array:
        return batch.by_span(self._choose, q, k)

    def _choose(self, span: Span, q: Array, k: Array) -> Array:
        whole, rest = np.divmod(np.array(span.places) + 1, self.block)
        keys = k[rest == 0]
        if span.cache:
            (cached,), _ = span.cache.keys_and_values(self)
            cached[whole[rest == 0] - 1] = keys
            keys = cached[: whole[-1]]
        scores = np.zeros((len(q), max(len(keys), self.count)), np.float32)
        for queries in np.split(q, self.q.width // self.head_size, axis=1):
            scores[:, : len(keys)] += np.maximum(queries @ keys.T, 0)
        scores[np.arange(scores.shape[1]) >= whole[:, None]] = -1
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self.count]
        return np.sort(best, axis=1).astype(np.float32)

    def gradient(self, batch: Batch, g: Array, q: Array, k: Array) -> Gradients:
        yield from ()


Caching = Attention | ChooseBlocks
