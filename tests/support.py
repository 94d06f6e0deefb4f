"""The fixtures, their expected values, and small random models."""

import base64
import hashlib
import json
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers

import ggmlkit
from ggmlkit.checkpoint.sources import Computed
from ggmlkit.formats.gguf.container import write_contents
from ggmlkit.formats.safetensors import write_tensors
from ggmlkit.formats.torch import write_saved
from ggmlkit.formats.writing.output_set import prepare
from ggmlkit.formats.writing.publish import publish, staging
from ggmlkit.models import families
from ggmlkit.models.decoders.llama import Llama
from ggmlkit.models.speech.whisper import Whisper
from ggmlkit.text import splits
from ggmlkit.translation import targets_of

IS_WINDOWS = sys.platform == "win32"
not_on_windows = partial(pytest.mark.skipif, IS_WINDOWS)
ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
DEMO, META, HF, HELDOUT = (
    FIXTURES / name for name in ("demo-q4_0.bin", "meta", "hf", "heldout.txt")
)
WISP = FIXTURES / "llama2c" / "wisp-v0.bin"
NANOCHAT = FIXTURES / "nanochat" / "2026-07"
FAMILIES = FIXTURES / "families"
VISION = FIXTURES / "vision"
SIGHTED = sorted(folder.name for folder in VISION.glob("*/"))
PICTURES = [VISION / "wide.png", VISION / "tall.png"]
EMBEDDERS = FIXTURES / "embedders"
POOLED = sorted(folder.name for folder in EMBEDDERS.glob("*/"))
TUNES = FIXTURES / "tunes"
SAMPLES = sorted(folder.name for folder in FAMILIES.glob("*/"))
PIECES = META / "tokenizer.model"
SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD_TEXT = "ROMEO:\n  Is't 42 naïve 日本? <s> 1234567 🙂\tend "
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3_SCALING = {"rope_scaling": "llama3", "rope_factor": 8.0, "rope_base": 500000.0}
# Those that hold a LLaMA.
TARGETS = [
    "gguf",
    "ggml",
    "ggmf",
    "ggjt1",
    "ggjt2",
    "ggjt3",
    "llama2c-v0",
    "llama2c-v1",
    "llama2c-v2",
    "torch",
    "hf",
]


def expected(name):
    return json.loads((FIXTURES / "expected" / f"{name}.json").read_text("utf-8"))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def stored_bytes(tensor):
    return tensor.raw(0, tensor.source.count).tobytes()


def as_stored(path):
    return ggmlkit.load(path, canonical=False)


def opened(model):
    return model if isinstance(model, ggmlkit.Checkpoint) else ggmlkit.load(model)


def logit_error(model, name, backend="numpy", **options):
    """The largest distance from the original code's logits at the last positions, where row order
    shows.
    """
    saved = np.load(FIXTURES / "expected" / "logits.npz")
    logits = ggmlkit.Model(opened(model), backend, **options).logits(saved[f"{name}:tokens"])
    return np.abs(logits[-len(saved[f"{name}:logits"]) :] - saved[f"{name}:logits"]).max()


def some_tokens(count=40, size=256):
    return np.random.default_rng(1).integers(size, size=count).tolist()


def logits_of(model, backend="numpy", count=40, size=256, **options):
    return ggmlkit.Model(opened(model), backend, **options).logits(some_tokens(count, size))


def divergence(original, other):
    """The mean KL, on a play if there is a tokenizer to split it."""
    original = opened(original)
    text = HELDOUT.read_text("utf-8")[-6000:]
    tokens = (
        ggmlkit.Tokenizer(original.vocabulary).encode(text)
        if original.vocabulary
        else some_tokens(1024, 32)
    )
    length = min(128, original.config["context_length"])
    logs = []
    for model in (ggmlkit.Model(opened(each), "numpy") for each in (original, other)):
        logits = np.concatenate(
            [model.logits(tokens[n * length :][:length]) for n in range(8)]
        ).astype(np.float64)
        logs.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    return (np.exp(logs[0]) * (logs[0] - logs[1])).sum(axis=1).mean()


def random_tensors(shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return {
        name: ggmlkit.Tensor.of(
            (random.normal(len(shape) == 1, shape[-1] ** -0.5, shape)).astype(dtype), name
        )
        for name, shape in shapes.items()
    }


def zeros(shape, storage):
    """A tensor of any size that takes no memory."""
    count, size = int(np.prod(shape[:-1])), storage.bytes_for(shape[-1])
    return ggmlkit.Tensor(
        shape, storage, Computed(count, lambda start, stop: np.zeros((stop - start, size), "u1"))
    )


def llama(*, tied=False, tokenizer=PIECES, **config):
    vocabulary = ggmlkit.load(tokenizer).vocabulary if tokenizer else None
    usual = {
        "vocab_size": len(vocabulary) if vocabulary else 512, "context_length": 256,
        "embedding_length": 64, "feed_forward_length": 192, "layer_count": 2, "head_count": 4,
        "kv_head_count": 2, "norm_eps": 1e-5, "rope_base": 10000.0,
    } | config  # fmt: skip
    schema = Llama(**{"head_size": usual["embedding_length"] // usual["head_count"]} | usual)
    left_out = {"output.weight", "rope_freqs.weight"} if tied else {"rope_freqs.weight"}
    tensors = random_tensors(
        {name: shape for name, shape in schema.table.shapes().items() if name not in left_out}
    )
    return ggmlkit.Checkpoint("random", "llama", schema.as_config(), tensors, vocabulary)


def whisper(tokenizer, **config):
    usual = dict.fromkeys(("audio_embedding_length", "embedding_length", "context_length"), 32)
    usual |= {"audio_context_length": 24, "audio_head_count": 2, "head_count": 2, "mel_count": 80}
    schema = Whisper(
        **usual | {"vocab_size": 700, "audio_layer_count": 2, "layer_count": 1} | config
    )
    tensors = random_tensors(
        {name: shape for name, shape in schema.table.shapes().items() if name != "mel_filters"},
        "f2",
    )
    return ggmlkit.Checkpoint(
        "random", "whisper", schema.as_config(), tensors, ggmlkit.load(tokenizer).vocabulary
    )


def spaces_tokenizer(folder):
    """A SentencePiece model of Gemma's kind: no leading space, and runs of spaces are user-defined
    pieces.
    """
    folder.mkdir(exist_ok=True)
    with (folder / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            input=HELDOUT, model_writer=model, model_type="bpe", vocab_size=512, byte_fallback=True,
            minloglevel=2, user_defined_symbols=["\n", "\u2581" * 2, "\u2581" * 3],
            add_dummy_prefix=False, normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )  # fmt: skip
    return folder / "tokenizer.model"


def with_vocabulary(checkpoint, **changes):
    return replace(checkpoint, vocabulary=replace(checkpoint.vocabulary, **changes))


def written(model, out, to=None, **options):
    """Convert, and return the path that opens the result."""
    result = ggmlkit.convert(model, out, to=to, **options)
    return out if out.exists() else result.files[0]


def put(file):
    with staging([prepare([file], ())], 1, lambda *_: None) as staged:
        publish(staged, force=True)


def save(path, root):
    """A torch file of any nested dicts."""
    put(write_saved(path, root))
    return path


def by_another(path, **keys):
    """The same GGUF with keys that we would not write. None removes one."""
    source, other = as_stored(path), path.with_name("other.gguf")
    metadata = {
        key: value for key, value in {**source.metadata, **keys}.items() if value is not None
    }
    put(write_contents(other, metadata, source.tensors))
    return other


def copied(source, folder):
    return Path(
        shutil.copytree(source, folder / source.name)
        if source.is_dir()
        else shutil.copy(source, folder)
    )


def with_tensors(sample, folder, change):
    """A copy of a sample's folder, whose tensors `change` edits under their own names."""
    source = as_stored(FAMILIES / sample)
    tensors = dict(source.tensors)
    change(tensors)
    return written(replace(source, tensors=tensors), folder, "hf")


def edit_json(path, **changes):
    """None removes a key."""
    values = (json.loads(path.read_text("utf-8")) if path.exists() else {}) | changes
    removed = [key for key, value in changes.items() if value is None]
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in removed}))


def symlink(path, target):
    with suppress(OSError):
        path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("Windows gives symbolic links only to some users, and Wine to none")


def patch_bytes(path, offset, data):
    content = path.read_bytes()
    with path.open("r+b") as file:  # Windows would not let a mapped file be cut
        file.write(content[:offset] + data + content[offset + len(data) :])


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


@cache
def _trained_bpe(pattern):
    pre = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    cut = (
        pre.Split(tokenizers.Regex(pattern), "isolated")
        if pattern
        else pre.Digits(individual_digits=True)
    )
    tokenizer.pre_tokenizer = pre.Sequence(
        [cut, pre.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=specials,
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(HELDOUT)], trainer)
    return tokenizer.to_str()


def bpe_tokenizer(folder, pattern=None):
    """A tokenizer.json by the tokenizers library, of SmolLM's kind unless it is given a split
    pattern.
    """
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(_trained_bpe(pattern), "utf-8")
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>", chat_template=CHATML)
    return folder / "tokenizer.json"


def ranks():
    vocabulary = ggmlkit.load(NANOCHAT / "tokenizer.pkl").vocabulary
    return {vocabulary.token_bytes(rank): rank for rank in range(512)}


def rank_list(folder):
    """A tokenizer.model as Llama 3 ships it."""
    folder.mkdir(exist_ok=True)
    lines = [b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks().items()]
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    return folder / "tokenizer.model"


def family_logit_error(model, sample, backend="numpy", **options):
    """The largest distance from transformers' logits, after a text and after its first half."""
    saved, model = (
        np.load(FAMILIES / "logits.npz"),
        ggmlkit.Model(opened(model), backend, **options),
    )
    tokens = saved["tokens"]
    cases = [(tokens, saved[sample]), (tokens[: len(tokens) // 2], saved[f"{sample}:half"])]
    return max(np.abs(model.logits(ids)[-len(wanted) :] - wanted).max() for ids, wanted in cases)


def tune_logit_error(model, name, backend="numpy"):
    """The largest distance from the logits of the library that made the sample."""
    saved = np.load(TUNES / "logits.npz")
    return np.abs(
        ggmlkit.Model(opened(model), backend).logits(saved["tokens"])[-2:] - saved[name]
    ).max()


def with_files(folder, tensors, name, **documents):
    """A folder with a safetensors file of arrays or tensors, and JSON files."""
    tensors = {
        key: each if isinstance(each, ggmlkit.Tensor) else ggmlkit.Tensor.of(each)
        for key, each in tensors.items()
    }
    put(write_tensors(folder / name, tensors))
    for stem, values in documents.items():
        edit_json(folder / f"{stem}.json", **values)
    return folder


def lora_pairs(shapes, rank=4, seed=0):
    """PEFT's tensors for modules of these [out, in] shapes."""
    random, pairs = np.random.default_rng(seed), {}
    for module, (rows, width) in shapes.items():
        pairs[f"base_model.model.{module}.lora_A.weight"] = random.normal(0, 0.1, (rank, width))
        pairs[f"base_model.model.{module}.lora_B.weight"] = random.normal(0, 0.1, (rows, rank))
    return pairs


def peft_folder(folder, tensors, **config):
    usual = {
        "peft_type": "LORA",
        "r": 4,
        "lora_alpha": 8,
        "base_model_name_or_path": "example/base",
    }
    return with_files(folder, tensors, "adapter_model.safetensors", adapter_config=usual | config)


def like(sample, tokenizer=None, **changes):
    """A random model with a sample's config but for some changes, such as sizes that a tokenizer or
    a type needs.
    """
    source = ggmlkit.load(FAMILIES / sample)
    vocabulary = ggmlkit.load(tokenizer).vocabulary if tokenizer else None
    size = {"vocab_size": len(vocabulary)} if vocabulary else {}
    if size and source.architecture == "inkling2":
        size["padded_vocab_size"] = len(vocabulary) + 8
    config = families()[source.architecture](**{**source.config, **size, **changes})
    shapes = {
        name: row.shape
        for name, row in config.table.items()
        if name in source.tensors or not row.optional
    }
    tensors = random_tensors(shapes)
    # Rates of forgetting are negative, and Gemma 4's scores have no scale but the queries' gain.
    factors = {"ssm_a": -0.05} | (
        {"attn_q_norm.weight": 0.25} if source.architecture == "gemma4" else {}
    )
    for ending, factor in factors.items():
        tensors |= {
            n: ggmlkit.Tensor.of(abs(t.numpy()) * factor, n)
            for n, t in tensors.items()
            if n.endswith(ending)
        }
    return ggmlkit.Checkpoint(
        "random", source.architecture, config.as_config(), tensors, vocabulary
    )


def every_expert(sample):
    """Settings under which a router has no choice to make, so that rounding cannot flip one."""
    config = ggmlkit.load(FAMILIES / sample).config
    choices = {"expert_used_count": "expert_count", "expert_group_used_count": "expert_group_count"}
    settings = {used: config[count] for used, count in choices.items() if config.get(count)}
    return settings | ({"indexer_budget": 4096} if "indexer_budget" in config else {})


def formats_of(sample, libraries=False):
    targets = targets_of(families()[ggmlkit.load(FAMILIES / sample).architecture])
    return [name for name, target in targets.items() if bool(target.holding) == libraries]


def gpt2_tokenizer(folder):
    """A tokenizer of GPT-2's kind, with only its one special token in use."""
    path = bpe_tokenizer(folder, splits.GPT2)
    edit_json(
        folder / "tokenizer_config.json",
        eos_token="<|endoftext|>",
        bos_token="<|endoftext|>",
        chat_template=None,
    )
    return path


def in_nvfp4(sample, folder, library="modelopt", **sizes):
    """A random model whose layers' matrices are NVFP4 as that library saves them, and its twin in
    floats.
    """
    plain = written(like(sample, **sizes), folder.with_name("floats"), "hf", outtype="f32")
    stored = {name: tensor.numpy() for name, tensor in as_stored(plain).tensors.items()}
    values, random = dict(stored), np.random.default_rng(0)
    e2m1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in [
        name for name in stored if re.search(r"(proj|proj_qkv|proj_z|w[123]).weight", name)
    ]:
        rows, width = stored.pop(name).shape
        codes, scales = (
            random.integers(16, size=(rows, width)),
            random.integers(48, 64, (rows, width // 16)),
        )
        second = random.uniform(0.2, 0.4, 1).astype(np.float32) / np.float32(width**0.5)
        e4m3 = (1 + scales % 8 / 8) * 2.0 ** (scales // 8 - 7)
        values[name] = (e2m1[codes] * e4m3.repeat(16, axis=1) * second).astype(np.float32)
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
        stored[f"{name}_scale"] = scales.astype(np.uint8)
        stem = name.removesuffix(".weight")
        if library == "modelopt":
            stored |= {name: packed, f"{name}_scale_2": second, f"{stem}.input_scale": 2 * second}
        else:
            stored |= {f"{name}_packed": packed, f"{name}_global_scale": 1 / second}
    shutil.copytree(plain, folder)
    settings = (
        {"quant_algo": "NVFP4"} if library == "modelopt" else {"format": "nvfp4-pack-quantized"}
    )
    rewrite_tensors(folder, stored)
    rewrite_tensors(plain, values)
    edit_json(folder / "config.json", quantization_config={"quant_method": library, **settings})
    return folder, plain


def rewrite_tensors(folder, arrays):
    """Give a folder those tensors, under their own names."""
    tensors = {name: ggmlkit.Tensor.of(values, name) for name, values in arrays.items()}
    copy = folder.with_name(f"{folder.name}-rewritten")
    written(replace(as_stored(folder), tensors=tensors), copy, "hf", check=False)
    (copy / "model.safetensors").replace(folder / "model.safetensors")


def picture_logit_error(model, sample, backend="numpy", **options):
    """From transformers' logits, for a turn with both pictures."""
    reference = np.load(VISION / "logits.npz")
    ours = ggmlkit.Model(opened(model), backend, **options)
    logits = ours.logits(reference[f"{sample} tokens"], images=PICTURES)
    return np.abs(logits[-len(reference[sample]) :] - reference[sample]).max()


def pair(source, out, **options):
    """A model as a GGUF with its mmproj, opened again."""
    path = out.with_suffix(".gguf")
    result = ggmlkit.convert(source, path, **{"outtype": "f32", "check": False} | options)
    return ggmlkit.load(path, mmproj=result.files[-1])


def embedder_error(model, sample, backend="numpy", **options):
    """The largest distance from sentence-transformers' answers, to any prompt or query."""
    saved = np.load(EMBEDDERS / "answers.npz")
    texts, queries = saved["texts"].tolist(), saved["queries"].tolist()
    ours = ggmlkit.Model(opened(model), backend, **options)
    errors = []
    for case in (key.partition(":")[2] for key in saved if key.startswith(f"{sample}:")):
        if case.isdigit():
            found = ours.rerank(queries[int(case)], texts)
        else:
            found = ours.embed(texts, prompt_name=case or None)
        errors.append(np.abs(found - saved[f"{sample}:{case}"]).max())
    return max(errors)


def like_embedder(sample, width=64, **changes):
    """A random model with a sample's tokenizer and head."""
    source = ggmlkit.load(EMBEDDERS / sample)
    sizes = {"embedding_length": width, "feed_forward_length": width, "head_count": width // 16}
    if source.config["kv_head_count"] == source.config["head_count"]:
        sizes["kv_head_count"] = sizes["head_count"]
    config = families()[source.architecture](**{**source.config, **sizes, **changes})
    rows = (row for row in config.table.values() if row.name in source.tensors or not row.optional)
    tensors = random_tensors({row.name: row.shape for row in rows})
    return ggmlkit.Checkpoint(
        "random", source.architecture, config.as_config(), tensors, source.vocabulary
    )
