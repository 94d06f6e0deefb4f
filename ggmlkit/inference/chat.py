"""A conversation with a model, on one cache."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..arguments import checked
from ..errors import ArgumentError
from ..text.conversation import chat_stop_ids, chosen_template, prompt_parts
from .context import Context
from .decoding import Decoding
from .generation import Generation, token_limit
from .model import Model
from .sampler import sampler_for

Message = dict[str, Any]


def _template_variables(variables: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    given = {**variables, **{name: value for name, value in more.items() if value is not None}}
    try:
        return dict(json.loads(json.dumps(given)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"a template's variable cannot be that: {error}. Give what JSON can hold."
        ) from None


class Chat:
    """`template` names one of the model's chat templates.

    `sampling` takes the fields of `Sampling`.

    `variables` go to the template, as do `tools`, which are JSON schemas, and `enable_thinking`.
    """

    @checked
    def __init__(
        self,
        model: Model,
        system: str | None = None,
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        tools: list[Any] | None = None,
        enable_thinking: bool | None = None,
        **sampling: float,
    ) -> None:
        self._model = model
        self._context = Context(model.runner)
        self._sampler = sampler_for(model.checkpoint, sampling)
        self._vocabulary = model.checkpoint.require_vocabulary()
        self._variables = _template_variables(
            variables or {}, tools=tools, enable_thinking=enable_thinking
        )
        self._template = chosen_template(self._vocabulary, template, self._variables)
        self._system = system
        self._messages: list[Message] = []
        self._reply: Generation | None = None
        self._reply_message: Message = {}
        self._reply_text = ""  # as far as its message has been told of it
        self.reset()

    @property
    def messages(self) -> list[Message]:
        """The conversation, which a program may change. A reply counts as far as it was read."""
        if self._reply and self._reply.given_text != self._reply_text:
            self._reply_text = self._reply.given_text
            self._reply_message["content"] = self._reply_text
        return self._messages

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        self._end_reply()
        self._messages = list(messages)

    def reset(self) -> None:
        """Forget all but the system prompt."""
        self.messages = [{"role": "system", "content": self._system}] if self._system else []

    @checked
    def prompt(self, text: str) -> tuple[str, list[int]]:
        """What the model would be given if this were said: the rendered template, and its ids."""
        vocabulary = self._vocabulary
        messages = [*self.messages, {"role": "user", "content": text}]
        parts = prompt_parts(vocabulary, messages, self._template, self._variables)
        ids = self._model.tokenizer.encode_parts(parts)
        if vocabulary.add_bos and ids[:1] != [vocabulary.bos]:
            ids = self._model.tokenizer.encode("", bos=True) + ids
        return "".join(
            part if isinstance(part, str) else vocabulary.tokens[part] for part in parts
        ), ids

    @checked
    def say(
        self,
        text: str,
        *,
        max_tokens: int | None = None,
        steps: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
    ) -> Generation:
        """The model's reply, piece by piece.

        `steps` limits the positions of the whole conversation.
        """
        _, prompt = self.prompt(text)
        stop_ids = chat_stop_ids(self._vocabulary)
        limit = token_limit(len(prompt), max_tokens, steps)
        decoding = Decoding(self._context, prompt, self._sampler, stop_ids, limit, logprobs)
        reply = Generation(decoding, stop, is_reply=True)
        self._end_reply()
        self._reply = reply
        self._reply_message = {"role": "assistant", "content": ""}
        self._reply_text = ""
        self._messages += [{"role": "user", "content": text}, self._reply_message]
        return reply

    def _end_reply(self) -> None:
        if self._reply:
            self._messages = self.messages
            self._reply.interrupt()
            self._reply = None
