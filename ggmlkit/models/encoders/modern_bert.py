"""ModernBERT: a decoder's layers with LayerNorm, which look both ways, most within a window."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...checkpoint import Checkpoint, Tensor
from ...formats.hf import CONFIG
from ...formats.writing.target import Request
from ...nn import (
    IDENTITY,
    Block,
    Embedding,
    FolderRules,
    Gap,
    GatedFeedForward,
    Keys,
    LayerNorm,
    Part,
    Values,
    Weight,
    setting,
)
from ...nn.blocks import Chain
from ...nn.decoder import PATTERN
from ...nn.embedder import Embedder
from ...nn.embedder_keys import OWN, POOLING_TYPES, SCORE_POOLING
from ...nn.patch_layers import GATED_ACTIVATIONS
from ...nn.pooling import Dense
from ...nn.rope_keys import RopeKeys
from ...nn.settings import require_known
from ...nn.two_ropes import TwoRopes

PERIOD = "global_attn_every_n_layers"


class ModernBert(Embedder, TwoRopes):  # type: ignore[misc]
    name = "modern-bert"
    hf = FolderRules(
        model_types=("modernbert",),
        class_name="ModernBertModel",
        defaults={
            "max_position_embeddings": 8192,
            "norm_eps": 1e-5,
            "global_rope_theta": 160000.0,
            "local_attention": 128,
        },
        harmless=(
            "layer_norm_eps",
            "position_embedding_type",
            "classifier_pooling",
            "decoder_bias",
            "deterministic_flash_attn",
            "initializer_cutoff_factor",
            "reference_compile",
            "repad_logits_with_grad",
            "sparse_pred*",
            "sentence_transformers",
        ),
    )
    gguf = TwoRopes.gguf.extend(
        harmless=("attention.layer_norm_rms_epsilon",), unadapted=("cls", "output")
    )
    parts = (Part("masked words", ("decoder", "masked_head")),)
    usual_score_pooling = "mean"
    rope_scalings = ()
    rope_halves = True
    hf_rope_keys = RopeKeys(base="global_rope_theta")
    window_period = 3

    kv_head_count: int = setting(gguf=False, hf=None)
    head_size: int = setting(gguf=False, hf=None)
    norm_eps: float = setting(gguf="attention.layer_norm_epsilon", hf="norm_eps")
    sliding_window: int | None = setting(hf="local_attention")  # half of it lies to each side
    sliding_rope_base: float = setting(hf="local_rope_theta")
    activation: str = setting(gguf="hidden_activation", hf="hidden_activation", default="gelu")
    classifier_activation: str = setting(
        gguf="classifier.activation", hf="classifier_activation", default="gelu"
    )
    attention_bias: bool = setting(gguf=f"{OWN}attention_bias", hf="attention_bias", default=False)
    mlp_bias: bool = setting(gguf=f"{OWN}mlp_bias", hf="mlp_bias", default=False)
    norm_bias: bool = setting(gguf=f"{OWN}norm_bias", hf="norm_bias", default=False)
    classifier_bias: bool = setting(
        gguf=f"{OWN}classifier_bias", hf="classifier_bias", default=False
    )

    def check(self) -> None:
        super().check()
        require_known("activation", [self.activation], GATED_ACTIVATIONS)
        require_known(
            "classifier_activation", [self.classifier_activation], ("gelu", "silu", "tanh")
        )

    def periodic(self, period: int) -> tuple[bool, ...]:
        """All layers but the first of every `period`."""
        return tuple(period <= 0 or index % period > 0 for index in range(self.layer_count))

    def layer_norm(self, name: str, hf: str) -> LayerNorm:
        gain = Weight(name, (self.embedding_length,), hf, bias=self.norm_bias)
        return LayerNorm(gain, self.norm_eps)

    def embedding(self) -> Embedding:
        shape = (self.vocab_size, self.embedding_length)
        return Embedding(
            Weight("token_embd", shape, "model.embeddings.tok_embeddings"),
            norm=self.layer_norm("token_embd_norm", "model.embeddings.norm"),
        )

    def block(self, index: int) -> Block:
        width = self.embedding_length
        hidden = self.feed_forward_length
        attention = [
            Weight("attn_qkv", (3 * width, width), "attn.Wqkv", bias=self.attention_bias),
            Weight("attn_output", (width, width), "attn.Wo", bias=self.attention_bias),
        ]
        gated = [
            Weight("ffn_up", (2 * hidden, width), "mlp.Wi", bias=self.mlp_bias),
            Weight("ffn_down", (width, hidden), "mlp.Wo", bias=self.mlp_bias),
        ]
        return Block(
            mixer_norm=self.layer_norm("attn_norm", "attn_norm") if index else IDENTITY,
            mixer=replace(self.attention(index), matrices=attention),
            ffn_norm=self.layer_norm("ffn_norm", "mlp_norm"),
            feed_forward=GatedFeedForward(gated, GATED_ACTIVATIONS[self.activation]),
        )

    def last_norm(self) -> LayerNorm:
        return self.layer_norm("output_norm", "model.final_norm")

    def scoring(self) -> Chain:
        width = self.embedding_length
        first = Weight("cls", (width, width), "head.dense", bias=self.classifier_bias)
        return Chain(
            Dense(first, self.classifier_activation),
            self.layer_norm("cls.norm", "head.norm"),
            Dense(Weight("cls.output", (1, width), "classifier", bias=True)),
        )

    @classmethod
    def plain_folder_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Without a classifier, its head is for masked words."""
        if "classifier.weight" in tensors:
            return tensors
        return {re.sub(r"^head\.", "masked_head.", name): each for name, each in tensors.items()}

    def score_pooling(self, keys: Keys) -> str:
        keys.expect("classifier_pooling", "cls", "mean")
        return keys.get("classifier_pooling", "cls")

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        usual = self.periodic(keys.get(PERIOD, self.window_period))
        values = super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, usual)
        return values | self.sliding_base_from_hf(keys, self.sliding_rope_base)

    def _period(self) -> int | None:
        periods = [self.window_period, *range(1, self.layer_count + 1)]
        return next((each for each in periods if self.periodic(each) == self.windowed()), None)

    def to_hf(self) -> Values:
        values = super().to_hf() | self.layer_types_to_hf() | self.ropes_to_hf()
        values["local_attention"] = self.sliding_window or 2 * self.context_length
        values[PERIOD] = self._period() or self.window_period
        if self.ranks and self.pooling:
            values["architectures"] = ["ModernBertForSequenceClassification"]
            values["classifier_pooling"] = self.pooling[0]
        return values

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        vocabulary = checkpoint.vocabulary
        if vocabulary is None:
            return {}
        return {CONFIG: {"cls_token_id": vocabulary.bos, "sep_token_id": vocabulary.eos}}

    def to_gguf(self) -> Values:
        values = super().to_gguf() | {PATTERN: self._period() or self.windowed()}
        if self.ranks and self.pooling:
            values[SCORE_POOLING] = POOLING_TYPES[self.pooling[0]]
        return values

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        in_layers = self.attention_bias or self.mlp_bias or self.norm_bias
        if to == "gguf" and (in_layers or (self.ranks and self.classifier_bias)):
            yield Gap("llama.cpp has no biases in ModernBERT", effect="not load it")
