"""Qwen 4: Qwen 3.5's layers between several residual streams, with an indexer for its attention.

This is the dense model. The one with experts adds n-grams.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...graph.ops import Angles
from ...nn import (
    IDENTITY,
    Gap,
    Keys,
    LanguageHead,
    Module,
    Part,
    SelfAttention,
    SettingError,
    Values,
    Weights,
    setting,
)
from ...nn.decoder import FULL
from ...nn.delta_net import DeltaNet
from ...nn.drafting import pass_over_drafts, without_draft_blocks
from ...nn.rope_keys import SHARE
from ...nn.streams import HyperConnection, StreamReader, StreamsBlock
from .qwen4_layers import IndexedAttention
from .qwen_hybrid import QwenHybrid
from .qwen_vl import VISION

GATE = "output_gate_type"
RATIOS = "attention.compress_ratios"
MAX_STREAMS = 64
MAX_BLOCK = 256


class Qwen4Base(QwenHybrid):
    hf = QwenHybrid.hf.extend(
        defaults={
            SHARE: 1.0,
            "num_key_value_heads": 2,
            "indexer_head_dim": 256,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        },
        fixed={"indexer_kv_heads": (1,)},
        harmless=("number_of_conv_states", "num_mtp_layers", "mtp*"),
    )
    gguf = QwenHybrid.gguf.extend(required=("hyper_connection.*", "attention.indexer.*"))
    parts = (VISION, Part("draft", ("mtp",)))
    layer_kinds = ("indexed_attention", FULL)
    stream_count: int = setting(gguf="hyper_connection.count", hf="hc_count", default=4)
    stream_rank: int = setting(gguf="hyper_connection.low_rank", hf="hc_lowrank", default=320)
    indexer_heads: int = setting(gguf="attention.indexer.head_count", hf="indexer_n_heads")
    indexer_size: int = setting(gguf="attention.indexer.key_length", hf="indexer_head_dim")
    indexer_budget: int = setting(gguf="attention.indexer.top_k", hf="indexer_budget")
    # The tokens in a block. Without one, attention sees every key.
    indexer_block: int | None = setting(hf="indexer_compress_ratio", default=None)
    sigmoid_gate: bool = setting(default=True)  # of a recurrent layer's result; or else silu
    fused_inputs: bool = setting(default=True)  # any llama.cpp that has the family loads them
    fused_connections: bool = setting(default=lambda config: config.fused_inputs, by_tensors=True)

    def check(self) -> None:
        super().check()
        block = self.indexer_block or 1
        if not 1 < self.stream_count <= MAX_STREAMS:
            raise SettingError(f"it needs 2 to {MAX_STREAMS} streams, not {self.stream_count}")
        if self.indexer_budget % block or block > MAX_BLOCK:
            raise SettingError(f"a budget of {self.indexer_budget} cannot be blocks of {block}")
        if self.rotary_size > self.indexer_size:
            raise SettingError(f"rope cannot turn {self.rotary_size} values of the indexer's heads")

    # The modules.

    def _reader(self, name: str, hf: str) -> StreamReader:
        return StreamReader(
            name=name,
            hf=hf,
            streams=self.stream_count,
            width=self.embedding_length,
            rank=self.stream_rank,
            eps=self.norm_eps,
        )

    def _connection(self, name: str, hf: str) -> HyperConnection:
        return HyperConnection(**vars(self._reader(name, hf)), fused=self.fused_connections)

    def first_module(self, index: int) -> Module:
        return IDENTITY

    def layer(self, index: int) -> StreamsBlock:
        return StreamsBlock(
            first=self.first_module(index),
            mixer_connection=self._connection("hc_attn", "attn_hyper_connection"),
            mixer=self.mixer(index),
            ffn_connection=self._connection("hc_ffn", "mlp_hyper_connection"),
            feed_forward=self.feed_forward(index),
        )

    def delta_net(self) -> DeltaNet:
        return replace(super().delta_net(), sigmoid_gate=self.sigmoid_gate)

    def block_angles(self, w: Weights) -> Angles:
        return replace(self.angles(w), lag=(self.indexer_block or 1) - 1)

    def attention(self, index: int) -> SelfAttention:
        return IndexedAttention(
            **vars(super().attention(index)),
            width=self.embedding_length,
            indexer_heads=self.indexer_heads,
            indexer_size=self.indexer_size,
            block=self.indexer_block,
            budget=self.indexer_budget,
            block_angles=self.block_angles,
            eps=self.norm_eps,
        )

    def head(self) -> LanguageHead:
        reader = self._reader("output_hc", "model.hyper_connection_mixer")
        return replace(super().head(), norm=reader)

    # What is not stored key for key.

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        keys.expect(GATE, "sigmoid", "silu", "swish")
        if not self.indexer_block:
            keys.unsupported.append("it has no indexer_compress_ratio")
        return super().from_hf(keys, tensors) | {"sigmoid_gate": keys.get(GATE, "") == "sigmoid"}

    def to_hf(self) -> Values:
        return super().to_hf() | {GATE: "sigmoid" if self.sigmoid_gate else "silu"}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        return super().plain_gguf_keys(keys) | without_draft_blocks(keys)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        pass_over_drafts(keys, tensors, self.layer_count)
        values = super().from_gguf(keys, tensors)
        ratios = zip(keys.items(RATIOS, int), values["recurrent_layers"])
        blocks = {ratio for ratio, is_recurrent in ratios if not is_recurrent} or {0}
        if len(blocks) > 1:
            keys.refuse(RATIOS)
        if not max(blocks):
            keys.notes.append(
                f"its {RATIOS} are 0, so the indexer is off, as in llama.cpp. "
                "The model was trained with it: --set indexer_block=4 is the usual value."
            )
        return values | {
            "indexer_block": max(blocks) or None,
            "fused_connections": "blk.0.hc_attn_down_inject.weight" in tensors,
        }

    def to_gguf(self) -> Values:
        block = self.indexer_block or 0
        ratios = tuple(0 if is_recurrent else block for is_recurrent in self.recurrent_layers)
        return super().to_gguf() | {RATIOS: ratios}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf" and self.indexer_block == 1:
            yield Gap("llama.cpp's indexer needs blocks of several tokens", effect="not load it")
        if to == "hf" and not self.indexer_block:
            yield Gap("transformers cannot turn the indexer off", effect="not run it")


class Qwen4(Qwen4Base):
    name = "qwen4"
    hf = Qwen4Base.hf.extend(
        model_types=("qwen4_text", "qwen4"),
        class_name="Qwen4ForCausalLM",
        defaults={"indexer_n_heads": 16},
    )
    gguf = Qwen4Base.gguf.extend(in_llama_cpp=False)

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf":
            yield Gap("llama.cpp runs Qwen 4 only with experts", effect="not load this dense one")
