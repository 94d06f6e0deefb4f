"""The `ggmlkit` command. This package is the only code that prints or exits."""

import argparse
import atexit
import errno
import gc
import io
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from .. import __version__
from ..errors import Error, UsageError, printable
from .console import Console
from .options import add_common_options, joined

# Each command's module, which is imported only when it is chosen, and its purpose.
COMMANDS = {
    "inspect": (".inspect", "Say what a file is and whether it is whole."),
    "convert": (".convert", "Write a model in another format or type."),
    "eval": (".evaluate", "Run a model: generate, chat, or measure it."),
}
SHELLS = ("bash", "zsh", "fish", "tcsh", "powershell")
EXAMPLES = """\
ggmlkit inspect model.bin --verify
ggmlkit convert hf:HuggingFaceTB/SmolLM2-135M-Instruct model.gguf --outtype q4_0
ggmlkit eval model.gguf -i "The capital of France is" --max-tokens 20
eval "$(ggmlkit --completion bash)\""""


class Terminated(BaseException):
    """Raised for SIGTERM and SIGHUP, so that partial files are cleared away as for Ctrl-C."""


def _terminate(number: int, _: object) -> None:
    raise Terminated(number)


class _Completion(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, options: object, shell: Any, flag: str | None = None
    ) -> None:
        from .completion import script

        print(script(_parser(list(COMMANDS)), shell))
        parser.exit()


def _ending(examples: str) -> dict[str, Any]:
    epilog = "examples:\n" + textwrap.indent(examples, "  ")
    return {"epilog": epilog, "formatter_class": argparse.RawDescriptionHelpFormatter}


def _parser(chosen: Sequence[str]) -> argparse.ArgumentParser:
    purpose = "Open, explain, convert and run model weight files."
    parser = argparse.ArgumentParser("ggmlkit", description=purpose, **_ending(EXAMPLES))
    parser.add_argument("--version", action="version", version=f"ggmlkit {__version__}")
    parser.add_argument(
        "--completion",
        action=_Completion,
        choices=SHELLS,
        help="print that shell's completion script",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (home, purpose) in COMMANDS.items():
        module = import_module(home, __name__) if name in chosen else None
        ending = _ending(module.EXAMPLES) if module else {}
        command = commands.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False, **ending
        )
        if module:
            add_common_options(command)
            module.add_options(command)
            command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.set_threshold(100_000)  # a vocabulary is many objects, and none of them is garbage
    atexit.register(gc.freeze)  # a last collection would be a tenth of the time of `inspect`
    words = joined(sys.argv[1:] if arguments is None else arguments)
    options = _parser(words[:1]).parse_args(words)
    ending = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # As nohup leaves one.
    heeded = [number for number in ending if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, _terminate) for number in heeded}
    try:
        with Console(quiet=options.quiet) as console:
            options.run(options, console)
        sys.stdout.flush()
    except (KeyboardInterrupt, Terminated) as stop:
        with suppress(OSError):  # the terminal may be gone
            print("interrupted", file=sys.stderr)
        return 128 + (signal.SIGINT if isinstance(stop, KeyboardInterrupt) else int(stop.args[0]))
    except Exception as error:
        if _is_closed_pipe(error):
            # Or Python complains again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        if os.environ.get("GGMLKIT_DEBUG"):
            raise
        print(f"error: {printable(_explained(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return 0


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        # Windows says that of much else too, so the pipe is tried again.
        try:
            print(flush=True)
        except OSError:
            return True
    return isinstance(error, BrokenPipeError)


def _explained(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory. Close other programs, or try a smaller --batch."
    if isinstance(error, OSError):
        return f"{error.filename or 'input or output failed'}: {error.strerror or error}."
    return (
        f"{type(error).__name__}: {error}. This is a fault in ggmlkit: GGMLKIT_DEBUG=1 shows where."
    )
