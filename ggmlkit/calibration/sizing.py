"""Each matrix's type, for the least loss within a budget.

A matrix's loss at a type is its rounding error there, weighted by its inputs, times how much the
model minds such error. That is measured by rounding some matrices and no others. Those of one kind
at a similar depth are measured together, so the number of runs does not grow with the layers.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import layer_of, without_layer
from ..comparison.outputs import Gaps
from ..host import is_worth_compiling
from ..inference import Model
from ..quant import F32, LAYOUTS, Array, BlockType, Bytes, StorageType
from .encoding import encode
from .imatrix import Importance
from .scratch import Scratch

CANDIDATES = ("q2_k", "q3_k", "iq4_xs", "q4_k", "iq4_nl", "q4_0", "q5_k", "q5_0", "q6_k", "q8_0")
PROBE = LAYOUTS["ggjt3"]["q4_0"]
PROBE_SEQUENCES = 6
PROBE_LENGTH = 128
MIDDLE_DEPTHS = 4  # the first two layers and the last stand alone
SAMPLE = 1 << 15  # weights of each matrix whose error is measured


class Option(NamedTuple):
    kind: StorageType
    bytes: int
    loss: float


def candidates(tensor: Tensor, types: Mapping[str, StorageType]) -> list[BlockType]:
    """Smallest first.

    Of two that have the same size, the second is for formats that lack the first.
    """
    fitting = (
        types[name]
        for name in CANDIDATES
        if name in types and tensor.width % types[name].block == 0
    )
    kinds = [kind for kind in fitting if isinstance(kind, BlockType)]
    return [
        kind for index, kind in enumerate(kinds) if not index or kind.bits > kinds[index - 1].bits
    ]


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
    spacing = max(1, tensor.size // SAMPLE)
    rows = tensor.take(range(0, tensor.source.count, spacing)).astype(np.float32)
    if importance is None:
        return rows, np.ones((1, tensor.width), np.float32)
    return rows, importance.mean(axis=0, keepdims=True)


def _relative_error(
    kind: BlockType, rows: Array, importance: Array, *, searched: bool, compiled: bool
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
        assert isinstance(PROBE, BlockType)
        return F32.encode(PROBE.decode(encode(PROBE, rows, None, compiled=compiled)))

    return scratch.rewritten(checkpoint, names, F32, rounded)


def measure(
    checkpoint: Checkpoint,
    choices: Mapping[str, Sequence[BlockType]],
    importance: Importance,
    sequences: Array,
    scratch: Scratch,
    threads: int,
    advance: Callable[[int], object],
) -> dict[str, list[Option]]:
    """Each matrix's options, with their loss by the head's measure.

    `advance` is told of each group.
    """
    assert isinstance(PROBE, BlockType)
    compiled = is_worth_compiling(sum(checkpoint.tensors[name].size for name in choices))
    spacing = max(1, len(sequences) // PROBE_SEQUENCES) | 1  # odd, so that some are chats
    texts = sequences[::spacing][:PROBE_SEQUENCES, :PROBE_LENGTH].tolist()
    original = Model(checkpoint, threads=threads)
    exact = scratch.array((len(texts), len(texts[0]), original.runner.width), np.float32)
    for outputs, tokens in zip(exact, texts):
        outputs[:] = original.logits(tokens)

    options: dict[str, list[Option]] = {}
    for group in probe_groups(list(choices), checkpoint.config["layer_count"]):
        probed = Model(_probed(checkpoint, group, scratch, compiled=compiled), threads=threads)
        gaps = Gaps(checkpoint)
        for outputs, tokens in zip(exact, texts):
            gaps.extend(outputs, probed.logits(tokens))
        samples = {name: _sample(checkpoint.tensors[name], importance.get(name)) for name in group}
        probe_error = sum(
            _relative_error(PROBE, *sample, searched=False, compiled=compiled)
            for sample in samples.values()
        )
        sensitivity = gaps.mean / (probe_error or 1)
        for name, sample in samples.items():
            size = checkpoint.tensors[name].size
            options[name] = []
            for kind in choices[name]:
                error = _relative_error(kind, *sample, searched=True, compiled=False)
                options[name].append(Option(kind, kind.bytes_for(size), sensitivity * error))
        advance(1)
    return options


def guess(
    checkpoint: Checkpoint, choices: Mapping[str, Sequence[BlockType]]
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
