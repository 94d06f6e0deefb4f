"""Each matrix's type, for the least loss within a budget.

A matrix's loss at a type is its rounding error there, weighted by its inputs, times how much the
model minds such error. That is measured by rounding some matrices and no others. Those of one kind
at a similar depth are measured together, so the number of runs does not grow with the layers.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import layer_of, without_layer
from ..comparison.outputs import Gaps
from ..host import is_worth_compiling
from ..inference import Model
from ..quant import F32, LAYOUTS, Array, Bytes, CodedType, StorageType
from .encoding import encode
from .imatrix import Importance
from .saved import Record, Saved
from .scratch import Scratch

CANDIDATES = (
    "iq1_s", "tq1_0", "iq1_m", "iq2_xxs", "tq2_0", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s",
    "q3_k", "iq4_xs", "q4_k", "iq4_nl", "q4_0", "q5_k", "q5_0", "q6_k", "q8_0",
)  # fmt: skip
PROBE = LAYOUTS["ggjt3"]["q4_0"]
PROBE_SEQUENCES = 6
PROBE_LENGTH = 128
MIDDLE_DEPTHS = 4  # the first two layers and the last stand alone
SAMPLED_ROWS = 16  # of each matrix, whose error is measured


class Option(NamedTuple):
    kind: StorageType
    bytes: int
    loss: float


def candidates(tensor: Tensor, types: Mapping[str, StorageType]) -> list[CodedType]:
    """Smallest first."""
    offered = (types.get(name) for name in CANDIDATES)
    coded = [kind for kind in offered if isinstance(kind, CodedType)]
    return [kind for kind in coded if tensor.width % kind.block == 0]


def probe_groups(names: Sequence[str], layers: int) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        layer = layer_of(name) or 0
        alone = layer < 2 or layer == layers - 1
        depth = -1 - layer if alone else (layer - 2) * MIDDLE_DEPTHS // (layers - 3)
        groups[without_layer(name), depth].append(name)
    return list(groups.values())


def scratch_bytes(checkpoint: Checkpoint, names: Sequence[str]) -> int:
    """The original's outputs, and the largest group of matrices as floats."""
    if not names:
        return 0
    outputs = PROBE_SEQUENCES * PROBE_LENGTH * checkpoint.config["vocab_size"]
    groups = probe_groups(names, checkpoint.config["layer_count"])
    weights = max(sum(checkpoint.tensors[name].size for name in group) for group in groups)
    return 4 * int(outputs + 2 * weights)


def _sample(tensor: Tensor, importance: Array | None) -> tuple[Array, Array]:
    """Some of its rows, and what each column counts for."""
    spacing = max(1, tensor.source.count // SAMPLED_ROWS)
    rows = tensor.take(range(0, tensor.source.count, spacing)).astype(np.float32)
    if importance is None:
        return rows, np.ones((1, tensor.width), np.float32)
    return rows, importance.mean(axis=0, keepdims=True)


def _relative_error(
    kind: CodedType, rows: Array, importance: Array, *, searched: bool, compiled: bool
) -> float:
    miss = (
        kind.decode(encode(kind, rows, importance if searched else None, compiled=compiled)) - rows
    )
    return float((importance * miss * miss).sum() / ((importance * rows * rows).sum() or 1))


def _probed(
    checkpoint: Checkpoint, names: list[str], scratch: Scratch, *, compiled: bool
) -> Checkpoint:
    """With those matrices rounded.

    They are kept as floats, or the activations would be rounded too.
    """

    def rounded(rows: Array) -> Bytes:
        assert isinstance(PROBE, CodedType)
        return F32.encode(PROBE.decode(encode(PROBE, rows, None, compiled=compiled)))

    return scratch.rewritten(checkpoint, names, F32, rounded)


class Probes:
    """Runs of the model with some matrices rounded."""

    def __init__(self, model: Checkpoint, sequences: Array, scratch: Scratch, threads: int) -> None:
        self._model = model
        self._scratch = scratch
        self._threads = threads
        self._compiled = is_worth_compiling(sum(tensor.size for tensor in model.tensors.values()))
        spacing = max(1, len(sequences) // PROBE_SEQUENCES) | 1  # odd, so that some are chats
        self._texts = sequences[::spacing][:PROBE_SEQUENCES, :PROBE_LENGTH]

    @cached_property
    def _exact(self) -> Array:
        original = Model(self._model, threads=self._threads)
        exact = self._scratch.array((*self._texts.shape, original.width), np.float32)
        for outputs, tokens in zip(exact, self._texts):
            outputs[:] = original.rows(tokens)
        return exact

    def _distance(self, group: list[str]) -> float:
        rounded = _probed(self._model, group, self._scratch, compiled=self._compiled)
        probed = Model(rounded, threads=self._threads)
        gaps = Gaps(self._model)
        for outputs, tokens in zip(self._exact, self._texts):
            gaps.extend(outputs, probed.rows(tokens))
        return gaps.mean

    def _losses(self, choices: Mapping[str, Sequence[CodedType]], importance: Importance) -> Record:
        """Of one group."""
        assert isinstance(PROBE, CodedType)
        error = partial(_relative_error, compiled=self._compiled)
        samples = {
            name: _sample(self._model.tensors[name], importance.get(name)) for name in choices
        }
        probe_error = sum(error(PROBE, *sample, searched=False) for sample in samples.values())
        sensitivity = self._distance(list(choices)) / (probe_error or 1)
        losses = {}
        for name, kinds in choices.items():
            errors = np.array([error(kind, *samples[name], searched=True) for kind in kinds])
            losses[name] = sensitivity * errors
        return losses

    def options(
        self,
        choices: Mapping[str, Sequence[CodedType]],
        importance: Importance,
        saved: Saved,
        advance: Callable[[int], object],
    ) -> dict[str, list[Option]]:
        """Each matrix's, with their loss by the head's measure. `advance` is told of each group."""
        options = {}
        for group in probe_groups(list(choices), self._model.config["layer_count"]):
            own = {name: choices[name] for name in group}
            for name, losses in saved.cached(
                group[0], partial(self._losses, own, importance)
            ).items():
                size = self._model.tensors[name].size
                options[name] = [
                    Option(kind, kind.bytes_for(size), loss)
                    for kind, loss in zip(choices[name], losses.tolist())
                ]
            advance(1)
        return options


def guess(
    checkpoint: Checkpoint, choices: Mapping[str, Sequence[CodedType]]
) -> dict[str, list[Option]]:
    """Without measuring: every weight matters alike, and each bit quarters the error."""
    sizes = {name: checkpoint.tensors[name].size for name in choices}
    return {
        name: [
            Option(kind, kind.bytes_for(sizes[name]), sizes[name] * 4.0**-kind.bits)
            for kind in kinds
        ]
        for name, kinds in choices.items()
    }


def spend(options: Mapping[str, Sequence[Option]], spare: int) -> dict[str, StorageType]:
    """From the smallest types on, take whichever step gains most for its bytes, while `spare`
    allows one.
    """
    chosen = {name: choices[0] for name, choices in options.items()}

    def best_step(name: str) -> tuple[float, str, int]:
        """Its change of the loss for each byte comes first, so the best step is the least."""
        now = chosen[name]
        steps = [(np.inf, name, 0)]
        for index, new in enumerate(options[name]):
            cost = new.bytes - now.bytes
            if 0 < cost <= spare:
                steps.append(((new.loss - now.loss) / cost, name, index))
        return min(steps)

    steps = sorted(map(best_step, options))
    while steps and steps[0][0] <= 0:
        _, name, index = heappop(steps)
        cost = options[name][index].bytes - chosen[name].bytes
        if cost <= spare:  # which may have shrunk since the step was found
            spare -= cost
            chosen[name] = options[name][index]
        heappush(steps, best_step(name))
    return {name: option.kind for name, option in chosen.items()}
