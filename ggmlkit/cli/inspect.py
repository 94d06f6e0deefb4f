"""`ggmlkit inspect`"""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error, UsageError, listing
from ..inspection import diff, drawing, inspect, verify
from ..inspection.statistics import statistics
from ..loading import load
from ..registry import Checkpoint, Tensor, TokenType
from ..registry.names import matching
from . import reports
from .console import Console, print_json
from .files import saving
from .options import open_model


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-tensors", action="store_true", help="print the summary alone")
    add("--canonical", action="store_true", help="ggmlkit's tensor names and config keys, in place of the file's")
    add("--vocab", action="store_true", help="list the tokens")
    add("--stats", action="store_true", help="min, max, mean, std and NaN/inf counts of each tensor")
    add("--tensor", metavar="GLOB", help="values and a histogram of the tensors that match")
    add("--dump", type=Path, metavar="OUT.npz", help="save the tensors that --tensor matches as NumPy arrays")
    add("--verify", action="store_true", help="read every byte, and exit with 1 unless the model is whole")
    add("--diff", metavar="OTHER", help="compare tensors, config and vocabulary with another model, in any format")
    add("--graph", type=Path, metavar="OUT.dot", help="save the compute graph for Graphviz")
    add("--plot", type=Path, metavar="OUT.png", help="plot histograms of the weights or, with --diff, error by layer")


def run(options: argparse.Namespace, console: Console) -> None:
    if options.dump and options.tensor is None:
        raise UsageError("--dump saves the tensors that --tensor chooses. For all of them, add --tensor '*'.")
    checkpoint = open_model(options, canonical=options.canonical)
    chosen = _matching(checkpoint, options.tensor) if options.tensor is not None else {}
    report = inspect(checkpoint, stats=options.stats and not chosen)
    if chosen:
        report["tensors"] = [
            entry | statistics(chosen[entry["name"]]) for entry in report["tensors"] if entry["name"] in chosen
        ]
    if not options.json and not chosen:
        reports.print_summary(report)  # before any verdict, since it says what the file is
    if options.verify:
        with console.progress("tensor") as progress:
            report |= {"remarks": verify(checkpoint, progress=progress), "verified": True}
    if options.vocab:
        report["vocabulary"] = _tokens(checkpoint)
    other = load(options.diff) if options.diff else None
    if other:
        report["diff"] = diff(checkpoint, other)
    _save_files(options, checkpoint, chosen, report, [*checkpoint.files, *(other.files if other else ())])
    if options.no_tensors:
        report["tensors"] = []
    if options.json:
        print_json(report)
    else:
        reports.print_details(
            report, chosen, table=options.stats or not (options.verify or options.vocab or options.diff)
        )


def _matching(checkpoint: Checkpoint, glob: str) -> dict[str, Tensor]:
    chosen = matching(checkpoint.tensors, glob)
    if not chosen:
        raise Error(f"no tensor matches {glob}. The names are: {listing(checkpoint.tensors) or 'none'}.")
    return chosen


def _tokens(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    vocabulary, names = checkpoint.require_vocabulary(), {kind.value: kind.name.lower() for kind in TokenType}
    scores = vocabulary.scores or (None,) * len(vocabulary)
    return [
        {"id": index, "token": token, "type": names.get(kind, "undefined"), "score": score}
        for index, (token, kind, score) in enumerate(zip(vocabulary.tokens, vocabulary.types, scores))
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
            out.write(
                drawing.plot_errors(report["diff"], kind) if options.diff else drawing.plot_weights(checkpoint, kind)
            )
