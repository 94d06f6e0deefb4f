"""What a Hugging Face folder says about its tokenizer outside the tokenizer's own file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoint import TokenType, Vocabulary
from ...checkpoint.vocabulary import DEFAULT_TEMPLATE, ROLES
from ...errors import DamagedError
from ...text.bpe import ORIGINAL
from ...text.frames import of_type
from ...text.normalisers import LOWERCASE
from ..reading.documents import Document
from ..reading.plain_text import read_text
from .pieces import as_its_class_runs_it

NAMES = (
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "chat_template.json", "generation_config.json",
)  # fmt: skip
TEMPLATES = "additional_chat_templates"  # a folder with a NAME.jinja for each
SUPPRESSED = "suppress_tokens"  # in generation_config.json
MAX_GAP = 1 << 16
_DECIDE_IDS = (
    "tokens",
    "add_space",
    "space_after_special",
    "lstrip",
    "rstrip",
    "normalisers",
    "drops_spaces",
)
_WITHOUT_TYPES = ("TokenizersBackend", "PreTrainedTokenizerFast")
EOS_NOTE = "the tokenizer ends each text with EOS (add_eos_token). A prompt to continue gets none."


def with_added_tokens(vocabulary: Vocabulary, added: Mapping[int, Document]) -> Vocabulary:
    """`added` gives, by id, each token's `content` and whether it is `special`."""
    if not added:
        return vocabulary
    if min(added) < 0 or max(added) > len(vocabulary) + len(added) + MAX_GAP:
        raise DamagedError(
            f"{added[max(added)].origin} adds a token with an impossible id. Correct the file."
        )
    vocabulary = vocabulary.resized(max(len(vocabulary), max(added) + 1))
    tokens = list(vocabulary.tokens)
    types = list(vocabulary.types)
    for index, token in added.items():
        tokens[index] = token.need("content", str)
        if types[index] not in (TokenType.UNKNOWN, TokenType.BYTE, TokenType.CONTROL):
            if token.get("special", False):
                types[index] = TokenType.CONTROL
            else:
                types[index] = TokenType.USER_DEFINED
    strips: dict[str, Any] = {}
    for side in ("lstrip", "rstrip"):
        stated = {index: token.get(side, False) for index, token in added.items()}
        strips[side] = tuple(
            sorted(
                n
                for n, on in (dict.fromkeys(getattr(vocabulary, side), True) | stated).items()
                if on
            )
        )
    return replace(
        vocabulary,
        tokens=tuple(tokens),
        types=tuple(types),
        symbols=vocabulary.symbols - {*added},
        **strips,
    )


def gather(vocabulary: Vocabulary, folder: Path, twins: Mapping[int, Document]) -> Vocabulary:
    """`twins` are the added tokens of a tokenizer.json beside the vocabulary's own file."""
    gathered = _gathered(vocabulary, folder, twins)
    same = all(getattr(gathered, key) == getattr(vocabulary, key) for key in _DECIDE_IDS)
    if same or vocabulary.extra_rules or vocabulary.kind == "other":
        return gathered
    # The tokenizer.json no longer says it all, and the vocabulary's own fields do.
    return replace(
        gathered,
        originals={name: data for name, data in gathered.originals.items() if name != ORIGINAL},
    )


def _gathered(vocabulary: Vocabulary, folder: Path, twins: Mapping[int, Document]) -> Vocabulary:
    settings, specials, listed, generation, config = (
        Document.read(folder / name, optional=True)
        for name in (*NAMES[:3], NAMES[5], "config.json")
    )
    named = {role: _content(settings, role) or _content(specials, role) for role in ROLES}
    added = {
        listed.need(text, int): Document(
            {"content": text, "special": text in named.values()}, listed.origin
        )
        for text in listed.values
    }
    added |= twins
    decoder = settings.section("added_tokens_decoder")
    added |= {
        int(key): decoder.section(key)
        for key in decoder.values
        if key.isdecimal() and len(key) < 10
    }
    vocabulary = as_its_class_runs_it(with_added_tokens(vocabulary, added), settings)
    vocabulary = _as_it_embeds(vocabulary, settings, folder)

    changes: dict[str, Any] = {}
    stated = {
        role: [*generation.items(f"{role}_token_id", int), *config.items(f"{role}_token_id", int)]
        for role in ROLES
    }
    for role in ROLES:
        choices = [vocabulary.ids.get(named[role] or ""), getattr(vocabulary, role), *stated[role]]
        changes[role] = next(
            (n for n in choices if n is not None and 0 <= n < len(vocabulary)), None
        )
    if vocabulary.add_eos and ORIGINAL in vocabulary.originals:  # so that the same one is added
        stated["eos"].append(changes["eos"])
        changes["eos"] = vocabulary.eos
    stops = dict.fromkeys([*stated["eos"], *vocabulary.stops])
    has_json = (folder / ORIGINAL).exists()
    spacing, notes = _spacing(vocabulary, settings, has_json=has_json)
    framing, more = _framing(vocabulary, settings, has_json=has_json)
    changes |= spacing | {
        f"add_{role}": wanted and changes[role] is not None for role, wanted in framing.items()
    }
    return replace(
        vocabulary,
        **changes,
        stops=tuple(
            index for index in stops if index != changes["eos"] and 0 <= index < len(vocabulary)
        ),
        suppressed=tuple(
            index for index in generation.items(SUPPRESSED, int) if 0 <= index < len(vocabulary)
        ),
        notes=(*vocabulary.notes, *notes, *more),
    ).with_templates(chat_templates(folder, settings) or vocabulary.templates)


def _as_it_embeds(vocabulary: Vocabulary, settings: Document, folder: Path) -> Vocabulary:
    """sentence-transformers may lower the case itself, and gets types only from some classes."""
    lowers = Document.read(folder / "sentence_bert_config.json", optional=True).get(
        "do_lower_case", False
    )
    if lowers and LOWERCASE not in vocabulary.normalisers:
        vocabulary = replace(vocabulary, normalisers=(LOWERCASE, *vocabulary.normalisers))
    is_generic = settings.get("tokenizer_class", "") in _WITHOUT_TYPES
    if is_generic and "token_type_ids" not in settings.items("model_input_names", str):
        ids = [index for index, _ in vocabulary.pair_frame]
        return replace(vocabulary, pair_frame=of_type(0, ids))
    return vocabulary


def _is_llamas(settings: Document) -> bool:
    return settings.get("tokenizer_class", "").startswith("LlamaTokenizer")


def _spacing(
    vocabulary: Vocabulary, settings: Document, *, has_json: bool
) -> tuple[dict[str, bool], list[str]]:
    """Where SentencePiece's space goes, and notes."""
    if vocabulary.kind != "sentencepiece":
        return {}, []
    add_space = settings.get("add_prefix_space", vocabulary.add_space)
    is_guessed = add_space and _is_llamas(settings) and not has_json and "legacy" not in settings
    legacy = settings.get("legacy", vocabulary.space_after_special and not is_guessed)
    single = add_space and (vocabulary.single_space or not legacy)
    note = (
        "tokenizer_config.json has no `legacy`, so as in transformers 5 no space follows a "
        "special token. If the model was trained with transformers 4, set it to true there."
    )
    spacing = {"add_space": add_space, "space_after_special": legacy, "single_space": single}
    return spacing, [note] if is_guessed else []


def _framing(
    vocabulary: Vocabulary, settings: Document, *, has_json: bool
) -> tuple[dict[str, bool], list[str]]:
    """Whether BOS and EOS are added, and notes.

    If either file says so they are: versions of transformers differ.
    """
    framing = {}
    notes = []
    for role in ("bos", "eos"):
        own = getattr(vocabulary, f"add_{role}")
        key = f"add_{role}_token"
        stated = settings.get(key, own)
        framing[role] = stated or (own and has_json)
        if has_json and stated != own:
            notes.append(
                f"tokenizer.json and {key} disagree. {role.upper()} is added: "
                "to change that, correct both."
            )
    if framing["eos"]:
        notes.append(EOS_NOTE)
    return framing, notes


def _content(document: Document, role: str) -> str | None:
    key = f"{role}_token"
    if isinstance(document.values.get(key), dict):
        return document.section(key).maybe("content", str)
    return document.maybe(key, str)


def chat_templates(folder: Path, settings: Document) -> dict[str, str]:
    """By name. As in transformers, files come before the settings."""
    files = {path.stem: path for path in sorted((folder / TEMPLATES).glob("[!.]*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files[DEFAULT_TEMPLATE] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path).replace("\r\n", "\n") for name, path in files.items()}
    for document in (Document.read(folder / "chat_template.json", optional=True), settings):
        if isinstance(document.values.get("chat_template"), list):
            return {
                entry.need("name", str): entry.need("template", str)
                for entry in document.sections("chat_template")
            }
        if "chat_template" in document:
            template = document.need("chat_template", str)
            return {DEFAULT_TEMPLATE: template} if template else {}
    return {}


def suppression(vocabulary: Vocabulary | None) -> dict[str, Any]:
    return {SUPPRESSED: list(vocabulary.suppressed)} if vocabulary and vocabulary.suppressed else {}


def template_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    if vocabulary.named_templates:
        templates = vocabulary.templates.items()
        return {"chat_template": [{"name": name, "template": text} for name, text in templates]}
    return {"chat_template": vocabulary.chat_template} if vocabulary.chat_template else {}
