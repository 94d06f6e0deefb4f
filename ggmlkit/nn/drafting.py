"""The settings of a family with layers that guess a further token, for speculative decoding.

They are converted, and not run.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..checkpoint import Tensor
from ..checkpoint.names import layer_of, layer_prefix
from .architecture import Values
from .decoder import Decoder
from .keys import Keys
from .settings import setting
from .weights import Weight

PREDICTING = "nextn_predict_layers"


def without_draft_blocks(keys: Keys) -> Values:
    """GGUF counts those layers among its blocks."""
    return {"block_count": keys.need("block_count", int) - keys.get(PREDICTING, 0)}


def pass_over_drafts(keys: Keys, tensors: dict[str, Tensor], layer_count: int) -> None:
    """For a family that does not know their tensors."""
    drafts = [name for name in tensors if (layer_of(name) or 0) >= layer_count]
    if keys.get(PREDICTING, 0) and drafts:
        keys.notes.append(f"its draft layers are not run. That leaves out {len(drafts)} tensors.")
        for name in drafts:
            del tensors[name]


class Drafting(Decoder):
    """As DeepSeek has them: in a folder they follow the other layers."""

    hf = Decoder.hf.extend(harmless=("num_nextn_predict_layers", "num_mtp_layers"))
    prediction_layers: int = setting(default=0, may_be_zero=True, by_tensors=True)

    def draft_prefix(self, number: int) -> str:
        return f"{self.hf.layers}{self.layer_count + number}."

    def joining_weights(self, number: int) -> list[Weight]:
        """What a draft layer has beyond a block, under a folder's whole names."""
        width = self.embedding_length
        table = (self.vocab_size, width)
        rows = [
            Weight("eh_proj", (width, 2 * width), "eh_proj"),
            Weight("enorm", (width,), "enorm"),
            Weight("hnorm", (width,), "hnorm"),
            Weight("embed_tokens", table, "embed_tokens", optional=True),
            Weight("shared_head_head", table, "shared_head.head", optional=True),
            Weight("shared_head_norm", (width,), "shared_head.norm", optional=True),
        ]
        return [row.under("", self.draft_prefix(number)) for row in rows]

    def stored_layers(self) -> list[str]:
        return super().stored_layers() + list(map(self.draft_prefix, range(self.prediction_layers)))

    def weights(self) -> list[Weight]:
        rows = super().weights()
        for number in range(self.prediction_layers):
            prefix = f"{layer_prefix(self.layer_count + number)}nextn."
            rows += [row.under(prefix, "") for row in self.joining_weights(number)]
        return [row if self._runs(row) else replace(row, share=0) for row in rows]

    def _runs(self, row: Weight) -> bool:
        return (layer_of(row.name) or 0) < self.layer_count

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        """A fine-tune has mostly lost them, though its config still counts them."""
        count = 0
        while any(name.startswith(self.draft_prefix(count)) for name in tensors):
            count += 1
        if count:
            keys.notes.append("it has multi-token-prediction weights, which ggmlkit does not run.")
        return super().from_hf(keys, tensors) | {"prediction_layers": count}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        return super().plain_gguf_keys(keys) | without_draft_blocks(keys)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        stated = keys.get(PREDICTING, 0)
        are_there = any(".nextn." in name for name in tensors)
        return super().from_gguf(keys, tensors) | {"prediction_layers": stated if are_there else 0}

    def to_gguf(self) -> Values:
        return super().to_gguf() | {
            "block_count": self.layer_count + self.prediction_layers,
            PREDICTING: self.prediction_layers or None,
        }
