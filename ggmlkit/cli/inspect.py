"""`ggmlkit inspect`"""

import argparse
import zipfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, Tensor, TokenType
from ..checkpoint.names import matching
from ..errors import Error, UsageError, listing
from ..formats import hub
from ..inspection import drawing, inspect, metadata
from ..inspection.statistics import statistics
from ..inspection.summary import with_names
from ..inspection.verification import require_loadable, verification
from ..loading import load
from . import reports
from .console import Console, print_json
from .files import saving
from .options import open_model, positive

# So hf: downloads them.
_READING_WEIGHTS = ("stats", "tensor", "verify", "diff", "graph", "plot", "hash", "lora")
_LISTING = ("vocab", "metadata", "memory", "ctx")
EXAMPLES = """\
ggmlkit inspect model.gguf --verify
ggmlkit inspect hf:HuggingFaceTB/SmolLM2-360M-Instruct --memory -c 4096
ggmlkit inspect model.gguf --key tokenizer.chat_template > chat.jinja
ggmlkit inspect tuned.gguf --diff base.gguf"""


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-tensors", action="store_true", help="print the summary alone")
    add(
        "--canonical",
        action=argparse.BooleanOptionalAction,
        help="insist on ggmlkit's tensor names and config keys; or show the file's own",
    )
    add("--vocab", action="store_true", help="list the tokens")
    add("--metadata", action="store_true", help="every key as the file has it, with its type")
    add("--key", metavar="NAME", help="one value, exactly and alone, for a pipe or a file")
    add(
        "--hash",
        action="store_true",
        help="SHA-256 of each tensor's stored bytes and of them all, as gguf-hash gives",
    )
    add(
        "--memory",
        action="store_true",
        help="what llama.cpp needs for the weights and an f16 cache",
    )
    add(
        "-c",
        "--ctx",
        type=positive,
        metavar="N",
        help="the context for --memory; by default, the model's own",
    )
    add(
        "--stats", action="store_true", help="min, max, mean, std and NaN/inf counts of each tensor"
    )
    add("--tensor", metavar="GLOB", help="values and a histogram of the tensors that match")
    add(
        "--dump",
        type=Path,
        metavar="OUT.npz",
        help="save the tensors that --tensor matches as NumPy arrays",
    )
    add(
        "--verify",
        action="store_true",
        help=(
            "read every byte, and exit with 1 unless the model is whole; "
            "of a GGUF, say whether llama.cpp loads it"
        ),
    )
    add(
        "--diff",
        metavar="OTHER",
        help="compare tensors, config and vocabulary with another model, in any format",
    )
    add("--graph", type=Path, metavar="OUT.dot", help="save the compute graph for Graphviz")
    add(
        "--plot",
        type=Path,
        metavar="OUT.png",
        help="plot histograms of the weights or, with --diff, error by layer",
    )


def run(options: argparse.Namespace, console: Console) -> None:
    if options.dump and options.tensor is None:
        raise UsageError(
            "--dump saves the tensors that --tensor chooses. For all of them, add --tensor '*'."
        )
    reading = [flag for flag in _READING_WEIGHTS if getattr(options, flag) not in (None, False, [])]
    if options.key is not None and (
        others := [flag for flag in (*reading, *_LISTING) if getattr(options, flag)]
    ):
        raise UsageError(f"--key prints one value alone. Leave out --{others[0]}.")
    with (
        nullcontext(hub.Located(options.model))
        if reading
        else hub.headers_only(options.model) as located
    ):
        for_keys = options.metadata or options.key is not None
        checkpoint = open_model(
            options, located.path, canonical=options.canonical, for_keys=for_keys
        )
        if options.key is None:
            _report(checkpoint, located.renamed, options, console)
        else:
            reports.print_value(metadata.value_of(checkpoint, options.key), as_json=options.json)


def _report(
    checkpoint: Checkpoint,
    renamed: Callable[[str], str],
    options: argparse.Namespace,
    console: Console,
) -> None:
    chosen = _matching(checkpoint, options.tensor) if options.tensor is not None else {}
    asked = {
        "metadata": options.metadata,
        "hash": options.hash,
        "memory": options.memory,
        "context": options.ctx,
    }
    with console.progress("tensor") if options.hash else nullcontext() as progress:
        report = with_names(
            inspect(checkpoint, stats=options.stats and not chosen, **asked, progress=progress),
            renamed,
        )
    if chosen:
        report["tensors"] = [
            entry | statistics(chosen[entry["name"]])
            for entry in report["tensors"]
            if entry["name"] in chosen
        ]
    if not options.json and (options.hash or options.memory or not chosen):
        reports.print_summary(report)  # before any verdict, since it says what the file is
    if options.verify:
        with console.progress("tensor") as progress:
            report |= verification(checkpoint, progress)
    if options.vocab:
        report["vocabulary"] = _tokens(checkpoint)
    inputs = list(checkpoint.files)
    if options.diff:
        from ..comparison.diff import diff

        other = load(options.diff, canonical=options.canonical)
        report["diff"] = diff(checkpoint, other)
        inputs += other.files
    _save_files(options, checkpoint, chosen, report, inputs)
    if options.no_tensors:
        report["tensors"] = []
    if options.json:
        print_json(report)
    else:
        _print(checkpoint, report, chosen, options)
    require_loadable(checkpoint, report)


def _print(
    checkpoint: Checkpoint,
    report: dict[str, Any],
    chosen: dict[str, Tensor],
    options: argparse.Namespace,
) -> None:
    instead = options.verify or options.vocab or options.diff or options.metadata or options.memory
    reports.print_details(report, chosen, table=options.stats or options.hash or not instead)
    if options.metadata:
        reports.print_metadata(metadata.entries(checkpoint))


def _matching(checkpoint: Checkpoint, glob: str) -> dict[str, Tensor]:
    chosen = matching(checkpoint.tensors, glob)
    if not chosen:
        raise Error(
            f"no tensor matches {glob}. The names are: {listing(checkpoint.tensors) or 'none'}."
        )
    return chosen


def _tokens(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    vocabulary = checkpoint.require_vocabulary()
    names = {kind.value: kind.name.lower() for kind in TokenType}
    scores = vocabulary.scores or (None,) * len(vocabulary)
    return [
        {"id": index, "token": token, "type": names.get(kind, "undefined"), "score": score}
        for index, (token, kind, score) in enumerate(
            zip(vocabulary.tokens, vocabulary.types, scores)
        )
    ]


def _save_files(
    options: argparse.Namespace,
    checkpoint: Checkpoint,
    chosen: dict[str, Tensor],
    report: dict[str, Any],
    inputs: list[Path],
) -> None:
    if options.dump:  # one tensor at a time, which numpy.savez cannot do
        with saving(options.dump, inputs) as out, zipfile.ZipFile(out, "w") as archive:
            for name, tensor in chosen.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, tensor.numpy())
    if options.graph:
        with saving(options.graph, inputs) as out:
            out.write(drawing.graph_as_dot(checkpoint).encode())
    if options.plot:
        kind = options.plot.suffix[1:].lower() or "png"
        with saving(options.plot, inputs) as out:
            if options.diff:
                out.write(drawing.plot_errors(report["diff"], kind))
            else:
                out.write(drawing.plot_weights(checkpoint, kind))
