"""Each op's gradient against differences of its formula, on the nodes of every family."""

from functools import cache

import numpy as np
import pytest
from support import FAMILIES, NANOCHAT, SAMPLES, some_tokens

import ggmlkit
from ggmlkit.checkpoint.rotation import Rotation
from ggmlkit.graph import Batch, ops
from ggmlkit.graph.interpreter import backpropagate, interpret
from ggmlkit.graph.ops import attention
from ggmlkit.graph.ops.texts import POOLINGS
from ggmlkit.translation import build_graph

TOKENS = 21  # more than lie between two saved states
BATCH = Batch.whole(some_tokens(TOKENS, 32))
FIXED = (ops.Angles, ops.ChooseBlocks, ops.Constant)  # no weight changes them a little


@cache
def graph_of(sample):
    return build_graph(ggmlkit.load(NANOCHAT if sample == "nanochat" else FAMILIES / sample))


def rare_nodes():
    """Of ops and options that no sample's own graph has."""
    random = np.random.default_rng(0)
    x, q = ops.Input(16, "x"), ops.Input(32, "q")
    route = ops.Route(ops.Input(4, "logits"), 2, True, np.ones(4, "f4"))
    rotation = Rotation(4, random.choice([-1.0, 1.0], 8).astype("f4"), random.permutation(8))
    return [
        ops.Rotate(x, rotation),
        ops.Outputs(x),
        ops.Gain(x, random.normal(size=16).astype("f4")),
        ops.ExpertGain(x, route, random.normal(size=(4, 8)).astype("f4")),
        ops.Clamp(x, -1.0, 1.5),
        ops.ClipLength(x, 4, 2.0),
        ops.ClampedSwiGlu(x, ops.Input(16, "up"), 1.7, 1.0),
        ops.Gelu(x, exact=True),
        ops.Gelu(x, exact=False),
        ops.Attention(q, x, x, 8, 0.5, window=5, cap=1.5, sinks=ops.Input(4, "sinks")),
        ops.Mix(x, x, 0.5, 2.0),
        *(ops.PoolTexts(x, mode) for mode in POOLINGS),
    ]


def require_right_gradient(node, values):
    random = np.random.default_rng(0)
    inputs = [values[source] for source in node.inputs]
    g = random.normal(size=node.formula(BATCH, *inputs).shape).astype("f4")
    shares = list(node.gradient(BATCH, g, *inputs))
    assert all(share.dtype == np.float32 for _, share in shares), type(node)
    if isinstance(node, ops.Route):
        g[:, : node.used] = 0
    for source in dict.fromkeys(each for each in node.inputs if not isinstance(each, FIXED)):
        errors = []
        for _ in range(5):  # a step may cross a corner, or change a choice
            step = 5e-4 * values[source].std() * random.normal(size=values[source].shape)
            if isinstance(source, ops.Route):
                step[:, : source.used] = 0
            up, down = (
                node.formula(BATCH, *(moved[each] for each in node.inputs))
                for moved in (
                    values | {source: (values[source] + s).astype("f4")} for s in (step, -step)
                )
            )
            changes = g * (up - down).astype(float) / 2
            predicted = sum((share * step).sum() for each, share in shares if each is source)
            errors.append(abs(changes.sum() - predicted) / (np.linalg.norm(changes) + 1e-30))
        assert np.median(errors) < 0.03, (type(node), node.inputs.index(source))


@pytest.mark.parametrize("sample", [*SAMPLES, "nanochat"])
def test_each_node_of_a_family(sample, monkeypatch):
    monkeypatch.setattr(attention, "QUERIES", 12)
    nodes = graph_of(sample).nodes
    values = interpret(nodes, BATCH, nodes)
    plain = (str, int, bool, type(None))
    kinds = {
        (type(node), *(each for each in vars(node).values() if isinstance(each, plain))): node
        for node in nodes
        if node.inputs and not isinstance(node, FIXED)
    }
    for node in kinds.values():
        require_right_gradient(node, values)


@pytest.mark.parametrize("node", rare_nodes(), ids=lambda node: type(node).__name__)
def test_rare_ops_and_options(node):
    random = np.random.default_rng(1)
    values = {each: random.normal(size=(TOKENS, each.width)).astype("f4") for each in node.inputs}
    for route in (each for each in node.inputs if isinstance(each, ops.Route)):
        values[route] = route.formula(BATCH, values[route])
    require_right_gradient(node, values)


def test_no_op_is_left_out():
    nodes = [node for sample in (*SAMPLES, "nanochat") for node in graph_of(sample).nodes]
    tried = {type(node) for node in (*nodes, *rare_nodes())}
    kinds = [each for each in vars(ops).values() if isinstance(each, type)]
    with_gradient = {kind for kind in kinds if "gradient" in vars(kind)} - {ops.Node, *FIXED}
    assert with_gradient <= tried


@pytest.mark.parametrize("sample", ["qwen3", "gemma4", "qwen3.5", "nanochat"])
def test_a_whole_graph_adds_up_what_reaches_a_node_by_several_ways(sample):
    graph = graph_of(sample)
    (output,) = graph.outputs.values()
    first = graph.names["inp_embd"]
    values = interpret(graph.nodes, BATCH, graph.nodes)
    random = np.random.default_rng(0)
    g = random.normal(size=values[output].shape).astype("f4")
    found = dict(backpropagate(graph.nodes, BATCH, values, {output: g}))
    step = (2e-3 * values[first].std() * np.sign(found[first])).astype("f4") / 8
    others = [node for node in graph.nodes if node is not first]
    up, down = (
        interpret(others, BATCH, [output], known={first: values[first] + s})[output]
        for s in (step, -step)
    )
    assert (g * (up - down)).sum() / 2 == pytest.approx((found[first] * step).sum(), rel=0.02)
