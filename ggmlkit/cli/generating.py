"""Generated text on the terminal, as it comes."""

import argparse
import re
import time
from dataclasses import fields
from typing import Any

from ..inference import Generation, Model
from ..text.sampling import Sampling
from .console import Console, print_table

_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")  # which llama2.c drops too


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    return {spec.name: getattr(options, spec.name) for spec in fields(Sampling)}


def limits(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("max_tokens", "steps", "stop", "logprobs")}


def _show(text: str, options: argparse.Namespace) -> None:
    if not options.json:
        print(_CONTROLS.sub("", text), end="", flush=True)


def _print_logprobs(generation: Generation, model: Model) -> None:
    rows = []
    for entry in generation.logprobs:
        likeliest = ", ".join(f"{top['token']!r} {top['logprob']:.3f}" for top in entry["top"])
        rows.append(
            (
                entry["id"],
                repr(model.tokenizer.spelling(entry["id"])),
                f"{entry['logprob']:.3f}",
                likeliest,
            )
        )
    print()
    print_table(("id", "token", "logprob", "likeliest"), rows, left=4)


def stream(
    generation: Generation,
    model: Model,
    options: argparse.Namespace,
    console: Console,
    echo: str = "",
) -> None:
    """The echo waits for the first piece, so that a note on compiling does not land in the middle
    of the text.
    """
    marks = []
    try:
        for piece in generation:
            marks.append((time.perf_counter(), len(generation.tokens)))
            _show(echo + piece, options)
            echo = ""
    finally:
        _show(echo + "\n", options)
    if generation.logprobs and not options.json:
        _print_logprobs(generation, model)
    if generation.stopped_by == "context":
        console.tell(
            "note", [f"stopped because the context of {model.context_length:,} tokens is full."]
        )
    if options.steps and not generation.tokens and generation.stopped_by == "length":
        note = f"the prompt fills all of -n {options.steps}. For new tokens, give --max-tokens."
        console.tell("note", [note])
    if generation.thinking and not generation.text:
        console.tell("note", ["it was still thinking when it stopped. --json shows its thinking."])
    if len(marks) > 1 and not options.chat:
        (start, first) = marks[0]
        (end, last) = marks[-1]
        console.tell(
            "speed",
            [f"{(last - first) / (end - start):.1f} tokens/s on the {model.backend} backend"],
        )


def result_of(generation: Generation, options: argparse.Namespace) -> dict[str, Any]:
    keys = ["text", "prompt_tokens", "tokens", "stopped_by"]
    keys += ["thinking"] if generation.thinking else []
    keys += ["tool_calls"] if options.chat else []
    keys += ["logprobs"] if options.logprobs is not None else []
    return {key: getattr(generation, key) for key in keys}


def generate(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    prompt = options.tokens or options.prompt or ""
    generation = model.generate(
        prompt,
        special=options.special,
        images=options.image,
        **limits(options),
        **sampling(options),
    )
    stream(
        generation, model, options, console, echo=model.tokenizer.decode(generation.prompt_tokens)
    )
    return result_of(generation, options)
