"""EmbeddingGemma: Gemma 3 whose tokens look both ways, with two Dense modules."""

from dataclasses import replace

from ...nn import RmsNorm, setting
from ...nn.embedder import Embedder
from ..decoders.gemma import Gemma3

BOTH_WAYS = "use_bidirectional_attention"


class GemmaEmbedding(Embedder, Gemma3):  # type: ignore[misc]
    name = "gemma-embedding"
    hf = replace(Gemma3.hf, model_types=("gemma3_text",)).extend(
        class_name="Gemma3TextModel",
        takes=lambda config: config.get(BOTH_WAYS, False),
        fixed={BOTH_WAYS: (True,)},
        harmless=("final_logit_softcapping",),
    )
    gguf = Gemma3.gguf.extend(
        required=("attention.sliding_window",), unadapted=("dense_2", "dense_3")
    )
    layers_of_27b = 0

    logit_cap: float | None = setting(gguf=False, hf=None)

    def last_norm(self) -> RmsNorm:
        return self.norm("output_norm", "model.norm")

    def runs_its_dense_modules(self) -> bool:
        """Two plain matrices, which come back to the model's width."""
        is_plain = self.dense_activations == ("identity",) * 2 and not any(self.dense_biases)
        return not self.dense_sizes or (is_plain and self.dense_sizes[1] == self.embedding_length)
