"""The block of GPT-2 and its heirs: LayerNorm, a key and a value for every head, and a feed-forward with GELU."""

import numpy as np

from ...graph.ops import Gelu, LayerNorm, Node
from .architecture import Values
from .keys import Keys
from .settings import SettingError, setting
from .transformer import Transformer
from .weights import Layer, Weights

# transformers' names for GELU, and whether each is the exact one.
_GELUS = {"gelu": True, "gelu_python": True, "gelu_new": False, "gelu_fast": False, "gelu_pytorch_tanh": False}


def gelu_from_hf(keys: Keys, key: str) -> Values:
    keys.expect(key, *_GELUS)
    return {"exact_gelu": _GELUS[keys.values[key]]} if keys.get(key, "") in _GELUS else {}


class Gpt(Transformer):
    feed_forward_length: int = setting(default=lambda config: 4 * config.embedding_length)
    kv_head_count: int = setting(gguf=False, hf=None)
    head_size: int = setting(gguf=False, hf=None)
    norm_eps: float = setting(gguf="attention.layer_norm_epsilon", hf="layer_norm_epsilon")
    exact_gelu: bool = setting(default=False, minor=True)  # ggml has only the approximation, which is within 5e-4

    def check(self) -> None:
        super().check()
        if not self.has_usual_head_size:
            raise SettingError(f"a width of {self.embedding_length} is not {self.head_count} heads of {self.head_size}")

    def norm(self, x: Node, w: Weights, name: str) -> Node:
        bias = w.values(f"{name}.bias") if f"{name}.bias" in w else np.zeros(x.width, np.float32)
        return LayerNorm(x, w.values(name), bias, self.norm_eps)

    def feed_forward(self, x: Node, w: Layer) -> Node:
        return w.linear(Gelu(w.linear(x, "ffn_up"), self.exact_gelu), "ffn_down")
