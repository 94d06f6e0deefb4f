"""PEFT trains and saves each kind of adapter, and says what the model then computes."""

import make_families
import numpy as np
import peft
import pytest
import torch
import transformers
from support import (
    CHATML,
    FAMILIES,
    HELDOUT,
    SMOLLM,
    bpe_tokenizer,
    edit_json,
    logits_of,
    some_tokens,
    written,
)

import ggmlkit

TOKENS, TEXT = some_tokens(30, 48), HELDOUT.read_text()[:150].strip()
ALL, Q_AND_V = {"target_modules": "all-linear"}, {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"^model\.layers\.1\..*q_proj": 6},
    "alpha_pattern": {r"0\.self_attn\.q_proj": 3},
}
VARIANTS = [
    ("llama-yarn", ALL | PATTERNS | {"use_rslora": True}),
    ("llama-yarn", {"target_modules": ["embed_tokens", "k_proj"]}),
    ("llama-yarn", {"target_modules": ["lm_head"]}),
    ("llama-yarn", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ("llama-yarn", {"target_modules": ["embed_tokens", "q_proj", "down_proj"], "use_dora": True}),
    ("llama-yarn", Q_AND_V | {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    ("llama-yarn", Q_AND_V | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("llama-yarn", Q_AND_V | {"modules_to_save": ["lm_head", "k_proj"]}),
    ("llama-yarn", Q_AND_V | {"trainable_token_indices": [9, 3, 30]}),
    ("qwen2", Q_AND_V | {"trainable_token_indices": {"embed_tokens": [24], "lm_head": [1, 2]}}),
    ("qwen2", Q_AND_V | {"bias": "all"}),
    ("granite", Q_AND_V | {"lora_bias": True}),
    (
        "gemma2",
        {
            "target_modules": ["embed_tokens", "up_proj"],
            "modules_to_save": ["post_attention_layernorm"],
        },
    ),
    ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True}),
    (
        "gptneox",
        {
            "target_modules": ["query_key_value", "embed_in", "embed_out", "lm_head"],
            "use_dora": True,
        },
    ),
    ("mixtral", EXPERTS | {"alpha_pattern": {"experts.down_proj": 20}}),
    (
        "qwen2-moe",
        {"target_modules": [], "target_parameters": ["mlp.gate.weight", "experts.down_proj"]},
    ),
    ("qwen3-moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    ("gpt-oss", EXPERTS),
    ("gemma4-moe", EXPERTS),
    ("qwen3.5", {"target_modules": ["in_proj_z", "in_proj_b", "out_proj"], "use_dora": True}),
    ("deepseek-v3", EXPERTS | {"target_modules": ["kv_b_proj"]}),
    ("granite-hybrid", EXPERTS),
    ("llama4-chunked", EXPERTS),
    (
        "nemotron-h-moe",
        {"target_modules": [], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    ),
    ("nemotron-h-moe", {"target_modules": [], "target_parameters": ["experts.up_proj"]}),
    ("nemotron-h-moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba"], "use_dora": True}),
    ("qwen3.5-moe", Q_AND_V | {"modules_to_save": ["in_proj_a"]}),
]


def all_that_peft_takes(sample):
    """It refuses Mamba's last matrix, and breaks Llama 4's router."""
    left_out = {"nemotron": ["out_proj"], "llama4": ["router"]}.get(sample.partition("-")[0])
    return ALL | {"exclude_modules": left_out}


def trained(model, name="default", **options):
    """Noise stands for training."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        model.set_adapter(name)
    else:
        model = peft.get_peft_model(model, config, name)
    torch.manual_seed(len(name))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape) if weight.requires_grad else 0
    return model.eval()


def saved(base, folder, **options):
    model = trained(make_families.pretrained(base), **options)
    model.save_pretrained(folder)
    return model


def assert_computes(checkpoint, wanted, backend="numpy", tokens=TOKENS):
    np.testing.assert_allclose(ggmlkit.Model(checkpoint, backend).logits(tokens), wanted, atol=3e-4)


@pytest.mark.parametrize(
    ("sample", "options"),
    [*((sample, all_that_peft_takes(sample)) for sample in make_families.SAMPLES), *VARIANTS],
)
def test_running_and_merging_give_pefts_logits(sample, options, out):
    base = FAMILIES / sample
    wanted = make_families.logits(saved(base, out, **options), TOKENS)
    adapted = ggmlkit.load(base, lora=out)
    assert np.abs(ggmlkit.Model(ggmlkit.load(base), "numpy").logits(TOKENS) - wanted).max() > 0.02
    assert_computes(adapted, wanted, "jit")
    merged = written(adapted, out.with_name("merged"), "hf", outtype="f32")
    np.testing.assert_allclose(
        make_families.logits(make_families.pretrained(merged), TOKENS), wanted, atol=3e-4
    )


def test_several_adapters_add_up_at_their_scales(out):
    model = trained(
        trained(make_families.pretrained(FAMILIES / "qwen2"), "one", **ALL), "other", r=2, **Q_AND_V
    )
    model.save_pretrained(out, safe_serialization=False)
    model.base_model.set_adapter(["one", "other"])
    for layer in (
        module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)
    ):
        layer.set_scale("other", -0.5)
    adapted = ggmlkit.load(FAMILIES / "qwen2", lora=[out / "one", (out / "other", -0.5)])
    assert_computes(adapted, make_families.logits(model, TOKENS))


@pytest.mark.parametrize("sample", ["mixtral", "gpt-oss"])
def test_experts_as_older_versions_saved_them(sample, out):
    """Before 0.19 it took all stacks to be [experts, in, out], which it still does where they say
    so.
    """
    model = make_families.pretrained(FAMILIES / sample)
    experts = [layer.mlp.experts for layer in model.model.layers]
    usual = experts[0].is_transposed
    for each in experts:
        each.is_transposed = True
    model = trained(model, **EXPERTS)
    for each in experts:
        each.is_transposed = usual
    model.save_pretrained(out)
    edit_json(out / "adapter_config.json", peft_version="0.18.1")
    assert_computes(ggmlkit.load(FAMILIES / sample, lora=out), make_families.logits(model, TOKENS))


@pytest.mark.parametrize("sample", ["qwen3", "qwen2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [512]}],
)
def test_an_enlarged_vocabulary_comes_with_its_tokenizer_and_template(
    sample, options, tmp_path, out
):
    base = make_families.save(sample, tmp_path / "base", vocab_size=512)
    edit_json(bpe_tokenizer(base).with_name("tokenizer_config.json"), chat_template=None)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(base),
        make_families.pretrained(base),
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = CHATML
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    model = trained(model, **Q_AND_V | options)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    ids = tokenizer.encode("<think>Is it so?</think>")
    for source in (base, written(base, tmp_path / "base.gguf")):
        merged = ggmlkit.load(
            written(source, out.with_suffix(".gguf"), lora=out, outtype="f32", force=True)
        )
        assert ggmlkit.Model(merged).tokenizer.encode("<think>Is it so?</think>") == ids
        assert (merged.vocabulary.chat_template, merged.config["vocab_size"]) == (CHATML, 520)
        assert_computes(merged, make_families.logits(model, ids), tokens=ids)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "IA3"),
        (peft.LoHaConfig(target_modules=["v_proj"]), "LOHA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.LoraConfig(**Q_AND_V, init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(**Q_AND_V, init_lora_weights="olora"), "olora"),
        (
            peft.LoraConfig(**Q_AND_V, task_type="CAUSAL_LM", alora_invocation_tokens=[3]),
            "activated LoRA",
        ),
        (peft.LoraConfig(**Q_AND_V, layer_replication=[[0, 2], [1, 2]]), "layer replication"),
    ],
)
def test_other_methods_are_refused_by_name(config, cause, out):
    peft.get_peft_model(make_families.pretrained(FAMILIES / "llama-yarn"), config).save_pretrained(
        out
    )
    with pytest.raises(ggmlkit.UnsupportedError, match=cause):
        ggmlkit.load(FAMILIES / "llama-yarn", lora=out)


def in_llama_cpp(peer, folder, model, *flags, text=TEXT):
    """The tokens, and the logits after the last."""
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256)
    peer(
        "llama-debug",
        "-m",
        model,
        *flags,
        "-p",
        text,
        *exact,
        "--save-logits",
        "--logits-output-dir",
        folder,
    )
    stem = folder / f"llamacpp-{model.stem}"
    return np.fromfile(f"{stem}-tokens.bin", "<i4").tolist(), np.fromfile(f"{stem}.bin", "<f4")


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        ("granite", ALL | PATTERNS | {"use_rslora": True}),
        ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("phi3", ALL),
        ("gpt2", ALL),
        ("gptneox", ALL),
        ("mixtral", EXPERTS),
        ("gpt-oss", EXPERTS),
        ("qwen3.5-moe", ALL),
    ],
)
def test_llama_cpp_applies_our_adapter_as_peft_does(sample, options, peer, tmp_path, out):
    base = make_families.save(sample, tmp_path / "base", vocab_size=512, head_count=4)
    bpe_tokenizer(base)
    model = saved(base, out, **options)
    gguf = written(
        ggmlkit.load(base, config={"fused_inputs": False} if "3.5" in sample else {}),
        tmp_path / "base.gguf",
        outtype="f32",
    )
    adapter = written(out, out.with_suffix(".gguf"), base=gguf)
    tokens, logits = in_llama_cpp(peer, tmp_path, gguf, "--lora", adapter)
    np.testing.assert_allclose(logits, make_families.logits(model, tokens)[-1], atol=0.01)
    np.testing.assert_allclose(
        logits_of(ggmlkit.load(gguf, lora=adapter)),
        logits_of(ggmlkit.load(base, lora=out)),
        atol=1e-4,
    )


def test_a_real_fine_tune_becomes_a_gguf_in_one_command(cli, peer, out):
    name = SMOLLM.removeprefix("hf:")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    before = make_families.logits(model, tokenizer.encode(TEXT))[-1]
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, use_rslora=True, **ALL))
    optimiser = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], 5e-4
    )
    for batch in torch.tensor(tokenizer.encode(HELDOUT.read_text()[:3000])[:384]).reshape(4, 1, 96):
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(out / "checkpoint-4")

    assert (
        f"ggmlkit convert {SMOLLM} x.gguf --lora {out}"
        in cli("convert", out, "x.gguf", status=1).err
    )
    merged, base, adapter = (
        out.with_name(f"{stem}.gguf") for stem in ("merged", "base", "adapter")
    )
    cli("convert", SMOLLM, merged, "--lora", out, "--outtype", "f32")
    cli("convert", SMOLLM, base, "--outtype", "f32")
    cli("convert", out, adapter, "--base", SMOLLM)
    for files in ([merged], [base, "--lora", adapter]):
        tokens, logits = in_llama_cpp(peer, out, *files)
        wanted = make_families.logits(model.eval(), tokens)[-1]
        assert np.abs(wanted - before).max() > 1
        np.testing.assert_allclose(logits, wanted, atol=0.005)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("sample", ["gemma3", "mistral3", "qwen3-vl"])
def test_a_folder_gets_the_adapters_changes_to_its_tower(sample, options, out):
    theirs = saved(FAMILIES / sample, out, **ALL | options).merge_and_unload().state_dict()
    merged = written(FAMILIES / sample, out.with_name("merged"), "hf", lora=out, outtype="f32")
    for name, values in make_families.pretrained(merged).state_dict().items():
        torch.testing.assert_close(values, theirs[name], atol=1e-4, rtol=2**-8)
