"""A multimodal folder, from a language model and the tower of an mmproj."""

from ...checkpoint import Checkpoint, Vocabulary
from ...checkpoint.vocabulary import DEFAULT_TEMPLATE
from ...formats import hf
from ...formats.reading.documents import Document, to_json
from ...formats.vocabularies.side_files import TEMPLATES
from ...formats.writing.output import OutputFile
from ...nn import Values
from ...nn.rules import Whole
from ...nn.tower import PROCESSOR, Tower
from .config import TEXT, TIED, stored_paths, with_paths
from .tower import PICTURES_FILE, PROCESSOR_FILE

TOKENIZER_FILE = "tokenizer_config.json"


def whole_of(tower: Tower, model: Checkpoint) -> Whole:
    return next(whole for whole in tower.wholes if whole.family == model.architecture)


def _text_config(whole: Whole, model: Checkpoint, alone: Values) -> Values:
    text = {key: value for key, value in alone.items() if key != "architectures"}
    text["model_type"] = whole.text_type or text["model_type"]
    if "rope_sections" in model.config:
        sections = {"mrope_section": model.config["rope_sections"][:3]}
        text["rope_parameters"] = text["rope_scaling"] = text["rope_parameters"] | sections
    return text


def whole_documents(tower: Tower, model: Checkpoint, alone: Values) -> dict[str, Values]:
    """`alone` is the config.json of the language model by itself."""
    whole = whole_of(tower, model)
    ids = model.vocabulary.ids if model.vocabulary else {}
    paths: Values = {"architectures": [whole.class_name], "model_type": whole.model_type}
    paths |= stored_paths(tower)
    paths |= {key: ids[token] for key, token in tower.token_keys.items() if token in ids}
    config = with_paths({TEXT: _text_config(whole, model, alone), TIED: alone[TIED]}, paths)
    processor = tower.processor_keys()
    pictures = config.pop(PROCESSOR) | {"processor_class": processor["processor_class"]}
    return {hf.CONFIG: config, PICTURES_FILE: pictures, PROCESSOR_FILE: processor}


def _with_token_roles(file: OutputFile, tower: Tower, vocabulary: Vocabulary) -> OutputFile:
    if file.path.name != TOKENIZER_FILE or not tower.token_roles:
        return file
    roles = {role: token for role, token in tower.token_roles.items() if token in vocabulary.ids}
    keys = Document.parse((file.content or b"").decode(), TOKENIZER_FILE).values
    return OutputFile(file.path, to_json({**keys, **roles, "extra_special_tokens": roles}))


def for_processor(
    files: list[OutputFile], tower: Tower, vocabulary: Vocabulary
) -> list[OutputFile]:
    """It asks the tokenizer for a picture's tokens, and reads templates only from files."""
    folder = files[0].path.parent
    found = {file.path: _with_token_roles(file, tower, vocabulary) for file in files}
    for name, template in vocabulary.templates.items():
        place = "chat_template" if name == DEFAULT_TEMPLATE else f"{TEMPLATES}/{name}"
        if name.isidentifier():
            path = folder / f"{place}.jinja"
            found.setdefault(path, OutputFile(path, template.encode()))
    return list(found.values())
