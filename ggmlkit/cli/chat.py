"""Generated text on the terminal, as it comes."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any

from ..chat import Chat
from ..errors import Error, UsageError, printable
from ..model import Generation, Model
from ..text.sampling import Sampling
from .console import Console

_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")  # which llama2.c drops too


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    return {spec.name: getattr(options, spec.name) for spec in fields(Sampling)}


def _limits(options: argparse.Namespace) -> dict[str, Any]:
    return {"max_tokens": options.max_tokens, "steps": options.steps, "stop": options.stop}


def _show(text: str, options: argparse.Namespace) -> None:
    if not options.json:
        print(_CONTROLS.sub("", text), end="", flush=True)


def _stream(
    generation: Generation, model: Model, options: argparse.Namespace, console: Console, echo: str = ""
) -> None:
    """The echo waits for the first piece, so that a note on compiling does not land in the middle of the text."""
    marks = []
    try:
        for piece in generation:
            marks.append((time.perf_counter(), len(generation.tokens)))
            _show(echo + piece, options)
            echo = ""
    finally:
        _show(echo + "\n", options)
    if generation.stopped_by == "context":
        console.tell("note", [f"stopped because the context of {model.context_length:,} tokens is full."])
    if generation.thinking and not generation.text:
        console.tell("note", ["it was still thinking when it stopped. --json shows its thinking."])
    if len(marks) > 1 and not options.chat:
        (start, first), (end, last) = marks[0], marks[-1]
        console.tell("speed", [f"{(last - first) / (end - start):.1f} tokens/s on the {model.backend} backend"])


def _result(generation: Generation) -> dict[str, Any]:
    thinking = {"thinking": generation.thinking} if generation.thinking else {}
    return {key: getattr(generation, key) for key in ("text", "prompt_tokens", "tokens", "stopped_by")} | thinking


def generate(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    if options.system:
        console.tell("warning", ["--system is ignored without --chat."])
    generation = model.generate(options.tokens or options.prompt or "", **_limits(options), **_sampling(options))
    _stream(generation, model, options, console, echo=model.tokenizer.decode(generation.prompt_tokens))
    return _result(generation)


def _turns(first: str | None, interactive: bool) -> Iterator[str]:
    if first is not None:
        yield first
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing)
    with suppress(EOFError):
        while interactive or first is None:
            if (line := input("> " if interactive else "").lstrip("\ufeff").rstrip("\r")).strip():
                yield line


def chat(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    if options.tokens:
        raise UsageError("a chat takes text. Use --prompt in place of --tokens.")
    conversation = Chat(model, options.system, **_sampling(options))
    interactive, result = sys.stdin.isatty(), {}
    if not model.checkpoint.require_vocabulary().chat_template:
        console.tell("note", ["the model has no chat template, so Llama 2's [INST] form is assumed."])
    if interactive:
        console.tell("note", ["Ctrl-C ends a reply, and Ctrl-D the chat."])
    for turn in _turns(options.prompt, interactive):
        try:
            reply = conversation.say(turn, **_limits(options))
            _stream(reply, model, options, console)
        except (KeyboardInterrupt, Error) as error:
            if not interactive:
                raise
            print(f"error: {printable(error)}\n" if isinstance(error, Error) else "", end="", file=sys.stderr)
            continue
        result = _result(reply)
        out_of_steps = options.steps and 0 < options.steps < len(reply.prompt_tokens) + len(reply.tokens)
        if reply.stopped_by == "context" or out_of_steps:
            break
    _show("\n" * interactive, options)
    return result | {"messages": conversation.messages}
