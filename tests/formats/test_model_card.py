"""What a GGUF says about itself, as the gguf package reads it."""

import shutil

import gguf
import pytest
from support import HF, edit_json, written

import ggmlkit

CARD = (
    "---\nlicense: apache-2.0\nlanguage: [en, no]\ntags:\n- toy\nbase_model: "
    "acme/Tiny-Llama-1M\n---\n# Tiny\n"
)
TEMPLATES = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag": "{{ 3 }}"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HF, tmp_path / "Tiny-Llama-Instruct-v2")


def keys_of(source, out):
    return {
        name: field.contents()
        for name, field in gguf.GGUFReader(written(source, out, "gguf")).fields.items()
    }


@pytest.mark.parametrize(
    "card", [CARD.encode(), CARD.replace("\n", "\r\n").encode("utf-8-sig"), CARD.encode("utf-16")]
)
def test_the_card_gives_the_general_keys(card, folder, out):
    (folder / "README.md").write_bytes(card)
    wanted = {
        "name": "Tiny Llama Instruct v2", "license": "apache-2.0", "languages": ["en", "no"],
        "tags": ["toy"], "base_model.count": 1, "base_model.0.organization": "Acme",
        "finetune": "Instruct", "type": "model",
    }  # fmt: skip
    keys = keys_of(folder, out)
    assert {key: keys[f"general.{key}"] for key in wanted} == wanted
    assert keys["general.size_label"] == gguf.size_label(
        ggmlkit.inspect(folder)["parameters"], 0, 0, 0
    )


@pytest.mark.parametrize(
    "header",
    [
        "license: [",
        "- a\n- b",
        "license:\ntags: {a: b}\nname: [[1]]\nbase_model: 7",
        "a: " + "[" * 9999,
    ],
)
def test_no_card_stops_a_conversion(header, folder, out):
    (folder / "README.md").write_text(f"---\n{header}\n---\n")
    assert "general.license" not in keys_of(folder, out)


def test_sampling_defaults(folder, out):
    edit_json(
        folder / "generation_config.json",
        do_sample=True,
        top_k=7,
        repetition_penalty=1.25,
        mirostat=2,
    )
    found = {
        key: value
        for key, value in keys_of(folder, out).items()
        if key.startswith("general.sampling.")
    }
    assert found == {
        "general.sampling.top_k": 7,
        "general.sampling.penalty_repeat": 1.25,
        "general.sampling.mirostat": 2,
    }


@pytest.mark.parametrize("as_files", [False, True])
def test_every_named_template_travels(as_files, folder, out):
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if as_files:
        (folder / "additional_chat_templates").mkdir()
        for name, text in TEMPLATES.items():
            (
                folder
                / (
                    "chat_template.jinja"
                    if name == "default"
                    else f"additional_chat_templates/{name}.jinja"
                )
            ).write_text(text)
    else:
        edit_json(
            folder / "tokenizer_config.json",
            chat_template=[{"name": n, "template": t} for n, t in TEMPLATES.items()],
        )
    keys = keys_of(folder, out)
    named = {
        name: keys[f"tokenizer.chat_template.{name}"] for name in keys["tokenizer.chat_templates"]
    }
    assert named | {"default": keys["tokenizer.chat_template"]} == TEMPLATES
    for number, source in enumerate((folder, out)):
        assert (
            ggmlkit.load(written(source, out.with_name(str(number)), "hf")).vocabulary.templates
            == TEMPLATES
        )
