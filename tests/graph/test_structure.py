import pytest
from support import FAMILIES

import ggmlkit
from ggmlkit.architectures import build_graph
from ggmlkit.graph import ops


@pytest.mark.parametrize("sample", ["qwen3", "gptj"])
def test_only_the_last_layers_tail_is_cut_down_to_the_wanted_tokens(sample):
    checkpoint = ggmlkit.load(FAMILIES / sample, canonical=True)
    cut = set()
    for node in build_graph(checkpoint).pruned().nodes:
        if isinstance(node, ops.Outputs) or cut.intersection(node.inputs):
            cut.add(node)
    weights = {node.weight for node in cut if isinstance(node, ops.MatMul)}
    in_layers = {name for name, tensor in checkpoint.tensors.items() if tensor in weights and name.startswith("blk")}
    assert in_layers - {"blk.1.ffn_gate.weight"} == {f"blk.1.{x}.weight" for x in ("attn_output", "ffn_up", "ffn_down")}
