"""The walk through the model.

Each matrix is rounded on the inputs that the rounded ones before it really give. It aims at the
outputs of the original, so that it also makes up for what they got wrong.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..checkpoint import Checkpoint
from ..errors import UnsupportedError
from ..graph import Graph
from ..graph.ops import Embed
from ..quant import Array
from .activations import Activations
from .effort import Effort
from .imatrix import Importance
from .saved import SNAPSHOT, Saved
from .scratch import Scratch
from .sensitivity import Sensitivities
from .stages import Stage, cut
from .statistics import mean_squares
from .student import Calibrated, Plan, Student


class Walk:
    def __init__(
        self,
        checkpoint: Checkpoint,
        graph: Graph,
        sequences: Array,
        scratch: Scratch,
        saved: Saved,
        threads: int,
    ) -> None:
        self._graph = graph
        self._saved = saved
        self._threads = threads
        self._stages = cut(graph)
        self._names = {tensor: name for name, tensor in checkpoint.tensors.items()}
        self._teacher = Activations(sequences, scratch, threads)
        self._students: list[Student] = []
        self._sensitivities: Sensitivities | None = None

    def teach(self, plans: Sequence[Plan], effort: Effort, found: Sensitivities | None) -> None:
        """Without plans, it only measures the importance matrix."""
        self._sensitivities = found
        for number, plan in enumerate(plans):
            saved = self._saved.part(f"plan{number}")
            student = Student(self._names, plan, self._teacher, effort, saved, self._threads)
            self._students.append(student)

    @property
    def _models(self) -> list[Activations]:
        return [self._teacher, *(student.activations for student in self._students)]

    def _is_finished(self, number: int) -> bool:
        stage = self._stages[number]
        return self._saved.has(number) and not any(each.waiting(stage) for each in self._students)

    def _resume(self, finished: int) -> int:
        """Returns the number of the stages that the activations have behind them."""
        entries = self._saved.entries(SNAPSHOT) if self._saved.has(SNAPSHOT) else iter(())
        _, done = next(entries, ("", np.array(0)))
        if done > finished:
            return 0
        for key, values in entries:
            model, node = map(int, key.split())
            self._models[model].keep(self._graph.nodes[node], values)
        return int(done)

    def _snapshot(self, number: int) -> None:
        live = self._stages[number].live
        values = {
            f"{model} {place}": activations[node]
            for model, activations in enumerate(self._models)
            for place, node in enumerate(self._graph.nodes)
            if node in live
        }
        self._saved.snapshot({"done": np.array(number + 1), **values})

    def _mean_squares(self, stage: Stage) -> Array:
        squares = mean_squares(stage, self._teacher)
        if not np.isfinite(squares).all():
            name = self._names[stage.products[0].weight]
            raise UnsupportedError(
                f"the inputs of {name} overflow. Check with `ggmlkit inspect --verify`."
            )
        return squares

    def _round(self, stage: Stage) -> None:
        tables = {node.table for node in self._graph.nodes if isinstance(node, Embed)}
        is_tied = any(node.weight in tables for node in stage.products)
        found = self._sensitivities
        students = [student for student in self._students if student.waiting(stage)]
        sensitivities = {node: found[node] for node in stage.products if found and students}
        for student in students:
            student.round_stage(stage, sensitivities, tied=is_tied)

    def run(self, advance: Callable[[int], object]) -> tuple[list[Calibrated], Importance]:
        """Each plan's result, and the original's importance matrix.

        `advance` is told of each stage, and at first of all those that were saved.
        """
        count = len(self._stages)
        finished = next((n for n in range(count) if not self._is_finished(n)), count)
        if finished:
            advance(finished)
        for number in range(self._resume(finished) if finished < count else count, count):
            stage = self._stages[number]
            for activations in self._models:
                activations.advance(stage)
            if number >= finished:
                self._saved.save(number, {"squares": self._mean_squares(stage)})
                self._round(stage)
                if stage.starts_layer:
                    self._snapshot(number)
                advance(1)
        for activations in self._models:
            activations.release()
        importance = {
            self._names[node.weight]: self._saved.load(number)["squares"]
            for number, stage in enumerate(self._stages)
            for node in stage.products
        }
        return [student.result() for student in self._students], importance
