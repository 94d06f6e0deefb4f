"""Every result is tried on plain text before it is published."""

import tracemalloc

import numpy as np
import pytest
import tokenizers
from support import DEMO, FAMILIES, bpe_tokenizer, llama, lora_pairs, peft_folder, written

import ggmlkit
from ggmlkit.checkpoint.sources import Computed
from ggmlkit.conversion import recoding
from ggmlkit.inference import sanity
from ggmlkit.quant import BF16, F16
from ggmlkit.text import excerpt, splits


def test_a_model_of_plays_alone_passes_and_the_figures_are_reported(cli, out):
    found = cli("convert", DEMO, out, "--to", "gguf", "--json").json
    model = ggmlkit.Model(ggmlkit.load(out), "numpy")
    ids = model.tokenizer.encode(sanity._texts()[0], bos=True)[: sanity.TOKENS + 1]
    assert found["sanity"]["loss"] == pytest.approx(-model.score(ids[:1], [ids[1:]])[0] / 64, 1e-3)
    assert found["sanity"]["loss"] < found["sanity"]["chance"] < np.log(1024)
    assert not any("chance" in warning for warning in found["warnings"])


@pytest.mark.parametrize(("source", "flags"), [(DEMO, ["--no-check"]), (FAMILIES / "qwen3", [])])
def test_it_is_not_run_if_told_so_or_without_a_tokenizer(source, flags, cli, out):
    assert cli("convert", source, out, "--to", "gguf", "--json", *flags).json["sanity"] is None


def test_a_source_that_is_no_better_gets_a_warning(out):
    (warning,) = ggmlkit.convert(llama(), out, to="gguf").warnings
    assert "like its source" in warning
    assert "untrained" in warning


def test_a_wild_adapter_is_named_and_nothing_is_written(tmp_path, out):
    shapes = {f"model.layers.{layer}.self_attn.o_proj": (256, 256) for layer in range(4)}
    adapter = peft_folder(tmp_path / "wild", lora_pairs(shapes), lora_alpha=4000)
    with pytest.raises(ggmlkit.UnsupportedError, match=r"Before the adapter .*wild.*--lossy"):
        ggmlkit.convert(DEMO, out, to="gguf", lora=adapter)
    assert list(out.parent.iterdir()) == []
    assert ggmlkit.convert(DEMO, out, to="gguf", lora=adapter, lossy=True).sanity.loss > 7


def test_an_edit_that_breaks_it_is_named(out):
    with pytest.raises(ggmlkit.UnsupportedError, match="Before the edit of its keys"):
        ggmlkit.convert(
            DEMO, out, to="gguf", meta={"llama.attention.layer_norm_rms_epsilon": "1e4"}
        )


def test_a_fault_of_our_own_is_caught(out, monkeypatch):
    rows = recoding.Recoded.rows
    monkeypatch.setattr(recoding.Recoded, "rows", lambda *given: rows(*given)[::-1].copy())
    with pytest.raises(ggmlkit.UnsupportedError, match="Before quantising"):
        ggmlkit.convert(DEMO, out, to="gguf", outtype="q3_k_m")


def test_its_memory_does_not_grow_with_the_layers():
    peaks = []
    for layers in (2, 2, 16):
        model = llama(layer_count=layers, feed_forward_length=2048)
        tracemalloc.start()
        sanity.measure(model, 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("pattern", [None, splits.QWEN2, "pieces"])
def test_the_excerpts_tokenizer_gives_the_whole_ones_ids(pattern, tmp_path, monkeypatch):
    monkeypatch.setattr(excerpt, "WORTH_CUTTING", 0)
    source = DEMO if pattern == "pieces" else bpe_tokenizer(tmp_path, pattern)
    vocabulary = ggmlkit.load(source).vocabulary
    for text in sanity._texts():
        wanted = ggmlkit.Tokenizer(vocabulary).encode(text, bos=True)
        assert excerpt.encode_excerpts(vocabulary, [text, "Other words."])[0] == wanted


@pytest.mark.parametrize("name", ["output_norm.weight", "blk.1.ffn_up.weight"])
@pytest.mark.parametrize("outtype", [None, "f32", "f16", "bf16", "q8_0", "q4_k_m"])
def test_nan_is_never_written_in_silence(name, outtype, out):
    source = llama()
    values = source.tensors[name].numpy()
    values.flat[70 % values.size] = np.nan
    with pytest.raises(ggmlkit.UnsupportedError, match=f"{name}.*NaN|NaN.*{name}"):
        written(source.replace(tensors={name: values}), out, "gguf", outtype=outtype, check=False)
    assert not out.exists()


@pytest.mark.parametrize("storage", [F16, BF16])
def test_nor_is_nan_that_is_only_copied(storage, out):
    rows = storage.encode(np.full((192, 64), np.nan, np.float32))
    tensor = ggmlkit.Tensor((192, 64), storage, Computed(192, lambda start, stop: rows[start:stop]))
    with pytest.raises(ggmlkit.UnsupportedError, match="holds NaN"):
        written(llama().replace(tensors={"blk.1.ffn_up.weight": tensor}), out, "gguf", check=False)


@pytest.mark.parametrize("own", [1, 5, -1], ids=["code", "russian", "german"])
def test_the_second_text_is_the_one_that_the_vocabulary_was_made_for(own, tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([sanity._texts()[own]], 400, 1, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    vocabulary = ggmlkit.load(tmp_path / "tokenizer.json").vocabulary
    _, second = sanity.passages(vocabulary)
    assert ggmlkit.Tokenizer(vocabulary).decode(second) == sanity._texts()[own]


def test_a_small_step_across_the_line_is_not_refused(out, monkeypatch):
    results = iter([sanity.Sanity(6.4, 6.3), sanity.Sanity(6.2, 6.3)])
    monkeypatch.setattr("ggmlkit.conversion.trial.measure", lambda *_: next(results))
    warnings = ggmlkit.convert(DEMO, out, to="gguf", outtype="q3_k_m").warnings
    assert any("like its source" in warning for warning in warnings)
