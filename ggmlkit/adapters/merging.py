"""A base with its adapters merged in.

Nothing is computed until rows are read, and other tensors stay as they are.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.checkpoint import Lineage
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..checkpoint.sources import Computed
from ..errors import UnsupportedError
from ..formats import adapter_files
from ..formats.gguf.model_keys import RESCALED
from ..host import is_worth_compiling
from ..nn import Architecture
from ..quant import F32, Bytes, decoded_type
from ..translation import require_canonical, tower_tensors
from . import reading
from .adapted import Adapted
from .changes import Adapter, Change, LowRank, NewRows, Offset, Replacement, misfit
from .places import Places
from .towers import merged_towers
from .vocabulary import with_tokenizer


def _with_new_rows(matrix: Tensor, change: NewRows) -> Tensor:
    places = np.array(change.rows)
    new = change.values.numpy()

    def rows(start: int, stop: int) -> Bytes:
        values = matrix.rows(start, stop).astype(np.float32)
        inside = (start <= places) & (places < stop)
        values[places[inside] - start] = new[inside]
        return F32.encode(values)

    storage = decoded_type(f"{matrix.type}+lora", matrix.storage.bits, matrix.storage)
    return Tensor(
        matrix.shape,
        storage,
        Computed(matrix.source.count, rows),
        matrix.source_name,
        matrix.nbytes,
    )


class Merger:
    """The base's tensors, as adapters change them one after another."""

    def __init__(self, base: Checkpoint, config: Architecture) -> None:
        self.config = config
        self.tensors = dict(base.tensors)
        self._compiled = is_worth_compiling(sum(tensor.size for tensor in base.tensors.values()))
        self._replaced: dict[str, tuple[Checkpoint, Tensor]] = {}

    def _untie_for(self, stored: Checkpoint, change: Change, ours: str) -> None:
        """While training, a change to one of two tied matrices left the other as it was."""
        if OUTPUT not in self.tensors and (
            ours == OUTPUT or (ours == EMBEDDING and not change.shared)
        ):
            if OUTPUT not in self.config.table:
                raise misfit(
                    stored,
                    change.key,
                    "would part the embedding from the output, which this family ties",
                )
            self.tensors[OUTPUT] = replace(self.tensors[EMBEDDING], source_name="")

    def tie_if_equal(self) -> None:
        """PEFT saves a tied matrix, and what was trained of it, under both its names."""
        if OUTPUT not in self.tensors:
            return
        output = self.tensors[OUTPUT]
        embedding = self.tensors[EMBEDDING]
        if output.shape == embedding.shape and all(
            np.array_equal(output.rows(*tile), embedding.rows(*tile)) for tile in output.tiles()
        ):
            del self.tensors[OUTPUT]

    def _require(self, stored: Checkpoint, change: Change, places: Places) -> None:
        self._untie_for(stored, change, places.all_ours(change.target)[0])
        if not self.tensors.keys() >= set(places.all_ours(change.target)):
            raise misfit(
                stored, change.key, f"is for {change.target}, which this model does not have"
            )

    def resize(self, adapter: Adapter) -> None:
        """A saved embedding has the rows of the vocabulary that was trained."""
        places = Places(self.config, canonical=adapter.canonical)
        for change in adapter.changes:
            if (
                isinstance(change, Replacement)
                and places.ours(change.target) == EMBEDDING
                and change.values.size
            ):
                self.config = self.config.changed(vocab_size=(*change.values.shape, 1)[0])

    def replace(self, stored: Checkpoint, adapter: Adapter) -> None:
        places = Places(self.config, canonical=adapter.canonical)
        for change in (each for each in adapter.changes if isinstance(each, Replacement)):
            self._require(stored, change, places)
            if change.values.shape != (shape := places.stored_shape(change.target)):
                raise misfit(
                    stored,
                    change.key,
                    f"is {list(change.values.shape)}, and the model's is {list(shape)}",
                )
            earlier, values = self._replaced.setdefault(change.target, (stored, change.values))
            if not values.same_bytes(change.values):
                raise UnsupportedError(
                    f"{earlier.name} and {stored.name} each have their own {change.target}, and "
                    "only one can be used. Apply them one at a time."
                )
            self.tensors |= places.replaced(self.tensors, change.target, change.values)

    def _offset(self, stored: Checkpoint, change: Offset, places: Places) -> None:
        if change.values.shape != (shape := places.stored_shape(change.target)):
            raise misfit(
                stored, change.key, f"is {list(change.values.shape)}, and the bias is {list(shape)}"
            )
        for name, offset in places.replaced(self.tensors, change.target, change.values).items():
            self.tensors[name] = Tensor.of(
                self.tensors[name].numpy() + change.scale * offset.numpy(), name
            )

    def _new_rows(self, stored: Checkpoint, change: NewRows, places: Places) -> None:
        name = places.all_ours(change.target)[0]
        shape = places.shape(change.target)
        inside = all(0 <= row < shape[0] for row in change.rows)
        if (
            name not in (EMBEDDING, OUTPUT)
            or not inside
            or change.values.shape != (len(change.rows), shape[-1])
        ):
            raise misfit(
                stored, change.key, f"and its trainable_token_indices are no rows of {list(shape)}"
            )
        self.tensors[name] = _with_new_rows(self.tensors[name], change)

    def _require_shape(self, stored: Checkpoint, change: LowRank, places: Places) -> None:
        up = change.up.shape
        down = change.down.shape
        shape = places.shape(change.target)
        wanted = (1, *shape) if len(shape) == 1 and places.canonical else shape
        if up[:-2] != down[:-2] or up[-1] != down[-2] or (*up[:-1], down[-1]) != wanted:
            product = f"{list(up)} times {list(down)}"
            raise misfit(
                stored,
                change.key,
                f"and its partner give {product}, and {change.target} is {list(shape)}",
            )
        if change.magnitudes and change.magnitudes.size != (
            down[-1] if change.of_columns else change.up.source.count
        ):
            raise misfit(
                stored, change.key, f"has {change.magnitudes.size} magnitudes for {list(shape)}"
            )

    def add(self, stored: Checkpoint, adapter: Adapter) -> None:
        places = Places(self.config, canonical=adapter.canonical)
        products = dict[str, LowRank]()
        for change in adapter.changes:
            if not isinstance(change, Replacement):
                self._require(stored, change, places)
            if isinstance(change, LowRank):
                self._require_shape(stored, change, places)
                if products.setdefault(change.target, change) is not change:
                    raise misfit(stored, change.key, f"is the second change to {change.target}")
            elif isinstance(change, Offset):
                self._offset(stored, change, places)
            elif isinstance(change, NewRows):
                self._new_rows(stored, change, places)
        for name, origins, changes in places.located(products):
            self.tensors[name] = Adapted(
                self.tensors[name], origins, changes, self._compiled
            ).tensor()


def _summary(stored: Checkpoint, adapter: Adapter, scale: float) -> str:
    ranks = [change.up.width for change in adapter.changes if isinstance(change, LowRank)]
    saved = len(adapter.changes) - len(ranks)
    parts = []
    if ranks:
        low = min(ranks)
        high = max(ranks)
        span = str(low) if low == high else f"{low} to {high}"
        parts.append(f"{len(ranks)} low-rank changes of rank {span}")
    if saved:
        parts.append(f"{saved} saved tensors")
    at_scale = "" if scale == 1 else f" at scale {scale:g}"
    return f"applied the adapter {stored.name}{at_scale}: {' and '.join(parts)}."


def validated_base(base: Checkpoint) -> tuple[Architecture, Checkpoint]:
    family, base = require_canonical(base, "apply an adapter to")
    if base.metadata.get(RESCALED):
        raise UnsupportedError(
            f"{base.name} was rescaled when it was calibrated, so an adapter that was trained on "
            "the original does not fit it. Give the original with --lora, and calibrate in the "
            "same command."
        )
    return family.validated(base, "apply an adapter to"), base


def merged(
    base: Checkpoint, adapters: Sequence[tuple[Checkpoint, float]], *, tokenizers: bool = True
) -> Checkpoint:
    """Saved tensors come first, so that no adapter's product is lost under another's tensor."""
    config, base = validated_base(base)
    merger = Merger(base, config)
    found = [
        (stored, reading.read(replace(stored, readings=base.readings), config, scale))
        for stored, scale in adapters
    ]
    for _, adapter in found:
        merger.resize(adapter)
    for stored, adapter in found:
        merger.replace(stored, adapter)
    tensors = merger.tensors
    is_tied = OUTPUT not in base.tensors
    if is_tied:
        merger.tie_if_equal()
    for stored, adapter in found:
        merger.add(stored, adapter)
    if is_tied:
        merger.tie_if_equal()
    mismatch = merger.config.table.mismatch(tensors)
    if mismatch:
        raise misfit(found[0][0], "its embedding", f"has another vocabulary, for which {mismatch}")

    resized = {
        key: value
        for key, value in merger.config.as_config().items()
        if value != base.config.get(key)
    }
    earlier = base.lineage or Lineage(base, (), {}, ())
    of_towers = [change for _, adapter in found for change in adapter.of_towers]
    towers, unplaced = merged_towers(tower_tensors(base) if of_towers else {}, of_towers)
    lineage = Lineage(
        earlier.base,
        (*earlier.adapters, *(stored for stored, _ in found)),
        {**earlier.towers, **towers},
        (*earlier.left_out, *unplaced),
    )
    doubts = dict.fromkeys(
        [*base.doubts, *(each for _, adapter in found for each in adapter.doubts)]
    )
    result = base.replace(tensors=tensors, config=resized)
    result = replace(result, lineage=lineage, doubts=tuple(doubts))
    if any(stored.files[0].parent == base.files[0].parent for stored, _ in adapters if base.files):
        result = replace(
            result, notes=tuple(note for note in result.notes if note is not adapter_files.BESIDE)
        )
    for (stored, adapter), (_, scale) in zip(found, adapters):
        notes = [note for note in stored.notes if not isinstance(note, adapter_files.Identity)]
        result = replace(
            result, files=(*result.files, *stored.files), checks=(*result.checks, *stored.checks)
        )
        result = result.noting(*notes, _summary(stored, adapter, scale), *adapter.notes)
    if is_tied and OUTPUT in tensors:
        result = result.noting(
            "the adapter treats the embedding and the output differently, so they are no longer "
            "tied."
        )
    return with_tokenizer(result, [stored for stored, _ in adapters]) if tokenizers else result
