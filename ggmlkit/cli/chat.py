"""`eval --chat`: a conversation at the terminal, or with the lines of standard input."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import Error, UsageError, printable
from ..formats.conversations import read_conversation
from ..formats.reading.documents import read_json
from ..inference import Model
from ..inference.chat import Chat
from ..text.conversation import Conversation
from .console import Console, is_terminal
from .generating import limits, result_of, sampling, stream

HELP = """\
/help     this list
/reset    forget the conversation, but for the system prompt
/exit     leave, as Ctrl-D does
Enter sends a message, Alt-Enter starts a new line, and Ctrl-C ends a reply.
A pasted paragraph is one message. To begin one with a slash, type two."""


def _value(text: str) -> Any:
    """What JSON makes of it, or else the text itself.

    Python's spelling of a truth value counts too.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return text


def _tools(options: argparse.Namespace) -> list[Any] | None:
    tools = options.tools and read_json(options.tools)
    if options.tools and not (
        isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    ):
        raise UsageError(
            f"{options.tools} holds no list of tools. Give a JSON list with the schema of each."
        )
    return tools or None


def _typed_turns(conversation: Chat, console: Console) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](
        "> ", key_bindings=keys, output=create_output(always_prefer_tty=True)
    )
    while True:
        try:
            line = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        command = line.strip()
        if command == "/exit":
            return
        if command == "/reset":
            conversation.reset()
            console.tell("note", ["the conversation is forgotten."])
        elif command.startswith("/") and command[1:].isalpha():
            print(HELP, file=sys.stderr)
        elif command:
            yield line.removeprefix("/") if line.startswith("//") else line


def _awaits_reply(conversation: Chat) -> bool:
    return any(each["role"] not in ("assistant", "system") for each in conversation.messages[-1:])


def _turns(first: str | None, conversation: Chat, console: Console) -> Iterator[str | None]:
    """None stands for the earlier turns as they are."""
    has_first = first is not None or _awaits_reply(conversation)
    if has_first:
        yield first
    if is_terminal(sys.stdin):
        yield from _typed_turns(conversation, console)
    elif not has_first:
        yield from filter(str.strip, (line.lstrip("\ufeff").rstrip("\r\n") for line in sys.stdin))


def _show_prompt(conversation: Chat, options: argparse.Namespace) -> dict[str, Any]:
    if options.prompt is None and not _awaits_reply(conversation):
        raise UsageError("--show-prompt needs a message to render. Give one with --prompt.")
    text, ids = conversation.prompt(options.prompt, images=options.image)
    if not options.json:
        print("\n".join(map(printable, text.split("\n"))), ",".join(map(str, ids)), sep="\n")
    return {"prompt": text, "prompt_tokens": ids}


def _begun(model: Model, options: argparse.Namespace) -> Chat:
    earlier = read_conversation(options.messages) if options.messages else Conversation("", [], {})
    if options.system and any(each["role"] == "system" for each in earlier.messages):
        raise UsageError(f"{options.messages} has a system turn of its own. Leave out --system.")
    conversation = Chat(
        model,
        options.system,
        template=options.template,
        variables={**earlier.variables, **{name: _value(text) for name, text in options.variable}},
        tools=_tools(options),
        **sampling(options),
    )
    conversation.messages.extend(earlier.messages)
    return conversation


def chat(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    if options.tokens:
        raise UsageError("a chat takes text. Use --prompt in place of --tokens.")
    conversation = _begun(model, options)
    if not (options.template or model.checkpoint.require_vocabulary().chat_template):
        console.tell(
            "note", ["the model has no chat template, so Llama 2's [INST] form is assumed."]
        )
    if options.show_prompt:
        return _show_prompt(conversation, options)
    interactive = is_terminal(sys.stdin)
    result = {}
    images = options.image  # they go with the first message
    if interactive:
        console.tell("note", ["/help lists the keys and commands."])
    for turn in _turns(options.prompt, conversation, console):
        try:
            reply = conversation.say(turn, images=images, **limits(options))
            images = []
            stream(reply, model, options, console)
        except (KeyboardInterrupt, Error) as error:
            if not interactive:
                raise
            print(
                f"error: {printable(error)}\n" if isinstance(error, Error) else "",
                end="",
                file=sys.stderr,
            )
            continue
        result = result_of(reply, options)
        out_of_steps = options.steps and 0 < options.steps < len(reply.prompt_tokens) + len(
            reply.tokens
        )
        if out_of_steps or (reply.stopped_by == "context" and not interactive):
            break
    return result | {"messages": conversation.messages}
