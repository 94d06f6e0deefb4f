"""LLaMA's layer, as most families have it: RMS norms, rope, shared keys, a gated feed-forward."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from ..checkpoint import Tensor
from ..checkpoint.views import View, regrouped
from .architecture import Values
from .attention import SelfAttention
from .blocks import IDENTITY, Block, Module
from .feed_forward import GatedFeedForward
from .heads import Embedding, LanguageHead
from .keys import Keys
from .norms import RmsNorm
from .rotary import Rotary
from .rules import FolderRules, Gap
from .settings import setting
from .weights import Weight

SLIDING = "sliding_attention"
FULL = "full_attention"
PATTERN = "attention.sliding_window_pattern"


def by_kind(keys: Keys, key: str, kinds: Sequence[bool]) -> dict[bool, int]:
    """A key's one value for each of two kinds of layer."""
    values = keys.items(key, int)
    if not values:
        return {}
    pairs = set(zip(kinds, values * len(kinds) if len(values) == 1 else values))
    if len(pairs) > len(dict(pairs)):
        keys.unsupported.append(f"its layers differ in {key} otherwise than by their kind")
    return {False: values[0], True: values[0]} | dict(pairs)


class Decoder(Rotary):
    hf = FolderRules(defaults={"rms_norm_eps": 1e-6}, fixed={"hidden_act": ("silu", "swish")})
    norm_view: ClassVar[View | None] = None  # if a folder stores the gains otherwise
    # Where llama.cpp applies the window and no key says otherwise, one layer in so many has none.
    window_period: ClassVar[int] = 0
    layer_kinds: ClassVar[tuple[str, str]] = (SLIDING, FULL)  # as config.json calls them
    # Whether a folder's rope pairs the halves of a head. Where ours does not, the rows differ.
    folder_halves: ClassVar[bool] = True

    # The keys that a position sees, itself included, and the layers in which that holds if not all.
    sliding_window: int | None = setting(
        gguf="attention.sliding_window", hf="sliding_window", default=None
    )
    sliding_layers: tuple[bool, ...] | None = setting(default=None)

    def check(self) -> None:
        super().check()
        layers = self.sliding_layers
        self.require_one_for_each_layer("kinds", layers)
        # One spelling for each meaning.
        if layers is not None and not any(layers):
            self.sliding_window = None
        if self.sliding_window is None or all(layers or ()):
            self.sliding_layers = None

    # The modules.

    def embedding(self) -> Embedding:
        shape = (self.vocab_size, self.embedding_length)
        return Embedding(Weight("token_embd", shape, "model.embed_tokens"))

    def block(self, index: int) -> Block:
        return Block(
            mixer_norm=self.norm("attn_norm", "input_layernorm"),
            mixer=self.attention(index),
            ffn_norm=self.norm("ffn_norm", "post_attention_layernorm"),
            feed_forward=self.feed_forward(index),
        )

    def norm(self, name: str, hf: str) -> RmsNorm:
        return RmsNorm(Weight(name, (self.embedding_length,), hf, self.norm_view), self.norm_eps)

    def attention(self, index: int) -> SelfAttention:
        return SelfAttention(
            heads=self.heads(index),
            matrices=self.attention_matrices(index),
            rope=self.rope(index),
            window=self.window(index),
        )

    def attention_matrices(
        self, index: int, *, qkv_bias: bool = False, output_bias: bool = False
    ) -> list[Weight]:
        heads = self.heads(index)
        queries = (heads.query_width, self.embedding_length)
        keys = (heads.key_width, self.embedding_length)
        is_reordered = self.folder_halves and not self.rope_halves
        rope_order = regrouped(2, heads.size // 2) if is_reordered else None
        return [
            Weight("attn_q", queries, "self_attn.q_proj", rope_order, qkv_bias),
            Weight("attn_k", keys, "self_attn.k_proj", rope_order, qkv_bias),
            Weight("attn_v", keys, "self_attn.v_proj", bias=qkv_bias),
            Weight("attn_output", queries[::-1], "self_attn.o_proj", bias=output_bias),
        ]

    def feed_forward(self, index: int) -> Module:
        return GatedFeedForward.of(self.embedding_length, self.feed_forward_length)

    def head(self) -> LanguageHead:
        shape = (self.vocab_size, self.embedding_length)
        return LanguageHead(
            norm=self.norm("output_norm", "model.norm"),
            matrix=Weight("output", shape, "lm_head", optional=True),
        )

    # Which layers have the window.

    def window(self, index: int) -> int | None:
        has_window = self.sliding_layers is None or self.sliding_layers[index]
        return self.sliding_window if has_window else None

    def windowed(self) -> tuple[bool, ...]:
        return tuple(self.window(index) is not None for index in range(self.layer_count))

    def periodic(self, period: int) -> tuple[bool, ...]:
        """All layers but the last of every `period`."""
        return tuple(period <= 0 or (index + 1) % period > 0 for index in range(self.layer_count))

    def layer_types_from_hf(self, keys: Keys, otherwise: Sequence[bool]) -> Values:
        kinds = keys.items("layer_types", str)
        unknown = set(kinds) - set(self.layer_kinds)
        if unknown:
            keys.unsupported.append(f"its layer_types has {min(unknown)}")
        stated = tuple(kind == self.layer_kinds[0] for kind in kinds)
        return {"sliding_layers": stated or tuple(otherwise)}

    def layer_types_to_hf(self) -> Values:
        sliding, full = self.layer_kinds
        return {"layer_types": [sliding if each else full for each in self.windowed()]}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        if PATTERN in keys and isinstance(keys.values[PATTERN], list):
            layers = tuple(map(bool, keys.values[PATTERN]))
        else:
            layers = self.periodic(keys.get(PATTERN, self.window_period))
        return super().from_gguf(keys, tensors) | {"sliding_layers": layers}

    def to_gguf(self) -> Values:
        is_usual = self.sliding_window is None or self.windowed() == self.periodic(
            self.window_period
        )
        return super().to_gguf() | {PATTERN: None if is_usual else self.windowed()}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf" and self.sliding_window and not self.window_period:
            cause = f"llama.cpp does not apply a sliding window to {self.name}"
            yield Gap(cause, within=self.sliding_window)


class PostNormed(Decoder):
    """Its norms follow each half of a block, and none comes before."""

    def block(self, index: int) -> Block:
        return Block(
            mixer_norm=IDENTITY,
            mixer=self.attention(index),
            mixer_post_norm=self.norm("post_attention_norm", "post_attention_layernorm"),
            ffn_norm=IDENTITY,
            feed_forward=self.feed_forward(index),
            ffn_post_norm=self.norm("post_ffw_norm", "post_feedforward_layernorm"),
        )
