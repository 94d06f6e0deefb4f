"""What becomes of a model's vision tower: beside a GGUF, one mmproj for all its types."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..checkpoint import Checkpoint, Tensor
from ..errors import DamagedError, Error, UsageError, listing
from ..formats import gguf
from ..formats.writing.output_set import OutputSet, prepare
from ..formats.writing.target import Request
from ..host import is_worth_compiling
from ..models import families
from ..quant import BF16, F16, F32, LAYOUTS, StorageType
from ..translation import mmproj, projector_of, runs, tower_tensors
from ..translation.hf.parts import is_of_vision
from ..translation.hf.tower import has_processor
from ..translation.projector import Projector
from .job import Job
from .options import TYPE_FIELD
from .recoding import recoded

OWN_TYPES = {"f32": F32, "bf16": BF16, "q8_0": LAYOUTS["ggjt3"]["q8_0"]}  # any other gives f16
_NOT_MULTIPLIED = re.compile(r"_embd\.")


class Mmproj:
    def __init__(self, projector: Projector, jobs: Sequence[Job], out: Path) -> None:
        first = jobs[0].request
        self.projector = projector
        self.source = mmproj.as_stored(projector, jobs[0].model)
        self._inputs = jobs[0].inputs
        self._type = OWN_TYPES.get(first.outtype or "", F16) if len(jobs) == 1 else F16
        named = Path(str(out).replace(TYPE_FIELD, self._type.name))
        self.path = mmproj.usual_path(first.path if len(jobs) == 1 else named)
        self.request = Request(self.path, "gguf", first.warn, self._type.name)

    def _type_of(self, name: str, tensor: Tensor) -> StorageType:
        if name.startswith(mmproj.OF_SOUND):
            return tensor.storage
        is_matrix = len(tensor.shape) == 2 and not _NOT_MULTIPLIED.search(name)
        if not is_matrix or name in self.projector.config.transposed:
            return F32
        if self._type is F16 and tensor.storage is OWN_TYPES["q8_0"]:  # f16 would add only bytes
            return tensor.storage
        return F16 if tensor.width % self._type.block else self._type

    def outputs(self) -> OutputSet:
        tensors = self.source.tensors
        compiled = is_worth_compiling(sum(tensor.size for tensor in tensors.values()))
        written = {
            name: recoded(name, tensor, self._type_of(name, tensor), compiled=compiled)
            for name, tensor in tensors.items()
        }
        files = gguf.write_model(replace(self.source, tensors=written), {}, self.request)
        return prepare(files, self._inputs, self.path)


def _writable(model: Checkpoint, request: Request) -> Projector | None:
    """A tower that cannot be written does not stop the language model, unless it was asked for.

    But one that is damaged does, if the folder is meant to take pictures.
    """
    try:
        projector = projector_of(model)
        gaps = list(mmproj.runtime_gaps(projector, model)) if projector else []
        if projector:
            mmproj.as_stored(projector, model)
    except Error as error:
        if model.mmproj or isinstance(error, UsageError):
            raise
        if isinstance(error, DamagedError) and has_processor(model):
            raise DamagedError(
                f"{error} Or give --no-mmproj for the language model alone."
            ) from None
        request.warn(f"no mmproj is written, so the result takes only text: {error}")
        return None
    grave = [gap.cause for gap in gaps if not gap.is_minor]
    if grave and not request.lossy:
        request.warn(
            f"no mmproj is written, so the result takes only text: {grave[0]}. "
            "--lossy writes one that only ggmlkit runs rightly."
        )
        return None
    for gap in gaps:
        request.warn(f"{gap.cause}. ggmlkit heeds it.")
    return projector


def refuse_lost_changes(model: Checkpoint, job: Job, *, has_mmproj: bool) -> None:
    """An adapter's changes to a tower are merged, or left out only on request."""
    if model.lineage is None:
        return
    family = families()[model.architecture or ""]
    request = job.request
    unwritten = [] if job.target.holds_parts and request.keeps_parts else list(model.lineage.towers)
    if has_mmproj:
        unwritten = [name for name in unwritten if not is_of_vision(family, name)]
    lost = listing([*model.lineage.left_out, *unwritten], 2)
    if lost and not request.keeps_parts:
        request.warn(f"the adapter's changes to a tower are left out: {lost}.")
    elif lost:
        remedy = "Merge it into the whole model, or give --no-mmproj for the language model alone"
        request.cannot_store(f"the adapter's changes to a tower ({lost})", remedy)


def plan_mmproj(jobs: Sequence[Job], out: Path) -> Mmproj | None:
    job = jobs[0]
    model = job.model
    request = job.request
    if not (runs(model) and job.source.tensors):
        return None
    projector = None
    if request.keeps_parts and request.to == "gguf":
        projector = _writable(model, request)
    elif request.keeps_parts and not job.target.holds_parts and tower_tensors(model):
        request.warn(
            f"{request.to} has no place for a vision tower, so the result takes only text."
        )
    beside = mmproj.usual_path(model.files[0]) if model.files else None
    if request.keeps_parts and not model.mmproj and beside and beside.exists():
        request.warn(f"the result takes only text. For pictures too, give --mmproj {beside}.")
    refuse_lost_changes(model, job, has_mmproj=projector is not None)
    return Mmproj(projector, jobs, out) if projector else None
