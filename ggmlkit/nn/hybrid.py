"""The settings of a family in which some layers have a recurrent mixer in place of attention."""

from collections.abc import Collection

from ..checkpoint import Tensor
from .architecture import Values
from .decoder import Decoder
from .keys import Keys
from .settings import setting

KV_HEADS = "attention.head_count_kv"


def one_size(keys: Keys, key: str) -> Values:
    """Of a key that GGUF has for each layer, with 0 where a layer has no use for it."""
    sizes = set(keys.items(key, int)) - {0}
    if len(sizes) > 1:
        keys.unsupported.append(f"its layers differ in {key}")
    return {key: max(sizes, default=None), f"{key}.by_layer": keys.items(key, int)}


class Hybrid(Decoder):
    sliding_window: int | None = setting(gguf=False, hf=None)
    recurrent_layers: tuple[bool, ...] = setting(
        default=lambda config: (False,) * config.layer_count
    )

    def check(self) -> None:
        super().check()
        self.require_one_for_each_layer("kinds", self.recurrent_layers)

    def has_attention(self, index: int) -> bool:
        return not self.recurrent_layers[index]

    def layers_among(self, keys: Keys, key: str, recurrent: Collection[str]) -> tuple[bool, ...]:
        """Whether each of the kinds that config.json lists is one of those."""
        kinds = keys.items(key, str)
        unknown = set(kinds) - {*recurrent, "attention", "full_attention"}
        if unknown:
            keys.unsupported.append(f"its {key} has {min(unknown)}")
        return tuple(kind in recurrent for kind in kinds)

    def layers_without(self, keys: Keys, key: str) -> tuple[bool, ...]:
        """Whether a GGUF has 0 for each layer."""
        sizes = keys.items(f"{key}.by_layer", int)[: self.layer_count] or [1]
        return tuple(size == 0 for size in (sizes * self.layer_count if len(sizes) == 1 else sizes))

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        return super().plain_gguf_keys(keys) | one_size(keys, KV_HEADS)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        values = super().from_gguf(keys, tensors)
        return values | {"recurrent_layers": self.layers_without(keys, KV_HEADS)}

    def to_gguf(self) -> Values:
        layers = range(self.layer_count)
        heads = tuple(self.kv_head_count * self.has_attention(index) for index in layers)
        return super().to_gguf() | {KV_HEADS: heads}
