"""An Ollama of the test's own reads our Modelfile, and must build the prompts that transformers
does.
"""

import json
import re

import make_families
import numpy as np
import pytest
import tokenizers
import transformers
from published import edit_tensors, publish
from support import CHATML, HELDOUT, SMOLLM, bpe_tokenizer, edit_json, llama, logits_of, written

import ggmlkit
from ggmlkit.text import templates

ODD = '"""\n\\ é🙂 {{ "{{ .Tools }}" }}\t' + CHATML
USER, REPLY = (
    {"role": "user", "content": "Who is {{ there }}?"},
    {"role": "assistant", "content": "Nay, answer me."},
)
CONVERSATIONS = [
    [USER],
    [USER, REPLY, USER],
    [{"role": "system", "content": "Be brief."}, USER, REPLY, USER],
]


@pytest.fixture
def ask(ollama):
    def chat(modelfile, messages, **options):
        ollama.create(modelfile)
        return ollama.ask("chat", messages=messages, **options)

    return chat


@pytest.mark.parametrize(
    "template", [CHATML, ODD, templates.LLAMA2, templates.LLAMA3], ids=["chatml", "odd", "2", "3"]
)
def test_ollama_renders_the_prompt_of_the_chat_template(template, ask, tmp_path, out):
    path = bpe_tokenizer(tmp_path / "tokenizer")
    edit_json(
        path.with_name("tokenizer_config.json"), chat_template=template, bos_token="<|endoftext|>"
    )
    written(llama(tokenizer=path), out.with_name("a model.gguf"), modelfile=True)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path.parent)
    for messages in CONVERSATIONS:
        rendered = ask(out.with_name("Modelfile"), messages, _debug_render_only=True)[
            "_debug_info"
        ]["rendered_template"]
        assert rendered == tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )


def test_a_real_model_replies_in_ollama_as_it_does_here(ask, out):
    path, question = (
        written(SMOLLM, out.with_suffix(".gguf"), outtype="f16", modelfile=True),
        "What is the capital of France?",
    )
    greedy = {"temperature": 0, "repeat_penalty": 1, "num_predict": 8}
    reply = ask(
        out.with_name("Modelfile"), [{"role": "user", "content": question}], options=greedy
    )["message"]["content"]
    assert reply == "".join(
        ggmlkit.Chat(ggmlkit.Model(ggmlkit.load(path)), temperature=0).say(question, max_tokens=8)
    )


def gemma_tokenizer(folder):
    """Of Gemma 4's kind: merges of pieces, with bytes to fall back on."""
    marks = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>"]
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=250, show_progress=False)
    trained.train_from_iterator(HELDOUT.read_text().split(), trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = [
        *marks,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *list(model["vocab"])[:249],
        "\u2581",
    ]
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(pair) for pair in model["merges"] if "".join(pair) in ids]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.normalizer = trained.normalizer
    tokenizer.add_special_tokens(marks)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")}
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, **roles)


@pytest.mark.parametrize("sample", ["qwen3.5", "qwen3.5-moe", "gemma4"])
def test_ollama_runs_the_newest_families_as_transformers_does(sample, ollama, tmp_path, out):
    # Ollama's windows are one token too wide, which only a tiny one would show.
    sizes = {"vocab_size": 512, "head_count": 4} | (
        {"sliding_window": 64} if sample == "gemma4" else {}
    )
    folder = make_families.save(sample, tmp_path / "model", **sizes)
    (gemma_tokenizer if sample == "gemma4" else bpe_tokenizer)(folder)
    written(folder, out.with_suffix(".gguf"), outtype="f32", modelfile=True)
    ollama.create(out.with_name("Modelfile"))
    tokenizer = ggmlkit.Tokenizer(ggmlkit.load(folder).vocabulary)
    theirs = make_families.pretrained(folder)
    words = [
        "Who",
        "goes",
        "there",
        "and",
        "what",
        "news",
        "do",
        "you",
        "bring",
        "from",
        "the",
        "court",
        "of",
        "the",
        "king",
    ]
    options = {"logprobs": True, "top_logprobs": 10, "keep_alive": 10, "raw": True}
    options["options"] = {"temperature": 0, "repeat_penalty": 1, "num_predict": 1}
    compared = 0
    for text in (" ".join(words[:count]) for count in range(4, len(words))):
        answer, ids = (
            ollama.ask("generate", prompt=text, **options),
            tokenizer.encode(text, bos=True),
        )
        assert answer["prompt_eval_count"] == len(ids)
        logits = make_families.logits(theirs, ids)[-1]
        wanted = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:10]
        for step in answer.get("logprobs", []):  # there are none for half a character
            given = [each["logprob"] for each in step["top_logprobs"]]
            np.testing.assert_allclose(given, wanted, atol=0.02)
            compared += 1
    assert compared >= 2


# Its converter takes no other sizes and ropes than those of the published models.
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
GEMMA3_4B = {
    "head_count": 8,
    "num_hidden_layers": 34,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": PLAIN_ROPE,
    },
}
FACTORS = {"short_factor": [1.1] * 8, "long_factor": [2.0] * 8}
OLMO_YARN = make_families.YARN | {"attention_factor": 1 + 0.1 * np.log(4).item()}
AS_IT_TAKES_THEM = {
    "gemma2": {},
    "gemma3": GEMMA3_4B,
    "gemma4": {},
    "gemma4-moe": {},
    "gpt-oss": {"rope_parameters": make_families.YARN | {"truncate": False}},
    "phi3": {"rope_parameters": PLAIN_ROPE | {"rope_type": "longrope", **FACTORS}},
    "qwen2": {"rope_parameters": PLAIN_ROPE},
    "mistral3": {},
    "olmo3": {"rope_parameters": {"full_attention": OLMO_YARN, "sliding_attention": PLAIN_ROPE}},
    "llama4": {},
    "deepseek-v3": {"n_group": 1, "topk_group": 1},
    "glm4-moe-lite": {},
    "lfm2": {},
    "lfm2-moe": {},
    "qwen3-next": {},
    "nemotron-h": {},
    "nemotron-h-moe": {"moe_latent_size": None},
    "qwen3.5": {},
    "qwen2.5-vl": {},
    "qwen3-vl": {},
}
WITH_A_TOWER = {
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4-moe": "Gemma4ForConditionalGeneration",
    "llama4": "Llama4ForConditionalGeneration",
}


def as_it_takes_it(sample, folder):
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "preprocessor_config.json")
    if sample == "qwen2.5-vl":
        edit_json(folder / "config.json", **config["text_config"])
    if sample == "nemotron-h":
        edit_json(
            folder / "config.json", **{key: None for key in config if "exp" in key or "moe" in key}
        )
    if sample in WITH_A_TOWER:
        edit_json(folder / "config.json", text_config=config, architectures=[WITH_A_TOWER[sample]])
    if sample.startswith("gemma4"):
        edit_tensors(
            folder,
            lambda old: {re.sub("^model", "model.language_model", name): old[name] for name in old},
        )
    return folder


@pytest.mark.parametrize("sample", AS_IT_TAKES_THEM)
def test_what_ollama_makes_of_a_folder_computes_the_same(sample, ollama, tmp_path):
    changes = AS_IT_TAKES_THEM[sample]
    folder = make_families.save(sample, tmp_path / "model", vocab_size=512, **changes)
    bpe_tokenizer(folder)
    if sample == "gpt-oss":
        folder = written(folder, tmp_path / "packed", "hf", outtype="mxfp4_moe", check=False)
    wanted = logits_of(folder)
    theirs = ollama.imported(as_it_takes_it(sample, publish(sample, folder)))
    np.testing.assert_allclose(logits_of(theirs), wanted, atol=0.01)
