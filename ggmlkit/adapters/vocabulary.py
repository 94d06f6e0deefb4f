"""The tokenizer and chat template that an adapter was trained with, which its folder holds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..checkpoint import Checkpoint, Vocabulary
from ..errors import Error
from ..formats import adapter_files, cards
from ..formats.reading.documents import Document
from ..formats.vocabularies import side_files
from ..formats.vocabularies.finding import fitted
from ..formats.vocabularies.read import STANDARD_NAMES, read_vocabulary
from ..formats.vocabularies.tokenizer_json import with_own_merges
from ..translation import family_of, tokenizer_needs


def _folders(adapter: Checkpoint) -> list[Path]:
    if adapter_files.CONFIG not in adapter.metadata:
        return []
    own = adapter.files[0].absolute().parent
    return [own, own.parent] if cards.TRAINER_CHECKPOINT.fullmatch(own.name) else [own]


def _continuing(base: Vocabulary, trained: Vocabulary) -> Vocabulary:
    """What only the base's config says, such as its stops, goes on holding for the tokens that
    stayed.
    """
    kept = [
        index
        for index in base.end_ids
        if trained.tokens[index : index + 1] == base.tokens[index : index + 1]
    ]
    stops = dict.fromkeys(index for index in (*trained.stops, *kept) if index != trained.eos)
    roles = {
        role: getattr(base, role)
        for role in ("bos", "eos", "unk", "pad")
        if getattr(trained, role) is None
    }
    return replace(
        trained,
        **{
            role: index
            for role, index in roles.items()
            if index is not None and index < len(trained)
        },
        stops=tuple(stops),
        suppressed=trained.suppressed
        or tuple(index for index in base.suppressed if index < len(trained)),
    ).with_templates(trained.templates or base.templates)


def _trained_with(model: Checkpoint, adapter: Checkpoint) -> Vocabulary | None:
    own = model.vocabulary
    folders = _folders(adapter)
    paths = (folder / name for folder in folders for name in STANDARD_NAMES)
    path = next(filter(Path.exists, paths), None)
    if path is None:
        found = (side_files.chat_templates(folder, Document({}, folder)) for folder in folders)
        templates = next(filter(None, found), None)
        return own.with_templates(templates) if own and templates else None
    vocabulary = read_vocabulary(path)
    family = family_of(model)
    vocabulary = fitted(vocabulary, tokenizer_needs(model))
    if family and family.tokenizer.merged_pieces:
        vocabulary = with_own_merges(vocabulary)
    return _continuing(own, vocabulary) if own else vocabulary


def with_tokenizer(model: Checkpoint, adapters: Sequence[Checkpoint]) -> Checkpoint:
    found = [(adapter, _trained_with(model, adapter)) for adapter in adapters]
    others = [
        (adapter, trained) for adapter, trained in found if trained and trained != model.vocabulary
    ]
    if not others:
        if (
            model.vocabulary
            and len(model.vocabulary) != model.config["vocab_size"]
            and "vocab_size" in model.overrides
        ):
            raise Error(
                f"the adapter has {model.config['vocab_size']:,} tokens and its base "
                f"{len(model.vocabulary):,}, but its folder holds no tokenizer. "
                "Name the one that it was trained with, with --tokenizer."
            )
        return model
    adapter, trained = others[0]
    rival = next((other for other, theirs in others if theirs != trained), None)
    if rival:
        raise Error(
            f"{adapter.name} and {rival.name} have different tokenizers. "
            "Choose one with --tokenizer."
        )
    note = f"the tokenizer and chat template are those that were saved with {adapter.name}."
    result = replace(
        model, vocabulary=trained, tokenizer_fault=None, files=(*model.files, *trained.files)
    )
    return result.noting(note, *(each for each in trained.notes if each not in model.notes))
