"""Qwen 3 as an embedder, or as a reranker whose score is the logit of yes less that of no."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.stacks import fused
from ...formats.hf import CONFIG
from ...formats.hf.modules import ANSWER_ROWS, SECTION
from ...formats.writing.target import Request
from ...nn import Keys, Packing, RmsNorm, Values, Weight, setting
from ...nn.blocks import Chain
from ...nn.embedder import Embedder
from ...nn.embedder_keys import LABELS, OWN, POOLING, SCORE
from ...nn.packing import Tensors
from ...nn.pooling import Dense, YesLessNo
from ...text.layouts import QWEN3_RERANKER
from ..decoders.qwen3 import Qwen3


class Qwen3Embedding(Embedder, Qwen3):  # type: ignore[misc]
    name = "qwen3-embedding"
    hf = Qwen3.hf.extend(
        class_name="Qwen3Model", takes=lambda config: SECTION in config, buffers=("lm_head.weight",)
    )
    gguf = replace(Qwen3.gguf, shared_name="qwen3", marker=POOLING, unadapted=("output",))
    looks_ahead = False
    usual_score_pooling = "lasttoken"
    pair_layout = QWEN3_RERANKER

    # transformers scores a pair at its last token that is not this one.
    padding_id: int | None = setting(gguf=f"{OWN}padding_id", default=None, may_be_zero=True)

    def last_norm(self) -> RmsNorm:
        return self.norm("output_norm", "model.norm")

    def scoring(self) -> Chain:
        return Chain(Dense(Weight("cls.output", (2, self.embedding_length))), YesLessNo())

    def packings(self) -> list[Packing]:
        """A classifier's one row is the difference of the two."""
        width = self.embedding_length
        if not self.ranks:
            return []

        def with_zeros(theirs: Tensors) -> Tensors:
            return [fused([*theirs, Tensor.of(np.zeros((1, width), np.float32))])]

        def difference(ours: Tensors) -> Tensors:
            yes, no = ours[0].numpy().astype(np.float32)
            return [Tensor.of((yes - no)[None])]

        return [
            Packing((SCORE,), {"score.weight": (1, width)}, with_zeros, difference),
            Packing((SCORE,), {ANSWER_ROWS: (2, width)}, list),
        ]

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        if values.get("ranks") and not values.get("templated") and ANSWER_ROWS not in tensors:
            values["padding_id"] = keys.maybe("pad_token_id", int)
        return values

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        if not self.ranks:
            return {}
        naming: Values = {"architectures": ["Qwen3ForSequenceClassification"]}
        if not self.templated:
            naming["pad_token_id"] = self.padding_id
        return {CONFIG: naming}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        tensors.pop("output.weight", None)  # which llama.cpp's converter keeps, and nothing reads
        return super().from_gguf(keys, tensors)

    def to_gguf(self) -> Values:
        return super().to_gguf() | {LABELS: ["yes", "no"] if self.ranks else None}
