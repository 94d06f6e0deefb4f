"""Inkling 2: learnt biases in place of rope, and attention over the earlier layers' results."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ...checkpoint import Tensor
from ...checkpoint.names import EMBEDDING, layer_prefix
from ...nn import (
    Embedding,
    Keys,
    LanguageHead,
    Mixture,
    Part,
    SettingError,
    Values,
    Weight,
    setting,
)
from ...nn.attention import Heads
from ...nn.decoder import PATTERN, by_kind
from ...nn.experts import Routing, choice_bias
from ...nn.mixture import GATING, SIGMOID
from .inkling2_layers import (
    AlternatingExperts,
    FinalRecall,
    RecallingBlock,
    RelativeAttention,
    Smoothing,
    capped_swiglu,
)

HEADS = "attention.head_count"
KV_HEADS = "attention.head_count_kv"
LLM = "model.llm."
# From transformers' names in memory, which its adapters have, to the makers'.
_RENAMES = {
    "model.layers.": f"{LLM}layers.",
    "model.embed_tokens.weight": f"{LLM}embed.weight",
    "lm_head.": f"{LLM}unembed.",
    "self_attn.q_proj.linear": "attn.wq_du",
    "self_attn.k_proj.linear": "attn.wk_dv",
    "self_attn.v_proj.linear": "attn.wv_dv",
    "self_attn.o_proj.linear": "attn.wo_ud",
    "self_attn.o_proj.gate_proj": "attn.gate_attn",
    "self_attn.sink_proj": "attn.attn_sink_proj",
    "self_attn.relative_position_bias.linear": "attn.wr_du",
    "self_attn.k_proj.sconv.weight_proj.weight": "attn.k_sconv.weight_proj",
    "self_attn.v_proj.sconv.weight_proj.weight": "attn.v_sconv.weight_proj",
}


class Inkling2(Mixture):
    name = "inkling2"
    hf = Mixture.hf.extend(
        model_types=("inkling2_text", "inkling2"),
        class_name="Inkling2ForCausalLM",
        prefix=LLM,
        layers=f"{LLM}layers.",
        renames=_RENAMES,
        defaults={
            "max_position_embeddings": 1 << 20,
            "unpadded_vocab_size": 200058,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "swa_num_attention_heads": 48,
            "swa_num_key_value_heads": 8,
            "swa_head_dim": 128,
            "sliding_window_size": 1024,
            "final_logit_softcapping": 30.0,
            "route_scale": 8.0,
        },
        aliases={
            "sliding_window": "sliding_window_size",
            "num_local_experts": "n_routed_experts",
            "sconv_kernel_size": "conv_kernel_size",
            "model_max_length": "max_position_embeddings",
            "intermediate_size": "moe_intermediate_size",
            "routed_scaling_factor": "route_scale",
        },
        fixed={
            "scoring_func": ("sigmoid",),
            "use_gate_bias": (True,),
            "use_value_norm_no_gamma": (True,),
            "attn_res_normalize_values": (True,),
        },
        harmless=("number_of_conv_states", "mtp*", "num_nextn_predict_layers"),
    )
    gguf = Mixture.gguf.extend(
        output="always",
        fixed={GATING: (SIGMOID,)},
        required=("attention.[rqls]*", "activation.*", "attn_res.*", "shortconv.*", "vocab_size*"),
    )
    parts = (Part("vision", ("visual", "vision_tower")), Part("draft", ("mtp",)))
    has_rope = False
    layer_kinds = ("hybrid_sliding", "hybrid")
    window_period = 6
    vocab_size: int = setting(gguf="vocab_size_unpadded", hf="unpadded_vocab_size", measured=None)
    padded_vocab_size: int = setting(gguf="vocab_size", hf="vocab_size", measured=(EMBEDDING, 0))
    feed_forward_length: int = setting(gguf=False, hf=None, default=1)
    rope_base: float = setting(gguf=False, noted=False)
    sliding_window: int | None = setting(hf="sliding_window_size")
    # The usual three are of the layers without a window.
    sliding_head_count: int = setting(gguf=f"{HEADS}_swa", hf="swa_num_attention_heads")
    sliding_kv_head_count: int = setting(gguf=f"{KV_HEADS}_swa", hf="swa_num_key_value_heads")
    sliding_head_size: int = setting(gguf="attention.key_length_swa", hf="swa_head_dim")
    expert_count: int = setting(hf="n_routed_experts")
    expert_weights_scale: float = setting(gguf=True, hf="route_scale", default=1.0)
    fused_experts: bool = setting(default=True)
    convolution_length: int = setting(gguf="shortconv.l_cache", hf="conv_kernel_size", default=4)
    relative_size: int = setting(gguf="attention.relative_length", hf="d_rel", default=16)
    relative_extent: int = setting(gguf="attention.relative_extent", hf="rel_extent", default=1024)
    query_limit: float = setting(
        gguf="attention.qk_clip", hf="qk_l2_clip_threshold", default=512**0.5
    )
    relative_limit: float = setting(
        gguf="attention.relative_clip", hf="rel_l2_clip_threshold", default=8.0
    )
    attention_temperature: float = setting(
        gguf="attention.log_scale_alpha", hf="log_scaling_alpha", default=0.1, may_be_zero=True
    )
    temperature_floor: int = setting(
        gguf="attention.log_scale_floor", hf="log_scaling_n_floor", default=128000
    )
    layers_per_group: int = setting(
        gguf="attn_res.block_size", hf="n_layers_per_attn_res_block", default=6
    )
    gate_cap: float = setting(gguf="activation.situ_beta", hf="mlp_gate_softcap", default=4.0)
    up_cap: float = setting(gguf="activation.situ_linear_beta", hf="mlp_up_softcap", default=25.0)
    logit_cap: float = setting(gguf="final_logit_softcapping", hf="final_logit_softcapping")

    def check(self) -> None:
        super().check()
        self.feed_forward_length = self.expert_feed_forward_length  # it has no dense feed-forward
        if self.sliding_head_count % self.sliding_kv_head_count:
            raise SettingError(
                f"{self.sliding_head_count} heads cannot share {self.sliding_kv_head_count} "
                "key/value heads evenly"
            )
        if 1 < self.padded_vocab_size < self.vocab_size:
            raise SettingError(
                f"{self.vocab_size} tokens need more than {self.padded_vocab_size} rows"
            )

    def heads(self, index: int) -> Heads:
        if not self.window(index):
            return super().heads(index)
        return Heads(self.sliding_head_count, self.sliding_kv_head_count, self.sliding_head_size)

    # The modules.

    def _table(self, name: str, hf: str) -> Weight:
        return Weight(name, (self.padded_vocab_size, self.embedding_length), LLM + hf)

    def embedding(self) -> Embedding:
        norm = self.norm("token_embd_norm", f"{LLM}embed_norm")
        return Embedding(self._table("token_embd", "embed"), norm=norm)

    def _attention(self, index: int) -> RelativeAttention:
        return RelativeAttention(
            width=self.embedding_length,
            heads=self.heads(index),
            window=self.window(index),
            taps=self.convolution_length,
            relative_size=self.relative_size,
            extent=self.window(index) or self.relative_extent,
            limit=self.query_limit,
            relative_limit=self.relative_limit,
            temperature=(self.attention_temperature, self.temperature_floor),
            eps=self.norm_eps,
        )

    def experts(self) -> AlternatingExperts:
        bias = choice_bias(self.expert_count, "mlp.gate.bias")
        return replace(
            AlternatingExperts(**vars(super().experts())),
            routing=Routing(True, bias, self.expert_weights_scale),
            activation=partial(capped_swiglu, gate_cap=self.gate_cap, up_cap=self.up_cap),
        )

    def layer(self, index: int) -> RecallingBlock:
        norms = [self.norm("attn_norm", "attn_norm")]
        if not self.window(index):
            norms = [self.norm(f"attn_{role}_inp_norm", f"{role}_input_norm") for role in "qkv"]
        sizes = self.embedding_length, self.convolution_length
        return RecallingBlock(
            starts_group=index % self.layers_per_group == 0,
            input_norms=tuple(norms),
            attention=self._attention(index),
            after_attention=Smoothing("attn_post_conv", "attn_sconv", *sizes),
            ffn_norm=self.norm("ffn_norm", "mlp_norm"),
            experts=self.experts(),
            after_experts=Smoothing("ffn_post_conv", "mlp_sconv", *sizes),
        )

    def head(self) -> LanguageHead:
        return LanguageHead(
            norm=FinalRecall(self.norm("output_norm", f"{LLM}norm"), self.layer_count - 1),
            matrix=self._table("output", "unembed"),
            cap=self.logit_cap,
            token_count=self.vocab_size,
        )

    def weights(self) -> list[Weight]:
        """A folder has the queries over the layers' results together, and not in their layers."""
        one = (self.embedding_length,)
        queries = [Weight("output_res_query", one, "output_query")]
        for index in range(self.layer_count):
            prefix = layer_prefix(index)
            queries.append(Weight(f"{prefix}ffn_res_query", one, f"mlp_queries.{index}"))
            if index:
                shape = one if self.window(index) else (3, *one)
                queries.append(
                    Weight(f"{prefix}attn_res_query", shape, f"attn_queries.{index - 1}")
                )
        queries = [replace(row.under("", f"{LLM}attn_res."), hf_suffix="") for row in queries]
        return super().weights() + queries

    # What is not stored key for key.

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        usual = self.periodic(self.window_period)
        if "local_layer_ids" in keys:
            local = keys.items("local_layer_ids", int)
            usual = tuple(index in local for index in range(self.layer_count))
        return super().from_hf(keys, tensors) | self.layer_types_from_hf(keys, usual)

    def to_hf(self) -> Values:
        window = {"sliding_window_size": self.sliding_window or self.context_length}
        return super().to_hf() | self.layer_types_to_hf() | window

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        values = super().plain_gguf_keys(keys) | {"feed_forward_length": None}
        for key in (HEADS, KV_HEADS):
            counts = by_kind(keys, key, keys.items(PATTERN, bool))
            values |= {key: counts.get(False), f"{key}_swa": counts.get(True)}
        return values

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("attention.value_length_swa", self.sliding_head_size)
        return super().from_gguf(keys, tensors)

    def to_gguf(self) -> Values:
        heads = [self.heads(index) for index in range(self.layer_count)]
        return super().to_gguf() | {
            HEADS: tuple(each.queries for each in heads),
            KV_HEADS: tuple(each.keys for each in heads),
            f"{HEADS}_swa": None,
            f"{KV_HEADS}_swa": None,
            "attention.value_length_swa": self.sliding_head_size,
            "rope.dimension_count": 0,
            PATTERN: self.windowed(),
            GATING: SIGMOID,
        }
