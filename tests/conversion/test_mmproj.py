import json

import numpy as np
import pytest
from support import (
    VISION,
    as_stored,
    by_another,
    copied,
    edit_json,
    lora_pairs,
    pair,
    peft_folder,
    picture_logit_error,
    rewrite_tensors,
    written,
)

import ggmlkit
from ggmlkit.comparison import pictures
from ggmlkit.conversion import trial
from ggmlkit.translation import projector_of

SOURCE = VISION / "smolvlm"
TOWER_MATRIX = "model.vision_model.encoder.layers.0.self_attn.q_proj"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def with_vision_keys(sample, folder, **keys):
    source = copied(VISION / sample, folder)
    vision = json.loads((source / "config.json").read_text())["vision_config"]
    edit_json(source / "config.json", vision_config=vision | keys)
    return source


@pytest.mark.parametrize(
    ("outtype", "kind"), [(None, "f16"), ("q4_0", "f16"), ("bf16", "bf16"), ("q8_0", "q8_0")]
)
def test_its_type(outtype, kind, out):
    tensors = pair(SOURCE, out, outtype=outtype).mmproj.tensors
    assert tensors["mm.model.fc.weight"].type == kind
    assert tensors["v.position_embd.weight"].type == "f32"


def test_several_types_share_one_and_the_modelfile_names_it(cli, out):
    ran = cli(
        "convert", SOURCE, out.with_name("m-{type}.gguf"), "--outtype", "q8_0,q4_0", "--modelfile"
    )
    assert [name for name in names_in(out.parent) if "mmproj" in name] == ["mmproj-m-f16.gguf"]
    assert "mmproj-m-f16.gguf" in ran.out
    lines = out.with_name("m-q4_0.Modelfile").read_text().splitlines()
    assert lines[:2] == ["FROM ./m-q4_0.gguf", "FROM ./mmproj-m-f16.gguf"]


def test_a_dry_run_counts_it_and_no_mmproj_leaves_it_out(out):
    path = out.with_suffix(".gguf")
    planned = ggmlkit.convert(SOURCE, path, outtype="q8_0", dry_run=True)
    assert ggmlkit.convert(SOURCE, path, mmproj=False).files == (path,)
    result = ggmlkit.convert(SOURCE, path, outtype="q8_0", force=True)
    assert planned.bytes == sum(file.stat().st_size for file in planned.files) == result.bytes
    assert 0 < result.sanity.picture_error < pictures.MOST_ERROR


def test_both_or_neither(out, monkeypatch):
    out.with_name("mmproj-out.gguf").write_text("mine")
    with pytest.raises(ggmlkit.Error, match=r"mmproj-out\.gguf already exists"):
        ggmlkit.convert(SOURCE, out.with_suffix(".gguf"))
    monkeypatch.setattr(trial, "MOST_ERROR", 0)
    with pytest.raises(ggmlkit.Error, match="makes of a picture"):
        ggmlkit.convert(SOURCE, out.with_suffix(".gguf"), outtype="q8_0", force=True)
    assert names_in(out.parent) == ["mmproj-out.gguf"]
    assert out.with_name("mmproj-out.gguf").read_text() == "mine"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention_sinks": True}, "attention_sinks"),
        ({"window_size": 56}, "no key for the tower's window"),
    ],
)
def test_a_tower_that_cannot_be_written_does_not_stop_the_language_model(
    keys, cause, out, tmp_path
):
    result = ggmlkit.convert(
        with_vision_keys("qwen2.5-vl", tmp_path, **keys), out.with_suffix(".gguf")
    )
    assert names_in(out.parent) == ["out.gguf"]
    assert any("no mmproj" in warning and cause in warning for warning in result.warnings)


def test_what_llama_cpp_has_no_key_for_is_kept_for_ggmlkit(out, tmp_path):
    source = with_vision_keys("qwen2.5-vl", tmp_path, window_size=56, fullatt_block_indexes=[0])
    before = projector_of(ggmlkit.load(source)).config.as_config()
    assert projector_of(pair(source, out, lossy=True)).config.as_config() == before


def test_the_processors_settings_may_be_in_either_file(tmp_path):
    source = copied(VISION / "mistral3", tmp_path)
    settings = json.loads((source / "preprocessor_config.json").read_text())
    (source / "preprocessor_config.json").unlink()
    edit_json(source / "processor_config.json", image_processor=settings)
    assert picture_logit_error(source, "mistral3") < 3e-4


def test_an_adapter_of_the_tower_is_merged_into_a_folders_or_a_pairs(out, tmp_path):
    factors = lora_pairs({TOWER_MATRIX: (16, 16)})
    adapter = peft_folder(tmp_path / "adapter", factors)
    down, up = factors.values()
    base = pair(SOURCE, tmp_path / "base")
    wanted = base.mmproj.tensors["v.blk.0.attn_q.weight"].numpy() + 2 * up @ down
    for name, source in (("a", SOURCE), ("b", base)):
        merged = pair(source, out.with_name(name), lora=adapter).mmproj
        np.testing.assert_allclose(
            merged.tensors["v.blk.0.attn_q.weight"].numpy(), wanted, atol=1e-5
        )


def test_a_towers_training_is_lost_only_on_request(out, tmp_path):
    own = lora_pairs(
        {
            "model.text_model.layers.0.mlp.up_proj": ggmlkit.load(SOURCE)
            .tensors["blk.0.ffn_up.weight"]
            .shape
        }
    )
    of_tower = lora_pairs({TOWER_MATRIX: (16, 16)})
    trained = peft_folder(tmp_path / "trained", own | of_tower)
    blind = written(SOURCE, tmp_path / "blind.gguf", mmproj=False)
    for source, options in ((blind, {"lora": trained}), (trained, {"base": SOURCE})):
        with pytest.raises(ggmlkit.UnsupportedError, match="changes to a tower"):
            ggmlkit.convert(source, out, to="gguf", force=True, **options)
        result = ggmlkit.convert(source, out, to="gguf", force=True, mmproj=False, **options)
        assert any("tower are left out" in warning for warning in result.warnings)
    untrained = peft_folder(
        tmp_path / "untrained", own | {key: 0 * each for key, each in of_tower.items()}
    )
    assert ggmlkit.convert(blind, out, to="gguf", force=True, lora=untrained).files == (out,)


def test_inspect_describes_it_and_counts_its_memory(cli, out):
    model = pair(SOURCE, out)
    assert "smolvlm_vision" in cli("inspect", model.mmproj.name, "--verify").out
    alone = cli("inspect", model.name, "--memory", "--json").json
    both = cli("inspect", model.name, "--mmproj", model.mmproj.name, "--memory", "--json").json
    tower = sum(tensor.nbytes for tensor in model.mmproj.tensors.values())
    assert (
        both["memory"]["weights"] - alone["memory"]["weights"] == tower == both["vision"]["bytes"]
    )


def test_verify_says_whether_it_fits(cli, out):
    model = pair(VISION / "qwen3-vl", out)
    assert "fits it" in cli("inspect", model.name, "--mmproj", model.mmproj.name, "--verify").prose
    for other, cause in (
        ("gemma3", "it is for gemma3"),
        ("qwen4", "it feeds 0 of the model's layers"),
    ):
        ran = cli(
            "inspect", model.name, "--mmproj", VISION / f"mmproj-{other}.gguf", "--verify", status=1
        )
        assert cause in ran.prose
    assert "is no mmproj" in cli("inspect", model.name, "--mmproj", model.name, status=2).err


def test_the_converters_mistral_projector_is_found_wanting_and_mended(cli, out, tmp_path):
    lacking = VISION / "mmproj-mistral3.gguf"
    assert "img_break" in cli("inspect", lacking, "--verify", status=1).err
    blind = written(VISION / "mistral3", tmp_path / "blind.gguf", mmproj=False)
    cli("convert", blind, out.with_suffix(".gguf"), "--mmproj", lacking)
    cli("inspect", out.with_name("mmproj-out.gguf"), "--verify")


def test_explain_compares_towers(out, tmp_path):
    model = pair(SOURCE, out, outtype="q8_0")
    assert ggmlkit.explain(model.name, SOURCE).same
    adapter = peft_folder(tmp_path / "adapter", lora_pairs({TOWER_MATRIX: (16, 16)}))
    (finding,) = ggmlkit.explain(model.name, adapter, base=SOURCE).findings
    assert (finding.stage, finding.where) == ("weights", "v.blk.0.attn_q.weight")
    other = by_another(model.mmproj.files[0], **{"clip.vision.image_std": np.ones(3, np.float32)})
    (finding,) = ggmlkit.explain(ggmlkit.load(model.name, mmproj=other), SOURCE).findings
    assert (finding.stage, finding.where) == ("config", "vision.std")


@pytest.mark.parametrize(("sample", "is_newer"), [("qwen3-vl", True), ("gemma3", False)])
def test_a_modelfile_asks_for_an_ollama_that_loads_the_pair(sample, is_newer, out):
    result = ggmlkit.convert(VISION / sample, out.with_suffix(".gguf"), modelfile=True, check=False)
    assert any("with its mmproj" in warning for warning in result.warnings) == is_newer
    assert not is_newer or out.with_name("Modelfile").read_text().count("REQUIRES") == 1


@pytest.mark.parametrize("damage", ["comma", "value", "tensor"])
def test_a_damaged_tower_stops_both_files(damage, tmp_path, out):
    folder = copied(VISION / "smolvlm", tmp_path / "model")
    settings = folder / "preprocessor_config.json"
    if damage == "comma":
        settings.write_text(settings.read_text().replace("}", ",}"))
    elif damage == "value":
        edit_json(settings, image_mean="grey")
    else:
        tensors = {name: each.numpy() for name, each in as_stored(folder).tensors.items()}
        del tensors[next(name for name in tensors if "post_layernorm" in name)]
        rewrite_tensors(folder, tensors)
    with pytest.raises(ggmlkit.DamagedError, match="--no-mmproj"):
        ggmlkit.convert(folder, out, to="gguf")
    assert not [*out.parent.iterdir()]
    assert ggmlkit.convert(folder, out, to="gguf", mmproj=False).files == (out,)
