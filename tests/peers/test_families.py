"""transformers makes each sample and says what is right. It and llama.cpp then judge what we write of it."""

import json

import gguf
import make_families
import numpy as np
import pytest
import torch
import transformers
from support import AWKWARD_TEXT, HELDOUT, bpe_tokenizer, formats_of, gpt2_tokenizer, written

import ggmlkit
from ggmlkit.text import splits

IN_GGUF = [sample for sample in make_families.SAMPLES if "gguf" in formats_of(sample)]
# llama.cpp passes over the windows of these, as our warnings say.
IN_LLAMA_CPP = [sample for sample in IN_GGUF if sample not in ("ministral", "qwen2-window")]
TEXT = HELDOUT.read_text()[:150].strip()
REAL_MODELS = ["openai-community/gpt2", "EleutherAI/pythia-70m"]


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    def make(sample, **sizes):
        folder = make_families.save(sample, tmp_path_factory.mktemp("sample"), vocab_size=512, **sizes)
        (gpt2_tokenizer if "ggml" in formats_of(sample) and sample[0] != "l" else bpe_tokenizer)(folder)
        return folder

    return make


def their_logits(folder, tokens):
    return make_families.logits(make_families.pretrained(folder), tokens)


@pytest.mark.parametrize("sample", make_families.SAMPLES)
def test_transformers_loads_what_comes_back(sample, made, out):
    folder, tokens = made(sample, head_count=4), list(range(5, 105))
    to = "gguf" if sample in IN_GGUF else "ggml"
    back = written(written(folder, out, to, outtype="f32"), out.with_name("back"), "hf")
    np.testing.assert_allclose(their_logits(back, tokens), their_logits(folder, tokens), atol=1e-4)
    ids = [transformers.AutoTokenizer.from_pretrained(back).encode(AWKWARD_TEXT)]
    assert ids == [ggmlkit.Tokenizer(ggmlkit.load(folder).vocabulary).encode(AWKWARD_TEXT)]


@pytest.mark.parametrize("sample", IN_LLAMA_CPP)
def test_llama_cpp_computes_transformers_logits(sample, made, peer, out):
    folder = made(sample, head_count=4)
    path = written(folder, out.with_suffix(".gguf"), outtype="f32")
    cache = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    peer("llama-debug", "-m", path, "-p", TEXT, "-c", 256, *cache, "--save-logits", "--logits-output-dir", out.parent)
    tokens = np.fromfile(out.with_name("llamacpp-out-tokens.bin"), "<i4").tolist()
    assert tokens == ggmlkit.Tokenizer(ggmlkit.load(folder).vocabulary).encode(TEXT)
    logits = np.fromfile(out.with_name("llamacpp-out.bin"), "<f4")
    np.testing.assert_allclose(logits, their_logits(folder, tokens)[-1], atol=0.01)  # its GELU is a float16 table


@pytest.mark.parametrize("outtype", ["q3_k_m", "q4_k_m"])
@pytest.mark.parametrize("sample", ["qwen3", "gemma3", "phi3", "gpt2", "gptneox"])
def test_the_types_are_llama_quantizes(sample, outtype, made, peer, out):
    folder = made(sample, head_count=16)
    peer("llama-quantize", written(folder, out.with_name("f16.gguf"), outtype="f16"), out, outtype)
    ours = written(folder, out.with_name("ours.gguf"), outtype=outtype)
    types = [{tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors} for path in (ours, out)]
    assert types[0] == types[1]


def test_nfc_travels_through_gguf(made, out):
    folder = made("qwen3")
    document = json.loads(bpe_tokenizer(folder, splits.QWEN2).read_text()) | {"normalizer": {"type": "NFC"}}
    (folder / "tokenizer.json").write_text(json.dumps(document))
    text, gguf_file = "cafe\u0301 " + AWKWARD_TEXT, written(folder, out.with_suffix(".gguf"))
    wanted = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert ggmlkit.Tokenizer(ggmlkit.load(gguf_file).vocabulary).encode(text) == wanted
    assert transformers.AutoTokenizer.from_pretrained(written(gguf_file, out, "hf")).encode(text) == wanted


def their_perplexity(name, ids, context, chunks):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    windows = torch.tensor(ids[: context * chunks]).reshape(chunks, context)
    with torch.no_grad():
        logits = model(windows).logits[:, context // 2 : -1]
    return float(
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, context // 2 + 1 :].flatten()).exp()
    )


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_real_model_keeps_its_perplexity_and_its_ids_in_every_format(name, out):
    text, tokenizer = HELDOUT.read_text(), transformers.AutoTokenizer.from_pretrained(name)
    wanted = their_perplexity(name, tokenizer.encode(text), 256, 2)
    old = written(f"hf:{name}", out.with_name("old.bin"), "ggml")
    back = written(old, out, "hf")
    for path in (f"hf:{name}", old, written(old, out.with_suffix(".gguf")), back):
        model = ggmlkit.Model(ggmlkit.load(path), "jit")
        assert ggmlkit.perplexity(model, text, context=256, chunks=2).perplexity == pytest.approx(wanted, rel=0.001)
        assert model.tokenizer.encode(text + AWKWARD_TEXT) == tokenizer.encode(text + AWKWARD_TEXT)
    assert their_perplexity(back, tokenizer.encode(text), 256, 2) == pytest.approx(wanted, rel=1e-4)
