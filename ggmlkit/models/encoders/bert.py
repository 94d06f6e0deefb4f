"""BERT, and RoBERTa and XLM-RoBERTa, whose folders start their positions at a later row."""

from collections.abc import Mapping

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.stacks import fused, rows_of
from ...formats.hf import CONFIG
from ...formats.writing.target import Request
from ...nn import FolderRules, Gpt, Keys, Packing, Part, SelfAttention, Values, Weight, setting
from ...nn.blocks import Chain, NormedSums
from ...nn.embedder import Embedder
from ...nn.embedder_keys import OWN, SCORE
from ...nn.gpt import gelu_from_hf
from ...nn.heads import TypedEmbedding
from ...nn.pooling import Dense

POSITIONS = "bert.embeddings.position_embeddings.weight"
OFFSET = f"{OWN}position_offset"
ROBERTAS_OFFSET = 2
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
# RoBERTa's classifier is BERT's pooler and classifier under other names.
_IN_ROBERTA = {"bert.pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}


class TypedEncoder(Embedder):
    """What BERT and nomic-bert share."""

    norm_eps: float = setting(
        gguf="attention.layer_norm_epsilon", hf="layer_norm_eps", default=1e-12
    )
    token_type_count: int = setting(
        gguf="tokenizer.ggml.token_type_count",
        hf="type_vocab_size",
        measured=("token_types.weight", 0),
    )

    def tables(self) -> Values:
        width = self.embedding_length
        words = "bert.embeddings.word_embeddings"
        types = "bert.embeddings.token_type_embeddings"
        return {
            "table": Weight("token_embd", (self.vocab_size, width), words),
            "types": Weight("token_types", (self.token_type_count, width), types),
        }


class Bert(TypedEncoder, Gpt):
    name = "bert"
    hf = FolderRules(
        model_types=("bert", *_ROBERTAS),
        class_name="BertModel",
        defaults={"max_position_embeddings": 512, "layer_norm_eps": 1e-12},
        fixed={
            "position_embedding_type": ("absolute",),
            "is_decoder": (False,),
            "add_cross_attention": (False,),
        },
        harmless=(
            "pooler_*",
            "directionality",
            "s*_default_activation_function",
            "sentence_trans*",
        ),
        prefix="bert.",
        layers="bert.encoder.layer.",
        renames={
            "roberta.": "bert.",
            "LayerNorm.gamma": "LayerNorm.weight",
            "LayerNorm.beta": "LayerNorm.bias",
            **{f"{theirs}.": f"{ours}." for ours, theirs in _IN_ROBERTA.items()},
        },
        buffers=("*embeddings.position_ids", "*embeddings.token_type_ids"),
        idle=("*pooler.dense.*",),
    )
    gguf = Gpt.gguf.extend(required=("tokenizer.*",), unadapted=("cls", "output"))
    parts = (Part("masked words", ("cls", "lm_head")),)

    norm_eps: float = setting(hf="layer_norm_eps", default=1e-12)
    exact_gelu: bool = setting(gguf=f"{OWN}exact_gelu", default=True)
    position_offset: int = setting(gguf=OFFSET, default=0, may_be_zero=True)  # in a folder

    def check(self) -> None:
        if self.most_tokens > self.context_length:  # its table has no more positions
            self.text_length = None
        super().check()

    def embedding(self) -> TypedEmbedding:
        shape = (self.context_length, self.embedding_length)
        in_folder = None if self.position_offset else POSITIONS.removesuffix(".weight")
        return TypedEmbedding(
            **self.tables(),
            positions=Weight("position_embd", shape, in_folder),
            norm=self.norm("token_embd_norm", "bert.embeddings.LayerNorm"),
        )

    def block(self, index: int) -> NormedSums:
        square = (self.embedding_length, self.embedding_length)
        places = {"q": "self.query", "k": "self.key", "v": "self.value", "output": "output.dense"}
        matrices = [
            Weight(f"attn_{role}", square, f"attention.{place}", bias=True)
            for role, place in places.items()
        ]
        return NormedSums(
            mixer=SelfAttention(heads=self.heads(index), matrices=matrices),
            mixer_norm=self.norm("attn_output_norm", "attention.output.LayerNorm"),
            feed_forward=self.mlp("intermediate.dense", "output.dense"),
            ffn_norm=self.norm("layer_output_norm", "output.LayerNorm"),
        )

    def scoring(self) -> Chain:
        width = self.embedding_length
        return Chain(
            Dense(Weight("cls", (width, width), "bert.pooler.dense", bias=True), "tanh"),
            Dense(Weight("cls.output", (1, width), "classifier", bias=True)),
        )

    def packings(self) -> list[Packing]:
        """RoBERTa's first rows serve only padding."""
        offset = self.position_offset
        if not offset:
            return []
        rows = range(offset, offset + self.context_length)
        padding = Tensor.of(np.zeros((offset, self.embedding_length), np.float32))
        shifted = Packing(
            ("position_embd.weight",),
            {POSITIONS: (rows.stop, self.embedding_length)},
            lambda theirs: [rows_of(theirs[0], rows)],
            lambda ours: [fused([padding, *ours])],
        )
        return [shifted]

    # config.json

    @classmethod
    def plain_folder_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Only BERT's own classifier reads the pooler."""
        if "classifier.weight" in tensors:
            return tensors
        return {name: tensor for name, tensor in tensors.items() if "pooler.dense." not in name}

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors) | gelu_from_hf(keys, "hidden_act")
        if keys.get("model_type", "") not in _ROBERTAS:
            return values
        offset = keys.get("pad_token_id", 1) + 1
        return values | {"position_offset": offset, "context_length": self.context_length - offset}

    def _naming(self, model_type: str, family: str) -> Values:
        task = "ForSequenceClassification" if self.ranks else "Model"
        return {"model_type": model_type, "architectures": [family + task]}

    def to_hf(self) -> Values:
        return super().to_hf() | {
            "hidden_act": "gelu" if self.exact_gelu else "gelu_pytorch_tanh",
            "max_position_embeddings": self.context_length + self.position_offset,
        }

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        if not self.position_offset:
            return {CONFIG: self._naming("bert", "Bert")}
        is_xlm = checkpoint.vocabulary and checkpoint.vocabulary.kind == "unigram"
        names = ("xlm-roberta", "XLMRoberta") if is_xlm else ("roberta", "Roberta")
        return {CONFIG: self._naming(*names) | {"pad_token_id": self.position_offset - 1}}

    def saved_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        if not self.position_offset:
            return name
        return f"{_IN_ROBERTA.get(module, module).replace('bert.', 'roberta.')}.{kind}"

    # GGUF

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        values = super().from_gguf(keys, tensors)
        if SCORE in tensors and "cls.weight" not in tensors:
            keys.unsupported.append(
                "it lacks the pooler, which llama.cpp's converter drops and without which its "
                "scores mean nothing. Convert the original folder with ggmlkit"
            )
        if OFFSET not in keys and self.token_type_count == 1:
            values["position_offset"] = ROBERTAS_OFFSET
        return values
