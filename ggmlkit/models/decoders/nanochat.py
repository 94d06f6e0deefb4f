"""nanochat: a decoder with no learned norms, normalised queries and keys, and a squared ReLU.

Its generations differ in constants and in which terms they have. The config holds both, and without
the later terms it is the first generation.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ...checkpoint import Tensor
from ...errors import UnsupportedError
from ...graph.ops import Angles, ReluSquared
from ...nn import (
    Block,
    Embedding,
    FeedForward,
    FolderRules,
    Gap,
    GgufRules,
    Keys,
    LanguageHead,
    Rope,
    SelfAttention,
    SettingError,
    TokenizerRules,
    Transformer,
    Values,
    Weight,
    Weights,
    rope_keys,
    setting,
)
from ...nn.norms import UnlearnedRmsNorm
from ...nn.rope import frequencies, require_pairs
from ...nn.settings import REQUIRED
from .nanochat_layers import BackoutHead, RemixingBlock, SmearedEmbedding, ValueEmbeddingAttention

# Of its GGUF keys, which are ggmlkit's own: every field below and above, and no other.
FORMAT_VERSION = 1
# The parts of its own names, which mlx-lm keeps.
IN_TRANSFORMERS = {
    "transformer.wte": "model.embed_tokens",
    "transformer.h": "model.layers",
    **{f"attn.c_{role}": f"self_attn.{role}_proj" for role in "qkv"},
    "attn.c_proj": "self_attn.o_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


def _stored(**stated: Any) -> Any:
    return setting(gguf=True, **stated)


class Nanochat(Transformer):
    name = "nanochat"
    hf = FolderRules(
        model_types=("nanochat",),
        class_name="NanoChatForCausalLM",
        # transformers has the first generation.
        constants={
            "rope_base": 10000.0,
            "rope_bf16": False,
            "qk_multiplier": 1.0,
            "window_pattern": "L",
            "short_window": 0,
            "long_window": 0,
            "residual_scalars": False,
            "value_gate_channels": 0,
            "value_gate_range": 2.0,
            "smear_channels": 0,
            "logit_cap": 15.0,
        },
        defaults={
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "final_logit_softcapping": 15.0,
        },
        fixed={"hidden_act": ("relu2",)},
    )
    gguf = GgufRules(in_llama_cpp=False, harmless=("format_version",))
    # Its models lie in base_checkpoints/d20/, and its tokenizer in tokenizer/.
    tokenizer = TokenizerRules(own_folder=True)

    vocab_size: int = setting(measured=None)
    context_length: int = setting(default=REQUIRED)
    norm_eps: float = setting(default=REQUIRED)
    rope_base: float = setting(gguf="rope.freq_base")
    # Rows of the embeddings, of which `vocab_size` are tokens.
    padded_vocab_size: int = _stored(hf="vocab_size")
    training_length: int = _stored(hf="max_position_embeddings")
    rope_bf16: bool = _stored()  # the rotary tables are rounded to bf16
    qk_multiplier: float = _stored()
    logit_cap: float = _stored()
    window_pattern: str = _stored()  # S or L for each layer, repeating; the last layer is always L
    # Earlier positions that a position sees, or 0 for all.
    short_window: int = _stored(may_be_zero=True)
    long_window: int = _stored(may_be_zero=True)
    residual_scalars: bool = _stored()
    value_gate_channels: int = _stored(may_be_zero=True)  # 0 without value embeddings
    value_gate_range: float = _stored()
    smear_channels: int = _stored(may_be_zero=True)  # 0 without smear and backout

    def check(self) -> None:
        super().check()
        require_pairs(self.head_size, self.head_size)
        if not self.window_pattern or set(self.window_pattern.upper()) - set("SL"):
            raise SettingError(
                f"window_pattern cannot be {self.window_pattern!r}, only letters S and L"
            )
        channels = max(self.value_gate_channels, self.smear_channels)
        if self.vocab_size > self.padded_vocab_size or channels > self.embedding_length:
            raise SettingError("the config's vocabulary or gates are larger than the tensors")

    # The modules.

    @property
    def _norm(self) -> UnlearnedRmsNorm:
        return UnlearnedRmsNorm(self.embedding_length, self.norm_eps)

    def embedding(self) -> Embedding:
        shape = (self.padded_vocab_size, self.embedding_length)
        table = Weight("token_embd", shape, "model.embed_tokens")
        return SmearedEmbedding(table, norm=self._norm, smears=self.smear_channels > 0)

    def angles(self, w: Weights) -> Angles:
        """It turns the other way."""
        return Angles(-frequencies(self.rope_base, self.head_size), bf16=self.rope_bf16)

    def window(self, index: int) -> int | None:
        letter = self.window_pattern[index % len(self.window_pattern)].upper()
        is_short = letter == "S" and index < self.layer_count - 1
        earlier = self.short_window if is_short else self.long_window
        return earlier + 1 if earlier else None

    def attention(self, index: int) -> SelfAttention:
        heads = self.heads(index)
        queries = (heads.query_width, self.embedding_length)
        keys = (heads.key_width, self.embedding_length)
        norm = UnlearnedRmsNorm(self.head_size, self.norm_eps, self.qk_multiplier)
        has_embedding = (self.layer_count - 1 - index) % 2 == 0
        return ValueEmbeddingAttention(
            heads=heads,
            matrices=[
                Weight("attn_q", queries, "self_attn.q_proj"),
                Weight("attn_k", keys, "self_attn.k_proj"),
                Weight("attn_v", keys, "self_attn.v_proj"),
                Weight("attn_output", queries[::-1], "self_attn.o_proj"),
            ],
            norms=(norm, norm),
            rope=Rope(self.angles, halves=True),
            window=self.window(index),
            tokens=self.padded_vocab_size,
            gate_channels=self.value_gate_channels if has_embedding else 0,
            gate_range=self.value_gate_range,
        )

    def block(self, index: int) -> Block:
        widening = (self.feed_forward_length, self.embedding_length)
        up = Weight("ffn_up", widening, "mlp.fc1")
        down = Weight("ffn_down", widening[::-1], "mlp.fc2")
        kind = RemixingBlock if self.residual_scalars else Block
        return kind(
            mixer_norm=self._norm,
            mixer=self.attention(index),
            ffn_norm=self._norm,
            feed_forward=FeedForward(up, down, ReluSquared),
        )

    def head(self) -> LanguageHead:
        matrix = Weight("output", (self.padded_vocab_size, self.embedding_length), "lm_head")
        head = LanguageHead(
            norm=self._norm, matrix=matrix, cap=self.logit_cap, token_count=self.vocab_size
        )
        if self.smear_channels:  # backout came with the smear
            return BackoutHead(**vars(head), middle=self.layer_count // 2)
        return head

    def weights(self) -> list[Weight]:
        *rows, output = super().weights()
        if self.residual_scalars:
            rows.append(Weight("resid_lambdas", (self.layer_count,), suffix=""))
            rows.append(Weight("x0_lambdas", (self.layer_count,), suffix=""))
        if self.smear_channels:
            rows.append(Weight("smear_gate", (1, self.smear_channels)))
            rows.append(Weight("smear_lambda", (1,), suffix=""))
            rows.append(Weight("backout_lambda", (1,), suffix=""))
        return [*rows, output]

    # What is not stored key for key.

    @classmethod
    def plain_folder_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for own, usual in IN_TRANSFORMERS.items():
            tensors = {name.replace(own, usual): tensor for name, tensor in tensors.items()}
        return tensors

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        section = rope_keys.usual_section(keys)
        section.expect("rope_type", "default")
        if "final_logit_softcapping" not in keys:
            keys.refuse("final_logit_softcapping")
        return {
            "rope_base": section.get("rope_theta", keys.get("rope_theta", self.rope_base)),
            "logit_cap": keys.get("final_logit_softcapping", self.logit_cap),
        }

    def to_hf(self) -> Values:
        rope = {"rope_type": "default", "rope_theta": self.rope_base}
        return {"rope_parameters": rope, "final_logit_softcapping": self.logit_cap}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        if "format_version" not in keys:
            keys.unsupported.append(
                "another program wrote it, and its constants may mean other things"
            )
        elif keys.need("format_version", int) > FORMAT_VERSION:
            raise UnsupportedError(
                f"{keys.origin} was written by a newer ggmlkit. Upgrade to read it."
            )
        return dict(keys.values)

    def to_gguf(self) -> Values:
        return {"format_version": FORMAT_VERSION}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        if to == "gguf":
            cause = (
                "llama.cpp does not run the nanochat architecture. This file runs with ggmlkit eval"
            )
            yield Gap(cause, is_minor=True)
