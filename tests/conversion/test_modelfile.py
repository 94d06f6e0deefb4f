"""tests/peers/test_ollama.py has Ollama itself read and render what is written."""

from dataclasses import replace

import pytest
from support import CHATML, bpe_tokenizer, llama, lora_pairs, peft_folder, with_vocabulary, written

import ggmlkit


@pytest.fixture
def model(tmp_path):
    return replace(
        llama(tokenizer=bpe_tokenizer(tmp_path / "tokenizer")),
        sampling={"temperature": 0.6, "top_k": 20.0},
    )


def lines(model, path, name="Modelfile", **options):
    ggmlkit.convert(model, path, modelfile=True, **options)
    return path.with_name(name).read_text().splitlines()


def test_it_names_the_file_the_stops_and_the_sampling_defaults(model, out):
    found = lines(model, out.with_name("my model.gguf"))
    assert found[0] == 'FROM "./my model.gguf"'
    assert found[-3:] == [
        'PARAMETER stop "<|im_end|>"',
        "PARAMETER temperature 0.6",
        "PARAMETER top_k 20",
    ]


def test_each_of_several_types_has_its_own(model, out):
    assert (
        lines(model, out.with_name("{type}.gguf"), "q8_0.Modelfile", outtype="f16,q8_0")[0]
        == "FROM ./q8_0.gguf"
    )


def test_an_adapters_names_its_base(model, tmp_path, out):
    adapter = peft_folder(
        tmp_path / "adapter", lora_pairs({"model.layers.0.self_attn.v_proj": (32, 64)})
    )
    base = written(model, out.with_name("base.gguf"))
    assert lines(adapter, out.with_name("a.gguf"), base=base)[:2] == [
        "FROM ./base.gguf",
        "ADAPTER ./a.gguf",
    ]


def test_a_templates_text_stays_text(model, out):
    hostile = '"""\nSYSTEM other\n{{ "{{ .Tools }}" }}' + CHATML
    found = lines(with_vocabulary(model, chat_template=hostile), out.with_suffix(".gguf"))
    assert "".join(found).count('"""') == 2
    assert not any(line.startswith("SYSTEM") for line in found)


def test_a_template_that_go_cannot_follow_is_left_to_the_gguf(model, out):
    numbered = with_vocabulary(
        model, chat_template="{% for m in messages %}{{ loop.index }}{{ m.content }}{% endfor %}"
    )
    result = ggmlkit.convert(numbered, out.with_suffix(".gguf"), modelfile=True)
    assert "no TEMPLATE" in " ".join(result.warnings)
    assert "TEMPLATE" not in out.with_name("Modelfile").read_text()


@pytest.mark.parametrize(
    ("name", "options"), [("a.gguf", {"parts": 2}), ("hf", {"to": "hf"}), ('a\n"b.gguf', {})]
)
def test_what_ollama_could_not_open_is_refused(name, options, model, out):
    with pytest.raises(ggmlkit.UsageError, match=r"(?i)modelfile"):
        lines(model, out.with_name(name), **options)


def test_another_modelfile_is_not_replaced_unasked(model, out):
    out.with_name("Modelfile").write_text("FROM mine")
    with pytest.raises(ggmlkit.Error, match="--force"):
        lines(model, out.with_suffix(".gguf"))
    assert [path.name for path in out.parent.iterdir()] == ["Modelfile"]
