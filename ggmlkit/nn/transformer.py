"""What the models that run share: their sizes, and blocks between an embedding and a head."""

from collections.abc import Mapping
from functools import cached_property

from ..checkpoint import Tensor
from ..checkpoint.names import EMBEDDING, layer_prefix
from ..graph import Graph
from .architecture import Architecture, Values
from .attention import Heads
from .blocks import Module
from .heads import Embedding, Head
from .keys import Keys
from .packing import Packing
from .settings import SettingError, setting
from .weights import Weight, Weights

# The names of those nodes.
EMBEDDED = "inp_embd"
LAYER_RESULT = "l_out"


class Transformer(Architecture):
    """A family says what its `embedding`, each `block` and its `head` are. The rest follows."""

    vocab_size: int = setting(gguf=True, hf="vocab_size", measured=(EMBEDDING, 0))
    context_length: int = setting(
        gguf=True, hf="max_position_embeddings", default=2048, noted=True, minor=True
    )
    embedding_length: int = setting(gguf=True, hf="hidden_size")
    feed_forward_length: int = setting(gguf=True, hf="intermediate_size")
    layer_count: int = setting(gguf="block_count", hf="num_hidden_layers")
    head_count: int = setting(gguf="attention.head_count", hf="num_attention_heads")
    kv_head_count: int = setting(
        gguf="attention.head_count_kv",
        hf="num_key_value_heads",
        default=lambda config: config.head_count,
    )
    head_size: int = setting(
        gguf="attention.key_length",
        hf="head_dim",
        default=lambda config: config.embedding_length // config.head_count,
    )
    norm_eps: float = setting(
        gguf="attention.layer_norm_rms_epsilon",
        hf="rms_norm_eps",
        default=1e-5,
        noted=True,
        minor=True,
    )

    def check(self) -> None:
        if self.head_count % self.kv_head_count:
            raise SettingError(
                f"{self.head_count} heads cannot share {self.kv_head_count} key/value heads evenly"
            )

    def require_one_for_each_layer(self, what: str, values: tuple[object, ...] | None) -> None:
        if values is not None and len(values) != self.layer_count:
            raise SettingError(
                f"the config gives the {what} of {len(values)} layers, and there are "
                f"{self.layer_count}"
            )

    def heads(self, index: int) -> Heads:
        return Heads(self.head_count, self.kv_head_count, self.head_size)

    @property
    def has_usual_head_size(self) -> bool:
        return self.head_count * self.head_size == self.embedding_length

    def embedding(self) -> Embedding:
        raise NotImplementedError

    def block(self, index: int) -> Module:
        raise NotImplementedError

    def layer(self, index: int) -> Module:
        """A family whose layers are no `Block`s has its own."""
        return self.block(index)

    def head(self) -> Head:
        raise NotImplementedError

    # The table of weights.

    def stored_layers(self) -> list[str]:
        """What the names of each layer start with in a folder."""
        return [f"{self.hf.layers}{index}." for index in range(self.layer_count)]

    @cached_property
    def _blocks(self) -> list[Module]:
        return [self.layer(index) for index in range(len(self.stored_layers()))]

    def weights(self) -> list[Weight]:
        in_layers = []
        for index, hf_prefix in enumerate(self.stored_layers()):
            for row in sorted(self._blocks[index].weights(), key=lambda row: row.order):
                in_layers.append(row.under(layer_prefix(index), hf_prefix))
        return [*self.embedding().weights(), *in_layers, *self.head().weights()]

    def packings(self) -> list[Packing]:
        return [
            packing.under(layer_prefix(index), hf_prefix)
            for index, hf_prefix in enumerate(self.stored_layers())
            for packing in self._blocks[index].packings()
        ]

    def other_gguf_forms(self) -> list[Packing]:
        return [
            form.under(layer_prefix(index), layer_prefix(index))
            for index, block in enumerate(self._blocks)
            for form in block.other_gguf_forms()
        ]

    # The forward pass.

    def graph(self, tensors: Mapping[str, Tensor]) -> Graph:
        w = Weights(tensors)
        x = w.name(EMBEDDED, self.embedding()(w))
        for index in range(self.layer_count):
            layer = w.layer(index)
            x = layer.name(LAYER_RESULT, self._blocks[index](x, layer))
        head = self.head()
        answer = w.name(head.output, head(x, w))
        return Graph({head.output: answer}, w.nodes)

    # What is not stored key for key.

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("attention.head_count_kv", self.kv_head_count)
        keys.expect("attention.key_length", self.head_size)
        keys.expect("attention.value_length", self.head_size)
        return {}

    def to_gguf(self) -> Values:
        return {"attention.value_length": self.head_size} if self.settings["head_size"].gguf else {}
