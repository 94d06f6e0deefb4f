"""`--card`: a README.md for the hub, which lists the outputs and says how to run them."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..checkpoint import Checkpoint
from ..errors import Error, in_units
from ..formats import cards, markdown
from ..formats.writing.output import OutputFile
from ..formats.writing.output_set import prepare
from ..formats.writing.publish import publish, staging
from ..inspection.memory import memory_needed
from ..loading import load
from ..translation import embedder_of, runs
from .results import Conversion

BEGIN = "<!-- ggmlkit: begin. What lies between these marks is written anew. -->"
END = "<!-- ggmlkit: end -->"
CONTEXT = 4096
COLUMNS = ("File", "Type", "Bytes", "Distance", "Same top answer", "Memory", "SHA-256")
_BLOCK = re.compile(rf"(?ms)^{re.escape(BEGIN)}\r?$.*?^{re.escape(END)}(?=\r?$)")
_ROW = re.compile(r"(?m)^\| ((?:\\.|[^|\\])+) \| [^|]* \| ([\d,]+) \|.*\|")
_LIBRARIES = {
    "gguf": "gguf",
    "mlx": "mlx",
    "hf": "transformers",
    "compressed-tensors": "transformers",
}
# ggmlkit's flags and llama-server's: for a language model, and by whether an embedder ranks.
_TASKS = {
    None: ("--chat", ""),
    False: ("--embed -f lines.txt", " --embeddings"),
    True: ("--rerank -i QUERY -f lines.txt", " --reranking"),
}
_METHOD = (
    "The distance is that from the model that was converted, on passages that ship with ggmlkit. "
    f"The memory is that of the weights, and of an f16 cache for up to {CONTEXT:,} tokens."
)


def _existing(path: Path) -> str:
    try:
        text = path.read_bytes().decode() if path.exists() else ""
    except (OSError, UnicodeDecodeError):
        raise Error(f"{path} cannot be read as UTF-8. Save it as that, or move it.") from None
    marks = [line for line in text.splitlines() if line in (BEGIN, END)]
    if marks not in ([], [BEGIN, END]):
        raise Error(f"{path} has ggmlkit's marks, but not one pair of them. Delete them all.")
    return text


def refuse_unwritable(folder: Path) -> None:
    """Before the long work."""
    _existing(folder / cards.CARD)


def _figures(result: Conversion) -> list[str]:
    check = result.check
    if check and check.kl_mean is not None:
        return [f"KL {check.kl_mean:.3g}", f"{check.top1_agreement:.1%}"]
    if check and check.angle_mean is not None:
        return [f"{check.angle_mean:.3g} degrees", ""]
    return ["", f"{check.order_agreement:.1%}" if check and check.order_agreement else ""]


def _memory(result: Conversion) -> str:
    model = load(result.files[0])
    if not runs(model):
        return ""
    context = min(CONTEXT, model.config["context_length"])
    needed, _ = memory_needed(model, context, result.mmproj_bytes)
    return in_units(needed["weights"] + needed["kv_cache"])


def _rows(result: Conversion, outtype: str) -> Iterator[tuple[str, str]]:
    """One for each file of weights, by its name. The first has the model's figures."""
    weights = [path for path in result.files if path.suffix in (".gguf", ".safetensors")]
    for index, path in enumerate(weights or result.files[:1]):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        figures = ["", "", ""] if index else [*_figures(result), _memory(result)]
        kind = "mmproj" if result.mmproj_bytes and path == result.files[-1] else outtype
        name = path.relative_to(result.files[0].parent).as_posix()
        cells = [markdown.escaped(name), markdown.escaped(kind), f"{path.stat().st_size:,}"]
        yield name, markdown.row([*cells, *figures, f"`{digest}`"])


def _earlier_rows(block: str, folder: Path) -> Iterator[tuple[str, str]]:
    """Those whose files are still there."""
    for found in _ROW.finditer(block):
        name = markdown.unescaped(found[1])
        path = folder / name
        if path.is_file() and f"{path.stat().st_size:,}" == found[2]:
            yield name, found[0]


def _commands(results: Sequence[Conversion], model: Checkpoint) -> Iterator[str]:
    """They run in the card's own folder."""
    first, *others = (shlex.quote(f"./{path.name}") for path in results[0].files)
    to = results[0].format
    embedder = embedder_of(model) if runs(model) else None
    task, serving = _TASKS[embedder.ranks if embedder else None]
    if to == "gguf":
        pictures = f" --mmproj {others[-1]}" if results[0].mmproj_bytes else ""
        yield f"llama-server -m {first}{pictures}{serving}"
        for path in (path for path in results[0].files if "Modelfile" in path.name):
            yield f"ollama create my-model -f {shlex.quote(f'./{path.name}')}"
        yield f"ggmlkit eval {first}{pictures} {task}"
        return
    if to == "mlx":
        yield "mlx_lm.chat --model ."
    elif to in _LIBRARIES:
        yield "vllm serve ."
    yield f"ggmlkit eval {'.' if to in _LIBRARIES else first} {task}"


def _opening(results: Sequence[Conversion], model: Checkpoint) -> str:
    to = results[0].format
    methods = {tensor.method for result in results for tensor in result.tensors}
    is_rounded = bool(methods & {"quantise", "repack"})
    return cards.release_opening(model, to, _LIBRARIES.get(to), is_rounded=is_rounded)


def write(results: Sequence[Conversion], outtypes: Sequence[str], model: Checkpoint) -> Path:
    """Of results in one folder. A card that is there changes only between our marks."""
    folder = results[0].files[0].parent
    path = folder / cards.CARD
    text = _existing(path)
    earlier = _BLOCK.search(text)
    rows = dict(_earlier_rows(earlier[0], folder)) if earlier else {}
    for result, outtype in zip(results, outtypes):
        rows.update(_rows(result, outtype))
    table = [markdown.row(COLUMNS), "|---" * len(COLUMNS) + "|"]
    table += [rows[name] for name in sorted(rows)]
    commands = markdown.code_block(_commands(results, model))
    parts = [BEGIN, "## Files", "\n".join(table), _METHOD, "## Running it", commands, END]
    block = "\n\n".join(parts)
    if earlier:
        text = text[: earlier.start()] + block + text[earlier.end() :]
    else:
        text = f"{text or _opening(results, model)}\n\n{block}\n"
    with staging([prepare([OutputFile(path, text.encode())], ())], 1, lambda *_: None) as staged:
        publish(staged, force=True)
    return path
