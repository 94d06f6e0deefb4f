"""The settings of a family that answers for whole texts: an embedder, or a reranker."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from ..checkpoint import Tensor
from ..graph import Graph
from ..graph.ops.texts import POOLINGS
from ..graph.passes import within_texts
from . import embedder_keys
from .architecture import Values
from .blocks import IDENTITY, Chain, Module
from .embedder_keys import FIRST_DENSE, OWN, POOLING_TYPES
from .keys import Keys
from .pooling import (
    ACTIVATIONS,
    Dense,
    EmbeddingHead,
    FirstValues,
    PoolingHead,
    RankingHead,
    UnitLength,
)
from .rules import Gap
from .settings import SettingError, require_known, setting
from .transformer import Transformer
from .weights import Weight

USUAL_PROMPTS = ("query", "document")  # every model has these, if only as empty ones


class Embedder(Transformer):
    """It comes before a family's other bases. A family that has rerankers gives `scoring`."""

    looks_ahead: ClassVar[bool] = True
    usual_score_pooling: ClassVar[str] = "cls"  # of a reranker, where no key says
    # For a reranker that is given its pairs in a template, where its own cannot hold one.
    pair_layout: ClassVar[str | None] = None

    ranks: bool = setting(default=False)
    pooling: tuple[str, ...] | None = setting(default=None)
    pools_prompt: bool = setting(gguf=f"{OWN}pools_prompt", default=True)
    # Of the matrices that follow the pooling.
    dense_sizes: tuple[int, ...] = setting(default=())
    dense_biases: tuple[bool, ...] = setting(default=())
    dense_activations: tuple[str, ...] = setting(default=())
    normalised: bool = setting(gguf=f"{OWN}normalised", default=False)
    vector_length: int | None = setting(gguf=f"{OWN}vector_length", default=None)  # if it is cut
    # The most tokens of a text, if fewer than the context; and whether the last ones are kept.
    text_length: int | None = setting(gguf=f"{OWN}text_length", default=None)
    keeps_end: bool = setting(gguf=f"{OWN}keeps_end", default=False)
    prompts: dict[str, str] = setting(default={})
    default_prompt: str | None = setting(gguf=f"{OWN}default_prompt", default=None)
    templated: bool = setting(gguf=f"{OWN}templated", default=False)  # by its chat template
    # These two only say how sentence-transformers goes on with an answer.
    similarity: str | None = setting(gguf=f"{OWN}similarity", default=None)
    score_activation: str | None = setting(gguf=f"{OWN}score_activation", default=None)

    def check(self) -> None:
        super().check()
        require_known("pooling", self.pooling or (), POOLINGS)
        require_known("dense_activations", self.dense_activations, ACTIVATIONS)
        if not len(self.dense_sizes) == len(self.dense_biases) == len(self.dense_activations):
            raise SettingError("each Dense module needs a size, a bias and an activation")
        if self.ranks and len(self.pooling or ()) != 1:
            raise SettingError("a reranker needs one kind of pooling")
        # One spelling for each meaning.
        self.pooling = self.pooling or None
        self.prompts = {
            name: text for name, text in self.prompts.items() if text or name not in USUAL_PROMPTS
        }
        if self.text_length == self.context_length:
            self.text_length = None

    @property
    def named_prompts(self) -> dict[str, str]:
        return dict.fromkeys(USUAL_PROMPTS, "") | self.prompts

    @property
    def most_tokens(self) -> int:
        return self.text_length or self.context_length

    @property
    def pooled_width(self) -> int:
        return self.embedding_length * (len(self.pooling) if self.pooling else 1)

    # The modules.

    def last_norm(self) -> Module:
        return IDENTITY

    def scoring(self) -> Module:
        """From a pair's pooled vector to its score."""
        raise SettingError(f"ggmlkit knows no reranker of the architecture {self.name}")

    def dense_modules(self) -> Iterator[Dense]:
        width = self.pooled_width
        modules = zip(self.dense_sizes, self.dense_biases, self.dense_activations)
        for index, (size, bias, activation) in enumerate(modules):
            name = f"dense_{FIRST_DENSE + index}"
            yield Dense(Weight(name, (size, width), f"dense.{index}.linear", bias=bias), activation)
            width = size

    def head(self) -> PoolingHead:
        modes = self.pooling or ()
        if self.ranks:
            return RankingHead(norm=self.last_norm(), modes=modes, steps=self.scoring())
        steps: list[Module] = [*self.dense_modules()]
        if self.normalised:
            steps.append(UnitLength())
        if self.vector_length:
            steps.append(FirstValues(self.vector_length))
        return EmbeddingHead(norm=self.last_norm(), modes=modes, steps=Chain(*steps))

    def graph(self, tensors: Mapping[str, Tensor]) -> Graph:
        return within_texts(super().graph(tensors), looks_ahead=self.looks_ahead)

    # What is not stored key for key.

    def score_pooling(self, keys: Keys) -> str:
        """A reranker's, by its config.json."""
        return self.usual_score_pooling

    def saved_name(self, name: str) -> str:
        """Where a reranker's folder spells a tensor otherwise than the table."""
        return name

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        return super().from_hf(keys, tensors) | embedder_keys.from_hf(self, keys)

    def to_hf(self) -> Values:
        return super().to_hf() | embedder_keys.to_hf(self)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("attention.causal", not self.looks_ahead)
        return super().from_gguf(keys, tensors) | embedder_keys.from_gguf(self, keys, tensors)

    def to_gguf(self) -> Values:
        causal = {"attention.causal": False} if self.looks_ahead else {}
        return super().to_gguf() | causal | embedder_keys.to_gguf(self)

    def runs_its_dense_modules(self) -> bool:
        """Whether llama.cpp does."""
        return not self.dense_sizes

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to != "gguf":
            return
        other = f"compute other {self.head().answers}"
        modes = " and ".join(self.pooling or ())
        lacking = [f"{modes} pooling"] if modes and modes not in POOLING_TYPES else []
        if not self.runs_its_dense_modules():
            lacking.append(f"such Dense module in {self.gguf_name()}")
            other = "not load it"
        if not self.pools_prompt and any(self.prompts.values()):
            lacking.append("way to leave a prompt out of the pooling (include_prompt)")
        if self.vector_length:
            lacking.append(f"key that cuts a vector to {self.vector_length} values (truncate_dim)")
        if lacking:
            yield Gap(f"llama.cpp has no {', and no '.join(lacking)}", effect=other)
        prompt = self.named_prompts.get(self.default_prompt or "")
        if prompt and not (self.ranks and self.templated):
            cause = f"llama.cpp adds no prompt, so put {prompt!r:.60} before each text yourself"
            yield Gap(cause, is_minor=True)
