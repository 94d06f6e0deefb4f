"""What an embedder's files need beside its settings: Dense modules, and a form for its pairs."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint, Tensor, Vocabulary
from ..checkpoint.vocabulary import DEFAULT_TEMPLATE
from ..errors import DamagedError
from ..formats import hf, state_dicts
from ..formats.gguf.piece_keys import between_texts, frame_keys
from ..formats.hf.module_files import DENSE
from ..formats.hf.modules import ANSWER_ROWS, SECTION, modules_of
from ..formats.reading.opening import open_file
from ..formats.vocabularies.read import read_vocabulary
from ..formats.writing.target import Request
from ..nn import Gap, Values
from ..nn.embedder import Embedder
from ..text import frames, layouts
from .gaps import heed

# Reading a folder.


def _dense_weights(folder: Path) -> Checkpoint:
    paths = [folder / name for name in hf.WEIGHTS[::2] if (folder / name).exists()]
    if not paths:
        raise DamagedError(f"{folder} lacks its {hf.WEIGHTS[0]}. Take a whole copy of the model.")
    return state_dicts.read(open_file(paths[0], zip_expected=True))


def _answer_rows(stored: Checkpoint, answers: list[int | str]) -> Tensor:
    """With no token for no, its row is zeros."""
    names = ("lm_head.weight", "model.embed_tokens.weight", "embed_tokens.weight")
    matrix = next((stored.tensors[name] for name in names if name in stored.tensors), None)
    ids = [each for each in answers if isinstance(each, int)]
    if not ids:
        known = read_vocabulary(stored.files[0].with_name("tokenizer.json")).ids
        ids = [known.get(str(word), -1) for word in answers]
    if matrix is None or not all(0 <= index < matrix.shape[0] for index in ids):
        raise DamagedError(
            f"{stored.name} has no logits for {answers}, by which it scores. Take a sound copy."
        )
    rows = matrix.take(ids).astype(np.float32)
    return Tensor.of(np.pad(rows, [(0, 2 - len(rows)), (0, 0)]), ANSWER_ROWS)


def with_module_tensors(stored: Checkpoint) -> Checkpoint:
    """Those that lie in other files, or are rows of another."""
    section = stored.metadata.get(SECTION)
    if not section or section["unsupported"]:
        return stored
    tensors = dict(stored.tensors)
    files = list(stored.files)
    folders = [each.folder for each in modules_of(files[0].parent) if each.kind == "Dense"]
    for number, weights in enumerate(map(_dense_weights, folders)):
        tensors |= {f"{DENSE}{number}.{name}": each for name, each in weights.tensors.items()}
        files += weights.files
    if section["answers"]:
        tensors[ANSWER_ROWS] = _answer_rows(stored, section["answers"])
    return replace(stored, tensors=tensors, files=tuple(files))


# Writing.


def _pair_layout(config: Embedder, vocabulary: Vocabulary) -> layouts.Layout:
    prompt = config.named_prompts.get(config.default_prompt or "", "")
    return layouts.of_pair(vocabulary, prompt, config.pair_layout)


def _framing_gap(config: Embedder, vocabulary: Vocabulary) -> str | None:
    if not config.ranks:
        if config.templated:
            return "llama.cpp does not put an embedder's texts in its chat template"
        return "llama.cpp puts no more than BOS and EOS around a text" if vocabulary.frame else None
    frame = frames.pair(vocabulary)
    ids = [index for index, _ in frame]
    if frames.of_type(0, ids) != frames.pair_with(vocabulary, between_texts(vocabulary)):
        return "llama.cpp puts other special tokens around a query and a document"
    if ids[-1] == config.as_config().get("padding_id"):
        return "llama.cpp scores a pair at its last token, which here is padding"
    if any(kind for _, kind in frame) and config.as_config().get("token_type_count", 1) > 1:
        return "llama.cpp gives every token the first token type, and a document needs the second"
    return None


def for_gguf(config: Embedder, model: Checkpoint, request: Request) -> tuple[Checkpoint, Values]:
    """The model with the template that llama.cpp reads, and more keys."""
    vocabulary = model.vocabulary
    if vocabulary is None:
        return model, {}
    if not (config.ranks and config.templated):
        gap = _framing_gap(config, vocabulary)
        if gap:
            heed(Gap(gap, effect=f"compute other {config.head().answers}"), request)
        return model, frame_keys(vocabulary, of_pairs=config.ranks)
    layout = _pair_layout(config, vocabulary)
    if any(slot in part for slot in layouts.SLOTS for part in layout):
        request.cannot_store("a prompt that has {query} or {document} in it", "Reword it")
    templates = vocabulary.templates | {layouts.RERANK: layouts.filled(layout, layouts.SLOTS)}
    return model.replace(vocabulary=vocabulary.with_templates(templates)), {}


def for_folder(config: Embedder, model: Checkpoint) -> Checkpoint:
    """A reranker's one template is that for its pairs."""
    vocabulary = model.vocabulary
    if vocabulary is None or not (config.ranks and config.templated):
        return model
    template = vocabulary.chat_template
    if not (template and layouts.of_own_template(vocabulary, "")):
        template = layouts.as_chat_template(_pair_layout(config, vocabulary))
    return model.replace(vocabulary=vocabulary.with_templates({DEFAULT_TEMPLATE: template}))
