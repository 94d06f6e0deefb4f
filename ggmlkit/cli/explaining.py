"""`eval --explain`"""

import argparse
from dataclasses import asdict

from ..comparison.explaining import Explanation, explain
from ..errors import UsageError, printable
from ..inspection import drawing
from .console import Console, print_fields, print_json
from .files import saving
from .options import is_as_stored, open_model


def _print(found: Explanation) -> None:
    if found.same:
        print(f"It behaves as the reference does, with {found.distance}.")
    for finding in found.findings:
        print_fields([(finding.stage, finding.where), ("", finding.cause)])
    if found.distance and not found.same:
        label = "answers" if found.kl_mean is None else "logits"
        print_fields([(label, f"{found.distance} from the reference's, on the same ids")])
    loss = found.reply_loss
    if loss:
        scores = f"a loss of {loss.model:.3f}, and the reference's is {loss.reference:.3f}"
        print_fields([("your replies", f"{scores} ({loss.replies:,} scored)")])
    if found.mend:
        print(f"\nTo mend it:\n  {printable(found.mend)}")


def run(options: argparse.Namespace, console: Console) -> None:
    if not options.against:
        raise UsageError(
            "--explain needs the model that this one came from. Add --against REFERENCE."
        )
    image_kind = options.plot and (options.plot.suffix[1:].lower() or "png")
    if options.plot:
        drawing.plot_layer_errors((), image_kind)  # so that it fails before the work
    with console.progress("tensor") as progress:
        found = explain(
            options.model if is_as_stored(options) else open_model(options),
            options.against,
            messages=options.messages,
            runtime=options.runtime,
            base=options.base,
            backend=options.backend,
            threads=options.threads,
            progress=progress,
        )
    console.tell_once("note", found.notes)
    if options.json:
        print_json(asdict(found))
    else:
        _print(found)
    if options.plot:
        with saving(options.plot, filter(None, [options.messages])) as out:
            out.write(drawing.plot_layer_errors(found.layer_errors, image_kind))
    if not found.same:
        raise SystemExit(1)
