"""What Qwen 3.5 and 4 share. Most layers have the gated delta rule in place of attention.

Its rope has sections for rows and columns of images, which for text are all the token's position.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from ...checkpoint import Tensor
from ...checkpoint.stacks import reshaped
from ...checkpoint.views import PLUS_ONE
from ...graph.ops import Angles
from ...nn import (
    Block,
    Decoder,
    Gap,
    Keys,
    Mixture,
    Module,
    Order,
    Part,
    SelfAttention,
    SettingError,
    SharedExpert,
    Values,
    Weights,
    head_norms,
    setting,
)
from ...nn.decoder import FULL
from ...nn.delta_net import DeltaNet
from ...nn.rope_keys import SHARE
from .qwen_vl import SECTIONS, VISION, interleaved_axes, sections_from_hf

LINEAR = "linear_attention"
PERIOD = 4
RECURRENT = "attention.recurrent_layers"
MAX_LINEAR_WIDTH = 1 << 16
_SHIFTED_BY_MLX = re.compile(r"(_layernorm|model\.norm|\.[qk]_norm)\.weight$")


class QwenHybrid(Decoder):
    hf = Decoder.hf.extend(
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "head_dim": 256,
            SHARE: 0.25,
        },
        fixed={"attn_output_gate": (True,)},
        harmless=("rope_parameters.mrope_interleaved", "mtp_num_hidden_layers"),
        renames={"model.mtp.": "mtp."},
    )
    gguf = Decoder.gguf.extend(
        required=(SECTIONS, "ssm.*"),
        fixed={"ssm.v_head_reordered": (True,), "norm_top_k_prob": (True,)},
    )
    parts: ClassVar[tuple[Part, ...]] = (VISION,)
    layer_kinds = (FULL, FULL)
    rope_halves = True
    norm_view = PLUS_ONE  # a folder has each gain less one, but for a recurrent layer's own

    sliding_window: int | None = setting(gguf=False, hf=None)
    rotary_size: int = setting(
        gguf="rope.dimension_count", default=lambda config: config.head_size // 4
    )
    rope_sections: tuple[int, ...] = setting(
        gguf=SECTIONS, default=(11, 11, 10, 0), may_be_zero=True
    )
    recurrent_layers: tuple[bool, ...] = setting(default=lambda config: config.periodic(PERIOD))
    convolution_length: int = setting(
        gguf="ssm.conv_kernel", hf="linear_conv_kernel_dim", default=4
    )
    linear_key_size: int = setting(gguf="ssm.state_size", hf="linear_key_head_dim", default=128)
    linear_value_size: int = setting(hf="linear_value_head_dim", default=128)
    linear_key_heads: int = setting(gguf="ssm.group_count", hf="linear_num_key_heads", default=16)
    linear_value_heads: int = setting(
        gguf="ssm.time_step_rank", hf="linear_num_value_heads", default=32
    )
    # Whether a recurrent layer's four input matrices are two, which Ollama 0.24 cannot load.
    fused_inputs: bool = setting(default=False, by_tensors=True)

    def check(self) -> None:
        super().check()
        self.require_one_for_each_layer("kinds", self.recurrent_layers)
        if self.linear_value_heads % self.linear_key_heads:
            raise SettingError(
                f"{self.linear_value_heads} value heads cannot share {self.linear_key_heads} key "
                "heads"
            )
        if (
            self.linear_value_heads * max(self.linear_key_size, self.linear_value_size)
            > MAX_LINEAR_WIDTH
        ):
            raise SettingError(f"the recurrent layers are more than {MAX_LINEAR_WIDTH:,} wide")

    # The modules.

    def block(self, index: int) -> Block:
        return Block(
            mixer_norm=self.norm("attn_norm", "input_layernorm"),
            mixer=self.mixer(index),
            ffn_norm=self.norm("post_attention_norm", "post_attention_layernorm"),
            feed_forward=self.feed_forward(index),
        )

    def mixer(self, index: int) -> Module:
        is_recurrent = index < self.layer_count and self.recurrent_layers[index]
        return self.delta_net() if is_recurrent else self.attention(index)

    def attention(self, index: int) -> SelfAttention:
        queries, *others = self.attention_matrices(index)
        with_gates = replace(queries, shape=(2 * queries.shape[0], self.embedding_length))
        norms = head_norms(self.head_size, self.norm_eps, PLUS_ONE, Order.USUAL)
        return replace(
            super().attention(index), matrices=[with_gates, *others], gated=True, norms=norms
        )

    def delta_net(self) -> DeltaNet:
        return DeltaNet(
            width=self.embedding_length,
            key_heads=self.linear_key_heads,
            key_size=self.linear_key_size,
            value_heads=self.linear_value_heads,
            value_size=self.linear_value_size,
            taps=self.convolution_length,
            eps=self.norm_eps,
            fused=self.fused_inputs,
        )

    # What is not stored key for key.

    @classmethod
    def plain_folder_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """mlx-lm turns each convolution, and then has added the one to each gain too."""
        convolutions = [name for name in tensors if name.endswith("linear_attn.conv1d.weight")]
        turned = [
            name
            for name in convolutions
            if tensors[name].width == 1 and tensors[name].shape[1:] != (1, 1)
        ]
        for name in turned:
            channels = tensors[name].shape[0]
            tensors[name] = reshaped(tensors[name], (channels, 1, tensors[name].size // channels))
        for name in filter(_SHIFTED_BY_MLX.search, tensors if turned else ()):
            tensors[name] = PLUS_ONE.undo(tensors[name])
        return tensors

    def angles(self, w: Weights) -> Angles:
        axes = interleaved_axes(self.rope_sections, self.rotary_size // 2)
        return replace(super().angles(w), axes=axes)

    def rope_from_hf(self, section: Keys, keys: Keys) -> Values:
        return super().rope_from_hf(section, keys) | sections_from_hf(section)

    def rope_to_hf(self) -> Values:
        own = {"mrope_section": self.rope_sections[:3], "mrope_interleaved": True}
        return super().rope_to_hf() | own

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        kinds = keys.items("layer_types", str)
        unknown = set(kinds) - {LINEAR, *self.layer_kinds}
        if unknown:
            keys.unsupported.append(f"its layer_types has {min(unknown)}")
        usual = self.periodic(keys.size("full_attention_interval", PERIOD))
        stated = tuple(kind == LINEAR for kind in kinds)
        return super().from_hf(keys, tensors) | {"recurrent_layers": stated or usual}

    def to_hf(self) -> Values:
        kinds = [LINEAR if recurrent else FULL for recurrent in self.recurrent_layers]
        return super().to_hf() | {"layer_types": kinds}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        usual = self.periodic(keys.size("full_attention_interval", PERIOD))
        value_size, uneven = divmod(keys.size("ssm.inner_size"), self.linear_value_heads)
        if uneven:
            raise keys.wrong("ssm.inner_size", "a multiple of ssm.time_step_rank")
        return super().from_gguf(keys, tensors) | {
            "recurrent_layers": tuple(keys.items(RECURRENT, bool)[: self.layer_count]) or usual,
            "linear_value_size": value_size,
            "fused_inputs": not any(name.endswith("attn_qkv.weight") for name in tensors),
        }

    def to_gguf(self) -> Values:
        drafts = len(self.stored_layers()) - self.layer_count
        first_full = (*self.recurrent_layers, False).index(False)
        return super().to_gguf() | {
            RECURRENT: self.recurrent_layers + (False,) * drafts,
            "full_attention_interval": first_full + 1,
            "ssm.inner_size": self.linear_value_heads * self.linear_value_size,
        }

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf" and self.linear_key_size != self.linear_value_size:
            yield Gap("llama.cpp takes a recurrent layer's keys and values to be of one size")


class QwenHybridMoe(Mixture, QwenHybrid):
    """Every layer has experts, and a shared one."""

    hf = QwenHybrid.hf.extend(
        defaults={
            "num_key_value_heads": 2,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
        aliases={"num_local_experts": "num_experts"},
        harmless=("intermediate_size",),
    )
    gguf = QwenHybrid.gguf.extend(harmless=("feed_forward_length",))
    feed_forward_length: int = setting(gguf=False, hf=None, default=1)
    expert_shared_feed_forward_length: int = setting(
        gguf=True,
        hf="shared_expert_intermediate_size",
        default=lambda config: config.feed_forward_length,
    )

    def check(self) -> None:
        super().check()
        self.feed_forward_length = self.expert_feed_forward_length  # it has no dense feed-forward

    def feed_forward(self, index: int) -> SharedExpert:
        return self.with_gated_shared_expert(self.expert_shared_feed_forward_length)
