"""LLaMA: a decoder with RMS norms, rotary positions, grouped-query attention and a gated feed-forward."""

from collections.abc import Mapping

import numpy as np

from ..graph.ops import Angles, Attention, Embed, Graph, Node, Norm, Outputs, Rope, SwiGlu
from ..registry import Tensor
from ..schemas import Llama


def build(config: Llama, tensors: Mapping[str, Tensor]) -> Graph:
    def weight(name: str) -> Tensor:
        return tensors[f"{name}.weight"]

    def norm(x: Node, name: str) -> Node:
        return Norm(x, weight(name).numpy().astype(np.float32), config.norm_eps)

    frequencies = np.divide(config.rope_frequencies(), config.rope_divisors())
    if "rope_freqs.weight" in tensors:
        with np.errstate(all="ignore"):
            frequencies /= weight("rope_freqs").numpy()
    angles = Angles(frequencies)

    x: Node = Embed(weight("token_embd"))
    for n in range(config.layer_count):
        layer = f"blk.{n}"
        h = norm(x, f"{layer}.attn_norm")
        q = Rope(h @ weight(f"{layer}.attn_q"), angles)
        k = Rope(h @ weight(f"{layer}.attn_k"), angles)
        v = h @ weight(f"{layer}.attn_v")
        attended: Node = Attention(q, k, v, config.head_size, config.sliding_window)
        if n == config.layer_count - 1:  # from here on, no token looks at another
            x, attended = Outputs(x), Outputs(attended)
        x += attended @ weight(f"{layer}.attn_output")

        h = norm(x, f"{layer}.ffn_norm")
        x += SwiGlu(h @ weight(f"{layer}.ffn_gate"), h @ weight(f"{layer}.ffn_up")) @ weight(f"{layer}.ffn_down")

    output = weight("output" if "output.weight" in tensors else "token_embd")
    return Graph(norm(x, "output_norm") @ output)
