"""A conversation with a model, on one cache."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..arguments import checked
from ..errors import ArgumentError, UsageError
from ..text.content import picture_parts, without_pictures
from ..text.conversation import Message, chat_stop_ids, chosen_template, prompt_parts
from ..workers import Workers
from .context import Context
from .decoding import Decoding
from .generation import Generation, token_limit
from .model import Images, Model, as_list
from .sampler import sampler_for

if TYPE_CHECKING:
    from .eyes import Picture


class _Rendered(NamedTuple):
    parts: list[str | int]
    ids: list[int]
    pictures: list["Picture"]


def _template_variables(variables: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    given = {**variables, **{name: value for name, value in more.items() if value is not None}}
    try:
        return dict(json.loads(json.dumps(given)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"a template's variable cannot be that: {error}. Give what JSON can hold."
        ) from None


def _message_fields(reply: Generation, place: int, has_tools: bool) -> Message:
    """Calls are kept apart from the text, as templates want them. Mistral's want ids of nine."""
    text, calls = reply.split_at_calls() if has_tools else (reply.given_text, [])
    numbered = [
        {"type": "function", "id": f"c{place:05}{number:03}", "function": call}
        for number, call in enumerate(calls)
    ]
    return {"content": text} | ({"tool_calls": numbered} if calls else {})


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
        self._tools = self._variables.get("tools") or ()
        self._system = system
        self._messages: list[Message] = []
        self._seen: dict[int, tuple[Message, Picture]] = {}
        self._reply: Generation | None = None
        self._reply_message: Message = {}
        self._told = ("", 0)  # the text and the number of tokens that its message was last made of
        self.reset()

    @property
    def messages(self) -> list[Message]:
        """The conversation, which a program may change. A reply counts as far as it was read."""
        reply = self._reply
        if reply and (reply.given_text, len(reply.tokens)) != self._told:
            self._told = reply.given_text, len(reply.tokens)
            self._reply_message |= _message_fields(reply, len(self._messages), bool(self._tools))
        return self._messages

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        self._end_reply()
        self._messages = list(messages)

    def reset(self) -> None:
        """Forget all but the system prompt."""
        self.messages = [{"role": "system", "content": self._system}] if self._system else []

    @checked
    def prompt(self, text: str | None = None, *, images: Images = ()) -> tuple[str, list[int]]:
        """What the model would be given if this were said: the rendered template, and its ids."""
        parts, ids, _ = self._rendered([*self.messages, *self._turn(text, images)])
        tokens = self._vocabulary.tokens
        return "".join(part if isinstance(part, str) else tokens[part] for part in parts), ids

    def _pictures(self, messages: Sequence[Message]) -> list["Picture"]:
        """Each is read and encoded once, for as long as its part stays in the conversation."""
        parts = picture_parts(messages)
        known = self._seen
        self._seen = {
            id(part): known.get(id(part)) or (part, self._model.eyes.look(part.get("image")))
            for part in parts
        }
        return [self._seen[id(part)][1] for part in parts]

    def _rendered(self, messages: Sequence[Message]) -> _Rendered:
        vocabulary = self._vocabulary
        pictures = self._pictures(messages)
        marks = [self._model.eyes.tower.marker] if pictures else []
        with Workers(1) as helper:
            # A tokenizer is built at its first use, which can pass while another process renders.
            helper.submit(self._model.tokenizer.encode, " ")
            parts = prompt_parts(
                vocabulary, without_pictures(messages), self._template, self._variables, marks
            )
        if pictures:
            parts = self._model.eyes.expanded(parts, pictures)
        ids = self._model.tokenizer.encode_parts(parts)
        if vocabulary.add_bos and ids[:1] != [vocabulary.bos]:
            ids = self._model.tokenizer.encode("", bos=True) + ids
        return _Rendered(parts, ids, pictures)

    @checked
    def say(
        self,
        text: str | None = None,
        *,
        max_tokens: int | None = None,
        steps: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        images: Images = (),
    ) -> Generation:
        """The model's reply, piece by piece. Without a text it replies to `messages` as they are,
        as after a tool's result.

        `steps` limits the positions of the whole conversation. `images` come before the text.
        """
        turn = self._turn(text, images)
        _, prompt, pictures = self._rendered([*self.messages, *turn])
        shown = self._model.eyes.placed(prompt, pictures) if pictures else []
        if shown and self._context.runner is not self._model.eyes.runner:
            self._context = Context(self._model.eyes.runner)
        stop_ids = chat_stop_ids(self._vocabulary)
        limit = token_limit(len(prompt), max_tokens, steps)
        decoding = Decoding(self._context, prompt, self._sampler, stop_ids, limit, logprobs, shown)
        reply = Generation(decoding, stop, is_reply=True, tools=self._tools)
        self._end_reply()
        self._reply = reply
        self._reply_message = {"role": "assistant", "content": ""}
        self._told = ("", 0)
        self._messages += [*turn, self._reply_message]
        return reply

    def _turn(self, text: str | None, images: Images) -> list[Message]:
        parts = [{"type": "image", "image": source} for source in as_list(images)]
        if parts:
            return [{"role": "user", "content": [*parts, {"type": "text", "text": text or ""}]}]
        if text is not None:
            return [{"role": "user", "content": text}]
        if not self.messages or self.messages[-1].get("role") in ("assistant", "system"):
            raise UsageError("there is nothing to reply to. Give a message, or a tool's result.")
        return []

    def _end_reply(self) -> None:
        if self._reply:
            self._messages = self.messages
            self._reply.interrupt()
            self._reply = None
