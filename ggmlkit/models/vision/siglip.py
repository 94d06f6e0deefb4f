"""SigLIP's tower: squares of one size, learned positions, LayerNorm and GELU."""

from collections.abc import Mapping

from ...checkpoint import Tensor
from ...images.patches import Grid
from ...nn import Block, FeedForward, Module, SettingError, Weight, setting
from ...nn.patch_layers import ACTIVATIONS, POSITION_ROWS, PatchAttention, PatchEmbedding
from ...nn.tower import MAX_SIDE, VISION, Tower
from ...quant import Array

_MATRICES = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_out": "out_proj"}


class Siglip(Tower):
    hf = Tower.hf.extend(harmless=("vision_use_head",), buffers=("*.head.*", "*.position_ids"))
    hf_layers = "encoder.layers."

    layer_count: int = setting(default=12)
    norm_eps: float = setting(hf=f"{VISION}.layer_norm_eps")
    image_size: int = setting(gguf="vision.image_size", hf=f"{VISION}.image_size", default=224)
    merge: int = setting(gguf="vision.projector.scale_factor")

    def check(self) -> None:
        super().check()
        if not self.side or self.side % self.merge or self.image_size > MAX_SIDE:
            raise SettingError(f"{self.image_size} pixels cannot be tokens of {self.unit}")

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    @property
    def view_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    def embedding(self) -> Module:
        shape = (self.side**2, self.embedding_length)
        positions = Weight("position_embd", shape, "embeddings.position_embedding")
        return PatchEmbedding(self.kernel("embeddings.patch_embedding", bias=True), positions)

    def block(self, index: int) -> Module:
        width = self.embedding_length
        hidden = self.feed_forward_length
        matrices = [
            Weight(name, (width, width), f"self_attn.{hf}", bias=True)
            for name, hf in _MATRICES.items()
        ]
        return Block(
            mixer_norm=self.layer_norm("ln1", "layer_norm1"),
            mixer=PatchAttention(heads=self.heads, matrices=matrices),
            ffn_norm=self.layer_norm("ln2", "layer_norm2"),
            feed_forward=FeedForward(
                Weight("ffn_up", (hidden, width), "mlp.fc1", bias=True),
                Weight("ffn_down", (width, hidden), "mlp.fc2", bias=True),
                ACTIVATIONS[self.activation],
            ),
        )

    def last_norm(self) -> Module:
        return self.layer_norm("v.post_ln", f"{self.hf_tower}post_layernorm")

    def position_inputs(self, grid: Grid, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        table = tensors["v.position_embd.weight"].numpy().reshape(self.side, self.side, -1)
        return {POSITION_ROWS: table[grid.places()]}
