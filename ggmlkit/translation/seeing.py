"""A model's vision tower: that of the mmproj that was given with it, or else its folder's own."""

from ..checkpoint import Checkpoint, Tensor
from .hf import part_tensors
from .hf.tower import given_tower, in_folder, read_tower
from .mmproj import require_mmproj, usual_path
from .projector import Projector
from .reading import read


def projector_of(model: Checkpoint) -> Projector | None:
    """For a canonical checkpoint. It raises for a tower that ggmlkit cannot compute."""
    return given_tower(model, model.mmproj) if model.mmproj else read_tower(model)


def tower_tensors(model: Checkpoint) -> dict[str, Tensor]:
    """Those that an adapter may change beside the language model's, under a folder's names."""
    return in_folder(given_tower(model, model.mmproj)) if model.mmproj else part_tensors(model)


def projector_near(model: Checkpoint) -> Projector | None:
    """A model's own, or else that of the mmproj that lies beside it under the usual name."""
    found = projector_of(model)
    beside = usual_path(model.files[0]) if model.files else None
    if found is None and beside and beside.is_file():
        return given_tower(model, require_mmproj(read(beside)))
    return found
