"""Each embedder and reranker beside sentence-transformers."""

import numpy as np
import pytest
from support import EMBEDDERS, FAMILIES, POOLED, as_stored, by_another, embedder_error, written

import ggmlkit

each_sample = pytest.mark.parametrize("sample", POOLED)
EXACT = 2e-4
# Those that llama.cpp would compute otherwise, and what it lacks.
BEYOND_LLAMA_CPP = {
    "bert-dense": "max and cls and mean_sqrt_len_tokens pooling.*Dense.*include_prompt.*truncate",
    "bert-reranker": "first token type",
    "roberta": "weightedmean pooling",
    "qwen3-classifier": "special tokens|padding",
}


def gguf(sample, out, outtype="f32", **options):
    lossy = sample in BEYOND_LLAMA_CPP
    path = out.with_suffix(".gguf")
    return written(EMBEDDERS / sample, path, outtype=outtype, lossy=lossy, **options)


@each_sample
@pytest.mark.parametrize(("backend", "batch"), [("numpy", None), ("jit", None), ("jit", 16)])
def test_answers_are_sentence_transformers(sample, backend, batch):
    assert embedder_error(EMBEDDERS / sample, sample, backend, batch=batch) < EXACT


@each_sample
def test_a_gguf_computes_the_same_and_so_does_the_way_back(sample, out):
    path = gguf(sample, out)
    assert embedder_error(path, sample) < EXACT
    back = written(path, out, "hf")
    assert embedder_error(back, sample) < EXACT
    assert ggmlkit.explain(back, EMBEDDERS / sample).findings == ()


@each_sample
def test_a_folder_is_copied_whole(sample, out):
    assert embedder_error(written(EMBEDDERS / sample, out, "hf", outtype="f32"), sample) < EXACT


@pytest.mark.parametrize(("sample", "lack"), BEYOND_LLAMA_CPP.items())
def test_what_llama_cpp_lacks_is_refused_by_name(sample, lack, out):
    with pytest.raises(ggmlkit.Error, match=f"(?s)(?:{lack}).*--lossy"):
        ggmlkit.convert(EMBEDDERS / sample, out.with_suffix(".gguf"))
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("sample", ["bert", "roberta", "modernbert", "qwen3", "embeddinggemma"])
def test_the_kernels_add_little_to_the_error_of_a_quantised_file(sample, out):
    path = gguf(sample, out, "q8_0", check=False)
    assert embedder_error(path, sample, "jit") < 2 * embedder_error(path, sample)


@pytest.mark.parametrize("sample", ["bert", "modernbert", "qwen3", "embeddinggemma"])
def test_a_vector_does_not_depend_on_the_texts_beside_it(sample):
    random = np.random.default_rng(0)
    texts = [
        " ".join(random.choice(["a", "thou", "king"], n)) for n in random.integers(30, size=40)
    ]
    model = ggmlkit.Model(ggmlkit.load(EMBEDDERS / sample), "jit", batch=64)
    alone = np.concatenate([model.embed([text]) for text in texts])
    np.testing.assert_allclose(model.embed(iter(texts)), alone, atol=1e-5)
    assert model.embed([]).shape == (0, model.width)


def test_a_prompt_of_ones_own_is_like_a_stored_one():
    model = ggmlkit.Model(ggmlkit.load(EMBEDDERS / "bert-dense"), "numpy")
    stored = model.embed(["Who?"], prompt_name="query")
    np.testing.assert_array_equal(model.embed(["Who?"], prompt="find: "), stored)
    assert not np.allclose(model.embed(["Who?"], prompt=""), stored)


def test_a_reranker_without_its_pooler_is_refused(out):
    """As llama.cpp's converter leaves it."""
    stored = as_stored(gguf("bert-reranker", out))
    tensors = {"cls.weight": None, "cls.bias": None}
    path = written(stored.replace(tensors=tensors), out.with_name("bare.gguf"), check=False)
    with pytest.raises(ggmlkit.Error, match="lacks the pooler"):
        ggmlkit.Model(ggmlkit.load(path))


def test_a_file_with_no_pooling_gets_one_by_a_setting(out):
    path = by_another(gguf("nomic-bert", out), **{"nomic-bert.pooling_type": None})
    with pytest.raises(ggmlkit.Error, match=r"no pooling.*--set pooling=mean"):
        ggmlkit.Model(ggmlkit.load(path)).embed(["a"])
    assert embedder_error(ggmlkit.load(path, config={"pooling": "mean"}), "nomic-bert") < EXACT


@pytest.mark.parametrize(
    ("path", "task", "advice"),
    [
        (EMBEDDERS / "bert", lambda model: model.generate("a"), "predicts no tokens.*--embed"),
        (EMBEDDERS / "qwen3", lambda model: model.logits([1]), "predicts no tokens.*--embed"),
        (EMBEDDERS / "qwen3-reranker", ggmlkit.Chat, "predicts no tokens.*--rerank"),
        (EMBEDDERS / "bert", lambda model: model.rerank("a", ["b"]), "no reranker.*--embed"),
        (EMBEDDERS / "bert-reranker", lambda model: model.embed(["a"]), "no vectors.*--rerank"),
        (FAMILIES / "qwen3", lambda model: model.embed(["a"]), "language model"),
        (EMBEDDERS / "bert", lambda model: model.embed("a"), "Give a list"),
        (EMBEDDERS / "bert", lambda model: model.embed([None]), "a text"),
        (EMBEDDERS / "qwen3", lambda model: model.embed([], prompt_name="q"), "query.*passage"),
    ],
)
def test_a_task_that_the_model_is_not_for(path, task, advice):
    with pytest.raises(ggmlkit.Error, match=advice):
        task(ggmlkit.Model(ggmlkit.load(path), "numpy"))
