"""Running a model: logits, incremental decoding and text."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from itertools import tee
from typing import Any

import numpy as np

from . import adapters, architectures, graph
from .arguments import checked, require, token_ids
from .errors import ArgumentError, Error, UsageError, listing
from .graph.backend import Batch
from .host import thread_count
from .quant import Floats
from .registry import Checkpoint
from .text.channels import Channels
from .text.endings import ending_ids
from .text.sampling import Sampler, Sampling
from .text.stopping import StopStrings
from .text.tokenizer import Tokenizer

DEFAULT_BATCH = 256
LARGEST_BATCH = 4096
DEFAULT_STEPS = 256


def token_limit(prompt_length: int, max_tokens: int | None, steps: int | None) -> int | None:
    """The new tokens that both limits allow. The last step's token is printed but never run."""
    if steps is None or steps <= 0:
        return max_tokens
    return min(max(0, steps + 1 - prompt_length), steps if max_tokens is None else max_tokens)


class Model:
    """A checkpoint bound to a backend: "numpy", "jit", or "auto" for jit wherever Numba is installed."""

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
        self.checkpoint = architectures.canonical(checkpoint)
        self._graph = adapters.unmerged(architectures.build_graph(self.checkpoint))
        self._batch = min(batch or DEFAULT_BATCH, LARGEST_BATCH)
        self._backend = graph.bind(self._graph, backend.lower(), thread_count(threads), self._batch)

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def context_length(self) -> int:
        return int(self.checkpoint.config["context_length"])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.require_vocabulary())

    def start(self) -> "State":
        """An empty sequence with a cache of its own."""
        return State(self)

    @checked
    def logits(self, tokens: Iterable[int]) -> Floats:
        """float32 [tokens, vocabulary]. Row t is the prediction after tokens 0 to t."""
        ids, done = self._checked(tokens), 0
        self._require_room(len(ids))
        logits = np.empty((len(ids), self._graph.logits.width), np.float32)
        for batch in self.start()._advance(ids, skip=0):
            logits[done : done + len(batch)], done = batch, done + len(batch)
        return logits

    @checked
    def generate(
        self,
        prompt: str | Sequence[int] = "",
        *,
        max_tokens: int | None = None,
        steps: int | None = None,
        stop: str | Sequence[str] = (),
        **sampling: float,
    ) -> "Generation":
        """The text that follows a prompt, piece by piece. `sampling` takes the fields of `Sampling`.

        `max_tokens` counts new tokens. `steps` counts positions, the prompt's included, as llama2.c does.
        """
        vocabulary, sampler = self.checkpoint.require_vocabulary(), self._sampler(sampling)
        tokens = self.tokenizer.encode(prompt, bos=True) if isinstance(prompt, str) else self._checked(prompt)
        if not tokens and vocabulary.bos is None:
            raise UsageError("this model has no BOS token to start from. Give a prompt.")
        tokens = tokens or [vocabulary.bos or 0]
        if steps is None and max_tokens is None:
            steps, max_tokens = (DEFAULT_STEPS, None) if len(tokens) <= DEFAULT_STEPS else (None, DEFAULT_STEPS)
        if steps is not None and steps > 0:
            tokens = tokens[: steps + 1]
        limit = token_limit(len(tokens), max_tokens, steps)
        return Generation(self.start(), tokens, sampler, ending_ids(vocabulary), limit, stop)

    def _sampler(self, settings: dict[str, Any]) -> Sampler:
        if unknown := settings.keys() - {spec.name for spec in fields(Sampling)}:
            known = ", ".join(spec.name for spec in fields(Sampling))
            raise UsageError(f"there is no sampling setting {listing(sorted(unknown))}. Choose among {known}.")
        given = {
            name: require(name, value, int if name == "seed" else float)
            for name, value in settings.items()
            if value is not None
        }
        return Sampler(Sampling(**{**self.checkpoint.sampling, **given}))

    def _checked(self, tokens: Iterable[int]) -> list[int]:
        ids, size = token_ids(tokens), self.checkpoint.config["vocab_size"]
        if wrong := [token for token in ids if not 0 <= token < size]:
            raise Error(
                f"there is no token {listing(wrong)} in a vocabulary of {size:,}. Use ids from 0 to {size - 1}."
            )
        return ids

    def _require_room(self, count: int) -> None:
        if count > self.context_length:
            raise Error(
                f"{count:,} tokens are too long for the model's context of {self.context_length:,}. Shorten the "
                "text or, if the model was trained on more, say so with --set context_length=N."
            )


class State:
    """One sequence, fed piece by piece."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache = model._backend.new_cache()
        self._tokens: list[int] = []
        self._cached = 0  # how many of them the cache holds. The rest are computed again
        self._long = False  # whether it holds them with LongRoPE's long frequencies

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    def feed(self, tokens: Iterable[int]) -> Floats:
        """Append tokens, and return the logits of the next one: float32 [vocabulary]."""
        ids = list(require("tokens", tokens, Iterable))
        logits: Floats = list(self._advance(ids, skip=len(ids) - 1))[-1][0]
        return logits

    @checked
    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        del self._tokens[length:]
        self._cached = min(self._cached, len(self._tokens))

    def _advance(self, tokens: Iterable[int], *, skip: int) -> Iterator[Floats]:
        """Each batch's logits, leaving out those of the first `skip` tokens."""
        model, ids = self._model, self._model._checked(tokens)
        if not ids:
            raise UsageError("there are no tokens to run. Give at least one.")
        length = len(self._tokens) + len(ids)
        model._require_room(length)
        long = model._graph.is_long(length)
        self._cached = self._cache.resume(self._cached if long == self._long else 0)
        self._long = long
        self._cache.reserve(self._cached, length)
        if self._cache.states.arrays and len(ids) > 1:  # a later rewind mostly goes to where some new text began
            for _ in self._run([], first_wanted=length, length=length):
                pass
            self._cache.states.save()
        yield from self._run(ids, first_wanted=len(self._tokens) + skip, length=length)

    def _run(self, ids: list[int], *, first_wanted: int, length: int) -> Iterator[Floats]:
        """The tokens that the cache lacks, and then the new ones."""
        model, states, waiting = self._model, self._cache.states, self._tokens[self._cached :] + ids
        for start in range(0, len(waiting), model._batch):
            batch, position = waiting[start : start + model._batch], self._cached
            outputs = min(len(batch), max(0, position + len(batch) - first_wanted))
            previous = [self._tokens[position - 1] if position else -1, *batch[:-1]]
            states.length = None
            logits = model._backend.run(Batch(batch, previous, position, outputs, self._cache, length))
            if not np.isfinite(logits).all():
                raise Error(
                    f"{model.checkpoint.name} computed NaN or infinity. Check its weights with `ggmlkit inspect "
                    "--verify`; if they are sound, try --backend numpy, which is float32 throughout."
                )
            states.length = self._cached = position + len(batch)
            self._tokens[position : self._cached] = batch
            yield logits


class Generation(Iterator[str]):
    """Text as it is generated. `tokens` grows with it, and `stopped_by` is set at its end."""

    def __init__(
        self,
        state: State,
        prompt: list[int],
        sampler: Sampler,
        stop_ids: Container[int],
        max_tokens: int | None,
        stop: str | Sequence[str],
        *,
        fresh_text: bool = False,
    ) -> None:
        if max_tokens is not None and max_tokens < 0:
            raise UsageError(f"max_tokens cannot be {max_tokens}. Give 0 or more.")
        model = state._model
        if max_tokens != 0:
            model._require_room(len(prompt))
        self.prompt_tokens = prompt
        self.tokens: list[int] = []
        self._read, self._begun, self._whole = "", False, False
        self.stopped_by: str | None = None  # "stop_token", "stop_text", "length", "context" or "interrupted"
        self._stop = StopStrings(stop if isinstance(stop, str) else [require("stop", text, str) for text in stop])
        ids = self._sample(state, sampler, stop_ids, max_tokens)
        self._channels = Channels(model.checkpoint.require_vocabulary())
        ids = self._channels.reply(ids) if fresh_text else ids
        at_start = fresh_text or not model.tokenizer.decode(prompt[:8])
        self._pieces: Iterator[str] = self._stop.cut(model.tokenizer.stream(ids, at_start=at_start))

    @property
    def text(self) -> str:
        """What has been iterated over so far. Before that begins, all of it, which is generated now."""
        if self._begun:
            return self._read
        self._pieces, ahead = tee(self._pieces)
        text, self._whole = "".join(ahead), True
        self._settle()
        return text

    def _settle(self) -> None:
        self.stopped_by = "stop_text" if self._stop.found else self.stopped_by or "stop_token"

    def _interrupt(self) -> None:
        """Its cache is about to serve another."""
        if not self._whole:
            self._pieces, self.stopped_by = iter(()), self.stopped_by or "interrupted"

    @property
    def _seen(self) -> str:
        """What the caller has had of it, in either way."""
        return self.text if self._whole else self._read

    @property
    def thinking(self) -> str:
        """What a reply has had so far in channels that are not for the reader. `text` leaves it out."""
        return self._channels.thinking

    def __next__(self) -> str:
        self._begun = True
        try:
            piece = next(self._pieces)
        except StopIteration:
            self._settle()
            raise
        self._read += piece
        return piece

    def _sample(self, state: State, sampler: Sampler, stop_ids: Container[int], limit: int | None) -> Iterator[int]:
        # What the cache already holds of the prompt is kept. The last token runs again, for its logits.
        known = zip(state._tokens, self.prompt_tokens[:-1])
        state.rewind(next((n for n, (a, b) in enumerate(known) if a != b), len(self.prompt_tokens) - 1))
        waiting = self.prompt_tokens[len(state._tokens) :]
        sampler.begin()
        while self.stopped_by is None:
            if len(self.tokens) == limit:
                self.stopped_by = "length"
            elif len(state._tokens) + len(waiting) > state._model.context_length:
                self.stopped_by = "context"
            elif (token := sampler(state.feed(waiting), state._tokens)) in stop_ids:
                self.stopped_by = "stop_token"
            else:
                self.tokens.append(token)
                waiting = [token]
                yield token
