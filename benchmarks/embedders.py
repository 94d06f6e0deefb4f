"""all-MiniLM-L6-v2 on a thousand sentences, from the texts to their vectors."""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import turns
from setting import Bench, Row

import ggmlkit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ONNX = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
COUNT = 1000
BATCH = 32  # sentence-transformers' own
Embed = Callable[[list[str]], object]


def sentences() -> list[str]:
    """Of Python's manual. They have 26 tokens on average."""
    text = " ".join(" ".join(topics.values()).split())
    found = dict.fromkeys(re.findall(r"[A-Z][^.*=|+>]{30,300}\.(?= )", text))
    return list(found)


def _ours(path: str, threads: int) -> Embed:
    return ggmlkit.Model(ggmlkit.load(path), "jit", threads=threads).embed


def _peer(path: str, threads: int, tokens: int, flash: bool) -> Embed:
    """Its attention spans a whole batch, so a smaller one may be faster."""
    import llama_cpp

    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), tokens)
    model = llama_cpp.Llama(
        path, embedding=True, n_threads=threads, n_threads_batch=threads, flash_attn=flash,
        verbose=False, **sizes,
    )  # fmt: skip
    return model.embed


def _torch(_: str, threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    return SentenceTransformer(MINILM, device="cpu").encode


def _onnx(_: str, threads: int) -> Embed:
    """In batches of like length, as sentence-transformers makes them."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX[0], "tokenizer.json"))
    tokenizer.enable_padding()

    def embed_batch(texts: list[str]) -> np.ndarray:
        encoded = tokenizer.encode_batch_fast(texts)
        ids = np.array([each.ids for each in encoded])
        mask = np.array([each.attention_mask for each in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        (states,) = session.run(None, inputs)
        return np.einsum("bt,btw->bw", mask.astype(np.float32), states)

    def embed(texts: list[str]) -> list[np.ndarray]:
        ordered = sorted(texts, key=len)
        return [embed_batch(ordered[at : at + BATCH]) for at in range(0, len(texts), BATCH)]

    return embed


PEERS = {
    f"llama.cpp {tokens} {flash}": partial(_peer, tokens=tokens, flash=flash)
    for tokens in (128, 512)
    for flash in (False, True)
}
ENGINES = {"ours": _ours, "torch": _torch, "onnx": _onnx, **PEERS}


def embedders(bench: Bench) -> Iterator[Row]:
    others = "llama.cpp", "sentence-transformers, f32", "ONNX Runtime, int8"
    yield "Sentences per second", "ggmlkit", *(cell for name in others for cell in (name, "Ratio"))
    for outtype in ("q8_0", "f16"):
        path = bench.folder / f"minilm-{outtype}.gguf"
        ggmlkit.convert(f"hf:{MINILM}", path, outtype=outtype, force=True)
        arguments = [(kind, path, bench.threads) for kind in ENGINES]
        ours, torch, onnx, *peers = turns.seconds(__file__, arguments, bench.rounds)
        cells = [f"{COUNT / median(ours):.0f}"]
        for theirs in (min(peers, key=median), torch, onnx):
            cells += [f"{COUNT / median(theirs):.0f}", f"{median(theirs / ours):.2f}"]
        yield outtype, *cells


def _degrees(ours: np.ndarray, theirs: np.ndarray) -> str:
    return f"{np.degrees(np.arccos(np.vecdot(ours, theirs).clip(-1, 1))).mean():.2f}"


def _misordered(ours: np.ndarray, theirs: np.ndarray) -> str:
    first, second = (scores[..., None] > scores[:, None] for scores in (ours, theirs))
    return f"{(first != second).mean():.1%}"


def embedder_accuracy(bench: Bench) -> Iterator[Row]:
    """The sentences that calibrate are not those that judge."""
    yield "Mean angle in degrees; pairs in another order", "Plain", "auto", "A user's text"
    texts = sentences()
    own = bench.folder / "sentences.txt"
    own.write_text("\n".join(texts[1::2]), "utf-8")
    judging = texts[::2][:300]
    queries = [" ".join(text.split()[2:8]) for text in judging[::30]]

    def vectors(path: object) -> np.ndarray:
        return ggmlkit.Model(ggmlkit.load(path), threads=bench.threads).embed(judging)

    def scores(path: object) -> np.ndarray:
        model = ggmlkit.Model(ggmlkit.load(path), threads=bench.threads)
        return np.array([model.rerank(q, judging[30 * n :][:30]) for n, q in enumerate(queries)])

    out = bench.folder / "out.gguf"
    for name, answers, distance in ((MINILM, vectors, _degrees), (RERANKER, scores, _misordered)):
        exact = answers(f"hf:{name}")
        for outtype, texts in (("q8_0", [None]), ("q4_0", [None, "auto", own])):
            cells = []
            for text in texts:
                options = {
                    "calibrate": text,
                    "lossy": True,
                    "force": True,
                    "threads": bench.threads,
                }
                ggmlkit.convert(f"hf:{name}", out, outtype=outtype, **options)
                cells.append(distance(answers(out), exact))
            yield f"{name.partition('/')[2]} {outtype}", *cells


if __name__ == "__main__":
    kind, path, threads = sys.argv[1:]
    turns.serve(partial(ENGINES[kind](path, int(threads)), sentences()[:COUNT]))
