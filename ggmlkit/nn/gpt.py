"""What GPT-2 and its heirs share: LayerNorm, keys and values for every head, and GELU."""

from functools import partial

from ..checkpoint.views import View
from ..graph.ops import Gelu
from .architecture import Values
from .feed_forward import FeedForward
from .heads import Embedding, LanguageHead
from .keys import Keys
from .norms import LayerNorm
from .settings import SettingError, setting
from .transformer import Transformer
from .weights import Order, Weight

# transformers' names for GELU, and whether each is the exact one.
_GELUS = {
    "gelu": True,
    "gelu_python": True,
    "gelu_new": False,
    "gelu_fast": False,
    "gelu_pytorch_tanh": False,
}


def gelu_from_hf(keys: Keys, key: str) -> Values:
    keys.expect(key, *_GELUS)
    name = keys.get(key, "")
    return {"exact_gelu": _GELUS[name]} if name in _GELUS else {}


class Gpt(Transformer):
    feed_forward_length: int = setting(default=lambda config: 4 * config.embedding_length)
    kv_head_count: int = setting(gguf=False, hf=None)
    head_size: int = setting(gguf=False, hf=None)
    norm_eps: float = setting(gguf="attention.layer_norm_epsilon", hf="layer_norm_epsilon")
    # ggml has only the approximation, which is within 5e-4.
    exact_gelu: bool = setting(default=False, minor=True)

    def check(self) -> None:
        super().check()
        if not self.has_usual_head_size:
            raise SettingError(
                f"a width of {self.embedding_length} is not {self.head_count} heads of "
                f"{self.head_size}"
            )

    # Its modules, given their names in a folder.

    def token_embedding(self, hf: str) -> Embedding:
        return Embedding(Weight("token_embd", (self.vocab_size, self.embedding_length), hf))

    def norm(
        self, name: str, hf: str, *, bias: bool = True, order: Order = Order.USUAL
    ) -> LayerNorm:
        gain = Weight(name, (self.embedding_length,), hf, bias=bias, order=order)
        return LayerNorm(gain, self.norm_eps)

    def mlp(
        self, up: str, down: str, view: View | None = None, *, bias: bool = True
    ) -> FeedForward:
        widening = (self.feed_forward_length, self.embedding_length)
        return FeedForward(
            Weight("ffn_up", widening, up, view, bias),
            Weight("ffn_down", widening[::-1], down, view, bias),
            partial(Gelu, exact=self.exact_gelu),
        )

    def language_head(self, norm: LayerNorm, hf: str = "lm_head") -> LanguageHead:
        shape = (self.vocab_size, self.embedding_length)
        return LanguageHead(norm=norm, matrix=Weight("output", shape, hf, optional=True))
