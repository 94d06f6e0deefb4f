"""Qwen 4 with experts. One layer may add embeddings of the last few tokens, from a huge table."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.stacks import fused
from ...formats import hf
from ...formats.writing.target import Request
from ...graph.batch import HISTORY
from ...graph.ops import NgramEmbed, Node
from ...nn import (
    IDENTITY,
    Gap,
    Keys,
    Module,
    Packing,
    SettingError,
    Values,
    Weight,
    Weights,
    setting,
)
from ...nn.packing import joining
from .qwen4 import Qwen4Base
from .qwen4_layers import AddNgrams
from .qwen_hybrid import QwenHybridMoe

TABLE = "per_layer_token_embd"
MOST_SHARDS = 128  # of the table, in a folder that we write
ROW_MULTIPLE = 128
# Each setting of the hash: its key in GGUF, and its tensor in a folder.
_HASH = {
    "ngram_multipliers": ("ple.layer_multipliers", "layer_multipliers"),
    "ngram_offsets": ("ple.head_offsets", "ngram_heads_offsets"),
    "ngram_sizes": ("ple.head_vocab_sizes", "ngram_heads_vocab_sizes"),
}
_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_(\d{1,6})\.weight")


def _table_size(table: Tensor) -> Values:
    return {"ngram_rows": table.source.count, "ngram_row_length": table.width}


def _ngram_keys(keys: Keys, taps: str, image: str) -> Values:
    return {"ngram_taps": keys.get(taps, 4), "ngram_image": keys.maybe(image, int)}


class Qwen4Moe(QwenHybridMoe, Qwen4Base):
    name = "qwen4exp"
    hf = Qwen4Base.hf.extend(
        model_types=("qwen4_exp_text", "qwen4_exp", "qwen4_moe_text", "qwen4_moe"),
        class_name="Qwen4ExpForCausalLM",
        defaults={
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            "indexer_n_heads": 4,
        },
        aliases=QwenHybridMoe.hf.aliases,
        # The tensors tell all that these say.
        harmless=("intermediate_size", "seed", "*ngram*", "ple_*"),
        settings_tensors=tuple(f"*.ple_embedding.{tensor}" for _, tensor in _HASH.values()),
    )
    gguf = Qwen4Base.gguf.extend(
        required=("ple.[!i]*",),
        harmless=("feed_forward_length", "ple.ngram_size", "ple.heads_per_ngram"),
    )
    expert_weights_norm: bool = setting(hf="norm_topk_prob")
    ngram_layer: int | None = setting(default=None, may_be_zero=True)
    ngram_taps: int = setting(default=4)
    ngram_end: int = setting(default=0, may_be_zero=True)
    ngram_image: int | None = setting(default=None)
    ngram_multipliers: tuple[int, ...] = setting(default=(), is_long=True, by_tensors=True)
    ngram_offsets: tuple[int, ...] = setting(default=(), may_be_zero=True, by_tensors=True)
    ngram_sizes: tuple[int, ...] = setting(default=(), by_tensors=True)
    ngram_rows: int = setting(default=1, by_tensors=True)
    ngram_row_length: int = setting(default=1, by_tensors=True)

    def check(self) -> None:
        super().check()
        if self.ngram_layer is None:  # one spelling for each meaning
            for name, idle in self.settings.items():
                if name.startswith("ngram_"):
                    setattr(self, name, idle.default)
        elif self.ngram_layer >= self.layer_count:
            raise SettingError(f"there is no layer {self.ngram_layer} to add n-grams")
        elif self.ngram_sizes and not self._hash_fits():
            raise SettingError("the n-grams' multipliers, heads and table do not go together")

    def _hash_fits(self) -> bool:
        kinds = len(self.ngram_multipliers) - 1
        heads = len(self.ngram_sizes)
        if not 0 < kinds <= HISTORY or heads % kinds or heads != len(self.ngram_offsets):
            return False
        return max(map(sum, zip(self.ngram_offsets, self.ngram_sizes))) <= self.ngram_rows

    @property
    def ngram_width(self) -> int:
        return len(self.ngram_sizes) * self.ngram_row_length

    @property
    def _hf_ngrams(self) -> str:
        return f"{self.hf.layers}{self.ngram_layer}.ple.ple_embedding."

    def ngrams(self, w: Weights) -> Node:
        return NgramEmbed(
            w[TABLE],
            multipliers=self.ngram_multipliers,
            offsets=self.ngram_offsets,
            sizes=self.ngram_sizes,
            end=self.ngram_end,
        )

    def first_module(self, index: int) -> Module:
        if index != self.ngram_layer:
            return IDENTITY
        return AddNgrams(
            embedded=self.ngrams,
            embedded_width=self.ngram_width,
            streams=self.stream_count,
            width=self.embedding_length,
            taps=self.ngram_taps,
            dilation=len(self.ngram_multipliers),
            eps=self.norm_eps,
        )

    def weights(self) -> list[Weight]:
        if self.ngram_layer is None:
            return super().weights()
        shape = (self.ngram_rows, self.ngram_row_length)
        return [*super().weights(), Weight(TABLE, shape, f"{self._hf_ngrams}ngram_embedding")]

    # A folder.

    @property
    def _shard_count(self) -> int:
        return math.gcd(self.ngram_rows, MOST_SHARDS)

    def packings(self) -> list[Packing]:
        if self.ngram_layer is None:
            return super().packings()
        shape = (self.ngram_rows // self._shard_count, self.ngram_row_length)
        names = (
            f"{self._hf_ngrams}ngram_embedding.shard_{n}.weight" for n in range(self._shard_count)
        )
        return [*super().packings(), joining(f"{TABLE}.weight", dict.fromkeys(names, shape))]

    @classmethod
    def plain_folder_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The table's shards, however many, become one tensor."""
        tables: dict[str, dict[int, str]] = {}
        for found in filter(None, map(_SHARD.fullmatch, tensors)):
            tables.setdefault(found[1], {})[int(found[2])] = found[0]
        for table, shards in tables.items():
            if shards.keys() == set(range(len(shards))):
                parts = [tensors.pop(shards[number]) for number in range(len(shards))]
                tensors[f"{table}.weight"] = fused(parts)
        return super().plain_folder_tensors(tensors)

    def _ngrams_from_tensors(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        found = {name.rpartition(".ple_embedding.")[2]: each for name, each in tensors.items()}
        names = {field: tensor for field, (_, tensor) in _HASH.items()}
        lacking = {*names.values(), "ngram_embedding.weight"} - found.keys()
        if lacking:
            keys.unsupported.append(f"its n-grams lack {min(lacking)}")
            return {}
        values = {field: found[name].numpy().ravel().tolist() for field, name in names.items()}
        return values | _table_size(found["ngram_embedding.weight"])

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        layers = set(keys.items("ple_layer_ids", int))  # counted from 1
        if not layers:
            return values
        if len(layers) > 1:
            keys.refuse("ple_layer_ids")
        ends = keys.items("eos_token_id", int)
        if not ends:
            raise keys.wrong("eos_token_id", "the token at which n-grams start anew")
        values |= _ngram_keys(keys, "ple_conv_kernel_size", "image_token_id")
        values |= {"ngram_layer": min(layers) - 1, "ngram_end": ends[0]}
        return values | self._ngrams_from_tensors(keys, tensors)

    def to_hf(self) -> Values:
        if self.ngram_layer is None or not self.ngram_sizes:
            return super().to_hf() | {"ple_layer_ids": []}
        is_usual = self.ngram_rows == sum(self.ngram_sizes) + -sum(self.ngram_sizes) % ROW_MULTIPLE
        return super().to_hf() | {
            "ple_layer_ids": [self.ngram_layer + 1],
            "ple_embed_dim": self.ngram_width,
            "ple_conv_kernel_size": self.ngram_taps,
            "image_token_id": self.ngram_image,
            "ngram_size": len(self.ngram_multipliers),
            "heads_per_ngram": self._heads_per_ngram,
            "ngram_vocab_size_base": self.ngram_sizes[0],
            "make_ngram_vocab_size_divisible_by": ROW_MULTIPLE if is_usual else self.ngram_rows,
            "split_ngram_parts": self._shard_count,
        }

    @property
    def _heads_per_ngram(self) -> int:
        return len(self.ngram_sizes) // (len(self.ngram_multipliers) - 1)

    def hf_tensors(self) -> dict[str, Tensor]:
        if self.ngram_layer is None:
            return {}
        return {
            self._hf_ngrams + tensor: Tensor.of(np.array(getattr(self, field), np.int64))
            for field, (_, tensor) in _HASH.items()
        }

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        """In config.json the end token is the n-grams'. Generation has its own."""
        return {} if self.ngram_layer is None else {hf.CONFIG: {"eos_token_id": self.ngram_end}}

    # GGUF

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        values = super().from_gguf(keys, tensors)
        layers = keys.items("ple.layers", int)
        if not layers:
            return values
        if len(layers) > 1 or f"{TABLE}.weight" not in tensors:
            keys.refuse("ple.layers")
            return values
        values |= {field: tuple(keys.items(key, int)) for field, (key, _) in _HASH.items()}
        values |= _table_size(tensors[f"{TABLE}.weight"])
        values |= _ngram_keys(keys, "ple.conv_kernel", "ple.image_token_id")
        keys.expect("embedding_length_per_layer_input", values["ngram_row_length"])
        return values | {"ngram_layer": layers[0], "ngram_end": keys.need("ple.eos_token_id", int)}

    def to_gguf(self) -> Values:
        if self.ngram_layer is None:
            return super().to_gguf()
        hashing = {
            key: np.array(getattr(self, field), np.uint64) for field, (key, _) in _HASH.items()
        }
        return (
            super().to_gguf()
            | hashing
            | {
                "ple.layers": (self.ngram_layer,),
                "ple.ngram_size": len(self.ngram_multipliers),
                "ple.heads_per_ngram": self._heads_per_ngram,
                "ple.conv_kernel": self.ngram_taps,
                "ple.eos_token_id": self.ngram_end,
                "ple.image_token_id": self.ngram_image,
                "embedding_length_per_layer_input": self.ngram_row_length,
            }
        )

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to != "gguf" or self.ngram_layer is None:
            return
        if self.ngram_width != self.embedding_length:
            yield Gap(
                "llama.cpp takes the n-grams to be as wide as the model", effect="not load it"
            )
