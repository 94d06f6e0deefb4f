"""What the language models share: their sizes, and a stack of blocks between an embedding and the logits."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from ...errors import DamagedError
from ...formats import hf
from ...formats.vocabularies.side_files import suppression
from ...formats.writing.target import Request
from ...graph.ops import Angles, Attention, Embed, Node, Rope
from ...registry import Checkpoint, Tensor
from ...registry.names import EMBEDDING, OUTPUT
from .architecture import Architecture, Values
from .keys import Keys
from .packing import Packing
from .settings import SettingError, setting
from .weights import Layer, Weight, Weights

TIED = "tie_word_embeddings"


class Transformer(Architecture):
    hf_layers: ClassVar[str] = "model.layers."
    rope_halves: ClassVar[bool] = False  # in our arrangement, rope pairs the halves of a head and not neighbours

    vocab_size: int = setting(gguf=True, hf="vocab_size", measured=(EMBEDDING, 0))
    context_length: int = setting(gguf=True, hf="max_position_embeddings", default=2048, noted=True, minor=True)
    embedding_length: int = setting(gguf=True, hf="hidden_size")
    feed_forward_length: int = setting(gguf=True, hf="intermediate_size")
    layer_count: int = setting(gguf="block_count", hf="num_hidden_layers")
    head_count: int = setting(gguf="attention.head_count", hf="num_attention_heads")
    kv_head_count: int = setting(
        gguf="attention.head_count_kv", hf="num_key_value_heads", default=lambda config: config.head_count
    )
    head_size: int = setting(
        gguf="attention.key_length", hf="head_dim", default=lambda config: config.embedding_length // config.head_count
    )
    norm_eps: float = setting(
        gguf="attention.layer_norm_rms_epsilon", hf="rms_norm_eps", default=1e-5, noted=True, minor=True
    )

    def check(self) -> None:
        if self.head_count % self.kv_head_count:
            raise SettingError(f"{self.head_count} heads cannot share {self.kv_head_count} key/value heads evenly")

    @property
    def query_width(self) -> int:
        return self.head_count * self.head_size

    @property
    def key_width(self) -> int:
        return self.kv_head_count * self.head_size

    @property
    def has_usual_head_size(self) -> bool:
        return self.query_width == self.embedding_length

    # The table of weights.

    def weights(self) -> list[Weight]:
        blocks = enumerate(self.hf_blocks())
        layers = [weight.under(f"blk.{n}.", prefix) for n, prefix in blocks for weight in self.layer_weights(n)]
        return [*self.input_weights(), *layers, *self.output_weights()]

    def hf_blocks(self) -> list[str]:
        """What each layer's names start with in a folder."""
        return [f"{self.hf_layers}{n}." for n in range(self.layer_count)]

    def hf_packings(self) -> Iterator[Packing]:
        for n, prefix in enumerate(self.hf_blocks()):
            yield from (packing.under(f"blk.{n}.", prefix) for packing in self.layer_packings(n))

    def layer_packings(self, index: int) -> list[Packing]:
        return []

    def input_weights(self) -> list[Weight]:
        raise NotImplementedError

    def layer_weights(self, index: int) -> list[Weight]:
        raise NotImplementedError

    def output_weights(self) -> list[Weight]:
        raise NotImplementedError

    # The forward pass.

    def forward(self, w: Weights) -> Node:
        x = self.embed(w)
        for index, angles in enumerate(self.layer_angles(w)):
            x = self.block(x, w.layer(index, angles))
            w.hidden_states.append(x)
        return self.logits(self.norm(x, w, "output_norm"), w)

    def embed(self, w: Weights) -> Node:
        return Embed(w["token_embd"])

    def layer_angles(self, w: Weights) -> Sequence[Angles | None]:
        return [None] * self.layer_count

    def block(self, x: Node, w: Layer) -> Node:
        x += self.attention(self.norm(x, w, "attn_norm"), w)
        return x + self.feed_forward(self.norm(x, w, "ffn_norm"), w)

    def norm(self, x: Node, w: Weights, name: str) -> Node:
        raise NotImplementedError

    def attention(self, x: Node, w: Layer) -> Node:
        q, k, v = self.project(x, w)
        q, k = self.rotate(q, k, w)
        return w.linear(self.attend(q, k, v, w), "attn_output")

    def project(self, x: Node, w: Layer) -> Sequence[Node]:
        """Queries, keys and values, from one matrix or from three."""
        if "attn_qkv" in w:
            return w.linear(x, "attn_qkv").split(self.query_width, self.key_width, self.key_width)
        return [w.linear(x, name) for name in ("attn_q", "attn_k", "attn_v")]

    def rotate(self, q: Node, k: Node, w: Layer) -> Sequence[Node]:
        return [Rope(x, w.angles, self.head_size, self.rope_halves) if w.angles else x for x in (q, k)]

    def attend(self, q: Node, k: Node, v: Node, w: Layer) -> Attention:
        return Attention(q, k, v, self.head_size, self.head_size**-0.5, self.window(w.index))

    def window(self, index: int) -> int | None:
        """The keys that a position sees in a layer, itself included."""
        return None

    def feed_forward(self, x: Node, w: Layer) -> Node:
        raise NotImplementedError

    def logits(self, x: Node, w: Weights) -> Node:
        return w.linear(x, "output" if "output" in w else "token_embd")

    # What is not stored key for key.

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("attention.head_count_kv", self.kv_head_count)
        keys.expect("attention.key_length", self.head_size)
        keys.expect("attention.value_length", self.head_size)
        return {}

    def to_gguf(self) -> Values:
        return {"attention.value_length": self.head_size} if self.settings["head_size"].gguf else {}

    def untied(self, tensors: dict[str, Tensor], keys: Keys) -> dict[str, Tensor]:
        tied, output, embedding = keys.get(TIED, False), tensors.get(OUTPUT), tensors[EMBEDDING]
        if output is None and not tied:
            raise DamagedError(
                f"the weights lack {self.table[OUTPUT].hf}, and {keys.origin} does not tie it to the embedding. "
                f"Download them again, or set {TIED}."
            )
        if output and (output.source is embedding.source or (tied and output.same_bytes(embedding))):
            del tensors[OUTPUT]
        return tensors

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        ids: Values = {}
        if vocabulary := checkpoint.vocabulary:
            ends = vocabulary.end_ids if vocabulary.stops else vocabulary.eos
            ids = {"bos_token_id": vocabulary.bos, "eos_token_id": ends, "pad_token_id": vocabulary.pad}
        kept = checkpoint.format == "hf" and checkpoint.metadata.get(hf.GENERATION_CONFIG)
        return {
            hf.CONFIG: {TIED: OUTPUT not in checkpoint.tensors, **ids},
            hf.GENERATION_CONFIG: ids if kept else hf.sampling_keys(checkpoint) | ids | suppression(vocabulary),
        }
