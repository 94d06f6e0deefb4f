"""A layer, composed of modules that each list their weights and add their nodes."""

from dataclasses import dataclass

from ..graph.ops import Mix, Node
from .packing import Packing
from .weights import Weight, Weights


class Module:
    """This one has no weights, and changes nothing."""

    def weights(self) -> list[Weight]:
        return []

    def packings(self) -> list[Packing]:
        return []

    def other_gguf_forms(self) -> list[Packing]:
        return []

    def __call__(self, x: Node, w: Weights) -> Node:
        return x


IDENTITY = Module()


class Composite(Module):
    """It has the weights of those of its fields that are modules."""

    def modules(self) -> list[Module]:
        return [value for value in vars(self).values() if isinstance(value, Module)]

    def weights(self) -> list[Weight]:
        return [weight for module in self.modules() for weight in module.weights()]

    def packings(self) -> list[Packing]:
        return [packing for module in self.modules() for packing in module.packings()]

    def other_gguf_forms(self) -> list[Packing]:
        return [form for module in self.modules() for form in module.other_gguf_forms()]


class Chain(Composite):
    def __init__(self, *steps: Module) -> None:
        self.steps = steps

    def modules(self) -> list[Module]:
        return list(self.steps)

    def __call__(self, x: Node, w: Weights) -> Node:
        for step in self.steps:
            x = step(x, w)
        return x


@dataclass(frozen=True)
class Linear(Module):
    matrix: Weight

    def weights(self) -> list[Weight]:
        return [self.matrix]

    def __call__(self, x: Node, w: Weights) -> Node:
        return w.linear(x, self.matrix.name)


@dataclass(frozen=True, kw_only=True)
class Block(Composite):
    """The mixer lets tokens see each other, and the feed-forward takes each alone.

    Each reads the residual stream through a norm, and its result is added to the stream.
    """

    mixer_norm: Module
    mixer: Module
    mixer_post_norm: Module = IDENTITY
    ffn_norm: Module
    feed_forward: Module
    ffn_post_norm: Module = IDENTITY
    residual_scale: float = 1.0  # of what is added
    parallel: bool = False  # the feed-forward reads the layer's input, and not the mixer's result

    def __call__(self, x: Node, w: Weights) -> Node:
        normed = w.name("attn_norm", self.mixer_norm(x, w))
        mixed = w.name("attn_out", self.mixer_post_norm(self.mixer(normed, w), w))
        stream = w.name("ffn_inp", Mix(x, mixed, y_share=self.residual_scale))
        if not self.parallel:
            normed = self.ffn_norm(stream, w)
        elif self.ffn_norm is not self.mixer_norm:
            normed = self.ffn_norm(x, w)
        fed = self.feed_forward(w.name("ffn_norm", normed), w)
        fed = w.name("ffn_out", self.ffn_post_norm(fed, w))
        return Mix(stream, fed, y_share=self.residual_scale)


@dataclass(frozen=True, kw_only=True)
class NormedSums(Composite):
    """BERT's layer. The norms are on the stream itself, after each half is added to it."""

    mixer: Module
    mixer_norm: Module
    feed_forward: Module
    ffn_norm: Module

    def __call__(self, x: Node, w: Weights) -> Node:
        mixed = w.name("attn_out", self.mixer(x, w))
        stream = w.name("ffn_inp", self.mixer_norm(x + mixed, w))
        fed = w.name("ffn_out", self.feed_forward(stream, w))
        return self.ffn_norm(stream + fed, w)


@dataclass(frozen=True)
class HalfBlock(Composite):
    """A layer that has a mixer or a feed-forward, and not both."""

    norm: Module
    body: Module

    def __call__(self, x: Node, w: Weights) -> Node:
        return x + w.name("attn_out", self.body(w.name("attn_norm", self.norm(x, w)), w))
