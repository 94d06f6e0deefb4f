"""Which files of a folder are the model, and what its config makes of them."""

import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from ...checkpoint import Checkpoint, File, Tensor
from ...errors import DamagedError
from .. import adapter_files, state_dicts
from ..reading.documents import Document
from ..reading.opening import open_part
from . import modules

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ROTATION = "hadamard_packing.json"
QUANTISER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# They say how the weights are stored, and so hold only for those very bytes.
STORAGE_FILES = (ROTATION, *QUANTISER_FILES)
# In transformers' order of preference.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
INDEXES = WEIGHTS[1::2]
SHARD = re.compile(r"(model|pytorch_model)-\d{5}-of-\d{5}\.(safetensors|bin)")
SAMPLING_KEYS = {
    "temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}  # fmt: skip
_MAY_BE_TIED = (
    "lm_head.weight",
    "embed_out.weight",
    "proj_out.weight",
    "embed_tokens.weight",
    "wte.weight",
)
_USUAL_EMBEDDING = "model.embed_tokens.weight"


def _entry(folder: Path, chosen: Path | None = None) -> Path | None:
    """The index or the single weight file, of the kind that was chosen if one was."""
    names = WEIGHTS if chosen is None else [name for name in INDEXES if chosen.suffix in name]
    if chosen and chosen.name in WEIGHTS:
        return chosen
    return next((folder / name for name in names if (folder / name).exists()), None)


def has_model(folder: Path) -> bool:
    return _entry(folder) is not None or any(
        SHARD.fullmatch(path.name) for path in folder.iterdir()
    )


def _belongs_to_folder(path: Path) -> bool:
    if SHARD.fullmatch(path.name):
        return _entry(path.parent, path) is not None
    return path.name in WEIGHTS and (path.suffix == ".json" or path.with_name(CONFIG).exists())


def read_weight_file(file: File) -> Checkpoint:
    """A torch or safetensors file, or the folder that it is a part of."""
    if _belongs_to_folder(file.path):
        return read_folder(file.path.parent, file.path)
    state = adapter_files.with_config(state_dicts.read(file))
    if adapter_files.is_adapter(state) or not state_dicts.unwrapped(
        state.tensors, _USUAL_EMBEDDING
    ):
        return state
    return _with_config(state) or state.noting(state_dicts.needs_beside("its config.json"))


def read_folder(folder: Path, chosen: Path | None = None) -> Checkpoint:
    entry = _entry(folder, chosen)
    if entry is None:
        raise DamagedError(
            f"{folder} has shards but not their index, {INDEXES[0]}. Download it into that folder."
        )
    if entry.suffix == ".json":
        state = _read_shards(entry)
    else:
        state = state_dicts.read(open_part(entry, 1, 1, zip_expected=True))
    index = entry.with_name(f"{entry.name}.index.json")
    if chosen is None and index.exists():
        state = state.noting(
            f"as in transformers, {entry.name} is taken, and not the shards of {index.name}."
        )
    return _with_config(state) or state.noting(
        f"{folder} has no {CONFIG}, so only tensors are listed."
    )


def _read_shards(path: Path) -> Checkpoint:
    index = Document.read(path).section("weight_map")
    homes = {name: index.need(name, str) for name in index.values}
    names = sorted(set(homes.values()))
    if not names:
        raise DamagedError(f"{path} lists no tensors. Take a sound copy.")
    for name in names:
        parsed = PureWindowsPath(name)  # which knows both kinds of slash
        if parsed.anchor or ".." in parsed.parts or not name.isprintable() or len(name) > 255:
            raise DamagedError(
                f"{path} names {name!r:.80}, which is not a file of its folder. Do not trust it."
            )
    shards = {
        name: state_dicts.read(open_part(path.parent / name, number, len(names), zip_expected=True))
        for number, name in enumerate(names, 1)
    }
    tensors: dict[str, Tensor] = {}
    for name, home in homes.items():
        if name not in shards[home].tensors:
            # Saved once and listed twice. If it is needed, its family says so.
            if name.endswith(_MAY_BE_TIED):
                continue
            raise DamagedError(
                f"{path.parent / home} lacks {name}, which the index puts there. "
                "Take both from one save of the model."
            )
        tensors[name] = shards[home].tensors[name]
    for shard in shards.values():  # transformers loads these too, so they are part of the model
        tensors |= {name: tensor for name, tensor in shard.tensors.items() if name not in homes}
    whole = state_dicts.merged(list(shards.values()))
    return replace(
        whole, tensors=tensors, files=(path, *whole.files), metadata=state_dicts.header_of(whole)
    )


def _with_config(source: Checkpoint) -> Checkpoint | None:
    """The weights with the config.json that lies beside them."""
    path = source.files[0].with_name(CONFIG)
    if not path.exists():
        return None
    config = Document.read(path)
    generation = Document.read(path.with_name(GENERATION_CONFIG), optional=True)
    sampling = {
        ours: generation.need(theirs, float)
        for ours, theirs in SAMPLING_KEYS.items()
        if theirs in generation
    }
    if not generation.get("do_sample", True):
        sampling["temperature"] = 0.0
    if path.with_name(adapter_files.CONFIG).exists():
        source = source.noting(adapter_files.BESIDE)
    documents = {CONFIG: config.values, GENERATION_CONFIG: generation.values}
    for beside in filter(Path.exists, map(path.with_name, STORAGE_FILES)):
        documents[beside.name] = Document.read(beside).values
    section = modules.read(path.parent, config)
    if section:
        documents[modules.SECTION] = section
    return replace(
        source,
        format="hf",
        architecture=config.maybe("model_type", str),
        config=config.scalars(),
        files=(*source.files, path),
        description=f"Hugging Face folder ({source.description})",
        metadata=documents | state_dicts.header_of(source),
        sampling=sampling,
        programs=("mlx-lm" if "quantization" in config else "transformers",),
    )
