"""A vocabulary as GGUF keys."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...checkpoint import TokenType, Vocabulary
from ...errors import DamagedError, listing
from ..reading.documents import Document
from ..writing.target import Request
from . import piece_keys
from .faults import repeated_tokens
from .model_card import NAME, PHI3
from .pretokenizers import DEFAULT, GEMMA4, RULES, STRIP_BEFORE_MASK
from .split_keys import MODEL, MODELS, PRE, rule_name, split_keys, with_rule

PREFIXES = ("tokenizer.", "ggmlkit.tokenizer.")
TEMPLATE = "tokenizer.chat_template"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
# Keys of our own, for what llama.cpp has none for. It ignores them.
STOPS, SPACE_AFTER_SPECIAL, SINGLE_SPACE, LSTRIP, RSTRIP = (
    f"ggmlkit.tokenizer.{key}"
    for key in (
        "stop_token_ids",
        "space_after_special",
        "single_space",
        "lstrip_token_ids",
        "rstrip_token_ids",
    )
)
# Gemma 4's special tokens that a GGUF calls user-defined, so that llama.cpp prints them for its
# chat parser to read.
_SHOWN = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)
_IDS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_OLLAMAS_STOPS = "tokenizer.ggml.eos_token_ids"
_STOP_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_BOS_IS_FORCED = (
    "llama.cpp starts every text with BOS under Gemma 4's split rule, although this tokenizer "
    "does not."
)


def read_vocabulary(keys: Document) -> Vocabulary | None:
    vocabulary = _unframed(keys)
    return vocabulary and piece_keys.with_frames(vocabulary, keys)


def _unframed(keys: Document) -> Vocabulary | None:
    tokens = tuple(keys.items("tokenizer.ggml.tokens", str))
    if not tokens:
        return None
    types = tuple(keys.items("tokenizer.ggml.token_type", int)) or (TokenType.NORMAL,) * len(tokens)
    scores = tuple(keys.items("tokenizer.ggml.scores", float))
    if (
        len(types) != len(tokens)
        or len(scores) not in (0, len(tokens))
        or not set(types) <= set(range(7))
    ):
        raise DamagedError(
            f"{keys.origin} is damaged: its tokens, scores and types disagree. Take a sound copy."
        )
    model = keys.get(MODEL, "")
    defaults = {"bos": 1, "eos": 2, "unk": 0} if model == "llama" else {}
    ids = {
        role: keys.get(f"tokenizer.ggml.{key}_token_id", defaults.get(role, -1))
        for role, key in _IDS.items()
    }
    roles: dict[str, Any] = {role: index for role, index in ids.items() if 0 <= index < len(tokens)}
    stops = dict.fromkeys(
        index for key in (*_STOP_KEYS, STOPS, _OLLAMAS_STOPS) for index in keys.items(key, int)
    )
    named = [key for key in keys.values if key.startswith(f"{TEMPLATE}.")]
    usually_bos = model == "llama" or RULES.get(rule_name(keys), DEFAULT).add_bos
    vocabulary = Vocabulary(
        "other",
        tokens,
        types,
        **roles,
        stops=tuple(index for index in stops if 0 <= index < len(tokens) and index != ids["eos"]),
        add_bos=keys.get("tokenizer.ggml.add_bos_token", usually_bos) and "bos" in roles,
        chat_template=keys.maybe(TEMPLATE, str),
        named_templates=tuple(
            sorted((key.removeprefix(f"{TEMPLATE}."), keys.need(key, str)) for key in named)
        ),
        add_eos=keys.get("tokenizer.ggml.add_eos_token", False) and "eos" in roles,
        suppressed=tuple(
            index for index in keys.items(SUPPRESSED, int) if 0 <= index < len(tokens)
        ),
        origin="the file",
        as_llama_cpp=True,
    )
    vocabulary = _with_strips(vocabulary, keys)
    if model == "llama":
        return replace(
            vocabulary,
            kind="sentencepiece",
            scores=scores or (0.0,) * len(tokens),
            add_space=keys.get("tokenizer.ggml.add_space_prefix", True),
            space_after_special=keys.get(SPACE_AFTER_SPECIAL, True),
            single_space=keys.get(SINGLE_SPACE, False),
        )
    if model in piece_keys.READERS:
        return piece_keys.READERS[model](vocabulary, keys)
    if model not in MODELS:
        return vocabulary
    vocabulary = with_rule(
        replace(vocabulary, merges=tuple(keys.items("tokenizer.ggml.merges", str))), keys
    )
    if _lacks_forced_bos(vocabulary, rule_name(keys)):
        vocabulary = vocabulary.noting(
            f"{_BOS_IS_FORCED} To agree with it, set tokenizer.ggml.add_bos_token to true."
        )
    if vocabulary.kind == "sentencepiece":
        return _retyped(vocabulary, TokenType.CONTROL)
    return vocabulary


def _lacks_forced_bos(vocabulary: Vocabulary, name: str) -> bool:
    return RULES.get(name) is RULES[GEMMA4] and not vocabulary.add_bos


def _retyped(vocabulary: Vocabulary, kind: TokenType) -> Vocabulary:
    shown = {vocabulary.ids.get(token) for token in _SHOWN}
    return replace(
        vocabulary,
        types=tuple(kind if n in shown else old for n, old in enumerate(vocabulary.types)),
    )


def _stripping_in_phi3(vocabulary: Vocabulary) -> tuple[int, ...]:
    """llama.cpp has no key for rstrip.

    It gives that to these tokens of any model with Phi-3 in its name.
    """
    special = vocabulary.of_type(TokenType.CONTROL, TokenType.USER_DEFINED)
    return tuple(
        index for token, index in special.items() if token not in ("<unk>", "<s>", "<|endoftext|>")
    )


def _with_strips(vocabulary: Vocabulary, keys: Document) -> Vocabulary:
    is_implied = RSTRIP not in keys and PHI3.search(str(keys.values.get(NAME, "")))
    rstrip = _stripping_in_phi3(vocabulary) if is_implied else tuple(keys.items(RSTRIP, int))
    mask = None
    if LSTRIP not in keys and keys.get(PRE, "") in STRIP_BEFORE_MASK:
        mask = vocabulary.ids.get("<mask>")
    return replace(
        vocabulary,
        lstrip=tuple(keys.items(LSTRIP, int)) if mask is None else (mask,),
        rstrip=rstrip,
    )


def _strip_keys(vocabulary: Vocabulary, name: str, request: Request) -> dict[str, Any]:
    is_named = bool(PHI3.search(name))
    implied = _stripping_in_phi3(vocabulary)
    has_all = {
        "<unk>",
        "<s>",
        "</s>",
        "<|endoftext|>",
    } <= vocabulary.ids.keys()  # or llama.cpp aborts on that name
    if has_all and vocabulary.rstrip == implied and not vocabulary.lstrip:
        if is_named:
            return {}
        return {NAME: f"{name} (Phi-3)" if name else "Phi-3", RSTRIP: np.array(implied, np.uint32)}
    if not (is_named or vocabulary.lstrip or vocabulary.rstrip):
        return {}
    request.warn(
        "llama.cpp will not treat the spaces beside special tokens as this tokenizer does "
        "(lstrip, rstrip)."
    )
    keys = {
        LSTRIP: np.array(vocabulary.lstrip, np.uint32),
        RSTRIP: np.array(vocabulary.rstrip, np.uint32),
    }
    return keys | ({NAME: PHI3.sub("Phi 3", name)} if is_named else {})


def _distinct(vocabulary: Vocabulary, request: Request) -> Vocabulary:
    """llama.cpp aborts on a repeated token. An added one keeps its text, or else the first."""
    repeated = repeated_tokens(vocabulary)
    if not repeated:
        return vocabulary
    request.warn(
        f"the tokens {listing(map(repr, repeated))} come twice, so each one's other id becomes an "
        "unused token."
    )
    tokens = list(vocabulary.tokens)
    types = list(vocabulary.types)
    taken = set()
    for index in sorted(
        range(len(tokens)), key=lambda index: types[index] in (TokenType.NORMAL, TokenType.UNUSED)
    ):
        if tokens[index] in taken:
            tokens[index] = f"[DUPLICATE{index}]"
            types[index] = TokenType.UNUSED
        taken.add(tokens[index] or f"[EMPTY{index}]")
    return replace(vocabulary, tokens=tuple(tokens), types=tuple(types))


def _template_keys(vocabulary: Vocabulary, request: Request) -> dict[str, Any]:
    """A name in a key has only letters, digits and underscores."""
    named = {
        re.sub("[^A-Za-z0-9]", "_", name): template for name, template in vocabulary.named_templates
    }
    if len(named) < len(vocabulary.named_templates):
        request.cannot_store("chat templates whose names differ only in punctuation", "Rename one")
    keys = {f"{TEMPLATE}.{name}": template for name, template in named.items()}
    return {TEMPLATE: vocabulary.chat_template, **keys, f"{TEMPLATE}s": list(named) or None}


def vocabulary_keys(
    vocabulary: Vocabulary | None, request: Request, for_llama_cpp: bool, name: str = ""
) -> dict[str, Any]:
    """`name` is the model's."""
    if vocabulary is None:
        return {MODEL: "no_vocab"}
    keys: dict[str, Any] = {MODEL: "llama"}
    if vocabulary.kind == "other":
        request.cannot_store(
            "this kind of tokenizer", "Give a SentencePiece or BPE one with --tokenizer"
        )
    if vocabulary.kind == "sentencepiece":
        request.refuse_extra_rules(vocabulary)
        keys[PRE] = "default"
        keys["tokenizer.ggml.scores"] = np.array(vocabulary.scores, np.float32)
        keys["tokenizer.ggml.add_space_prefix"] = vocabulary.add_space
        keys |= {} if vocabulary.space_after_special else {SPACE_AFTER_SPECIAL: False}
        keys[SINGLE_SPACE] = vocabulary.single_space or None
        if vocabulary.merges:
            vocabulary = replace(_retyped(vocabulary, TokenType.USER_DEFINED), extra_rules=())
        else:
            request.refuse_normalisers(vocabulary)
    if vocabulary.kind in piece_keys.MODELS:
        keys |= piece_keys.piece_keys(vocabulary, request)
        vocabulary = replace(vocabulary, lstrip=(), rstrip=())  # no space has a token anyway
    elif vocabulary.kind != "sentencepiece" or vocabulary.merges:
        keys |= split_keys(vocabulary, request, for_llama_cpp)
        keys["tokenizer.ggml.merges"] = list(vocabulary.merge_list())
    if _lacks_forced_bos(vocabulary, keys[PRE] or GEMMA4):
        request.warn(_BOS_IS_FORCED)
    vocabulary = _distinct(vocabulary.as_matched(), request)
    keys["tokenizer.ggml.tokens"] = list(vocabulary.tokens)
    keys["tokenizer.ggml.token_type"] = np.array(vocabulary.types, np.int32)
    keys |= {
        f"tokenizer.ggml.{key}_token_id": getattr(vocabulary, role) for role, key in _IDS.items()
    }
    keys["tokenizer.ggml.add_bos_token"] = vocabulary.add_bos
    keys["tokenizer.ggml.add_eos_token"] = vocabulary.add_eos or None
    keys[SUPPRESSED] = np.array(vocabulary.suppressed, np.int32) if vocabulary.suppressed else None
    keys |= _strip_keys(vocabulary, name, request)
    # Where one of the stops plainly ends a turn, it takes the key of that meaning.
    stops = sorted(vocabulary.stops, key=lambda index: "eot" not in vocabulary.tokens[index])
    keys |= dict(zip(_STOP_KEYS, stops))
    if len(stops) > len(_STOP_KEYS):
        keys[STOPS] = np.array(stops, np.uint32)
        request.warn(
            f"llama.cpp has keys for three stop ids. The rest are under {STOPS}, which it ignores."
        )
    keys |= _template_keys(vocabulary, request)
    return {key: value for key, value in keys.items() if value is not None}
