"""One output of a conversion: its types, its planned files, and the report on it."""

from collections.abc import Sequence
from dataclasses import replace

from ..calibration.imatrix import Importance
from ..calibration.student import Calibrated
from ..checkpoint import Checkpoint, Tensor
from ..errors import Error, listing
from ..formats import refuse_other_models, side_inputs
from ..formats.cards import CARD
from ..formats.writing.output_set import OutputSet, prepare
from ..formats.writing.target import Request
from ..host import is_worth_compiling
from ..inference.sanity import Sanity
from ..quant import Array, CodedType
from ..translation import canonical_if_sound, embedder_of, family_of, hadamard, runs, scales
from .admission import admit
from .library_planning import LibraryPlanner
from .modelfile import Modelfile
from .options import CalibrationOptions, TypeOptions
from .output_matrix import raised_output
from .planning import Planner
from .recoding import Recoded, method, recoded, without_idle_minimums
from .results import Conversion, ConvertedTensor


def _is_merged_into_codes(tensor: Tensor) -> bool:
    return tensor.storage.original.quantised and tensor.type.endswith("+lora")


class Job:
    def __init__(
        self,
        checkpoint: Checkpoint,
        request: Request,
        types: TypeOptions,
        calibration: CalibrationOptions,
        threads: int,
    ) -> None:
        self.warnings: list[str] = []
        self.request = replace(request, warn=self.warnings.append)
        self.model = canonical_if_sound(checkpoint)
        may_copy = not calibration.runs_model
        self.source, self.target = admit(checkpoint, self.request, may_copy=may_copy)
        if self.request.to == "gguf" and self.source.canonical:
            self.source, keys = hadamard.for_gguf(self.source, keeps=not calibration.are_given)
            self.request = replace(self.request, gguf_keys=keys)
            family = family_of(self.source)
            if family and not (self.request.outtype or types.by_glob or calibration.are_given):
                self.source = scales.for_gguf(self.source, family.of(self.source))
        if self.request.to != "mlx" and self.source.canonical:
            self.source = self.source.replace(tensors=without_idle_minimums(self.source.tensors))
        self._holding = self.target.holding and self.target.holding(self.source)
        self.planner: Planner | LibraryPlanner
        if self._holding:
            self.planner = LibraryPlanner(self.source, self._holding, self.request, types)
        else:
            is_calibrated = calibration.are_given
            self.planner = Planner(self.source, self.target, self.request, types, is_calibrated)
        self.types = self.planner.plan()
        self.free_matrices = self.planner.free_matrices
        self.inputs = [*self.source.files, *side_inputs(self.source)]
        self.importance: Importance = {}
        self.calibrated = Calibrated()
        self.modelfile: Modelfile | None = None
        self.gets_card = False
        self.sanity: Sanity | None = None
        self._written = self.source
        self._notes: list[str] = []
        if self.request.to == "gguf" and self.request.outtype and not types.pure:
            self._protect_output(calibration, threads)

    def _protect_output(self, calibration: CalibrationOptions, threads: int) -> None:
        model = self.source if self.source.canonical else self.model
        planned = self.to_quantise
        free = {name: planned[name] for name in self.free_matrices if name in planned}
        kinds = {name: kind for name, kind in free.items() if name in model.tensors}
        if not (kinds and runs(model)) or embedder_of(model):
            return
        raised = raised_output(model, kinds, threads, is_calibrated=calibration.text is not None)
        if raised:
            self.types[raised.name] = raised.kind
            self.free_matrices.remove(raised.name)
            self._notes.append(raised.reason)

    @property
    def to_quantise(self) -> dict[str, CodedType]:
        kinds = ((name, kind) for name, kind in self.types.items() if isinstance(kind, CodedType))
        return {
            name: kind
            for name, kind in kinds
            if method(self.source.tensors[name].storage, kind) == "quantise"
        }

    @property
    def to_calibrate(self) -> dict[str, CodedType]:
        """Blocks that the target would tear apart could only be rounded again."""
        holding = self._holding
        kinds = self.to_quantise.items()
        return {n: kind for n, kind in kinds if not holding or holding.keeps_blocks(n, kind)}

    def _importance_of(self, name: str) -> Array | None:
        """It is by our columns, which a folder may hold in another order."""
        family = family_of(self.source) if self._holding else None
        view = family.of(self.source).table[name].view if family else None
        return None if view and view.of_columns else self.importance.get(name)

    def _recoded(self) -> Checkpoint:
        arranged = self.target.arrange(self.source.replace(tensors=self.calibrated.tensors))
        changed = {
            name: old
            for name, old in arranged.tensors.items()
            if old.storage is not self.types[name]
        }
        compiled = is_worth_compiling(sum(tensor.size for tensor in changed.values()))
        tensors = {}
        for name, old in changed.items():
            importance = self._importance_of(name) if name in self.importance else None
            kind = self.types[name]
            tensors[name] = recoded(name, old, kind, compiled=compiled, importance=importance)
        return arranged.replace(tensors=tensors)

    def outputs(self) -> OutputSet:
        """The files as they would now be written. No weight is read yet."""
        self._written = self._recoded()
        try:
            files = self.target.write(self._written, self.request)
            if self.gets_card:
                files = [file for file in files if file.path != files[0].path.with_name(CARD)]
            refuse_other_models(files, self.request)
            if self.modelfile:
                files.append(self.modelfile.beside(files[0], self.request))
            return prepare(files, self.inputs, self.request.path)
        except OSError as error:
            raise Error(
                f"cannot write {self.request.path}: {error.strerror}. Choose another place."
            ) from None

    def _tensor_report(self, name: str, dry_run: bool) -> ConvertedTensor:
        old = self.source.tensors[name]
        new = self._written.tensors[name]
        if isinstance(new.source, Recoded):
            error = new.source.error
        else:
            error = self.calibrated.errors.get(name, 0.0)
        how = method(old.storage, new.storage)
        return ConvertedTensor(
            name, old.shape, old.type, new.type, new.nbytes, how, None if dry_run else error
        )

    def _repacking_note(self, tensors: Sequence[ConvertedTensor]) -> list[str]:
        kept = [each for each in tensors if each.method == "repack" and self.source.format == "hf"]
        types = " and ".join(dict.fromkeys(each.type for each in kept))
        if kept:
            return [f"{len(kept)} tensors keep their codes in {types}, and are not rounded again."]
        return []

    def report(self, outputs: OutputSet, *, dry_run: bool) -> Conversion:
        tensors = tuple(self._tensor_report(name, dry_run) for name in self.source.tensors)
        warnings = [*self.warnings, *self.calibrated.warnings]
        twice = [name for name in self.to_quantise if self.source.tensors[name].storage.quantised]
        if twice:
            warnings.append(
                f"{len(twice)} tensors are already quantised ({listing(twice, 2)}), and "
                "quantising them again adds to their error. The original weights would give a "
                "better result."
            )
        merged = [
            name for name in self.to_quantise if _is_merged_into_codes(self.source.tensors[name])
        ]
        if merged:
            warnings.append(
                f"the adapter is merged into {len(merged)} tensors that were already quantised "
                f"({listing(merged, 2)}), so they are rounded twice, and a small change may be "
                "lost. Merge into the original weights; or keep the adapter apart, with `ggmlkit "
                "convert ADAPTER OUT.gguf --base MODEL`."
            )
        if dry_run and outputs.obsolete():
            warnings.append(f"these would make way too: {listing(outputs.obsolete(), 20)}.")
        rounding = max((each.error or 0 for each in tensors if each.method == "repack"), default=0)
        if rounding:
            warnings.append(
                "codes were kept, but scales were rounded to 16 bits: "
                f"the largest relative error is {rounding:.1e}."
            )
        weights = sum(tensor.size for tensor in self.source.tensors.values())
        return Conversion(
            self.request.to,
            tuple(file.path for file in outputs.files),
            outputs.size,
            8 * sum(each.bytes for each in tensors) / weights if weights else None,
            tensors,
            (*self.source.notes, *self._notes, *self._repacking_note(tensors)),
            tuple(dict.fromkeys(warnings)),
            sanity=self.sanity,
        )
