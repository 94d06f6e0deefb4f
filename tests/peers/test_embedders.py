"""Embedders and rerankers beside sentence-transformers and llama.cpp, real ones among them."""

import httpx
import make_embedders
import numpy as np
import peft
import pytest
import sentence_transformers as st
import torch
import transformers
from support import EMBEDDERS, HELDOUT, POOLED, copied, like_embedder, written

import ggmlkit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Who killed the king?"
LINES = [line for line in HELDOUT.read_text("utf-8").splitlines() if line][:40]
AWKWARD = ["", "Naïve CAFÉ 日本語 한글 🙂", "a [SEP] b", " ".join(LINES * 3)]
# Those that llama.cpp can compute.
IN_LLAMA_CPP = sorted({*POOLED} - {"bert-dense", "bert-reranker", "roberta", "qwen3-classifier"})
# conda-forge's build knows these families only with the settings of the published models.
AS_PUBLISHED = {
    "embeddinggemma": {
        "layer_count": 6,
        "sliding_layers": (True,) * 5 + (False,),
        "dense_sizes": (96, 64),
    },
    "modernbert-reranker": {"activation": "gelu", "classifier_activation": "gelu"},
    "qwen3-reranker": {"text_length": None},
}


def model(path, backend="auto"):
    return ggmlkit.Model(ggmlkit.load(path), backend)


def served(llama_server, path, texts, query=None):
    task = "--reranking" if query else "--embeddings"
    route = "rerank" if query else "v1/embeddings"
    body = {"query": query, "documents": texts} if query else {"input": texts}
    with llama_server(path, task, "-fa", "off", "-ctk", "f32", "-ctv", "f32") as url:
        found = httpx.post(f"{url}/{route}", json=body, timeout=120, trust_env=False).json()
    results = sorted(found["results" if query else "data"], key=lambda each: each["index"])
    return np.array([each["relevance_score" if query else "embedding"] for each in results])


def cosines(ours, theirs):
    return np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


@pytest.mark.parametrize("sample", POOLED)
def test_sentence_transformers_loads_the_way_back(sample, out):
    path = written(EMBEDDERS / sample, out.with_suffix(".gguf"), outtype="f32", lossy=True)
    found = make_embedders.answers(written(path, out, "hf"), make_embedders.is_reranker(sample))
    saved = np.load(EMBEDDERS / "answers.npz")
    assert {f"{sample}:{key}" for key in found} == {k for k in saved if k.startswith(f"{sample}:")}
    for key, values in found.items():
        np.testing.assert_allclose(values, saved[f"{sample}:{key}"], atol=1e-4)


@pytest.mark.parametrize("sample", IN_LLAMA_CPP)
def test_llama_cpp_computes_the_same(sample, llama_server, out):
    source = like_embedder(sample, **AS_PUBLISHED.get(sample, {}))
    path = written(source, out.with_suffix(".gguf"), outtype="f32")
    texts = ["Who goes", "the king is dead", "a"]
    if not make_embedders.is_reranker(sample):
        theirs = served(llama_server, path, texts)
        assert cosines(ggmlkit.Model(source).embed(texts), theirs).min() > 0.9999
        return
    ours = ggmlkit.Model(source).rerank("Who?", texts)
    if sample == "qwen3-reranker":
        ours = 1 / (1 + np.exp(-ours))
    np.testing.assert_allclose(served(llama_server, path, texts, "Who?"), ours, atol=0.02)


def test_an_adapter_is_merged_as_by_peft(out, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["query", "dense"], init_lora_weights=False)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(transformers.AutoModel.from_pretrained(EMBEDDERS / "bert"), config)
    tuned.save_pretrained(tmp_path / "adapter")
    merged = copied(EMBEDDERS / "bert", tmp_path)
    tuned.merge_and_unload().save_pretrained(merged)
    theirs = st.SentenceTransformer(str(merged), model_kwargs={"dtype": torch.float32})
    ours = ggmlkit.Model(ggmlkit.load(EMBEDDERS / "bert", lora=tmp_path / "adapter"))
    assert cosines(ours.embed(LINES), theirs.encode(LINES)).min() > 0.999
    assert cosines(model(EMBEDDERS / "bert").embed(LINES), theirs.encode(LINES)).min() < 0.99


@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_minilm_gives_sentence_transformers_vectors(backend):
    theirs = st.SentenceTransformer(MINILM, device="cpu").encode(LINES + AWKWARD)
    ours = model(f"hf:{MINILM}", backend).embed(LINES + AWKWARD)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_minilm_in_llama_cpp_and_back(llama_server, out):
    wanted = st.SentenceTransformer(MINILM, device="cpu").encode(LINES)
    path = written(f"hf:{MINILM}", out.with_suffix(".gguf"), outtype="f16")
    assert cosines(served(llama_server, path, LINES), wanted).min() > 0.9999
    back = st.SentenceTransformer(str(written(path, out, "hf", outtype="f32")), device="cpu")
    assert back.max_seq_length == 256
    np.testing.assert_allclose(back.encode(LINES), wanted, atol=1e-3)


def test_calibration_brings_minilm_nearer(out):
    angles = []
    for options in ({}, {"calibrate": "auto", "calibration_effort": "low"}):
        path = out.with_name(f"{len(angles)}.gguf")
        ggmlkit.convert(f"hf:{MINILM}", path, outtype="q4_0", **options)
        found = cosines(model(path).embed(LINES), model(f"hf:{MINILM}").embed(LINES))
        angles.append(np.arccos(found).mean())
    assert angles[1] < 0.8 * angles[0]


def test_marco_gives_sentence_transformers_scores_and_llama_cpp_cannot(llama_server, out):
    peer = st.CrossEncoder(MARCO, activation_fn=torch.nn.Identity(), device="cpu")
    wanted = peer.predict([[QUERY, text] for text in LINES + AWKWARD])
    ours = model(f"hf:{MARCO}").rerank(QUERY, LINES + AWKWARD)
    np.testing.assert_allclose(ours, wanted, atol=1e-3)
    with pytest.raises(ggmlkit.Error, match="token type"):
        ggmlkit.convert(f"hf:{MARCO}", out.with_suffix(".gguf"))
    path = written(f"hf:{MARCO}", out.with_suffix(".gguf"), outtype="f32", lossy=True)
    np.testing.assert_allclose(model(path).rerank(QUERY, LINES), wanted[: len(LINES)], atol=1e-3)
    pairs = peer.tokenizer([QUERY] * len(LINES), LINES, padding=True, return_tensors="pt")
    del pairs["token_type_ids"]
    of_one_type = peer.model(**pairs).logits[:, 0].detach().numpy()
    np.testing.assert_allclose(served(llama_server, path, LINES, QUERY), of_one_type, atol=0.05)
