"""nomic-bert: BERT with rope, a gated feed-forward, and no biases on its matrices."""

from ...nn import FolderRules, GatedFeedForward, LayerNorm, SelfAttention, Values, Weight, setting
from ...nn.blocks import NormedSums
from ...nn.heads import TypedEmbedding
from ...nn.rope_keys import RopeKeys
from ...nn.rotary import Rotary
from .bert import Bert, TypedEncoder

# Its own code has GPT-2's words.
_OWN_WORDS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
}
_ALWAYS_OFF = ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved")
_BIASES = ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")


class NomicBert(TypedEncoder, Rotary):
    name = "nomic-bert"
    hf = FolderRules(
        model_types=("nomic_bert",),
        class_name="NomicBertModel",
        defaults={"max_position_embeddings": 2048, "rotary_emb_base": 1000.0},
        aliases=_OWN_WORDS,
        fixed={
            "hidden_act": ("silu", "swish"),
            "activation_function": ("swiglu",),
            "rotary_emb_fraction": (1.0,),
            "scale_attn_weights": (True,),
            **dict.fromkeys((*_ALWAYS_OFF, *_BIASES), (False,)),
        },
        harmless=(
            "n_positions",
            "fused_*",
            "use_flash_attn",
            "use_xentropy",
            "summary_*",
            "dense_seq_output",
            "pad_vocab_size_multiple",
        ),
        prefix="bert.",
        layers="bert.encoder.layers.",
    )
    gguf = Bert.gguf
    rope_halves = True
    hf_rope_keys = RopeKeys(base="rotary_emb_base")

    kv_head_count: int = setting(gguf=False, hf=None)

    def norm(self, name: str, hf: str) -> LayerNorm:
        return LayerNorm(Weight(name, (self.embedding_length,), hf, bias=True), self.norm_eps)

    def embedding(self) -> TypedEmbedding:
        return TypedEmbedding(**self.tables(), norm=self.norm("token_embd_norm", "bert.emb_ln"))

    def block(self, index: int) -> NormedSums:
        heads = self.heads(index)
        width = self.embedding_length
        matrices = [
            Weight("attn_qkv", (3 * heads.query_width, width), "attn.Wqkv"),
            Weight("attn_output", (width, heads.query_width), "attn.out_proj"),
        ]
        return NormedSums(
            mixer=SelfAttention(heads=heads, matrices=matrices, rope=self.rope(index)),
            mixer_norm=self.norm("attn_output_norm", "norm1"),
            feed_forward=GatedFeedForward.of(
                width, self.feed_forward_length, hf_matrices=("fc12", "fc11", "fc2")
            ),
            ffn_norm=self.norm("layer_output_norm", "norm2"),
        )

    def to_hf(self) -> Values:
        """In transformers' words, and in its own."""
        by_key = {each.hf: getattr(self, name) for name, each in self.settings.items()}
        own = {word: by_key[usual] for word, usual in _OWN_WORDS.items()}
        return super().to_hf() | own | {"n_positions": max(self.context_length, self.most_tokens)}
