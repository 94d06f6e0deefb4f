"""`--card`"""

import re
import shlex

import pytest
import yaml
from markdown_it import MarkdownIt
from support import (
    EMBEDDERS,
    HF,
    IS_WINDOWS,
    VISION,
    copied,
    lora_pairs,
    peft_folder,
    sha256,
    written,
)

import ggmlkit
from ggmlkit.conversion.card import BEGIN, END


def header(path):
    return yaml.safe_load(path.read_text("utf-8").split("\n---\n")[0])


def rendered(path):
    return MarkdownIt("gfm-like", {"linkify": False}).render(
        path.read_text("utf-8").partition("\n---\n")[2]
    )


def table(path):
    rows = re.findall(r"(?s)<tr>(.*?)</tr>", rendered(path))[1:]
    return [re.findall(r"<td>(?:<code>)?(.*?)(?:</code>)?</td>", row) for row in rows]


@pytest.fixture
def source(tmp_path):
    folder = copied(HF, tmp_path)
    (folder / "README.md").write_text(
        "---\nlicense: mit\nbase_model: a/b\ntags: [plays]\n---\nMine"
    )
    return folder


def test_the_table_is_true(cli, source, out):
    asked = ("convert", source, out / "m-{type}.gguf", "--outtype", "q4_0,q8_0", "--card", "--json")
    asked += ("--modelfile",)
    results = cli(*asked).json["conversions"]
    for result, (name, _, size, kl, top, memory, digest) in zip(
        results, table(out / "README.md"), strict=True
    ):
        content = (out / name).read_bytes()
        needed = ggmlkit.inspect(out / name, memory=True)["memory"]
        assert (size, digest) == (f"{len(content):,}", sha256(content))
        assert float(kl.split()[1]) == pytest.approx(result["check"]["kl_mean"], 0.01)
        assert float(top[:-1]) == pytest.approx(100 * result["check"]["top1_agreement"], 0.01)
        number, unit = memory.split()
        total = float(number) * {"kB": 1e3, "MB": 1e6}[unit]
        assert total == pytest.approx(needed["weights"] + needed["kv_cache"], 0.05)
    assert "ollama create my-model -f ./m-q4_0.Modelfile" in (out / "README.md").read_text()
    stated = header(out / "README.md")
    assert (stated["license"], stated["base_model"]) == ("mit", "a/b")
    assert {"gguf", "plays"} < {*stated["tags"]}


def test_a_model_of_the_hub_is_the_base(tmp_path, out):
    folder = copied(HF, tmp_path / "models--my-org--a--b" / "snapshots")
    stated = header(ggmlkit.convert(folder, out, to="mlx", outtype="int8", card=True).card)
    assert (stated["base_model"], stated["base_model_relation"]) == ("my-org/a--b", "quantized")
    assert stated["library_name"] == "mlx"


def test_an_adapter_makes_a_fine_tune(source, tmp_path, out):
    width = ggmlkit.load(source).config["embedding_length"]
    pairs = lora_pairs({"model.layers.0.self_attn.o_proj": (width, width)})
    adapter = peft_folder(tmp_path / "tuned", {name: each / 9 for name, each in pairs.items()})
    options = {"to": "compressed-tensors", "outtype": "fp8", "lora": adapter, "card": True}
    card = ggmlkit.convert(source, out, **options).card
    stated = header(card)
    assert (stated["base_model"], stated["base_model_relation"]) == ("example/base", "finetune")
    assert "vllm serve ." in card.read_text()
    assert "Mine" not in card.read_text()


AWKWARD = "b_[.gguf" if IS_WINDOWS else "b_|.gguf"


def test_only_our_block_changes(source, out):
    out.mkdir()
    card = out / "README.md"
    own = "\ufeff---\nlicense: other\n---\nZoë's\r\nwords".encode()
    card.write_bytes(own)
    for name in ("a.gguf", AWKWARD, "c.gguf"):
        ggmlkit.convert(source, out / name, card=True, check=False)
    card.write_bytes(card.read_bytes() + b"Thanks")
    (out / "c.gguf").unlink()
    ggmlkit.convert(source, out / "a.gguf", outtype="q8_0", card=True, force=True)
    before, _, rest = card.read_bytes().partition(BEGIN.encode())
    assert (before, rest.partition(END.encode())[2]) == (own + b"\n\n", b"\nThanks")
    assert [row[0] for row in table(card)] == ["a.gguf", AWKWARD]
    assert table(card)[0][-1] == sha256((out / "a.gguf").read_bytes())


@pytest.mark.parametrize("content", [END.encode(), f"{BEGIN}\n{BEGIN}\n{END}".encode(), b"caf\xe9"])
def test_a_card_that_cannot_be_edited_is_found_first(source, out, content):
    out.mkdir()
    (out / "README.md").write_bytes(content)
    with pytest.raises(ggmlkit.Error, match="README"):
        ggmlkit.convert(source, out / "m.gguf", card=True)
    assert [path.read_bytes() for path in out.iterdir()] == [content]


def test_names_stay_text(source, out):
    name = "<img src=x> [a](b) ``` *c* | $(d) '\n# e"
    named = written(
        source, out.with_name("named.gguf"), meta={"general.name": name, "general.license": name}
    )
    stem = re.sub(r"[<>*|\n]", "", name) if IS_WINDOWS else name
    card = ggmlkit.convert(named, out / f"{stem}.gguf", card=True, check=False).card
    assert header(card)["license"] == name
    body = rendered(card).partition("<h1>")[2]
    assert not re.search("<img|<em>|<h1>|href=.b", body)
    assert len(table(card)[0]) == 7
    command = re.search("(?m)^llama-server.*", card.read_text())[0]
    assert len(shlex.split(command)) == 3


@pytest.mark.parametrize(
    ("model", "words"),
    [(VISION / "gemma3", "--mmproj ./mmproj-m.gguf"), (EMBEDDERS / "bert", "--embeddings")],
)
def test_the_commands_suit_the_model(model, words, out):
    card = ggmlkit.convert(model, out / "m.gguf", card=True).card
    assert words in card.read_text()
    assert {row[0] for row in table(card)} == {path.name for path in out.glob("*.gguf")}
