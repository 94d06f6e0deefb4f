"""Pictures of a model: its graph for Graphviz, and plots of its weights or of their errors."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..errors import UnsupportedError, UsageError, printable
from ..translation import build_graph, canonical
from .statistics import finite_tiles

MOST_PANELS = 16
SAMPLE = 1 << 16
_LAYER = re.compile(r"(?<=[./])\d+(?=[./])")


def graph_as_dot(checkpoint: Checkpoint) -> str:
    checkpoint = canonical(checkpoint)
    graph = build_graph(checkpoint)
    names = {tensor: name for name, tensor in checkpoint.tensors.items()}
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    lines = [
        "digraph model {",
        '  node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica];',
    ]
    for node, number in numbers.items():
        weights = [
            f"{names[t]}\n{t.type} {list(t.shape)}"
            for t in vars(node).values()
            if isinstance(t, Tensor)
        ]
        rows = "\n".join([type(node).__name__, *weights]).split("\n")
        label = "\\n".join(printable(row).replace("\\", "\\\\").replace('"', '\\"') for row in rows)
        lines.append(f'  n{number} [label="{label}"{", fillcolor=lightblue" if weights else ""}];')
        lines += [
            f'  n{numbers[source]} -> n{number} [label=" {source.width}"];'
            for source in node.inputs
        ]
    return "\n".join([*lines, "}", ""])


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UnsupportedError(
            "--plot needs matplotlib. Install it with: pip install matplotlib"
        ) from None
    return Figure((width, height), layout="constrained")


def _kind_and_layer(name: str) -> tuple[str, int | None]:
    layer = _LAYER.search(name)
    kind = printable(_LAYER.sub("N", name, 1).removesuffix(".weight")).replace("$", r"\$")
    return kind[-48:], int(layer[0]) if layer else None


def _image(figure: Any, kind: str) -> bytes:
    if kind not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"a plot cannot be saved as .{kind}. Name it .png, .svg or .pdf.")
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()


def plot_weights(checkpoint: Checkpoint, kind: str) -> bytes:
    """A panel for each kind of tensor, the largest first, and in it a line for each layer."""
    kinds: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in sorted(
        checkpoint.tensors.items(), key=lambda item: _kind_and_layer(item[0])[1] or 0
    ):
        if tensor.size:
            kinds[_kind_and_layer(name)[0]].append(tensor)
    shown = sorted(kinds, key=lambda key: -sum(tensor.size for tensor in kinds[key]))[:MOST_PANELS]
    if not shown:
        raise UnsupportedError(f"{checkpoint.name} holds no values to plot. Give a model.")
    rows = math.ceil(len(shown) / 4)
    figure = _figure(13, 2.6 * rows + 0.4)
    from matplotlib import colormaps

    for number, key in enumerate(shown, 1):
        axes = figure.add_subplot(rows, 4, number, title=key, yscale="log")
        for layer, tensor in enumerate(kinds[key]):
            # odd, so that it does not keep to some columns.
            stride = max(1, tensor.size // SAMPLE) | 1
            sample = np.concatenate([finite[::stride] for finite, _ in finite_tiles(tensor)]).clip(
                -1e30, 1e30
            )
            counts, edges = np.histogram(sample, min(80, 1 + len(sample) // 8))
            colour = colormaps["viridis"](0.9 * layer / max(1, len(kinds[key]) - 1))
            axes.stairs(
                counts / max(1, len(sample)), edges, color=colour, linewidth=0.8, baseline=None
            )
    figure.suptitle("Share of weights by value. Layers run from dark (first) to light (last)")
    return _image(figure, kind)


def plot_errors(difference: dict[str, Any], kind: str) -> bytes:
    series: dict[str, list[tuple[int | None, float]]] = defaultdict(list)
    for entry in difference["tensors"]:
        if entry["error"] and math.isfinite(entry["error"]):
            key, layer = _kind_and_layer(entry["name"])
            series[key].append((layer, 100 * entry["error"]))
    figure = _figure(10, 5)
    axes = figure.add_subplot(
        title="Error by layer", xlabel="layer", ylabel="root mean square error, % of the weights'"
    )
    for number, (key, points) in enumerate(list(series.items())[:MOST_PANELS]):
        if points[0][0] is None:
            axes.axhline(points[0][1], color=f"C{number}", linestyle="--", label=key)
        else:
            axes.plot(
                *zip(*sorted(points, key=lambda point: point[0] or 0)),
                color=f"C{number}",
                marker=".",
                label=key,
            )
    axes.set_ylim(bottom=0, top=1.08 * axes.get_ylim()[1])
    axes.xaxis.get_major_locator().set_params(integer=True)
    if series:
        figure.legend(loc="outside right upper")
    else:
        axes.text(
            0.5,
            0.5,
            "no tensor of the same name and shape differs",
            ha="center",
            transform=axes.transAxes,
        )
    return _image(figure, kind)


def plot_layer_errors(errors: Sequence[float], kind: str) -> bytes:
    figure = _figure(8, 4.5)
    axes = figure.add_subplot(
        title="Error after each layer",
        xlabel="layer",
        ylabel="% of the reference's residual stream",
    )
    axes.plot([100 * error for error in errors], marker=".")
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    return _image(figure, kind)
