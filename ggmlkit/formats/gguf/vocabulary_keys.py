"""A vocabulary as GGUF keys. llama.cpp knows split rules only by name, in `tokenizer.ggml.pre`."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import DamagedError
from ...registry import TokenType, Vocabulary
from ...text import splits
from ..reading.documents import Document
from ..writing.target import Request

PREFIXES = ("tokenizer.", "ggmlkit.tokenizer.")
TEMPLATE = "tokenizer.chat_template"
PRE, NFC = "tokenizer.ggml.pre", "tokenizer.ggml.normalizer.nfc"
# Keys of our own, for what llama.cpp has none for. It ignores them.
STOPS, SPLITS, WHOLE_WORDS, SPACE_AFTER_SPECIAL = (
    f"ggmlkit.tokenizer.{key}" for key in ("stop_token_ids", "splits", "whole_words", "space_after_special")
)
MERGED_PIECES = "gemma4"  # the model of SentencePiece pieces that go by merges
# Its special tokens that a GGUF calls user-defined, so that llama.cpp prints them for its chat parser to read.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
_IDS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_STOP_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
# Names (the first is written), their split patterns, and whether a word that is a token is taken whole.
_RULES = [
    ("llama-bpe llama3 llama-v3 falcon3", (splits.LLAMA3,), True),
    ("dbrx smaug-bpe", (splits.LLAMA3,), False),
    ("smollm starcoder refact command-r codeshell exaone", (splits.DIGIT, splits.GPT2), False),
    ("gpt-2 phi-2 mpt olmo jais", (splits.GPT2,), False),
    ("qwen2 stablelm2 deepseek-r1-qwen", (splits.QWEN2,), False),
    ("qwen35", (splits.QWEN35,), False),
    ("gpt-4o", (splits.GPT4O,), False),
    ("tekken", (splits.TEKKEN,), True),
]
_BY_NAME = {name: (patterns, whole) for names, patterns, whole in _RULES for name in names.split()}
_NAMES = ", ".join(names.split()[0] for names, _, _ in _RULES)


def warn_of_unknown_rule(request: Request) -> None:
    if (name := request.meta.get(PRE, "default")) not in ("default", *_BY_NAME):
        request.warn(f"ggmlkit does not know the split rule {name}: check that llama.cpp does. Usual are {_NAMES}.")


def read_vocabulary(keys: Document) -> Vocabulary | None:
    tokens = tuple(keys.items("tokenizer.ggml.tokens", str))
    if not tokens:
        return None
    types = tuple(keys.items("tokenizer.ggml.token_type", int)) or (TokenType.NORMAL,) * len(tokens)
    scores = tuple(keys.items("tokenizer.ggml.scores", float))
    if len(types) != len(tokens) or len(scores) not in (0, len(tokens)) or not set(types) <= set(range(7)):
        raise DamagedError(f"{keys.origin} is damaged: its tokens, scores and types disagree. Download it again.")
    model = keys.get("tokenizer.ggml.model", "")
    defaults = {"bos": 1, "eos": 2, "unk": 0} if model == "llama" else {}
    ids = {role: keys.get(f"tokenizer.ggml.{key}_token_id", defaults.get(role, -1)) for role, key in _IDS.items()}
    roles: dict[str, Any] = {role: index for role, index in ids.items() if 0 <= index < len(tokens)}
    stops = dict.fromkeys(index for key in (*_STOP_KEYS, STOPS) for index in keys.items(key, int))
    named = [key for key in keys.values if key.startswith(f"{TEMPLATE}.")]
    usually_bos = model in ("llama", MERGED_PIECES) or _BY_NAME.get(keys.get(PRE, ""), ((), False))[1]
    vocabulary = Vocabulary(
        "other",
        tokens,
        types,
        **roles,
        stops=tuple(index for index in stops if 0 <= index < len(tokens) and index != ids["eos"]),
        add_bos=keys.get("tokenizer.ggml.add_bos_token", usually_bos) and "bos" in roles,
        chat_template=keys.maybe(TEMPLATE, str),
        named_templates=tuple(sorted((key.removeprefix(f"{TEMPLATE}."), keys.need(key, str)) for key in named)),
        origin="the file",
    )
    if model == "llama":
        return replace(
            vocabulary,
            kind="sentencepiece",
            scores=scores or (0.0,) * len(tokens),
            add_space=keys.get("tokenizer.ggml.add_space_prefix", True),
            space_after_special=keys.get(SPACE_AFTER_SPECIAL, True),
        )
    if model == MERGED_PIECES:
        merges = tuple(keys.items("tokenizer.ggml.merges", str))
        pieces = replace(vocabulary, kind="sentencepiece", merges=merges, add_space=False)
        return _retyped(pieces, TokenType.CONTROL).scored_by(merges)
    return _with_merges(vocabulary, keys) if model == "gpt2" else vocabulary


def _retyped(vocabulary: Vocabulary, kind: TokenType) -> Vocabulary:
    shown = {vocabulary.ids.get(token) for token in _SHOWN}
    return replace(vocabulary, types=tuple(kind if n in shown else old for n, old in enumerate(vocabulary.types)))


def _with_merges(vocabulary: Vocabulary, keys: Document) -> Vocabulary:
    merges = tuple(keys.items("tokenizer.ggml.merges", str))
    vocabulary = replace(vocabulary, kind="bpe", merges=merges, nfc=keys.get(NFC, False))
    name = keys.get(PRE, "default")
    if name in _BY_NAME:
        return replace(vocabulary, splits=_BY_NAME[name][0], whole_words=_BY_NAME[name][1])
    if SPLITS in keys:
        return replace(vocabulary, splits=tuple(keys.items(SPLITS, str)), whole_words=keys.get(WHOLE_WORDS, False))
    if name == "default":
        return replace(vocabulary, splits=(splits.GPT2,)).noting(
            f"{PRE} does not say how text is split, so GPT-2's rule is assumed. Give the original "
            f"tokenizer with --tokenizer, or repair the file with convert --meta {PRE}=NAME."
        )
    return replace(vocabulary, quirks=(f"split rule {name}, which ggmlkit does not know",))


def _split_keys(vocabulary: Vocabulary, request: Request, for_llama_cpp: bool) -> dict[str, Any]:
    rule = (tuple(map(splits.canonical, vocabulary.splits)), vocabulary.whole_words)
    name = next((name for name, known in _BY_NAME.items() if known == rule), None)
    if name and not vocabulary.quirks:
        return {PRE: name}
    if for_llama_cpp and PRE not in request.meta:
        what = ", ".join(vocabulary.quirks) or f"split rules, which no {PRE} stands for"
        request.cannot_store(f"the tokenizer's {what}", f"Name the nearest of {_NAMES} with --meta {PRE}=NAME")
    return {PRE: name or "default", SPLITS: list(vocabulary.splits), WHOLE_WORDS: vocabulary.whole_words}


def _template_keys(vocabulary: Vocabulary, request: Request) -> dict[str, Any]:
    """A name in a key has only letters, digits and underscores."""
    named = {re.sub("[^A-Za-z0-9]", "_", name): template for name, template in vocabulary.named_templates}
    if len(named) < len(vocabulary.named_templates):
        request.cannot_store("chat templates whose names differ only in punctuation", "Rename one")
    keys = {f"{TEMPLATE}.{name}": template for name, template in named.items()}
    return {TEMPLATE: vocabulary.chat_template, **keys, f"{TEMPLATE}s": list(named) or None}


def vocabulary_keys(vocabulary: Vocabulary | None, request: Request, for_llama_cpp: bool) -> dict[str, Any]:
    if vocabulary is None:
        return {"tokenizer.ggml.model": "no_vocab"}
    keys: dict[str, Any] = {"tokenizer.ggml.model": "llama" if vocabulary.kind == "sentencepiece" else "gpt2"}
    if vocabulary.kind == "other":
        request.cannot_store("this kind of tokenizer", "Give a SentencePiece or BPE one with --tokenizer")
    if vocabulary.kind == "sentencepiece":
        request.refuse_quirks(vocabulary)
        keys[PRE] = "default"
        keys["tokenizer.ggml.scores"] = np.array(vocabulary.scores, np.float32)
        keys["tokenizer.ggml.add_space_prefix"] = vocabulary.add_space
        keys |= {} if vocabulary.space_after_special else {SPACE_AFTER_SPECIAL: False}
        if vocabulary.merges:
            keys |= {"tokenizer.ggml.model": MERGED_PIECES, PRE: None, "tokenizer.ggml.merges": list(vocabulary.merges)}
            vocabulary = _retyped(vocabulary, TokenType.USER_DEFINED)
    else:
        keys |= _split_keys(vocabulary, request, for_llama_cpp)
        keys |= {NFC: True} if vocabulary.nfc else {}
        keys["tokenizer.ggml.merges"] = list(vocabulary.merge_list())
    keys["tokenizer.ggml.tokens"] = list(vocabulary.as_matched().tokens)
    keys["tokenizer.ggml.token_type"] = np.array(vocabulary.types, np.int32)
    keys |= {f"tokenizer.ggml.{key}_token_id": getattr(vocabulary, role) for role, key in _IDS.items()}
    keys["tokenizer.ggml.add_bos_token"] = vocabulary.add_bos
    # Where one of the stops plainly ends a turn, it takes the key of that meaning.
    stops = sorted(vocabulary.stops, key=lambda index: "eot" not in vocabulary.tokens[index])
    keys |= dict(zip(_STOP_KEYS, stops))
    if len(stops) > len(_STOP_KEYS):
        keys[STOPS] = np.array(stops, np.uint32)
        request.warn(f"llama.cpp has keys for three stop ids. The rest are under {STOPS}, which it ignores.")
    keys |= _template_keys(vocabulary, request)
    return {key: value for key, value in keys.items() if value is not None}
