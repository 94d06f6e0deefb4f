"""Whisper, under OpenAI's tensor names. ggmlkit converts it; whisper.cpp runs it."""

from dataclasses import dataclass

from .base import Schema, Shapes


@dataclass(frozen=True, kw_only=True)
class Whisper(Schema):
    """The fields are in the order of whisper.cpp's header."""

    optional_tensors = frozenset({"mel_filters"})

    vocab_size: int
    audio_context_length: int
    audio_embedding_length: int
    audio_head_count: int
    audio_layer_count: int
    context_length: int
    embedding_length: int
    head_count: int
    layer_count: int
    mel_count: int

    def shapes(self) -> Shapes:
        audio, text = self.audio_embedding_length, self.embedding_length
        shapes: Shapes = {
            "mel_filters": (self.mel_count, 201),
            **_affine("encoder.conv1", audio, self.mel_count, 3),
            **_affine("encoder.conv2", audio, audio, 3),
            "encoder.positional_embedding": (self.audio_context_length, audio),
        }
        for n in range(self.audio_layer_count):
            shapes |= _block(f"encoder.blocks.{n}", audio, "attn")
        shapes |= _affine("encoder.ln_post", audio)
        shapes["decoder.token_embedding.weight"] = (self.vocab_size, text)
        shapes["decoder.positional_embedding"] = (self.context_length, text)
        for n in range(self.layer_count):
            shapes |= _block(f"decoder.blocks.{n}", text, "attn", "cross_attn")
        return shapes | _affine("decoder.ln", text)


def _affine(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _block(block: str, width: int, *attentions: str) -> Shapes:
    shapes: Shapes = {}
    for attention in attentions:
        shapes[f"{block}.{attention}.key.weight"] = (width, width)
        for projection in ("value", "query", "out"):
            shapes |= _affine(f"{block}.{attention}.{projection}", width, width)
        shapes |= _affine(f"{block}.{attention}_ln", width)
    shapes |= _affine(f"{block}.mlp.0", 4 * width, width) | _affine(f"{block}.mlp.2", width, 4 * width)
    return shapes | _affine(f"{block}.mlp_ln", width)
