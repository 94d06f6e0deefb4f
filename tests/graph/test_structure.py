import numpy as np
import pytest
from support import FAMILIES, SAMPLES

import ggmlkit
from ggmlkit.graph import ops
from ggmlkit.graph.passes import pruned
from ggmlkit.inference.context import Context
from ggmlkit.translation import build_graph


@pytest.mark.parametrize("sample", ["qwen3", "gptj"])
def test_only_the_last_layers_tail_is_cut_down_to_the_wanted_tokens(sample):
    checkpoint = ggmlkit.load(FAMILIES / sample)
    cut = set()
    for node in pruned(build_graph(checkpoint)).nodes:
        if isinstance(node, ops.Outputs) or cut.intersection(node.inputs):
            cut.add(node)
    weights = {node.weight for node in cut if isinstance(node, ops.MatMul)}
    in_layers = {
        name
        for name, tensor in checkpoint.tensors.items()
        if tensor in weights and name.startswith("blk")
    }
    assert in_layers - {"blk.1.ffn_gate.weight"} == {
        f"blk.1.{x}.weight" for x in ("attn_output", "ffn_up", "ffn_down")
    }


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_named_node_can_be_an_output_of_both_backends(sample):
    checkpoint = ggmlkit.load(FAMILIES / sample)
    names = build_graph(checkpoint).names
    assert {"inp_embd", "attn_norm-0", "attn_out-1", "l_out-1", "result_output"} <= names.keys()
    rows = [
        Context(ggmlkit.Model(checkpoint, backend).runner.ending_in(names)).feed_all([3, 4, 5])
        for backend in ("numpy", "jit")
    ]
    assert rows[0].shape == (3, sum(node.width for node in names.values()))
    np.testing.assert_allclose(*rows, atol=2e-3, rtol=1e-4)
