import re
import subprocess
import sys

import numpy as np
import pytest
from support import (
    DEMO,
    FIXTURES,
    HF,
    META,
    NANOCHAT,
    WISP,
    copied,
    llama,
    patch_bytes,
    with_vocabulary,
    written,
)

import ggmlkit
from ggmlkit.inspection import drawing


def test_the_summary_says_what_a_file_is_in_plain_words(cli):
    text = cli("inspect", DEMO).prose
    for phrase in (
        "format legacy ggml, unversioned architecture llama parameters 3.93M in 39 tensors size "
        "2.47 MB, 5.02 bits",
        "tokenizer SentencePiece, 1,024 tokens",
        "runs with ggmlkit; llama.cpp of March 2023, not today's",
        "assumed norm_eps = 1e-06",
        "token_embd.weight 1024 x 256 q4_0 163,840",
    ):
        assert phrase in text


@pytest.mark.parametrize("model", [DEMO, HF, META, NANOCHAT, WISP], ids=lambda path: path.name)
@pytest.mark.parametrize(
    "flags", [[], ["--stats"], ["--tensor", "token*"], ["--diff", "hf"]], ids=str
)
def test_text_fits_80_columns(model, flags, cli, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    assert max(map(len, cli("inspect", model.relative_to(FIXTURES), *flags).out.splitlines())) <= 80


def test_json_has_the_promised_keys(cli):
    report = cli("inspect", HF, "--json").json
    assert (report["format"], report["architecture"], report["config"]["kv_head_count"]) == (
        "hf",
        "llama",
        2,
    )
    entry = {
        "name": "output.weight",
        "source_name": "lm_head.weight",
        "shape": [512, 128],
        "type": "bf16",
    }
    assert entry | {"bytes": 131072, "layout": None} in report["tensors"]
    assert report["notes"] == []


def test_statistics_are_numpys_with_bad_values_counted_apart(cli, out):
    values = np.random.default_rng(0).normal(3, 2, (5000, 64)).astype(np.float32)
    values[0, :3] = np.nan, np.inf, -np.inf
    written(
        llama(tokenizer=None, vocab_size=5000).replace(tensors={"token_embd.weight": values}),
        out,
        "gguf",
        lossy=True,
    )
    entry, finite = (
        cli("inspect", out, "--stats", "--json").json["tensors"][0],
        values.ravel()[3:].astype(float),
    )
    wanted = {
        "min": finite.min(),
        "max": finite.max(),
        "mean": finite.mean(),
        "std": finite.std(),
        "nan": 1,
        "inf": 2,
    }
    assert {key: entry[key] for key in wanted} == pytest.approx(wanted)


def test_chosen_tensors_are_shown_and_dumped(cli, out):
    assert "####" in cli("inspect", HF, "--tensor", "blk.[01].attn_q*", "--dump", out).out
    dumped = np.load(out)
    assert dumped.files == ["blk.0.attn_q.weight", "blk.1.attn_q.weight"]
    np.testing.assert_array_equal(
        dumped[dumped.files[1]], ggmlkit.load(HF).tensors[dumped.files[1]].numpy()
    )
    assert "no tensor matches" in cli("inspect", HF, "--tensor", "nothing", status=1).err


def test_a_dump_never_replaces_a_model(cli, out):
    before = written(llama(), out, "gguf").read_bytes()
    for model in (out, HF):
        assert (
            "never overwritten"
            in cli("inspect", model, "--tensor", "*", "--dump", out, status=1).err
        )
    assert out.read_bytes() == before


def test_the_vocabulary_is_listed(cli):
    assert "13 byte 0 <0x0A>" in cli("inspect", HF, "--vocab").prose


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN or infinite"), (np.inf, "NaN or infinite"), (0, "all zeros")]
)
def test_verify_names_a_tensor_with_impossible_values(value, cause, cli, out):
    written(
        llama().replace(tensors={"blk.1.attn_v.weight": np.full((32, 64), value, np.float32)}),
        out,
        "gguf",
        lossy=True,
    )
    assert re.search(
        rf"blk\.1\.attn_v\.weight .*{cause}", cli("inspect", out, "--verify", status=1).err
    )


def test_verify_finds_one_changed_byte_of_a_torch_archive(cli, tmp_path):
    folder = copied(META, tmp_path)
    assert "no fault was found" in cli("inspect", folder, "--verify").out
    patch_bytes(folder / "consolidated.01.pth", 1_000_000, b"\x01")
    assert re.search(
        r"consolidated\.01\.pth .* CRC", cli("inspect", folder, "--verify", status=1).err
    )


def test_a_diff_crosses_formats(cli, out):
    source = ggmlkit.load(HF)
    assert (
        "0 of 30 differ" in cli("inspect", HF, "--diff", written(source, out, "llama2c-v1")).prose
    )
    name, tokens = "blk.2.attn_k.weight", (*source.vocabulary.tokens[:-1], "changed")
    edited = source.replace(
        tensors={name: source.tensors[name].numpy() * 1.25}, config={"rope_base": 20000.0}
    )
    other = written(with_vocabulary(edited, tokens=tokens), out.with_suffix(".gguf"))
    difference = cli("inspect", HF, "--diff", other, "--json").json["diff"]
    assert {entry["name"]: entry["error"] for entry in difference["tensors"] if entry["error"]} == {
        name: 0.25
    }
    assert difference["config"] == {"rope_base": [10000, 20000]}
    assert difference["vocabulary"]["tokens"]["first_id"] == 511


def test_the_graph_shows_every_matrix(cli, out):
    cli("inspect", HF, "--graph", out)
    text = out.read_text()
    assert text.startswith("digraph")
    assert all(
        name in text for name, tensor in ggmlkit.load(HF).tensors.items() if len(tensor.shape) == 2
    )


@pytest.mark.parametrize(
    "flags", [[], ["--diff", META], ["--diff", DEMO]], ids=["weights", "same", "other"]
)
def test_a_plot_is_saved(flags, cli, out):
    cli("inspect", META, "--plot", out.with_suffix(".png"), *flags)
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_plots_show_each_layers_values_and_errors(monkeypatch):
    monkeypatch.setattr(drawing, "_image", lambda figure, kind: figure)
    source, name = llama(), "blk.1.attn_q.weight"
    changed = source.replace(tensors={name: 1.5 * source.tensors[name].numpy()})
    (panel,) = (
        axes
        for axes in drawing.plot_weights(changed, "png").axes
        if axes.get_title() == "blk.N.attn_q"
    )
    shares, edges, _ = panel.patches[1].get_data()
    assert (len(panel.patches), shares.sum()) == (2, pytest.approx(1))
    assert edges[-1] == changed.tensors[name].numpy().max()
    (line,) = drawing.plot_errors(ggmlkit.diff(source, changed), "png").axes[0].lines
    assert (line.get_label(), line.get_xydata().tolist()) == (
        "blk.N.attn_q",
        [[1, pytest.approx(50)]],
    )


def test_control_characters_never_reach_the_terminal(cli, out):
    steering = "\x1b]0;title\x07\x9b2J\r\u202e"
    written(
        llama(), out, "gguf", meta={"general.architecture": steering, f"{steering}.key": steering}
    )
    out.write_bytes(
        out.read_bytes()
        .replace(b"token_embd", b"\x1b[31m\n\x08abc")
        .replace(b"<0x41>", b"\x1b[2J\r\0")
    )
    for flags, status in (
        (["--vocab", "--stats"], 0),
        (["--tensor", "*"], 0),
        (["--json"], 0),
        (["--graph", "g"], 1),
    ):
        ran = cli("inspect", out, *flags, status=status)
        assert (ran.out + ran.err).replace("\n", "").isprintable()


def test_inspecting_imports_nothing_heavy(out):
    program = "import sys; from ggmlkit.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", program, "inspect", written(llama(), out, "gguf")]
    modules = (
        subprocess.run(command, capture_output=True, text=True, check=True)
        .stdout.splitlines()[-1]
        .split()
    )
    assert "numpy" in modules
    assert not {
        "llvmlite",
        "gguf",
        "matplotlib",
        "tokenizers",
        "huggingface_hub",
        "jinja2",
        "tqdm",
    } & set(modules)


def test_verify_remarks_on_a_gap_of_zeros(out):
    tensor = ggmlkit.load(written(llama(), out, "gguf")).tensors["blk.1.ffn_up.weight"]
    patch_bytes(out, tensor.source.offset + 999, bytes(8192))
    assert "runs of zeros lie in blk.1.ffn_up" in ggmlkit.verify(out)[0]
