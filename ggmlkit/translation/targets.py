"""The formats that each family can be written in."""

from .. import formats
from ..checkpoint import Checkpoint
from ..formats.hf.modules import home_of
from ..formats.writing.target import Request, Target
from ..models import Family, families
from . import ggml, gguf, hf, native, ollama
from .libraries import compressed, mlx
from .reading import canonical_if_sound, family_of

LIBRARIES = ("mlx", "compressed-tensors")
FORMATS = list(dict.fromkeys(["gguf", *native.TARGETS["llama"], *formats.TARGETS, *LIBRARIES]))


def targets_of(family: Family) -> dict[str, Target]:
    by_tables = {"gguf": gguf.target(family), "ggml": ggml.target(family), "hf": hf.target(family)}
    by_tables |= {"mlx": mlx.target(family), "compressed-tensors": compressed.target(family)}
    found = {name: target for name, target in by_tables.items() if target}
    found |= native.TARGETS.get(family.name, {})
    return {name: found[name] for name in FORMATS if name in found}


def all_targets() -> list[tuple[str, Target]]:
    of_families = [item for family in families().values() for item in targets_of(family).items()]
    return [*formats.TARGETS.items(), *of_families]


def copier(to: str, checkpoint: Checkpoint) -> Target:
    """What writes a model in its file's own terms."""
    family = family_of(canonical_if_sound(checkpoint)) if to == "gguf" else None
    return gguf.copier(family) if family else formats.TARGETS[to]


def is_fit_to_copy(checkpoint: Checkpoint, request: Request) -> bool:
    """Whether the target's program reads a model's file as it stands, and all is wanted."""
    stored = checkpoint.stored
    if stored is None:
        return False
    if stored.format == "gguf":
        _, causes, towers = ollama.as_upstream(stored)
        return request.keeps_parts if towers else not causes
    if stored.format == "hf" and home_of(stored.files[0].parent) != stored.files[0].parent:
        return False  # its modules lie above it
    if hf.is_quantised_folder(checkpoint):
        return request.keeps_parts and not request.outtype  # a copy could not retype its codes
    if request.outtype not in (None, "f32", "f16", "bf16"):  # only a family packs its blocks
        return stored.format != "hf"
    return not hf.is_from_mlx(stored) and (request.keeps_parts or not hf.part_tensors(checkpoint))
