"""What there is to say of a vision tower: a model's own, or an mmproj by itself."""

from typing import Any

from ..checkpoint import Checkpoint
from ..errors import DamagedError, Error
from ..translation import mmproj, projector_of, runs
from ..translation.projector import Projector


def tower_in(model: Checkpoint) -> Projector | None:
    if mmproj.is_mmproj(model):
        return mmproj.read(model, None)
    return projector_of(model) if runs(model) else None


def described(model: Checkpoint) -> tuple[dict[str, Any] | None, list[str]]:
    """And the notes on it."""
    try:
        projector = tower_in(model)
    except Error as error:
        return None, [str(error)]
    if projector is None:
        return None, []
    tensors = (projector.stored or projector).tensors.values()
    description = {
        "architecture": projector.config.name,
        "for": projector.config.families,
        "config": projector.config.as_config(),
        "parameters": sum(tensor.size for tensor in tensors),
        "bytes": sum(tensor.file_bytes or tensor.nbytes for tensor in tensors),
    }
    return description, list(projector.notes)


def require_whole_for_llama_cpp(projector: Projector) -> None:
    """The rows that ggmlkit can do without are those that it takes from the language model."""
    missing = [name for name in projector.config.table if name not in projector.tensors]
    if projector.stored and missing:
        raise DamagedError(
            f"llama.cpp does not load {projector.name}: it lacks {missing[0]}. Mend it with: "
            "ggmlkit convert MODEL.gguf OUT.gguf --mmproj THIS.gguf"
        )
