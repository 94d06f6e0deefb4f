"""Tokenizer files for the folders that hold them, and as targets of their own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...checkpoint import Checkpoint, TokenType, Vocabulary
from ...checkpoint.vocabulary import ROLES
from ...errors import UnsupportedError
from ...text import bpe, frames, pieces, sentencepiece
from ..reading.documents import Document, to_json
from ..reading.plain_text import as_utf8
from ..writing.output import OutputFile
from ..writing.target import Request, Target
from . import piece_list, ranks, side_files, tokenizer_bin
from .read import read_vocabulary

FILE_NAMES = "|".join(
    [
        r"tokenizer\.(model|json|pkl|bin)",
        "vocab.json",
        "tekken.json",
        "merges.txt",
        *side_files.NAMES,
    ]
)


def _tokenizer_model(vocabulary: Vocabulary, request: Request) -> bytes:
    if vocabulary.kind == "sentencepiece":
        if sentencepiece.ORIGINAL not in vocabulary.originals:
            request.refuse_extra_rules(vocabulary, "Keep the tokenizer in its own format")
        request.refuse_normalisers(vocabulary)
        return sentencepiece.serialise(vocabulary)
    if ranks.as_list(vocabulary):
        return ranks.encode_list(vocabulary, request)
    raise UnsupportedError(
        "a tokenizer.model holds SentencePiece's or Llama 3's tokens. Write a tokenizer.json."
    )


def _tokenizer_json(vocabulary: Vocabulary, request: Request) -> bytes:
    if bpe.ORIGINAL not in vocabulary.originals:
        request.refuse_extra_rules(vocabulary, "Keep the tokenizer in its own format")
    return bpe.serialise(vocabulary)


def _tokenizer_bin(vocabulary: Vocabulary, request: Request) -> bytes:
    storable = piece_list.storable(Checkpoint("", None, {}, {}, vocabulary), request)
    return tokenizer_bin.encode(storable or vocabulary, request)


def settings_files(folder: Path, vocabulary: Vocabulary, tokenizer_class: str) -> list[OutputFile]:
    added = vocabulary.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    roles = {role: getattr(vocabulary, role) for role in ROLES}
    settings = {
        "tokenizer_class": tokenizer_class,
        **{
            f"{role}_token": vocabulary.tokens[index]
            for role, index in roles.items()
            if index is not None
        },
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos,
        "legacy": vocabulary.space_after_special,
        "clean_up_tokenization_spaces": False,
        "added_tokens_decoder": {
            index: bpe.added_token(vocabulary, index) for index in added.values()
        },
        **side_files.template_settings(vocabulary),
    }
    if vocabulary.kind in pieces.DOCUMENTS:
        marks = {"cls_token": settings.get("bos_token"), "sep_token": settings.get("eos_token")}
        settings |= {role: token for role, token in marks.items() if token}
    if vocabulary.kind == "wordpiece" and any(kind for _, kind in frames.pair(vocabulary)):
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return [OutputFile(folder / "tokenizer_config.json", to_json(settings))]


def _unchanged_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """The files of a Hugging Face tokenizer, if they still say what the vocabulary does.

    They also say more.
    """
    paths = [path for path in vocabulary.files if path.name != "generation_config.json"]
    if not {"tokenizer.json", "tokenizer_config.json"} <= {path.name for path in paths}:
        return {}
    stored = read_vocabulary(paths[0])
    if len(stored) > len(vocabulary) or stored.resized(len(vocabulary)) != vocabulary:
        return {}
    contents = {
        path.name: path.read_bytes()
        if path.suffix == ".model"
        else as_utf8(path.read_bytes(), path)
        for path in paths
    }
    # An output is one folder, so the settings take them all.
    if paths[0].with_name(side_files.TEMPLATES).exists():
        settings = Document.read(paths[0].with_name("tokenizer_config.json")).values
        contents["tokenizer_config.json"] = to_json(
            {**settings, **side_files.template_settings(vocabulary)}
        )
        return {
            name: content
            for name, content in contents.items()
            if not name.startswith("chat_template.")
        }
    return contents


def for_hugging_face(folder: Path, vocabulary: Vocabulary, request: Request) -> list[OutputFile]:
    """tokenizer.json is what transformers runs.

    tokenizer.model keeps the scores for other converters.
    """
    contents = _unchanged_files(vocabulary)
    if contents:
        return [OutputFile(folder / name, content) for name, content in contents.items()]
    if (
        vocabulary.kind == "sentencepiece"
        and not vocabulary.merges
        and set(vocabulary.originals) != {bpe.ORIGINAL}
    ):
        contents["tokenizer.model"] = _tokenizer_model(vocabulary, request)
    exact = not vocabulary.extra_rules or bpe.ORIGINAL in vocabulary.originals
    if exact or not contents:
        contents["tokenizer.json"] = _tokenizer_json(vocabulary, request)
    tokenizer_class = "LlamaTokenizer"
    if "tokenizer.json" in contents:
        tokenizer_class = "PreTrainedTokenizerFast"
    files = [OutputFile(folder / name, content) for name, content in contents.items()]
    is_rebuilt = bpe.ORIGINAL not in vocabulary.originals
    return files + settings_files(
        folder, vocabulary.as_matched() if is_rebuilt else vocabulary, tokenizer_class
    )


def as_tokenizer_model(
    folder: Path, vocabulary: Vocabulary, request: Request, *, shared: bool = False
) -> list[OutputFile]:
    """Meta's one tokenizer.model, and Hugging Face's side files for whatever that cannot hold."""
    if vocabulary.kind != "sentencepiece" and not ranks.as_list(vocabulary):
        request.warn(
            "Meta's programs cannot use this tokenizer, which is written as tokenizer.json."
        )
        files = for_hugging_face(folder, vocabulary, request)
    else:
        files = [OutputFile(folder / "tokenizer.model", _tokenizer_model(vocabulary, request))]
        implied = ranks.as_list(vocabulary)
        plain = vocabulary.add_bos and vocabulary.space_after_special and not vocabulary.templates
        plain = plain and not (vocabulary.add_eos or vocabulary.lstrip or vocabulary.rstrip)
        if not (plain or implied == vocabulary):
            files += settings_files(
                folder, vocabulary, "PreTrainedTokenizerFast" if implied else "LlamaTokenizer"
            )
    if (vocabulary.stops or vocabulary.suppressed) and ranks.as_list(vocabulary) != vocabulary:
        generation = {"eos_token_id": vocabulary.end_ids, **side_files.suppression(vocabulary)}
        files.append(OutputFile(folder / "generation_config.json", to_json(generation)))
    for file in files:
        file.shared = shared
    return files


def _write_alone(
    encode: Callable[[Vocabulary, Request], bytes], checkpoint: Checkpoint, request: Request
) -> list[OutputFile]:
    return [OutputFile(request.path, encode(checkpoint.require_vocabulary(), request))]


TARGETS = {
    name: Target(partial(_write_alone, encode), lambda checkpoint, request: {}, holds_weights=False)
    for name, encode in [
        ("tokenizer.model", _tokenizer_model),
        ("tokenizer.bin", _tokenizer_bin),
        ("tokenizer.json", _tokenizer_json),
    ]
}
