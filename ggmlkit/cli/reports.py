"""`inspect`'s findings as text."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint import Tensor
from ..errors import in_units, listing, printable
from ..inspection.metadata import Entry
from ..inspection.statistics import histogram
from .console import is_terminal, print_fields, print_json, print_table, shape_text

Report = Mapping[str, Any]
_USUALLY_OFF = {
    "rope_factor",
    "rope_low_frequency_factor",
    "rope_high_frequency_factor",
    "rope_original_context_length",
}
_FIGURES = ("min", "max", "mean", "std")
BINS = 12
BAR = 40
LISTED_ITEMS = 6
LISTED_CHARACTERS = 100
_VERDICTS = {
    True: "today's loads it",
    False: "today's does not load it",
    None: "nothing was found against it, but ggmlkit does not know all that this model needs",
}


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _summary(report: Report) -> Iterator[tuple[str, str]]:
    config = report["config"]
    tokenizer = report["tokenizer"]

    def short(path: str) -> str:
        """Files in the model's own folder go by their names."""
        beside = Path(path).absolute().parent == Path(report["files"][0]).absolute().parent
        return Path(path).name if beside else path

    yield "format", report["description"]
    if len(report["files"]) > 1:
        yield "files", listing(map(short, report["files"]))
    if report["tensors"] or report["architecture"]:
        yield "architecture", report["architecture"] or "not recognised"
        total, active = (
            in_units(report[key], ("", "k", "M", "B", "T"))
            for key in ("parameters", "active_parameters")
        )
        in_use = ""
        if report["active_parameters"] < report["parameters"]:
            in_use = f", {active} of them active for each token"
        yield "parameters", f"{total} in {len(report['tensors']):,} tensors{in_use}"
    if report["bits_per_weight"]:
        types = ", ".join(f"{count} {name}" for name, count in report["types"].items())
        yield (
            "size",
            f"{in_units(report['bytes'])}, {report['bits_per_weight']:.2f} bits per weight "
            f"({types})",
        )
    if tokenizer:
        template = ", with a chat template" if tokenizer["chat_template"] else ""
        source = short(tokenizer["source"])
        yield (
            "tokenizer",
            f"{tokenizer['kind']}, {tokenizer['size']:,} tokens{template}, from {source}",
        )
    else:
        yield "tokenizer", "none"
    if "sha256" in report:
        yield "sha256", report["sha256"]
    vision = report.get("vision")
    if vision:
        tower = vision["config"]
        side = tower["patch_size"] * tower["merge"]
        yield (
            "pictures",
            f"{vision['architecture']}, of {in_units(vision['bytes'])}. "
            f"{side} by {side} pixels become a token of {tower['output_length']:,} values, "
            f"for {' or '.join(vision['for'])}",
        )
    memory = report.get("memory")
    if memory:
        weights = memory["weights"]
        cache = memory["kv_cache"]
        parts = f"{in_units(weights)} of weights and {in_units(cache)} of cache"
        yield (
            "memory",
            f"{in_units(weights + cache)} at a context of {memory['context']:,}: {parts}",
        )
    if report["tensors"]:
        yield (
            "runs with",
            "; ".join(report["runs_with"]) or "no program that ggmlkit knows of, as it stands",
        )
    hidden = set() if config.get("rope_scaling") else _USUALLY_OFF
    shown = [
        f"{key}={value!s:.60}"
        for key, value in config.items()
        if value is not None and key not in hidden
    ]
    if shown:
        yield "config", " ".join(shown)
    yield from (("note", note) for note in report["notes"])


def print_summary(report: Report) -> None:
    print_fields(_summary(report))


def _verdict(judged: Report) -> str:
    is_sound = not any(fault["fatal"] for fault in judged["faults"])
    reason = ", since it lacks this architecture" if is_sound and judged["loads"] is False else ""
    return _VERDICTS[judged["loads"]] + reason


def _print_verification(report: Report) -> None:
    """A command stays on one line, so that it can be copied."""
    judged = report.get("llama_cpp")
    commands = [fault["mend"] for fault in judged["faults"]] if judged else []
    print_fields(
        [
            (
                "verified",
                "every byte was read, and " + ("it is whole" if commands else "no fault was found"),
            )
        ]
    )
    print_fields([("llama.cpp", _verdict(judged))] if judged else [])
    for remark in report["remarks"]:
        command = next(filter(remark.endswith, commands), "")
        print_fields([("note", remark.removesuffix(command))])
        if command:
            print(f"{'':<16}{printable(command)}")


def _shortened(value: Any) -> str:
    if isinstance(value, list | tuple) and len(value) > LISTED_ITEMS:
        return f"[{', '.join(map(_shortened, value[:LISTED_ITEMS]))}, ...]"
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= LISTED_CHARACTERS:
        return text
    return f"{text[:LISTED_CHARACTERS]}... ({len(text):,} characters)"


def print_metadata(entries: Mapping[str, Entry]) -> None:
    print()
    print_table(
        ("key", "type", "value"),
        [(key, kind, _shortened(value)) for key, (kind, value) in entries.items()],
        left=3,
    )


def print_value(value: Any, *, as_json: bool) -> None:
    """Text goes to a pipe byte for byte. On a terminal, it cannot steer that."""
    if as_json or not isinstance(value, str):
        print_json(value)
    elif is_terminal(sys.stdout):
        print("\n".join(map(printable, value.split("\n"))))
    else:
        sys.stdout.buffer.write(value.encode(errors="surrogateescape"))


def print_details(report: Report, chosen: Mapping[str, Tensor], *, table: bool) -> None:
    if report.get("verified"):
        _print_verification(report)
    if chosen:
        for entry in report["tensors"]:
            _print_values(entry, chosen[entry["name"]])
    elif table and report["tensors"]:
        print()
        _print_tensors(report["tensors"])
    if "sha256" in report and report["tensors"]:
        print_table(
            ("sha256", "tensor"),
            [(entry["sha256"], entry["name"]) for entry in report["tensors"]],
            left=2,
        )
    if "vocabulary" in report:
        print()
        rows = [
            (t["id"], t["type"], "-" if t["score"] is None else f"{t['score']:g}", t["token"])
            for t in report["vocabulary"]
        ]
        print_table(("id", "type", "score", "token"), rows, left=4)
    if "diff" in report:
        print()
        _print_difference(report["diff"])


def _print_tensors(entries: list[dict[str, Any]]) -> None:
    if "mean" in entries[0]:
        rows = [
            (e["name"], *(_number(e[key]) for key in _FIGURES), f"{e['nan']}/{e['inf']}")
            for e in entries
        ]
        print_table(("tensor", *_FIGURES, "NaN/inf"), rows, left=1)
    elif "sha256" not in entries[0]:
        rows = [(e["name"], shape_text(e["shape"]), e["type"], f"{e['bytes']:,}") for e in entries]
        print_table(("tensor", "shape", "type", "bytes"), rows, left=3)


def _print_values(entry: Report, tensor: Tensor) -> None:
    alias = f" ({entry['source_name']})" if entry["source_name"] != entry["name"] else ""
    print(printable(f"{entry['name']}{alias}: {shape_text(entry['shape'])}, {entry['type']}"))
    print(
        "  "
        + ", ".join(f"{key} {_number(entry[key])}" for key in _FIGURES)
        + f", {entry['nan']} NaN, {entry['inf']} inf"
    )
    count = tensor.source.count if tensor.size else 0
    for row in sorted(row for row in {0, 1, count - 1} if 0 <= row < count):
        values = np.array2string(
            tensor.rows(row, row + 1)[0],
            precision=4,
            threshold=6,
            max_line_width=200,
            suppress_small=True,
        )
        print(f"  row {row:<6}{values}" if count > 1 else f"  {values}")
    if entry["min"] is not None and tensor.size > BINS:
        counts, edges = histogram(tensor, entry["min"], entry["max"], BINS)
        for low, high, hits in zip(edges, edges[1:], counts):
            print(
                f"  {low:>10.3g} to {high:<10.3g} "
                f"{'#' * int(np.ceil(BAR * hits / counts.max())):<{BAR}} {hits:,}"
            )
    print()


def _print_difference(difference: Report) -> None:
    def change(key: str, value: Any) -> str:
        if isinstance(value, dict):
            return f"{value['count']:,} {key} differ, first at {value['first_id']}: " + change(
                "", value["first"]
            )
        return f"{key} {value[0]!r:.40} here, {value[1]!r:.40} there".strip()

    fields = []
    for part in ("config", "vocabulary"):
        fields += [(part, change(*item)) for item in difference[part].items()] or [
            (part, "the same")
        ]
    if "rescaled" in difference["config"]:
        fields.append(
            (
                "note",
                "calibration rescaled one's channels, so tensors differ by design. "
                "Use eval --against.",
            )
        )
    sides = {"only here": difference["only_in_model"], "only there": difference["only_in_other"]}
    fields += [(side, listing(names, 8)) for side, names in sides.items() if names]
    entries = difference["tensors"]
    differing = sum(entry["error"] != 0 for entry in entries)
    print_fields([*fields, ("tensors", f"{differing} of {len(entries)} differ")])
    if differing:
        rows = [
            (
                e["name"],
                *e["types"],
                "other shape" if e["error"] is None else f"{100 * e['error']:.3g}%",
                _number(e["max_difference"]),
            )
            for e in entries
        ]
        print()
        print_table(("tensor", "here", "there", "RMS error", "largest"), rows, left=3)
        print()
    print_fields([("verdict", difference["verdict"])])
