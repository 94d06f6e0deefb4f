"""What a user asks of a model."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from .. import adapters, architectures
from ..arguments import checked, require
from ..errors import ArgumentError, UsageError, listing
from ..host import thread_count
from ..quant import Floats
from ..registry import Checkpoint
from ..text.endings import ending_ids
from ..text.sampling import Sampler, Sampling
from .decoding import Decoding
from .generation import Generation, complete_together, token_limit
from .runner import Runner
from .scoring import scores
from .state import State

DEFAULT_BATCH = 256
LARGEST_BATCH = 4096
DEFAULT_STEPS = 256
Text = str | Sequence[int]


def _several(name: str, texts: Iterable[Text]) -> list[Text]:
    if isinstance(texts, str | bytes):
        raise ArgumentError(f"{name} cannot be one text. Give a list of them.")
    return [require(f"one of the {name}", text, Text) for text in texts]


class Model(Runner):
    """A checkpoint bound to a backend: "numpy", "jit", or "auto" for jit wherever kernels can be compiled."""

    def __init__(
        self, checkpoint: Checkpoint, backend: str = "auto", *, threads: int | None = None, batch: int | None = None
    ) -> None:
        backend = require("backend", backend, str)
        threads, batch = require("threads", threads, int | None), require("batch", batch, int | None)
        if not isinstance(checkpoint, Checkpoint):
            raise ArgumentError("Model takes a checkpoint. Open the file first: Model(ggmlkit.load(path)).")
        if batch is not None and batch < 1:
            raise UsageError(f"a batch cannot have {batch} tokens. Give 1 or more.")
        adapters.refuse_alone(checkpoint)
        checkpoint, batch = architectures.canonical(checkpoint), min(batch or DEFAULT_BATCH, LARGEST_BATCH)
        super().__init__(
            checkpoint, architectures.build_graph(checkpoint), backend.lower(), thread_count(threads), batch
        )

    def start(self) -> State:
        """An empty sequence with a cache of its own."""
        return State(self)

    @checked
    def logits(self, tokens: Iterable[int]) -> Floats:
        """float32 [tokens, vocabulary]. Row t is the prediction after tokens 0 to t."""
        return self.start()._all_outputs(self._checked(tokens))

    @checked
    def hidden_states(self, tokens: Iterable[int]) -> Floats:
        """float32 [layers, tokens, width]: the residual stream after each layer, and so before the last norm."""
        rows = State(self._to_hidden_states)._all_outputs(self._checked(tokens))
        return rows.reshape(len(rows), -1, self.checkpoint.config["embedding_length"]).swapaxes(0, 1)

    @cached_property
    def _to_hidden_states(self) -> Runner:
        forward = architectures.build_graph(self.checkpoint, hidden_states=True)
        return Runner(self.checkpoint, forward, self.backend, self._threads, self._batch)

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
        **sampling: float,
    ) -> Generation:
        """The text that follows a prompt, piece by piece. `sampling` takes the fields of `Sampling`.

        `max_tokens` counts new tokens. `steps` counts positions, the prompt's included, as llama2.c does.
        """
        ends, sampler = ending_ids(self.checkpoint.require_vocabulary()), self._sampler(sampling)
        tokens = self._prompt_ids(prompt, special)
        if steps is None and max_tokens is None:
            steps, max_tokens = (DEFAULT_STEPS, None) if len(tokens) <= DEFAULT_STEPS else (None, DEFAULT_STEPS)
        if steps is not None and steps > 0:
            tokens = tokens[: steps + 1]
        limit = token_limit(len(tokens), max_tokens, steps)
        return Generation(Decoding(self.start(), tokens, sampler, ends, limit, logprobs), stop)

    @checked
    def generate_many(
        self, prompts: Iterable[Text], *, seed: int | Sequence[int] | None = None, **options: Any
    ) -> list[Generation]:
        """What `generate` gives for each prompt, complete, and decoded together. There may be a seed for each."""
        prompts = _several("prompts", prompts)
        seeds: list[Any] = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise UsageError(f"there are {len(seeds)} seeds for {len(prompts)} prompts. Give one, or one for each.")
        generations = [self.generate(prompt, seed=own, **options) for prompt, own in zip(prompts, seeds)]
        complete_together(generations, self._backend.most_sequences)
        return generations

    @checked
    def score(self, prompt: Text, continuations: Iterable[Text], *, special: bool = False) -> list[float]:
        """The summed log probability of each continuation's tokens. The prompt is computed once."""
        tokens, endings = self._prompt_ids(prompt, special), []
        for text in _several("continuations", continuations):
            if isinstance(text, str):
                encode = self.tokenizer.encode_continuation if len(prompt) else self.tokenizer.encode
                endings.append(encode(text, special=special))
            else:
                endings.append(self._checked(text))
        self._require_room(len(tokens) + max(map(len, endings), default=0) - 1)
        return scores(self.start(), tokens, endings)

    def _prompt_ids(self, prompt: Text, special: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, bos=True, special=special)
        if tokens := self._checked(prompt):
            return tokens
        bos = self.checkpoint.require_vocabulary().bos
        if bos is None:
            raise UsageError("this model has no BOS token to start from. Give a prompt.")
        return [bos]

    def _sampler(self, settings: dict[str, Any]) -> Sampler:
        if unknown := settings.keys() - {spec.name for spec in fields(Sampling)}:
            known = ", ".join(spec.name for spec in fields(Sampling))
            raise UsageError(f"there is no sampling setting {listing(sorted(unknown))}. Choose among {known}.")
        given = {
            name: require(name, value, int if name == "seed" else float)
            for name, value in settings.items()
            if value is not None
        }
        asked = Sampling(**given)
        defaults: dict[str, Any] = {
            name: value for name, value in self.checkpoint.sampling.items() if name not in given
        }
        try:
            sampling = replace(asked, **defaults)
        except UsageError as error:
            raise UsageError(f"the model's own default for {error} Any setting of yours replaces it.") from None
        vocabulary = self.checkpoint.vocabulary
        return Sampler(sampling, vocabulary.suppressed if vocabulary else ())
