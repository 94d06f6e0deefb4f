"""What is particular to mixtures of experts.

`test_families.py` has what they share with every family.
"""

import re

import gguf
import numpy as np
import pytest
from support import (
    FAMILIES,
    as_stored,
    copied,
    edit_json,
    family_logit_error,
    like,
    logits_of,
    some_tokens,
    with_tensors,
    written,
)

import ggmlkit

APART = ["mixtral", "qwen2-moe", "qwen3-moe", "qwen3.5-moe"]
MIXTURES = [*APART, "gpt-oss", "gemma4-moe"]
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _stack_experts(tensors):
    for block in {
        name.partition("experts.")[0] for name in tensors if re.search(r"experts\.\d", name)
    }:
        roles = (
            ("w1", "w3", "w2") if "block_sparse" in block else ("gate_proj", "up_proj", "down_proj")
        )
        gate, up, down = (
            [tensors.pop(f"{block}experts.{n}.{role}.weight").numpy() for n in range(3)]
            for role in roles
        )
        tensors[f"{block}experts.gate_up_proj"] = ggmlkit.Tensor.of(
            np.concatenate([gate, up], axis=1)
        )
        tensors[f"{block}experts.down_proj"] = ggmlkit.Tensor.of(down)


@pytest.mark.parametrize("sample", APART)
@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_stacked_experts_compute_the_same(sample, backend, out):
    assert family_logit_error(with_tensors(sample, out, _stack_experts), sample, backend) < 1e-4


@pytest.mark.parametrize("sample", APART)
def test_fused_experts_in_gguf_compute_the_same(sample, out):
    path = written(ggmlkit.load(FAMILIES / sample, config={"fused_experts": True}), out, "gguf")
    assert "blk.1.ffn_gate_up_exps.weight" in ggmlkit.load(path).tensors
    for model in (path, written(path, out.with_name("back"), "hf")):
        assert family_logit_error(model, sample, "jit") < 1e-4


def test_the_first_mixtral_files_with_a_matrix_for_each_expert_run(out):
    source, tensors = as_stored(written(FAMILIES / "mixtral", out, "gguf")), {}
    for name in (name for name in source.tensors if "_exps" in name):
        tensors |= {
            name.replace("_exps", f".{n}"): matrix
            for n, matrix in enumerate(source.tensors[name].numpy())
        }
        tensors[name] = None
    assert (
        family_logit_error(
            written(source.replace(tensors=tensors), out.with_name("old"), "gguf"), "mixtral"
        )
        < 1e-4
    )


def test_a_mixtral_gguf_is_listed_as_a_llama(out):
    listed = as_stored(written(FAMILIES / "mixtral", out, "gguf"))
    assert (listed.architecture, listed.config["block_count"], listed.config["expert_count"]) == (
        "llama",
        2,
        3,
    )
    assert ggmlkit.load(out).architecture == "mixtral"
    assert gguf.GGUFReader(out).fields["llama.expert_used_count"].contents() == 2


@pytest.mark.parametrize("sample", APART)
def test_a_missing_expert_is_named(sample, out):
    name = [name for name in as_stored(FAMILIES / sample).tensors if "experts.1." in name][-1]
    folder = with_tensors(sample, out, lambda tensors: tensors.pop(name))
    with pytest.raises(ggmlkit.Error, match=f"lacks {re.escape(name)}"):
        ggmlkit.convert(folder, out.with_name("m.gguf"))


@pytest.mark.parametrize(
    ("sample", "keys", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 4}, "cannot choose 4 of 3"),
        ("gpt-oss", {"num_experts_per_tok": 4}, "cannot choose 4 of 3"),
        ("gemma4-moe", {"top_k_experts": 4}, "cannot choose 4 of 3"),
        ("qwen3-moe", {"num_local_experts": 10**6}, "takes 1,024"),
        ("qwen3-moe", {"num_local_experts": 2}, r"experts\.2"),
        ("qwen3-moe", {"mlp_only_layers": [1]}, r"layers\.1\.mlp"),
        ("qwen3-moe", {"norm_topk_prob": False}, "expert_weights_norm"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("qwen3.5-moe", {"layer_types": ["full_attention"] * 2}, "linear_attn"),
        ("qwen3.5-moe", {"layer_types": ["linear_attention"] * 3}, "kinds of 3 layers"),
        ("gemma4", {"layer_types": ["full_attention"] * 4}, "per_layer_config"),
        ("gemma4", {"num_kv_shared_layers": 3}, "none of their kind"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_a_config_that_cannot_be_kept_is_refused_before_anything_is_written(
    sample, keys, message, tmp_path
):
    edit_json((folder := copied(FAMILIES / sample, tmp_path)) / "config.json", **keys)
    with pytest.raises(ggmlkit.Error, match=message):
        ggmlkit.convert(folder, tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(("backend", "batch"), [("numpy", 256), ("jit", 256), ("jit", 1)])
def test_an_expert_that_is_not_chosen_is_not_read(backend, batch):
    source = like("gpt-oss")
    shunned = {
        name: np.array([0, -1e3, 0]) for name in source.tensors if name.endswith("gate_inp.bias")
    }
    source = source.replace(tensors=shunned)
    stacks = {name: tensor.numpy() for name, tensor in source.tensors.items() if "_exps." in name}
    for values in stacks.values():
        values[1] = np.nan
    tokens = some_tokens(20, 48)
    logits = [
        ggmlkit.Model(each, backend, batch=batch).logits(tokens)
        for each in (source, source.replace(tensors=stacks))
    ]
    assert np.array_equal(*logits)


@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_a_router_of_nan_is_reported(backend):
    broken = like("mixtral").replace(
        tensors={"blk.1.ffn_gate_inp.weight": [[0.1] * 32, [np.nan] * 32, [0.2] * 32]}
    )
    with pytest.raises(ggmlkit.Error, match="NaN"):
        ggmlkit.Model(broken, backend).logits([1, 2])


@pytest.mark.parametrize("outtype", ["q4_0", "q4_k", "mxfp4_moe"])
@pytest.mark.parametrize("batch", [1, 256])
def test_quantised_experts_of_several_pieces_run_as_in_numpy(outtype, batch, out):
    sizes = {
        "embedding_length": 256,
        "expert_feed_forward_length": 768,
        "expert_used_count": 3,
        "vocab_size": 256,
    }
    path = written(like("qwen3-moe", **sizes), out, "gguf", outtype=outtype)
    assert np.abs(logits_of(path, "jit", batch=batch) - logits_of(path)).mean() < 0.02


@pytest.mark.parametrize("sample", MIXTURES)
def test_inspect_counts_the_active_parameters(sample, cli):
    report = cli("inspect", FAMILIES / sample, "--canonical", "--json").json
    in_experts = sum(
        np.prod(entry["shape"]) for entry in report["tensors"] if "_exps." in entry["name"]
    )
    assert report["active_parameters"] == report["parameters"] - in_experts // 3
    assert "active for each token" in cli("inspect", FAMILIES / sample).prose


def test_a_dense_model_has_no_experts_to_give_mxfp4(out):
    with pytest.raises(ggmlkit.Error, match="has none"):
        ggmlkit.convert(FAMILIES / "qwen3", out, to="gguf", outtype="mxfp4_moe")


@pytest.fixture
def mxfp4_folders(tmp_path):
    """One with random codes, -0 among them, as OpenAI packs them; and one with the floats that they
    stand for.
    """
    random, packed, floats = np.random.default_rng(0), {}, {}
    for name, tensor in as_stored(FAMILIES / "gpt-oss").tensors.items():
        if len(tensor.shape) == 3:
            experts, width, rows = tensor.shape
            codes = random.integers(16, size=(experts, rows, width // 32, 32), dtype=np.uint8)
            scales = random.integers(121, 125, size=codes.shape[:3], dtype=np.uint8)
            packed |= {
                f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4,
                f"{name}_scales": scales,
            }
            floats[name] = (
                (FP4[codes] * 2.0 ** (scales[..., None] - 127.0))
                .reshape(experts, rows, width)
                .swapaxes(1, 2)
            )
    source = as_stored(FAMILIES / "gpt-oss")
    quantised = written(
        source.replace(tensors=dict.fromkeys(floats) | packed), tmp_path / "packed", "hf"
    )
    edit_json(quantised / "config.json", quantization_config={"quant_method": "mxfp4"})
    return quantised, written(source.replace(tensors=floats), tmp_path / "floats", "hf")


def test_mxfp4_goes_to_gguf_and_back_untouched(mxfp4_folders, out):
    packed, floats = mxfp4_folders
    stored = {
        tensor.name: tensor for tensor in gguf.GGUFReader(written(packed, out, "gguf")).tensors
    }
    for name, tensor in ggmlkit.load(floats).tensors.items():
        assert np.array_equal(
            gguf.dequantize(stored[name].data, stored[name].tensor_type), tensor.numpy()
        )
        assert (stored[name].tensor_type.name == "MXFP4") == (len(tensor.shape) == 3)
    back = as_stored(written(out, out.with_name("back"), "hf"))
    assert all(
        t.same_bytes(back.tensors[name])
        for name, t in as_stored(packed).tensors.items()
        if t.type == "u8"
    )
    assert back.metadata["config.json"]["quantization_config"]["quant_method"] == "mxfp4"
    plain = as_stored(written(out, out.with_name("plain"), "hf", outtype="bf16"))
    assert "quantization_config" not in plain.metadata["config.json"]
    assert {entry["error"] for entry in ggmlkit.diff(floats, plain)["tensors"]} == {0}


@pytest.mark.parametrize("batch", [1, 256])
def test_mxfp4_runs_in_place(mxfp4_folders, batch, out):
    packed, floats = (ggmlkit.load(each, config={"expert_used_count": 3}) for each in mxfp4_folders)
    tokens = some_tokens(30, 48)
    for source in (packed, ggmlkit.load(written(packed, out, "gguf", force=True))):
        model = ggmlkit.Model(source, "jit", batch=batch)
        assert (
            np.abs(model.logits(tokens) - ggmlkit.Model(floats, "numpy").logits(tokens)).mean()
            < 0.02
        )
        patches = model.runner.backend._patches(
            model.checkpoint.tensors["blk.0.ffn_up_exps.weight"]
        )
        mapped = np.frombuffer(_mapping(patches[0].planes[0]), np.uint8)
        assert all(np.shares_memory(plane, mapped) for patch in patches for plane in patch.planes)


def _mapping(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return array.obj


def test_floats_that_came_from_mxfp4_get_their_values_back(mxfp4_folders, out):
    result = ggmlkit.convert(mxfp4_folders[1], out, to="gguf", outtype="mxfp4_moe")
    assert {
        (each.type, each.error) for each in result.tensors if each.name.endswith("exps.weight")
    } == {("mxfp4", 0)}
