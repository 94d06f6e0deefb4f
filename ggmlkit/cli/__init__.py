"""The `ggmlkit` command. This package is the only code that prints or exits."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import Error, UsageError, printable
from . import convert, evaluate, inspect
from .console import Console
from .options import add_common_options, joined

COMMANDS = {"inspect": inspect, "convert": convert, "eval": evaluate}
EXAMPLES = """examples:
  ggmlkit inspect model.bin --verify
  ggmlkit convert hf:HuggingFaceTB/SmolLM2-135M-Instruct model.gguf --outtype q4_0
  ggmlkit eval model.gguf -i "The capital of France is" --max-tokens 20"""


class Terminated(BaseException):
    """Raised for SIGTERM, so that partial files are cleared away as for Ctrl-C."""


def _terminate(*_: object) -> None:
    raise Terminated


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ggmlkit",
        description="Open, explain, convert and run model weight files.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"ggmlkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        add_common_options(command)
        module.add_options(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    options = _parser().parse_args(joined(sys.argv[1:] if arguments is None else arguments))
    earlier = signal.signal(signal.SIGTERM, _terminate)
    try:
        with Console(quiet=options.quiet) as console:
            COMMANDS[options.command].run(options, console)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
    except (KeyboardInterrupt, Terminated) as stop:
        print("interrupted", file=sys.stderr)
        return 130 if isinstance(stop, KeyboardInterrupt) else 143
    except Exception as error:
        if os.environ.get("GGMLKIT_DEBUG"):
            raise
        print(f"error: {printable(_explained(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory. Close other programs, or try a smaller --batch."
    if isinstance(error, OSError):
        return f"{error.filename or 'input or output failed'}: {error.strerror or error}."
    return f"{type(error).__name__}: {error}. This is a fault in ggmlkit: GGMLKIT_DEBUG=1 shows where."
