"""Rotated weights, as a GGUF's prism.hadamard keys and a folder's hadamard_packing.json say."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..checkpoint.rotation import Rotation, Unrotated
from ..formats.reading.documents import Document
from ..nn import Architecture, Keys
from ..quant import Array

PREFIX = "prism.hadamard."
TRANSFORM = "normalized-sylvester-walsh-hadamard"
AXIS = "input-last-dimension"
_SIGN_MODES = ("identity", "explicit")
# What llama.cpp rotates the inputs of.
_FAMILIES = ("llama", "mixtral", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
_MATRICES = re.compile(
    r"(token_embd|output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out"
    r"|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps))\.weight"
)


class Folding(NamedTuple):
    names: list[str]  # ours
    block: int
    signs: Mapping[int, list[int]] | None  # by the width of a matrix
    in_folder_order: bool  # columns that we reorder were rotated in a folder's order


def from_gguf(keys: Keys) -> Folding:
    """`keys` are those under the prefix."""
    keys.expect("version", 1, 2)
    keys.expect("transform", TRANSFORM)
    keys.expect("axis", AXIS)
    keys.expect("sign_mode", *_SIGN_MODES)
    keys.get("tied_output", False)
    values = keys.items("sign_values", int)
    signs = {}
    for width in keys.items("sign_widths", int):
        signs[width] = values[:width]
        values = values[width:]
    names = keys.items("weight_names", str) + keys.items("inverse_weight_names", str)
    is_signed = keys.get("sign_mode", "") == "explicit"
    folding = Folding(
        names,
        keys.size("block_size"),
        signs if is_signed else None,
        keys.get("gdn_v_grouped", False),
    )
    keys.unsupported += [f"ggmlkit does not know its {PREFIX}{key}" for key, _ in keys.unread()]
    return folding


def from_folder(manifest: Keys, ours: Mapping[str, str], config: Architecture) -> Folding:
    """`ours` spells each of the manifest's names as a folder of the language model alone would."""
    manifest.expect("schema_version", 1, 2, 3)
    manifest.expect("kind", "hadamard-weight-fold")
    manifest.expect("status", "requires-matching-runtime")
    transform = manifest.part("transform", manifest.get("transform", {}))
    transform.expect("name", "normalized-signed-sylvester-walsh-hadamard")
    transform.expect("sign_mode", *_SIGN_MODES)
    listed = set()
    for record in manifest.sections("tensors"):
        if record.get("axis", -1) != -1:
            manifest.unsupported.append("its Hadamard rotation is not of the last axis")
        listed.add(ours[record.need("name", str)])
    groups: list[tuple[set[str | None], tuple[str, ...]]]
    groups = [({row.hf}, (name,)) for name, row in config.table.items()]
    groups += [(set(packing.theirs), packing.ours) for packing in config.packings()]
    whole = [(theirs, names) for theirs, names in groups if theirs <= listed]
    rest = listed.difference(*(theirs for theirs, _ in whole))
    stated = manifest.section("signs")
    signs = {int(width): stated.items(width, int) for width in stated.values if width.isdecimal()}
    is_signed = transform.get("sign_mode", "") == "explicit"
    names = [*(name for _, names in whole for name in names), *sorted(rest)]
    return Folding(names, transform.size("block_size"), signs if is_signed else None, True)


def manifest_names(manifest: Document) -> list[str]:
    return [record.need("name", str) for record in manifest.sections("tensors")]


def fault(folding: Folding, tensors: Mapping[str, Tensor]) -> str | None:
    if folding.block.bit_count() != 1:
        return f"its Hadamard blocks have {folding.block} values, which is no power of two"
    for name in folding.names:
        if name not in tensors or len(tensors[name].shape) < 2:
            return f"its Hadamard rotation is of {name:.80}, which is no whole matrix of it"
        width = tensors[name].width
        if width % folding.block:
            return f"the rows of {name} are not whole Hadamard blocks of {folding.block}"
        signs = [1] * width if folding.signs is None else folding.signs.get(width, [])
        if len(signs) != width or not set(signs) <= {1, -1}:
            return f"its Hadamard rotation has no signs for the {width} inputs of {name}"
    return None


def unrotated(
    folding: Folding, config: Architecture, tensors: Mapping[str, Tensor], *, from_folder: bool
) -> dict[str, Tensor]:
    @cache
    def rotation(width: int, order: tuple[int, ...]) -> Rotation:
        signs = np.ones(width) if folding.signs is None else np.array(folding.signs[width])
        return Rotation(folding.block, signs.astype(np.float32), np.array(order) if order else None)

    found = dict(tensors)
    for name in folding.names:
        stored = tensors[name]
        view = config.table[name].view
        order: tuple[int, ...] = ()
        if view and view.of_columns and folding.in_folder_order:
            order = tuple(view.apply(Tensor.of(np.arange(stored.width)[None])).numpy()[0].tolist())
            stored = view.undo(stored) if from_folder else stored
        found[name] = Unrotated(stored, rotation(stored.width, order)).tensor()
    return found


def _keys(rotations: Mapping[str, Rotation], *, is_tied: bool) -> dict[str, Any]:
    signs: dict[int, Array] = {len(each.signs): each.signs for each in rotations.values()}
    is_signed = any((each < 0).any() for each in signs.values())
    has_tied_output = is_tied and EMBEDDING in rotations
    keys: dict[str, Any] = {
        "version": 2 if has_tied_output else 1,
        "tied_output": has_tied_output or None,
        "block_size": next(iter(rotations.values())).block,
        "transform": TRANSFORM,
        "axis": AXIS,
        "sign_mode": "explicit" if is_signed else "identity",
        "weight_names": [name for name in rotations if name != EMBEDDING],
        "inverse_weight_names": [EMBEDDING] if EMBEDDING in rotations else None,
        "gdn_v_grouped": any(each.order is not None for each in rotations.values()) or None,
    }
    if is_signed:
        keys["sign_widths"] = np.array(list(signs), np.int32)
        keys["sign_values"] = np.concatenate(list(signs.values())).astype(np.int32)
    return {PREFIX + key: value for key, value in keys.items()}


def for_gguf(model: Checkpoint, *, keeps: bool) -> tuple[Checkpoint, dict[str, Any]]:
    """The tensors to write, and the keys that go with them.

    Where it `keeps` the rotation, nothing is rounded again.
    """
    stale: dict[str, Any] = {key: None for key in model.metadata if str(key).startswith(PREFIX)}
    sources = {
        name: tensor.source
        for name, tensor in model.tensors.items()
        if isinstance(tensor.source, Unrotated) and _MATRICES.fullmatch(name)
    }
    if not (keeps and model.architecture in _FAMILIES and sources.keys() - {EMBEDDING}):
        return model, stale
    rotations = {name: source.rotation for name, source in sources.items()}
    as_stored = model.replace(tensors={name: source.base for name, source in sources.items()})
    return as_stored, stale | _keys(rotations, is_tied=OUTPUT not in model.tensors)
