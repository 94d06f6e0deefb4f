"""`ggmlkit eval`"""

import argparse
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint
from ..comparison.perplexity import perplexity
from ..errors import UsageError
from ..formats.reading.plain_text import read_text
from ..inference import Model
from ..inference.backends import BACKENDS
from ..inference.speed import bench
from ..loading import load
from . import chat, embedding, generating
from .console import Console, print_fields, print_json
from .files import saving
from .options import open_model, pair, positive, text

CRLF_NOTE = (
    "the text has CRLF line ends. They are scored as they are, as in llama.cpp, and most models "
    "find them surprising. To compare with published figures, save it with LF."
)
EXAMPLES = """\
ggmlkit eval model.gguf -i "The capital of France is" --max-tokens 20 --logprobs 3
ggmlkit eval model.gguf --chat --variable enable_thinking=false
ggmlkit eval small.gguf --perplexity text.txt --against original.gguf
ggmlkit eval tuned.gguf --against my-fine-tune --explain
ggmlkit eval embedder.gguf --embed -f lines.txt --save-embeddings lines.npy"""
# The flags that only some tasks heed.
_GOES_WITH = {
    "against": ({"perplexity", "explain"}, "--explain or --perplexity TEXTFILE. Add one"),
    "chunks": ({"perplexity"}, "--perplexity TEXTFILE. Add that"),
    **dict.fromkeys(("runtime", "plot", "base"), ({"explain"}, "--explain. Add that")),
    "messages": ({"chat", "explain"}, "--chat or --explain. Add one"),
    "ctx": (
        {"perplexity"},
        "--perplexity TEXTFILE. To change the context, use --set context_length=N",
    ),
    **dict.fromkeys(
        ("template", "variable", "tools", "show_prompt"), ({"chat"}, "--chat. Add that")
    ),
    "special": (
        {"generate", "save_logits"},
        "a plain prompt. Leave it out, or leave out the other task",
    ),
    "image": ({"generate", "chat", "save_logits"}, "a prompt or --chat. Leave it out"),
    "prompt_name": ({"embed", "rerank"}, "--embed or --rerank. Add one"),
    "save_embeddings": ({"embed"}, "--embed. Add that"),
    "logprobs": ({"generate", "chat"}, "generating or --chat. Leave it out"),
}


def _mode(word: str) -> str:
    """Here and in `_top_p`, llama-cli has the same flag for another thing."""
    if word not in ("generate", "chat"):
        raise argparse.ArgumentTypeError("it is generate or chat. The model needs no flag")
    return word


def _top_p(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise argparse.ArgumentTypeError(
            "it is a number such as 0.9. For a prompt, give -i"
        ) from None


def _ids(argument: str) -> list[int]:
    words = argument.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"-?\d{1,18}", word) for word in words):
        raise argparse.ArgumentTypeError(f"{argument!r:.40} is not a list of ids such as 1,2,3")
    return [int(word) for word in words]


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generating (llama2.c's flags work as they stand)")
    add = group.add_argument
    one_prompt = group.add_mutually_exclusive_group().add_argument
    one_prompt(
        "-i",
        "--prompt",
        type=text,
        metavar="TEXT",
        help="the text to continue; in a chat, the first message",
    )
    add(
        "-f",
        "--file",
        type=Path,
        metavar="PATH",
        help="read the prompt from a file; to embed or rerank, one text a line",
    )
    one_prompt("--tokens", type=_ids, metavar="1,2,3", help="the prompt as token ids")
    add(
        "--image",
        action="append",
        default=[],
        metavar="PICTURE",
        help="show it before the prompt, or at the placeholders of --tokens; it can be repeated",
    )
    add("--max-tokens", type=int, metavar="N", help="stop after N new tokens")
    add(
        "-n",
        "--steps",
        type=int,
        metavar="N",
        help="stop after N positions, the prompt's included (256; 0 is the context)",
    )
    add("--stop", type=text, action="append", default=[], metavar="TEXT", help="stop at this text")
    add("--special", action="store_true", help="special tokens in the prompt are tokens, not text")
    add(
        "--logprobs",
        type=int,
        metavar="K",
        help="each new token's log probability, and those of the K likeliest",
    )
    add = parser.add_argument_group("chatting").add_argument
    add(
        "--chat",
        dest="mode",
        action="store_const",
        const="chat",
        help="talk with the model, in its chat template",
    )
    add("-m", "--mode", type=_mode, metavar="MODE", help="-m chat is --chat")
    add("-y", "--system", type=text, metavar="TEXT", help="the chat's system prompt")
    add("--template", metavar="NAME", help="which of the model's chat templates, if it has several")
    add(
        "--variable",
        type=pair,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable of the template, as in enable_thinking=false",
    )
    add(
        "--tools",
        type=Path,
        metavar="JSONFILE",
        help="a list of the schemas of tools, for the template",
    )
    add(
        "--messages",
        type=Path,
        metavar="FILE",
        help="earlier turns, in JSON; with --explain, conversations to score, in JSONL",
    )
    add(
        "--show-prompt",
        action="store_true",
        help="print the rendered template and its ids, and stop",
    )
    add = parser.add_argument_group(
        "sampling (a model's own defaults come before these)"
    ).add_argument
    add(
        "-t",
        "--temp",
        "--temperature",
        dest="temperature",
        type=float,
        metavar="T",
        help="1.0; 0 takes the likeliest token",
    )
    add("-p", "--top-p", type=_top_p, metavar="P", help="0.9; 0 and 1 are off")
    add("-k", "--top-k", type=int, metavar="K", help="0, which is off")
    add("--min-p", type=float, metavar="P", help="0, which is off")
    add("--repeat-penalty", type=float, metavar="R", help="1, which is off")
    add(
        "--repeat-last-n",
        type=int,
        metavar="N",
        help="the tokens that the penalty looks at (64; -1 is all)",
    )
    add("-s", "--seed", type=int, metavar="N", help="by default, the clock")
    add = parser.add_argument_group("embedding and reranking").add_argument
    add("--embed", action="store_true", help="give a vector for each line of -f, or for -i")
    add("--rerank", action="store_true", help="rank the lines of -f as answers to the query -i")
    add("--prompt-name", metavar="NAME", help="put this stored prompt before each text")
    add(
        "--save-embeddings",
        type=Path,
        metavar="OUT.npy",
        help="save the vectors as float32 [texts, values]",
    )
    add = parser.add_argument_group("measuring").add_argument
    add(
        "--perplexity",
        type=Path,
        metavar="TEXTFILE",
        help="measure perplexity as llama-perplexity does",
    )
    add("-c", "--ctx", type=positive, metavar="N", help="tokens in each window (512)")
    add("--chunks", type=positive, metavar="N", help="use only the first N windows")
    add(
        "--against",
        metavar="REFERENCE",
        help="the model to compare with; --perplexity adds the KL divergence from it",
    )
    add(
        "--save-logits",
        type=Path,
        metavar="OUT.npy",
        help="save float32 [tokens, vocabulary] for --tokens or the prompt",
    )
    add("--bench", action="store_true", help="time a 256-token prompt and 64 decode steps")
    add = parser.add_argument_group("explaining").add_argument
    add(
        "--explain",
        action="store_true",
        help="say why it behaves otherwise than --against, and what mends it",
    )
    add(
        "--base",
        metavar="MODEL",
        help="the base of a reference that is an adapter, if not the one that it names",
    )
    add("--runtime", metavar="URL", help="also try the llama-server or Ollama that holds the model")
    add("--plot", type=Path, metavar="OUT.png", help="draw the error after each layer")
    add = parser.add_argument_group("running").add_argument
    add(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        default="auto",
        help="numpy is the reference, and jit is fast",
    )
    add(
        "--threads",
        type=positive,
        metavar="N",
        help="for jit; by default, all the cores that this process may use",
    )
    add(
        "--batch",
        type=positive,
        metavar="N",
        help="tokens in each forward pass (256; 512 to embed)",
    )


def _model(options: argparse.Namespace, checkpoint: Checkpoint, console: Console) -> Model:
    model = Model(checkpoint, options.backend, threads=options.threads, batch=options.batch)
    console.tell("note", model.checkpoint.notes)
    return model


def _perplexity(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    against = _model(options, load(options.against), console) if options.against else None
    sample = read_text(options.perplexity)
    if "\r\n" in sample:
        console.tell("note", [CRLF_NOTE])
    with console.progress("chunk") as progress:
        result = perplexity(
            model,
            sample,
            context=options.ctx,
            chunks=options.chunks,
            against=against,
            progress=progress,
        )
    fields = [
        (
            "perplexity",
            f"{result.perplexity:.4f} +/- {result.stderr:.4f} ({result.tokens:,} tokens scored)",
        )
    ]
    if against:
        fields += [
            ("reference", f"{result.reference_perplexity:.4f}"),
            ("KL divergence", f"mean {result.kl_mean:.5f}, 99th percentile {result.kl_p99:.5f}"),
            ("top token", f"the same at {result.top1_agreement:.1%} of positions"),
        ]
    if not options.json:
        print_fields(fields)
    return {key: value for key, value in asdict(result).items() if value is not None}


def _bench(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    speed = bench(model)
    fields = [
        ("backend", model.backend),
        ("prompt", f"{speed.prompt_tps:.1f} tokens/s"),
        ("decode", f"{speed.decode_tps:.1f} tokens/s"),
    ]
    if not options.json:
        print_fields(fields)
    return asdict(speed)


def _save_logits(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    """Batch by batch, so that they are never all in memory."""
    prompt = options.tokens or options.prompt or ""
    ids, context = model.prepared(prompt, options.special, options.image)
    shape = len(ids), model.checkpoint.config["vocab_size"]
    with saving(
        options.save_logits,
        [*model.checkpoint.files, *map(Path, options.image), *filter(None, [options.file])],
    ) as out:
        np.lib.format.write_array_header_1_0(
            out, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        for logits in context.advance(ids):
            out.write(np.ascontiguousarray(logits, "<f4").data)
    if not options.json:
        print_fields([("wrote", f"{options.save_logits}: float32 {list(shape)}")])
    return {"shape": shape}


def _refuse_stray_flags(options: argparse.Namespace, task: str) -> None:
    for flag, (tasks, words) in _GOES_WITH.items():
        is_given = getattr(options, flag) or type(getattr(options, flag)) is int
        if is_given and task not in tasks:
            raise UsageError(f"--{flag.replace('_', '-')} goes with {words}.")


def run(options: argparse.Namespace, console: Console) -> None:
    options.chat = options.mode == "chat"
    tasks = {
        "perplexity": _perplexity,
        "bench": _bench,
        "save_logits": _save_logits,
        "chat": chat.chat,
        "embed": embedding.embed,
        "rerank": embedding.rerank,
    }
    asked = [name for name in (*tasks, "explain") if getattr(options, name)]
    if len(asked) > 1:
        raise UsageError(
            f"--{asked[0]} and --{asked[1]} are different tasks. Give one of them.".replace(
                "_", "-"
            )
        )
    _refuse_stray_flags(options, asked[0] if asked else "generate")
    if options.explain:
        from . import explaining  # which generating does without

        explaining.run(options, console)
        return
    if options.temperature and options.temperature >= 2 and options.temperature.is_integer():
        console.tell(
            "warning",
            [
                f"-t {options.temperature:g} is a very high temperature. "
                "For threads, give --threads."
            ],
        )
    if options.system and not options.chat:
        console.tell("warning", ["--system is ignored without --chat."])
    if options.embed or options.rerank:
        embedding.require_texts(options)
    elif options.file and (options.prompt is not None or options.tokens):
        raise UsageError("-f gives the prompt, and so do -i and --tokens. Give one of them.")
    elif options.file:
        options.prompt = read_text(options.file)
    model = _model(options, open_model(options), console)
    if options.image:
        console.tell("note", model.eyes.projector.notes)
    result = (tasks[asked[0]] if asked else generating.generate)(model, options, console)
    if options.json:
        print_json({"backend": model.backend, **result})
