"""What a user asks of a model."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from .. import adapters, translation
from ..arguments import checked, require
from ..checkpoint import Checkpoint
from ..errors import ArgumentError, UsageError
from ..host import thread_count
from ..nn.transformer import LAYER_RESULT
from ..quant import Array, Floats
from ..text.endings import ending_ids
from ..text.tokenizer import Tokenizer
from .context import Context
from .decoding import Decoding
from .embedding import Embedding
from .generation import Generation, token_limit
from .packing import prompt_of
from .readings import settled
from .runner import Runner
from .sampler import sampler_for
from .scoring import scores
from .state import State

DEFAULT_BATCH = 256
TEXTS_BATCH = 512
LARGEST_BATCH = 4096
DEFAULT_STEPS = 256
T = TypeVar("T")
Text = str | Sequence[int]
Images = Any  # a path or a picture of pillow's, or a list of them

if TYPE_CHECKING:
    from .eyes import Eyes, Picture


def as_list(images: Images) -> list[Any]:
    return list(images) if isinstance(images, list | tuple) else [images]


def _not_one(name: str, texts: Iterable[T]) -> Iterable[T]:
    if isinstance(texts, str | bytes):
        raise ArgumentError(f"{name} cannot be one text. Give a list of them.")
    return texts


def _several(name: str, texts: Iterable[Text]) -> list[Text]:
    return [require(f"one of the {name}", text, Text) for text in _not_one(name, texts)]


class Model:
    """A checkpoint on a backend: "numpy", "jit", or "auto" for jit wherever that works."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: str = "auto",
        *,
        threads: int | None = None,
        batch: int | None = None,
    ) -> None:
        backend = require("backend", backend, str).lower()
        threads = require("threads", threads, int | None)
        batch = require("batch", batch, int | None)
        if not isinstance(checkpoint, Checkpoint):
            raise ArgumentError(
                "Model takes a checkpoint. Open the file first: Model(ggmlkit.load(path))."
            )
        if batch is not None and batch < 1:
            raise UsageError(f"a batch cannot have {batch} tokens. Give 1 or more.")
        adapters.refuse_alone(checkpoint)
        threads = thread_count(threads)
        self.checkpoint = settled(translation.canonical(checkpoint), threads)
        graph = translation.build_graph(self.checkpoint)
        config = translation.embedder_of(self.checkpoint)
        self._engine: Runner | Embedding
        if config:
            size = min(batch or TEXTS_BATCH, LARGEST_BATCH)
            self._engine = Embedding(self.checkpoint, config, graph, backend, threads, size)
        else:
            size = min(batch or DEFAULT_BATCH, LARGEST_BATCH)
            self._engine = Runner(self.checkpoint, graph, backend, threads, size)

    @property
    def runner(self) -> Runner:
        """Of a language model."""
        if isinstance(self._engine, Runner):
            return self._engine
        ranks = self._engine.config.ranks
        task = "rerank" if ranks else "embed"
        raise UsageError(
            f"{self.checkpoint.name} is {'a reranker' if ranks else 'an embedder'}, and predicts "
            f"no tokens. Use --{task}, or Model.{task} in Python."
        )

    def embedding(self, *, ranks: bool) -> Embedding:
        if isinstance(self._engine, Runner):
            raise UsageError(
                f"{self.checkpoint.name} is a language model, with no pooling that ggmlkit runs. "
                f"Give {'a reranker' if ranks else 'an embedder'}, such as a BERT's folder."
            )
        self._engine.require_task(ranks=ranks)
        return self._engine

    @property
    def backend(self) -> str:
        return self._engine.backend.name

    @property
    def context_length(self) -> int:
        return int(self.checkpoint.config["context_length"])

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    @property
    def width(self) -> int:
        """Of an answer: the logits, the vector or the score."""
        return self._engine.width

    def rows(self, sequence: Array) -> Floats:
        """What the head gives for each token: of ids, or of an embedder's packed texts."""
        if isinstance(self._engine, Runner):
            return self.logits(sequence.tolist())
        return self._engine.rows(sequence)

    @checked
    def embed(
        self, texts: Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Floats:
        """float32 [texts, values]. A prompt goes before each: a stored one, or your own."""
        embedding = self.embedding(ranks=False)
        chosen = prompt_of(embedding.config, prompt_name, prompt)
        return embedding.all_answers(_not_one("texts", texts), None, chosen)

    @checked
    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Floats:
        """float32 [texts]: how well each answers the query, as a raw logit."""
        embedding = self.embedding(ranks=True)
        chosen = prompt_of(embedding.config, prompt_name, prompt)
        return embedding.all_answers(_not_one("texts", texts), query, chosen)[:, 0]

    def start(self) -> State:
        """An empty sequence with a cache of its own."""
        return State(Context(self.runner))

    @cached_property
    def eyes(self) -> "Eyes":
        from .eyes import Eyes  # which imports pillow

        return Eyes(self.runner)

    def prepared(self, prompt: Text, special: bool, images: Images) -> tuple[list[int], Context]:
        """A prompt's ids, and an empty context in which the pictures fill their placeholders."""
        pictures = self._looked_at(images)
        if pictures and isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, special=special)
            prompt = self.tokenizer.encode("", bos=True) + self.eyes.before(ids, pictures)
        tokens = self._prompt_ids(prompt, special)
        return tokens, self._context_for(tokens, pictures)

    def _looked_at(self, images: Images) -> "list[Picture]":
        return [self.eyes.look(source) for source in as_list(images)]

    def _context_for(self, tokens: list[int], pictures: "list[Picture]") -> Context:
        if not pictures:
            return Context(self.runner)
        return Context(self.eyes.runner, self.eyes.placed(tokens, pictures))

    @checked
    def logits(self, tokens: Iterable[int], *, images: Images = ()) -> Floats:
        """float32 [tokens, vocabulary]. Row t is the prediction after tokens 0 to t."""
        ids = self.runner.valid_ids(tokens)
        return self._context_for(ids, self._looked_at(images)).feed_all(ids)

    @checked
    def hidden_states(self, tokens: Iterable[int]) -> Floats:
        """float32 [layers, tokens, width]: the residual stream after each layer."""
        rows = Context(self._to_hidden_states).feed_all(self.runner.valid_ids(tokens))
        return rows.reshape(len(rows), self.checkpoint.config["layer_count"], -1).swapaxes(0, 1)

    @cached_property
    def _to_hidden_states(self) -> Runner:
        layers = range(self.checkpoint.config["layer_count"])
        return self.runner.ending_in(f"{LAYER_RESULT}-{index}" for index in layers)

    @checked
    def generate(
        self,
        prompt: Text = "",
        *,
        max_tokens: int | None = None,
        steps: int | None = None,
        stop: str | Sequence[str] = (),
        special: bool = False,
        logprobs: int | None = None,
        images: Images = (),
        **sampling: float,
    ) -> Generation:
        """The text that follows a prompt, piece by piece.

        `max_tokens` counts new tokens. `steps` counts positions, the prompt's included, as
        llama2.c does. `sampling` takes the fields of `Sampling`. `images` come before a text, or
        fill the placeholders among ids.
        """
        ends = ending_ids(self.runner.checkpoint.require_vocabulary())
        sampler = sampler_for(self.checkpoint, sampling)
        tokens, context = self.prepared(prompt, special, images)
        if steps is None and max_tokens is None:
            if len(tokens) <= DEFAULT_STEPS // 2:  # then as in llama2.c
                steps = DEFAULT_STEPS
            else:
                max_tokens = DEFAULT_STEPS
        if steps is not None and steps > 0:
            tokens = tokens[: steps + 1]
        limit = token_limit(len(tokens), max_tokens, steps)
        decoding = Decoding(context, tokens, sampler, ends, limit, logprobs, context.pictures)
        return Generation(decoding, stop)

    @checked
    def generate_many(
        self, prompts: Iterable[Text], *, seed: int | Sequence[int] | None = None, **options: Any
    ) -> list[Generation]:
        """What `generate` gives for each prompt, complete. There may be a seed for each."""
        prompts = _several("prompts", prompts)
        seeds: list[Any] = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise UsageError(
                f"there are {len(seeds)} seeds for {len(prompts)} prompts. "
                "Give one, or one for each."
            )
        generations = [
            self.generate(prompt, seed=own, **options) for prompt, own in zip(prompts, seeds)
        ]
        Generation.complete_together(generations, self.runner.backend.most_sequences)
        return generations

    @checked
    def score(
        self, prompt: Text, continuations: Iterable[Text], *, special: bool = False
    ) -> list[float]:
        """The summed log probability of each continuation's tokens. The prompt is computed once."""
        tokens = self._prompt_ids(prompt, special)
        endings = []
        for text in _several("continuations", continuations):
            if not isinstance(text, str):
                endings.append(self.runner.valid_ids(text))
            elif len(prompt):
                endings.append(self.tokenizer.encode_continuation(text, special=special))
            else:
                endings.append(self.tokenizer.encode(text, special=special))
        self.runner.require_room(len(tokens) + max(map(len, endings), default=0) - 1)
        return scores(Context(self.runner), tokens, endings)

    def _prompt_ids(self, prompt: Text, special: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, bos=True, special=special)
        tokens = self.runner.valid_ids(prompt)
        if tokens:
            return tokens
        bos = self.checkpoint.require_vocabulary().bos
        if bos is None:
            raise UsageError("this model has no BOS token to start from. Give a prompt.")
        return [bos]
