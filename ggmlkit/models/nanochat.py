"""nanochat: a decoder with no learned norms, normalised queries and keys, and a squared ReLU.

Later generations add terms, and a config without them builds the first.
"""

from collections.abc import Mapping

import numpy as np

from ..graph.ops import Angles, Attention, Embed, GatedAdd, Graph, Mix, Node, Norm, Outputs, ReluSquared, Rope, SoftCap
from ..quant import Floats
from ..registry import Tensor
from ..schemas import Nanochat


def build(config: Nanochat, tensors: Mapping[str, Tensor]) -> Graph:
    def weight(name: str) -> Tensor:
        return tensors[f"{name}.weight"]

    def values(name: str) -> Floats:
        return tensors[name].numpy().astype(np.float32)

    def scalar(name: str, index: int = 0) -> float:
        return float(values(name)[index])

    def norm(x: Node) -> Node:
        return Norm(x, np.ones(x.width, np.float32), config.norm_eps)

    angles = Angles(-np.array(config.rope_frequencies()), config.rope_bf16)  # it turns the other way than LLaMA

    def positioned(x: Node) -> Node:
        gain = np.full(config.head_size, config.qk_multiplier, np.float32)
        return Norm(Rope(x, angles, halves=True), gain, config.norm_eps)

    x = norm(Embed(weight("token_embd")))
    if config.smear_channels:  # a little of the token before
        previous = norm(Embed(weight("token_embd"), previous=True))
        x = GatedAdd(x, previous, x, values("smear_gate.weight"), scalar("smear_lambda"))
    first = middle = x

    for n in range(config.layer_count):
        layer = f"blk.{n}"
        if config.residual_scalars:
            x = Mix(x, first, scalar("resid_lambdas", n), scalar("x0_lambdas", n))
        h = norm(x)
        q = positioned(h @ weight(f"{layer}.attn_q"))
        k = positioned(h @ weight(f"{layer}.attn_k"))
        v = h @ weight(f"{layer}.attn_v")
        if config.has_value_embedding(n):
            embedded = Embed(weight(f"{layer}.value_embd"))
            v = GatedAdd(v, embedded, h, values(f"{layer}.value_gate.weight"), config.value_gate_range)
        x += Attention(q, k, v, config.head_size, config.window(n)) @ weight(f"{layer}.attn_output")
        x += ReluSquared(norm(x) @ weight(f"{layer}.ffn_up")) @ weight(f"{layer}.ffn_down")
        if n == config.layer_count // 2:
            middle = x

    if config.smear_channels:  # backout, which came with the smear
        x = Mix(x, middle, 1.0, -scalar("backout_lambda"))
    return Graph(SoftCap(norm(Outputs(x)) @ weight("output"), config.logit_cap, config.vocab_size))
