"""transformers makes each sample and says what is right.

It and llama.cpp then judge what we write of it.
"""

import json
import re

import gguf
import make_families
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import (
    AWKWARD_TEXT,
    HELDOUT,
    as_stored,
    bpe_tokenizer,
    by_another,
    formats_of,
    gpt2_tokenizer,
    written,
)

import ggmlkit
from ggmlkit.calibration import imatrix
from ggmlkit.inspection.loadability import verdict
from ggmlkit.text import splits

IN_GGUF = [
    sample
    for sample in make_families.SAMPLES
    if "gguf" in formats_of(sample) and sample != "llama4-chunked"
]
TOO_NEW = ("qwen4", "qwen4-exp", "muse-glimmer", "inkling2")  # for conda-forge's llama.cpp
# llama.cpp passes over the windows of the first two, which are shorter than the text.
IN_LLAMA_CPP = [
    sample for sample in IN_GGUF if sample not in ("ministral", "qwen2-window", *TOO_NEW)
]
TEXT = HELDOUT.read_text()[:150].strip()
REAL_MODELS = ["openai-community/gpt2", "EleutherAI/pythia-70m"]


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    def make(sample, **sizes):
        folder = make_families.save(
            sample, tmp_path_factory.mktemp("sample"), vocab_size=512, **sizes
        )
        (gpt2_tokenizer if "ggml" in formats_of(sample) and sample[0] != "l" else bpe_tokenizer)(
            folder
        )
        return folder

    return make


def restore_tower(folder, original):
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (folder, original))
    (folder / "config.json").write_text(json.dumps(theirs | ours))
    ours, theirs = (
        safetensors.torch.load_file(each / "model.safetensors") for each in (folder, original)
    )
    tower = {name: tensor for name, tensor in theirs.items() if "vision" in name}
    safetensors.torch.save_file(ours | tower, folder / "model.safetensors", {"format": "pt"})


def their_logits(folder, tokens):
    return make_families.logits(make_families.pretrained(folder), tokens)


@pytest.mark.parametrize("sample", make_families.SAMPLES)
def test_transformers_loads_what_comes_back(sample, made, out):
    folder, tokens = made(sample, head_count=4), list(range(5, 105))
    to = (
        "gguf" if sample in IN_GGUF else formats_of(sample)[-1 if sample == "llama4-chunked" else 0]
    )
    back = written(
        written(folder, out, to, outtype="f32", lossy=sample in ("qwen2-window", "qwen4")),
        out.with_name("back"),
        "hf",
    )
    if sample == "muse-glimmer":  # whose class needs a tower
        restore_tower(back, folder)
    np.testing.assert_allclose(their_logits(back, tokens), their_logits(folder, tokens), atol=1e-4)
    ids = [transformers.AutoTokenizer.from_pretrained(back).encode(AWKWARD_TEXT)]
    assert ids == [ggmlkit.Tokenizer(ggmlkit.load(folder).vocabulary).encode(AWKWARD_TEXT)]


@pytest.mark.parametrize("sample", IN_LLAMA_CPP)
def test_llama_cpp_computes_transformers_logits(sample, made, peer, out):
    folder = made(sample, head_count=4)
    path = written(folder, out.with_suffix(".gguf"), outtype="f32")
    cache = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    peer(
        "llama-debug",
        "-m",
        path,
        "-p",
        TEXT,
        "-c",
        256,
        *cache,
        "--save-logits",
        "--logits-output-dir",
        out.parent,
    )
    tokens = np.fromfile(out.with_name("llamacpp-out-tokens.bin"), "<i4").tolist()
    assert tokens == ggmlkit.Tokenizer(ggmlkit.load(folder).vocabulary).encode(TEXT)
    logits = np.fromfile(out.with_name("llamacpp-out.bin"), "<f4")
    # Its GELU is a float16 table.
    np.testing.assert_allclose(logits, their_logits(folder, tokens)[-1], atol=0.01)


@pytest.mark.parametrize("outtype", ["q3_k_m", "q4_k_m"])
@pytest.mark.parametrize(
    "sample",
    [
        "qwen3",
        "gemma3",
        "phi3",
        "gpt2",
        "gptneox",
        "mixtral",
        "qwen3.5-moe",
        "gemma4-moe",
        "deepseek-v3",
        "lfm2-moe",
        "nemotron-h",
        "granite-hybrid",
        "llama4",
    ],
)
def test_the_types_are_llama_quantizes(sample, outtype, made, peer, out):
    experts = {"mixtral": {"num_local_experts": 8}, "qwen3.5-moe": {"moe_intermediate_size": 256}}
    folder = made(sample, head_count=16, **experts.get(sample, {}))
    peer("llama-quantize", written(folder, out.with_name("f16.gguf"), outtype="f16"), out, outtype)
    ours = written(folder, out.with_name("ours.gguf"), outtype=outtype)
    types = [
        {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
        for path in (ours, out)
    ]
    assert types[0] == types[1]


VARIANTS = [
    ("mixtral", {"as_in_memory": True, "sliding_window": 7}),
    (
        "qwen2-moe",
        {"as_in_memory": True, "qkv_bias": False, "norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    ("qwen2-moe", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}),
    ("qwen3-moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "num_experts_per_tok": 1}),
    ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 7, "head_dim": 24}),
    (
        "qwen3.5",
        {"linear_value_head_dim": 12, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
    ),
    (
        "qwen3.5-moe",
        {
            "as_in_memory": True,
            "linear_num_value_heads": 2,
            "layer_types": ["full_attention", "linear_attention"],
        },
    ),
    ("gpt-oss", {"swiglu_limit": 1.0, "intermediate_size": 96, "rope_parameters": None}),
    (
        "gemma4",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_double_wide_mlp": False},
    ),
    (
        "gemma4",
        {
            "num_hidden_layers": 5,
            "layer_types": ["full_attention", *["sliding_attention"] * 3, "full_attention"],
        },
    ),
    ("qwen3-next", {"as_in_memory": True, "linear_num_value_heads": 6, "norm_topk_prob": False}),
    (
        "qwen4",
        {
            "output_gate_type": None,
            "hc_count": 3,
            "indexer_compress_ratio": 3,
            "indexer_n_heads": 13,
        },
    ),
    (
        "qwen4-exp",
        {"ngram_size": 4, "ple_embed_dim": 48, "ple_conv_kernel_size": 2, "eos_token_id": 20},
    ),
    ("qwen4-exp", {"as_in_memory": True, "ple_layer_ids": None}),
    (
        "deepseek-v3",
        {
            "as_in_memory": True,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "q_lora_rank": None,
        },
    ),
    (
        "deepseek-v3",
        {"rope_parameters": make_families.YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    ("deepseek-v3", {"rope_parameters": make_families.YARN, "first_k_dense_replace": 0}),
    ("glm4-moe-lite", {"mlp_layer_types": ["sparse", "sparse"]}),
    (
        "glm4-moe",
        {"attention_bias": False, "use_qk_norm": False, "n_routed_experts": 8, "n_group": 2},
    ),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 2.0}),
    ("lfm2-moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
    (
        "nemotron-h",
        {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "time_step_limit": [0.4, 1.0]},
    ),
    ("nemotron-h-moe", {"as_in_memory": True, "moe_latent_size": None}),
    (
        "granite-hybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    ("granite-hybrid", {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}),
    ("granite-moe", {"as_in_memory": True}),
    (
        "llama4",
        {"use_qk_norm": False, "attention_chunk_size": None, "interleave_moe_layer_step": 1},
    ),
    ("muse-glimmer", {"layer_rope_theta": [1e4, 1e4], "post_norm_eps": 0.1}),
    ("inkling2", {"layer_types": ["hybrid", "hybrid_sliding", "hybrid"], "conv_kernel_size": 3}),
    ("exaone4", {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}),
]


@pytest.mark.parametrize(("sample", "options"), VARIANTS)
def test_other_options_compute_what_transformers_does_and_come_back(sample, options, made, out):
    folder, tokens = made(sample, head_count=4, **options), list(range(5, 45))
    wanted = their_logits(folder, tokens)
    for backend in ("numpy", "jit"):
        np.testing.assert_allclose(
            ggmlkit.Model(ggmlkit.load(folder), backend).logits(tokens), wanted, atol=2e-4
        )
    back = written(ggmlkit.load(folder, canonical=True), out, "hf")
    np.testing.assert_allclose(their_logits(back, tokens), wanted, atol=1e-5)


def test_a_folder_in_mxfp4_means_to_transformers_what_it_does_to_us(made, out):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = written(made("gpt-oss", head_count=4), out, "hf", outtype="mxfp4_moe")
    floats = as_stored(written(folder, out.with_name("floats"), "hf", outtype="f32"))
    packed = safetensors.torch.load_file(folder / "model.safetensors")
    for name in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        theirs = convert_moe_packed_tensors(
            packed[f"{name}_blocks"], packed[f"{name}_scales"], dtype=torch.float32
        )
        assert np.array_equal(floats.tensors[name].numpy(), theirs.numpy())


def test_importance_matrices_of_experts_are_exchanged_with_llama_imatrix(made, peer, out):
    source = written(made("qwen3-moe", head_count=4), out.with_suffix(".gguf"), outtype="f32")
    ours, theirs = out.with_name("ours.gguf"), out.with_name("theirs.gguf")
    tokenizer, text = ggmlkit.Tokenizer(ggmlkit.load(source).vocabulary), out.with_name("text.txt")
    # Whole chunks, so both see all.
    text.write_text(tokenizer.decode(tokenizer.encode(HELDOUT.read_text())[:2048]))
    peer(
        "llama-imatrix",
        "-m",
        source,
        "-f",
        text,
        "-o",
        theirs,
        "--no-ppl",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    )
    options = {"calibrate": text, "calibration_effort": "low", "save_imatrix": ours}
    ggmlkit.convert(source, out.with_name("a.gguf"), outtype="q4_0", **options)
    peer("llama-quantize", "--imatrix", ours, source, out, "q4_0")
    found, wanted = (imatrix.read(path, ggmlkit.load(source)) for path in (ours, theirs))
    for name, means in wanted.items():
        np.testing.assert_allclose(found[name], means, rtol=0.02, err_msg=name)


def test_nfc_travels_through_gguf(made, out):
    folder = made("qwen3")
    document = json.loads(bpe_tokenizer(folder, splits.QWEN2).read_text()) | {
        "normalizer": {"type": "NFC"}
    }
    (folder / "tokenizer.json").write_text(json.dumps(document))
    text, gguf_file = "cafe\u0301 " + AWKWARD_TEXT, written(folder, out.with_suffix(".gguf"))
    wanted = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert ggmlkit.Tokenizer(ggmlkit.load(gguf_file).vocabulary).encode(text) == wanted
    assert (
        transformers.AutoTokenizer.from_pretrained(written(gguf_file, out, "hf")).encode(text)
        == wanted
    )


def their_perplexity(name, ids, context, chunks):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    windows = torch.tensor(ids[: context * chunks]).reshape(chunks, context)
    with torch.no_grad():
        logits = model(windows).logits[:, context // 2 : -1]
    return float(
        torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), windows[:, context // 2 + 1 :].flatten()
        ).exp()
    )


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_real_model_keeps_its_perplexity_and_its_ids_in_every_format(name, out):
    text, tokenizer = HELDOUT.read_text(), transformers.AutoTokenizer.from_pretrained(name)
    wanted = their_perplexity(name, tokenizer.encode(text), 256, 2)
    old = written(f"hf:{name}", out.with_name("old.bin"), "ggml")
    back = written(old, out, "hf")
    for path in (f"hf:{name}", old, written(old, out.with_suffix(".gguf")), back):
        model = ggmlkit.Model(ggmlkit.load(path), "jit")
        assert ggmlkit.perplexity(model, text, context=256, chunks=2).perplexity == pytest.approx(
            wanted, rel=0.001
        )
        assert model.tokenizer.encode(text + AWKWARD_TEXT) == tokenizer.encode(text + AWKWARD_TEXT)
    assert their_perplexity(back, tokenizer.encode(text), 256, 2) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("sample", make_families.SAMPLES)
def test_hidden_states_and_scores_are_transformers(sample, made):
    folder, tokens, outputs = made(sample, head_count=4), list(range(5, 45)), []
    theirs, ours = make_families.pretrained(folder), ggmlkit.Model(ggmlkit.load(folder))
    stacks = (
        each for name, each in theirs.named_modules() if re.search(r"\.(layers|h|blocks)$", name)
    )
    for layer in next(
        each for each in stacks if len(each) == ours.checkpoint.config["layer_count"]
    ):
        layer.register_forward_hook(
            lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out)
        )
    logs = torch.tensor(make_families.logits(theirs, tokens)).log_softmax(-1)
    wanted = torch.cat(outputs).numpy()
    np.testing.assert_allclose(ours.hidden_states(tokens), wanted, atol=1e-4 * np.abs(wanted).max())
    assert ours.score(tokens[:30], [tokens[30:]]) == [
        pytest.approx(logs[range(29, 39), tokens[30:]].sum().item(), abs=1e-3)
    ]


@pytest.mark.parametrize("sample", [sample for sample in IN_GGUF if sample not in TOO_NEW])
def test_the_memory_estimate_is_what_llama_cpp_allocates(sample, made, peer, out):
    path, context = (
        written(
            made(sample, head_count=16), out.with_suffix(".gguf"), lossy=sample not in IN_LLAMA_CPP
        ),
        30000,
    )
    _, log = peer("llama-debug", "-m", path, "-p", "a", "-c", context, "-v", "-t", 1)
    last_context = log.rpartition("constructing llama_context")[2]
    allocated = sum(map(float, re.findall(r"(?:KV|RS) buffer size = +(\S+) MiB", last_context)))
    memory = ggmlkit.inspect(path, memory=True, context=context)["memory"]
    assert memory["kv_cache"] / 2**20 == pytest.approx(allocated, abs=0.011)
    assert memory["weights"] / 2**20 == pytest.approx(
        float(re.findall(r"Mapped model buffer size = +(\S+)", log)[-1]), abs=0.02
    )


@pytest.mark.parametrize("sample", ["qwen3", "gpt-oss", "gptneox", "granite", "gemma4"])
def test_verify_knows_which_keys_llama_cpp_cannot_do_without(sample, made, loads_in_llama_cpp, out):
    path = written(made(sample, head_count=4), out.with_suffix(".gguf"))
    for key in (key for key in ggmlkit.load(path).metadata if not key.startswith("general.")):
        without = by_another(path, **{key: None})
        try:
            said = verdict(ggmlkit.load(without))["loads"]
        except ggmlkit.DamagedError:
            said = False
        assert said in (None, loads_in_llama_cpp(without)), key
