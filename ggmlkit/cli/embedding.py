"""`eval --embed` and `--rerank`"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import Error, UsageError, printable
from ..formats.reading.plain_text import read_lines
from ..inference import Model
from ..inference.embedding import Embedding
from ..inference.packing import prompt_of
from ..quant import Floats
from .console import Console, print_fields
from .files import saving


def _line_count(path: Path) -> int:
    """It also finds a fault in the file before the long work. A pipe can be read only once."""
    return sum(1 for _ in read_lines(path)) if path.is_file() else 0


def _with_bar(batches: Iterator[Floats], total: int, console: Console) -> Iterator[Floats]:
    done = 0
    with console.progress("text") as progress:
        for batch in batches:
            yield batch
            done += len(batch)
            if progress:
                progress(done, max(done, total))


def _write_header(out: BinaryIO, shape: tuple[int, int]) -> None:
    """Its length does not depend on the number of rows."""
    np.lib.format.write_array_header_1_0(
        out, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )


def _save(
    batches: Iterator[Floats], embedding: Embedding, options: argparse.Namespace
) -> list[int]:
    count = 0
    inputs = [*embedding.checkpoint.files, *filter(None, [options.file])]
    with saving(options.save_embeddings, inputs) as out:
        _write_header(out, (count, embedding.width))
        for vectors in batches:
            out.write(np.ascontiguousarray(vectors, "<f4").data)
            count += len(vectors)
        out.seek(0)
        _write_header(out, (count, embedding.width))
    return [count, embedding.width]


def embed(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    embedding = model.embedding(ranks=False)
    prompt = prompt_of(embedding.config, options.prompt_name)
    if options.file:
        batches = embedding.answers(read_lines(options.file), None, prompt)
        batches = _with_bar(batches, _line_count(options.file), console)
    else:
        batches = embedding.answers([options.prompt], None, prompt)
    if options.save_embeddings:
        shape = _save(batches, embedding, options)
        if not options.json:
            print_fields([("wrote", f"{options.save_embeddings}: float32 {shape}")])
        return {"shape": shape}
    vectors = (vector for batch in batches for vector in batch.tolist())
    if options.json:
        return {"embeddings": list(vectors)}
    for vector in vectors:
        print(" ".join(f"{value:.7g}" for value in vector))
    return {}


def rerank(model: Model, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    embedding = model.embedding(ranks=True)
    prompt = prompt_of(embedding.config, options.prompt_name)
    texts = list(read_lines(options.file))
    batches = _with_bar(embedding.answers(texts, options.prompt, prompt), len(texts), console)
    scores = [score for batch in batches for score in batch[:, 0].tolist()]
    if not options.json:
        digits = len(str(len(texts)))
        for index in sorted(range(len(texts)), key=lambda index: -scores[index]):
            print(f"{scores[index]:8.3f}  {index + 1:{digits}}  {printable(texts[index])}")
    return {"scores": scores}


def require_texts(options: argparse.Namespace) -> None:
    if options.file and options.file.is_file() and not options.file.stat().st_size:
        raise Error(f"{options.file} is empty. Give a file with one text on each line.")
    if options.rerank and (options.prompt is None or not options.file):
        raise UsageError("--rerank needs a query and a file of texts. Give -i QUERY and -f FILE.")
    if options.embed and (options.prompt is None) == (options.file is None):
        raise UsageError("--embed takes one text, or a file of them. Give -i TEXT or -f FILE.")
