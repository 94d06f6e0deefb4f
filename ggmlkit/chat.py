"""A conversation with a model, on one cache."""

from collections.abc import Sequence

from .arguments import checked
from .model import Generation, Model, token_limit
from .text.conversation import chat_stop_ids, prompt_parts


class Chat:
    """`sampling` takes the fields of `Sampling`."""

    @checked
    def __init__(self, model: Model, system: str | None = None, **sampling: float) -> None:
        self._model, self._state, self._sampler = model, model.start(), model._sampler(sampling)
        self._vocabulary = model.checkpoint.require_vocabulary()
        self._messages = [{"role": "system", "content": system}] if system else []
        self._reply: Generation | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        """The conversation so far. A reply counts as far as it has been read."""
        return self._messages + ([{"role": "assistant", "content": self._reply._seen}] if self._reply else [])

    @checked
    def say(
        self, text: str, *, max_tokens: int | None = None, steps: int | None = None, stop: str | Sequence[str] = ()
    ) -> Generation:
        """The model's reply, piece by piece. `steps` limits the positions of the whole conversation."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self._model.tokenizer.encode_parts(prompt_parts(self._vocabulary, messages))
        if self._vocabulary.add_bos and prompt[:1] != [self._vocabulary.bos]:
            prompt = self._model.tokenizer.encode("", bos=True) + prompt
        stop_ids, limit = chat_stop_ids(self._vocabulary), token_limit(len(prompt), max_tokens, steps)
        reply = Generation(self._state, prompt, self._sampler, stop_ids, limit, stop, fresh_text=True)
        if self._reply:
            self._reply._interrupt()
        self._messages, self._reply = messages, reply
        return reply
