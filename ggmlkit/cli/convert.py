"""`ggmlkit convert`"""

import argparse
import inspect
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..calibration.effort import EFFORTS, USUAL_EFFORT
from ..calibration.procedure import in_words
from ..checkpoint import Checkpoint
from ..comparison.check import Check
from ..comparison.taking import PARTS
from ..conversion import Conversion, convert
from ..conversion.planning import OUTTYPES
from ..errors import Error, UsageError, in_units, listing, printable
from ..formats.reading.plain_text import read_text
from ..loading import as_adapter
from ..translation import FORMATS
from .console import Console, print_fields, print_json, print_table, shape_text
from .options import open_model, pair, positive, text

EXAMPLES = """\
ggmlkit convert my-model model.gguf --outtype q4_k_m --calibrate auto --check
ggmlkit convert hf:HuggingFaceTB/SmolLM2-135M-Instruct tuned.gguf --lora my-adapter --modelfile
ggmlkit convert model.gguf mended.gguf --meta tokenizer.chat_template=@chat.jinja
ggmlkit convert my-model release --to mlx --outtype int4 --calibrate auto --card
ggmlkit convert model.gguf my-folder --to hf --outtype bf16"""


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the file to write; for torch and hf, the folder")
    add(
        "--to",
        metavar="FORMAT",
        help=f"{', '.join(FORMATS)}. Not needed for a .gguf, a .pt or a tokenizer",
    )
    add(
        "--outtype",
        metavar="TYPE",
        help=f"{', '.join(OUTTYPES)}. For mlx, int2 to int8; for compressed-tensors, int4, int8 "
        "or fp8. By default types are kept as closely as possible. "
        "Several, with commas, need {type} in OUT",
    )
    add(
        "--pure",
        action="store_true",
        help="give all matrices that very type, where llama-quantize would mix",
    )
    add(
        "--tensor-type",
        type=pair,
        action="append",
        default=[],
        metavar="GLOB=TYPE",
        help="the type of some matrices, as in '*attn_v*=q8_0'",
    )
    add(
        "--meta",
        type=pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set a GGUF key; KEY=@FILE reads the value from a file",
    )
    add(
        "--remove-meta",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave out the GGUF keys that match",
    )
    add(
        "--calibrate",
        metavar="auto|TEXTFILE",
        help="choose the codes by what the model computes; auto needs no text",
    )
    add("--calibration-tokens", type=positive, metavar="N", help="in place of the effort's own")
    add(
        "--calibration-effort",
        choices=list(EFFORTS),
        help=f"more time for more quality; {USUAL_EFFORT} by default",
    )
    add(
        "--imatrix",
        metavar="FILE",
        help="weigh the rounding by llama-imatrix's file, a GGUF or a .dat",
    )
    add("--save-imatrix", metavar="FILE", help="with --calibrate, also write such a file")
    add(
        "--size",
        metavar="BYTES|4.2GB|4.5bpw",
        help="choose each matrix's type for the least loss within that size",
    )
    add(
        "--base",
        metavar="MODEL",
        help=(
            "with an adapter in place of the model: write llama.cpp's adapter for this base. "
            "With --from ADAPTER, that one's base"
        ),
    )
    add(
        "--from",
        dest="take_from",
        metavar="MODEL",
        help="the model, or adapter, that --take takes from",
    )
    add(
        "--take",
        action="append",
        default=[],
        metavar="PART",
        help=f"{', '.join(PARTS)}, a config key or a glob of tensors; it can be repeated",
    )
    add("--modelfile", action="store_true", help="write an Ollama Modelfile beside the GGUF")
    add(
        "--card",
        action="store_true",
        help="write a README.md for the hub beside the outputs, with their sizes, hashes and KL",
    )
    add(
        "--parts",
        type=positive,
        metavar="N",
        help="write N parts or shards (ggml, ggmf, gguf, torch, and folders)",
    )
    add(
        "--group-size",
        type=positive,
        metavar="N",
        help="weights that share a scale, in mlx (64), compressed-tensors (128) or llama2c-v2",
    )
    add(
        "--quantisation-version",
        type=int,
        metavar="N",
        help=(
            "the blocks that ggml's examples read before 14 May 2023 (0), before 20 May (1), or "
            "since (2)"
        ),
    )
    add(
        "--dry-run",
        action="store_true",
        help="print the plan and the exact size, and write nothing",
    )
    add(
        "--no-mmproj",
        dest="mmproj",
        action="store_false",
        help="write the language model alone, without its parts for pictures and sound",
    )
    add("--force", action="store_true", help="replace an existing output")
    add("--lossy", action="store_true", help="write even if the format cannot express the model")
    add(
        "--check",
        action=argparse.BooleanOptionalAction,
        help=(
            "also run the result beside the source, and report the distance; "
            "or skip even the usual try on plain text"
        ),
    )
    add(
        "--threads",
        type=positive,
        metavar="N",
        help="by default, all the cores that this process may use",
    )


def _keywords(options: argparse.Namespace) -> dict[str, Any]:
    """The flags that `convert` takes as they are. Adapters are merged in as the model is opened."""
    names = inspect.signature(convert).parameters.keys() - {"out", "lora", "meta"}
    return {name: getattr(options, name) for name in names if hasattr(options, name)}


def _source(options: argparse.Namespace) -> Checkpoint:
    if options.take_from or not options.base:
        return open_model(options, for_keys=bool(options.meta))
    if options.lora or options.tokenizer or options.set:
        raise UsageError(
            "--base writes one adapter as it is. Leave out --lora, --tokenizer and --set."
        )
    return as_adapter(options.model)


def run(options: argparse.Namespace, console: Console) -> None:
    files = {key: Path(value[1:]) for key, value in options.meta if value.startswith("@")}
    meta = {key: text(value) for key, value in options.meta}
    meta |= {key: read_text(path) for key, path in files.items()}
    source = _source(options)
    source = replace(source, files=(*source.files, *files.values()))  # so that none is overwritten
    with console.progress("B") as progress, console.stages() as stage_progress:
        found: Conversion | list[Conversion] = convert(
            source,
            options.out,
            tensor_types=dict(options.tensor_type),
            meta=meta,
            progress=progress,
            stage_progress=stage_progress,
            **_keywords(options),
        )
    results = found if isinstance(found, list) else [found]
    for result in results:
        console.tell_once("note", result.notes)
        console.tell_once("warning", result.warnings)
    _report(found, options)
    for result in results:
        if result.check and not result.check.passed:
            cause = "splits text differently"
            if result.check.same_tokens:
                cause = "computes other logits than its types explain"
            raise Error(
                f"the check failed: the result was written, but it {cause}. "
                "See the warnings for what was lost."
            )


def _report(found: Conversion | list[Conversion], options: argparse.Namespace) -> None:
    if options.json:
        print_json(
            {"conversions": list(map(asdict, found))} if isinstance(found, list) else asdict(found)
        )
        return
    if isinstance(found, list):
        _print_table(found, [name.strip().lower() for name in options.outtype.split(",")])
        estimate = found[0].estimate
    else:
        _print(found, dry_run=options.dry_run)
        estimate = found.estimate
    for card in dict.fromkeys(
        each.card for each in (found if isinstance(found, list) else [found])
    ):
        if card:
            print_fields([("card", str(card))])
    if options.dry_run and estimate:
        needs = (
            f"{in_units(estimate.memory)} of memory and {in_units(estimate.scratch)} of temporary "
            "files"
        )
        print_fields([("calibration", f"about {in_words(estimate.seconds)}, with {needs}")])
    if options.dry_run and options.size:
        print_fields([("note", "the types above are a guess, until the real run measures them")])


def _figures(check: Check | None) -> dict[str, str]:
    """Those of the model's head, by their titles."""
    if check and check.kl_mean is not None:
        return {"Mean KL": f"{check.kl_mean:.3g}", "Same top token": f"{check.top1_agreement:.1%}"}
    if check and check.angle_mean is not None:
        return {"Mean angle": f"{check.angle_mean:.3g} degrees"}
    if check and check.order_agreement is not None:
        return {"Pairs in the same order": f"{check.order_agreement:.1%}"}
    return {}


def _print_table(results: list[Conversion], types: list[str]) -> None:
    """In Markdown, for a model card."""
    header = ["File", "Type", "Size", "Bits per weight", *_figures(results[0].check)]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for result, name in zip(results, types):
        file = printable(result.files[0].name).replace("|", "\\|")
        cells = [
            file,
            name,
            in_units(result.bytes - result.mmproj_bytes),
            f"{result.bits_per_weight or 0:.2f}",
        ]
        cells += _figures(result.check).values()
        print(f"| {' | '.join(cells)} |")
    if results[0].mmproj_bytes:
        file = printable(results[0].files[-1].name)
        print(f"\nFor pictures, each needs {file} ({in_units(results[0].mmproj_bytes)}).")


def _print(result: Conversion, *, dry_run: bool) -> None:
    if dry_run and result.tensors:
        rows = [
            (t.name, shape_text(t.shape), t.source_type, t.type, t.method, f"{t.bytes:,}")
            for t in result.tensors
        ]
        print_table(("tensor", "shape", "from", "to", "how", "bytes"), rows, left=5)
        print()
    fields = [
        ("would write" if dry_run else "wrote", f"{listing(result.files, 8)} ({result.format})"),
        ("size", f"{in_units(result.bytes)} ({result.bytes:,} bytes)"),
    ]
    if result.bits_per_weight:
        types = Counter(tensor.type for tensor in result.tensors).most_common()
        fields.append(
            (
                "weights",
                f"{result.bits_per_weight:.2f} bits per weight; "
                + ", ".join(f"{n} {t}" for t, n in types),
            )
        )
    if result.tensors and not dry_run:
        worst = max(result.tensors, key=lambda tensor: tensor.error or 0)
        kept = "none: every value is kept exactly"
        fields.append(
            (
                "worst error",
                f"{100 * worst.error:.3g}% in {worst.name} (relative RMS)" if worst.error else kept,
            )
        )
    if result.sanity:
        sanity = result.sanity
        fields.append(
            ("plain text", f"a loss of {sanity.loss:.1f}, where chance is {sanity.chance:.1f}")
        )
    if result.sanity and result.sanity.picture_error is not None:
        fields.append(
            ("picture", f"its tokens are {result.sanity.picture_error:.2%} off the source's")
        )
    check = result.check
    verdict = "passed" if check and check.passed else "failed"
    if check and check.kl_mean is not None:
        figures = (
            f"{verdict}: largest logit difference {check.max_logit_difference:.3g}, mean KL "
            f"{check.kl_mean:.3g}"
        )
        fields.append(
            ("check", f"{figures}, same top token at {check.top1_agreement:.0%} of positions")
        )
    elif check and _figures(check):
        ((title, figure),) = _figures(check).items()
        largest = f"{verdict}: largest difference {check.max_logit_difference:.3g}"
        fields.append(("check", f"{largest}, {title.lower()} {figure}"))
    elif check:
        fields.append(("check", "the result opens; it is nothing that ggmlkit can run"))
    print_fields(fields)
