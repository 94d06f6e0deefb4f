"""The options that all commands share, and the kinds of value that they take."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from ..checkpoint import Checkpoint
from ..loading import Location, load, load_for_keys

_FREE_TEXT = {
    "-i": "--prompt",
    "--prompt": "--prompt",
    "-y": "--system",
    "--system": "--system",
    "--stop": "--stop",
}


class _ScaledAdapter(argparse.Action):
    """It shares its list with --lora, so that adapters keep their order."""

    def __call__(
        self, parser: object, options: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        try:
            options.lora = [*options.lora, (values[0], float(values[1]))]
        except ValueError:
            raise argparse.ArgumentError(
                self, f"{values[1]!r} is not a number such as 0.5"
            ) from None


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a file, a folder, any part of a split model, or hf:OWNER/NAME[@REVISION][/FILE]",
    )
    add("-z", "--tokenizer", metavar="PATH", help="use this tokenizer, or this other model's")
    add(
        "--set",
        type=pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a config value, such as norm_eps",
    )
    add(
        "--ignore-key",
        action="append",
        default=[],
        metavar="KEY",
        help="pass over a config key that ggmlkit does not know",
    )
    add(
        "--reading",
        action="append",
        default=[],
        metavar="NAME",
        help="how to read an ambiguous file: gptq, gptq_v2, grouped_by_rank or grouped_by_expert",
    )
    add(
        "--lora",
        action="append",
        default=[],
        metavar="ADAPTER",
        help="merge this LoRA adapter in; it can be repeated",
    )
    add(
        "--lora-scaled",
        action=_ScaledAdapter,
        nargs=2,
        dest="lora",
        metavar=("ADAPTER", "SCALE"),
        help="at a scale",
    )
    add("--mmproj", dest="projector", metavar="FILE", help="the vision tower of a GGUF")
    add("--json", action="store_true", help="print the result as JSON")
    add("--quiet", action="store_true", help="print no notes, warnings, progress or speeds")


def is_as_stored(options: argparse.Namespace) -> bool:
    """Whether no flag changes how the model is opened."""
    flags = ("tokenizer", "set", "lora", "ignore_key", "reading", "projector")
    return not any(getattr(options, flag) for flag in flags)


def open_model(
    options: argparse.Namespace,
    path: Location | None = None,
    *,
    canonical: bool | None = None,
    for_keys: bool = False,
) -> Checkpoint:
    changes = {
        "tokenizer": options.tokenizer,
        "config": dict(options.set),
        "lora": options.lora,
        "ignore_keys": options.ignore_key,
        "reading": options.reading,
        "mmproj": options.projector,
    }
    return (load_for_keys if for_keys else load)(
        path or options.model, canonical=canonical, **changes
    )


def joined(arguments: Sequence[str]) -> list[str]:
    """argparse would take a prompt that starts with a dash for an option."""
    result: list[str] = []
    for argument in arguments:
        if result and result[-1] in _FREE_TEXT and argument.startswith("-"):
            result[-1] = f"{_FREE_TEXT[result[-1]]}={argument}"
        else:
            result.append(argument)
    return result


def text(argument: str) -> str:
    """In an ASCII locale, Python hands UTF-8 over as escaped bytes."""
    escaped = any("\udc80" <= char <= "\udcff" for char in argument)
    return os.fsencode(argument).decode(errors="replace") if escaped else argument


def pair(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{argument!r} has no '=' between a key and a value")
    return key.strip(), value


def positive(argument: str) -> int:
    if not argument.isdecimal() or int(argument) < 1:
        raise argparse.ArgumentTypeError(f"{argument!r} is not a whole number above zero")
    return int(argument)
