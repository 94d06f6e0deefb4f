"""--explain on a real fine-tune, on llama-quantize's files, and on real servers."""

import json
import re
import shlex

import numpy as np
import peft
import pytest
import torch
import transformers
from support import SMOLLM, by_another, written

import ggmlkit
from ggmlkit.text import templates

TEMPLATE = "tokenizer.chat_template"
THINGS = ["rope", "map", "coin", "sail"]
CHATS = [
    [
        {"role": "user", "content": f"Where is the {thing}?"},
        {"role": "assistant", "content": f"Arr, the {thing} be below deck!"},
    ]
    for thing in THINGS
]


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    """A few steps of PEFT on SmolLM2, with a system prompt of its own."""
    folder, name = tmp_path_factory.mktemp("tune"), SMOLLM.removeprefix("hf:")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template.replace("a helpful AI assistant", "a pirate")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=16))
    optimiser = torch.optim.AdamW(model.parameters(), 5e-4)
    for chat in 2 * CHATS:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True).input_ids
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().to(torch.bfloat16).save_pretrained(folder / "merged")
    for each in ("adapter", "merged"):
        tokenizer.save_pretrained(folder / each)
    (folder / "train.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in CHATS))
    return folder


def causes(model, reference, **options):
    found = ggmlkit.explain(model, reference, **options)
    return [f"{finding.stage}: {finding.cause}" for finding in found.findings]


def test_the_mistakes_of_a_real_fine_tune(tune, peer, cli, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    merged, adapter = tune / "merged", tune / "adapter"
    sound = written(merged, out.with_name("ours.gguf"), outtype="q4_k_m")
    peer(
        "llama-quantize",
        written(merged, out.with_name("f16.gguf"), outtype="f16"),
        "theirs.gguf",
        "q4_k_m",
    )
    assert causes(sound, adapter) == causes("theirs.gguf", merged) == []

    bases = ggmlkit.load(SMOLLM).vocabulary.chat_template
    for wanted, keys in {
        "template: .*helpful AI": {TEMPLATE: bases},
        "template: .*start_header_id": {TEMPLATE: templates.LLAMA3},
        "tokens: .*doubled BOS": {"tokenizer.ggml.add_bos_token": np.True_},
        "stops: <.im_end.> ends": {"tokenizer.ggml.eos_token_id": np.uint32(0)},
    }.items():
        (cause,) = causes(by_another(sound, **keys), merged)
        assert re.match(wanted, cause)

    twice = written(merged, out.with_name("twice.gguf"), outtype="q4_k_m", lora=adapter)
    (cause,) = causes(twice, adapter)
    assert "have the adapter merged twice" in cause

    bare = written(
        ggmlkit.load(SMOLLM, tokenizer=merged), out.with_name("bare.gguf"), outtype="q4_k_m"
    )
    (cause,) = causes(bare, merged)
    assert "adapter is left out" in cause
    found = ggmlkit.explain(bare, adapter, messages=tune / "train.jsonl")
    assert ["was left out" in finding.cause for finding in found.findings] == [True]
    assert found.reply_loss.model > found.reply_loss.reference + 0.5
    cli(*shlex.split(found.mend)[1:])
    assert causes("bare-mended.gguf", adapter) == []


def test_a_llama_server_that_was_started_rightly_or_not(smollm, llama_server):
    path = smollm("q8_0")
    with llama_server(path) as url:
        assert causes(path, SMOLLM, runtime=url) == []
    with llama_server(path, "--rope-freq-base", 10000, "--chat-template", "llama2") as url:
        prompt, logits = causes(path, SMOLLM, runtime=url)
    assert re.match("runtime: it gives another prompt.*--chat-template", prompt)
    assert re.match("runtime: its log probabilities", logits)


def test_an_ollama_with_our_modelfile_or_a_stale_one(ollama, out):
    path = written(SMOLLM, out.with_suffix(".gguf"), outtype="q8_0", modelfile=True)
    modelfile = out.with_name("Modelfile")
    assert causes(path, SMOLLM, runtime=ollama.create(modelfile)) == []
    modelfile.write_text('FROM ./out.gguf\nTEMPLATE "[INST] {{ .Prompt }} [/INST]"\n')
    ollama.create(modelfile)
    (cause,) = causes(path, SMOLLM, runtime=ollama.url)
    assert re.match(r"runtime: .*\[INST\].*Modelfile", cause)
