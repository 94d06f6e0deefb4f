"""WhisperForConditionalGeneration, and OpenAI's own checkpoint, whose names are ours."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...registry import Checkpoint, Tensor, TokenType
from ...schemas import Whisper
from ..naming import Naming
from ..reading.documents import Document
from ..state_dicts import StateDict, dimension
from ..writing.target import Request

_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_IN_BLOCK = {
    **{f"attn.{ours}": f"self_attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    **{f"cross_attn.{ours}": f"encoder_attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    "attn_ln": "self_attn_layer_norm",
    "cross_attn_ln": "encoder_attn_layer_norm",
    "mlp.0": "fc1",
    "mlp.2": "fc2",
    "mlp_ln": "final_layer_norm",
}
NAMES = Naming(
    {
        "encoder.conv1": "model.encoder.conv1",
        "encoder.conv2": "model.encoder.conv2",
        "encoder.positional_embedding": "model.encoder.embed_positions.weight",
        "encoder.ln_post": "model.encoder.layer_norm",
        "decoder.token_embedding": "model.decoder.embed_tokens",
        "decoder.positional_embedding": "model.decoder.embed_positions.weight",
        "decoder.ln": "model.decoder.layer_norm",
        **{
            f"{half}.blocks.{{}}.{ours}": f"model.{half}.layers.{{}}.{theirs}"
            for half in ("encoder", "decoder")
            for ours, theirs in _IN_BLOCK.items()
        },
    }
)
EMBEDDING = "decoder.token_embedding.weight"
# What shapes cannot tell, under Hugging Face's key and OpenAI's.
_STATED = {
    "audio_head_count": ("encoder_attention_heads", "n_audio_head"),
    "audio_layer_count": ("encoder_layers", "n_audio_layer"),
    "head_count": ("decoder_attention_heads", "n_text_head"),
    "layer_count": ("decoder_layers", "n_text_layer"),
}
_MEASURED = {
    "vocab_size": (EMBEDDING, 0),
    "embedding_length": (EMBEDDING, 1),
    "context_length": ("decoder.positional_embedding", 0),
    "audio_context_length": ("encoder.positional_embedding", 0),
    "audio_embedding_length": ("encoder.positional_embedding", 1),
    "mel_count": ("encoder.conv1.weight", 1),
}
_END_OF_TEXT = {51864: 50256, 51865: 50257, 51866: 50257}  # by the size of the vocabulary


def _model(source: Checkpoint, tensors: Mapping[str, Tensor], config: Document, spelling: int) -> Checkpoint:
    whisper = Whisper(
        **{ours: config.size(keys[spelling]) for ours, keys in _STATED.items()},
        **{ours: dimension(tensors, *place, source.name) for ours, place in _MEASURED.items()},
    )
    return replace(source, architecture="whisper", config=whisper.as_config(), tensors=tensors)


def read(plain: Checkpoint, state: StateDict, config: Document) -> Checkpoint:
    named = state.unwrapped()
    tensors = NAMES.adopt({f"model.{n}" if n.startswith(("encoder.", "decoder.")) else n: t for n, t in named.items()})
    if EMBEDDING in tensors and tensors.get("proj_out.weight", tensors[EMBEDDING]).same_bytes(tensors[EMBEDDING]):
        tensors.pop("proj_out.weight", None)
    if EMBEDDING not in tensors:
        return replace(plain, config={}, obstacles=("it has no decoder",))
    found = _model(plain, tensors, config, 0)
    obstacles = Whisper.of(found).obstacles(tensors)
    if (activation := config.get("activation_function", "gelu")) != "gelu":
        obstacles.append(f"its activation is {activation}")
    return replace(found, tensors=plain.tensors, obstacles=tuple(obstacles)) if obstacles else found


def read_openai(state: StateDict) -> Checkpoint | None:
    dims, source = state.root.get("dims"), state.checkpoint
    if not isinstance(dims, dict):
        return None
    found = _model(source, state.unwrapped("encoder.conv1.weight"), Document(dims, source.name), 1)
    return replace(found, description=f"OpenAI Whisper checkpoint, in a {source.description}")


def describe(checkpoint: Checkpoint, request: Request) -> tuple[dict[str, Any], dict[str, Tensor]]:
    whisper, vocabulary = Whisper.of(checkpoint), checkpoint.vocabulary
    if whisper.audio_embedding_length != whisper.embedding_length:
        request.cannot_store("an encoder and a decoder of different widths", "Choose ggml")
    ordinary = len(vocabulary.of_type(TokenType.NORMAL)) if vocabulary else 0
    end = _END_OF_TEXT.get(whisper.vocab_size, max(0, min(ordinary, whisper.vocab_size - 2)))
    config = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "vocab_size": whisper.vocab_size,
        "d_model": whisper.embedding_length,
        **{keys[0]: getattr(whisper, ours) for ours, keys in _STATED.items()},
        "encoder_ffn_dim": 4 * whisper.audio_embedding_length,
        "decoder_ffn_dim": 4 * whisper.embedding_length,
        "max_source_positions": whisper.audio_context_length,
        "max_target_positions": whisper.context_length,
        "num_mel_bins": whisper.mel_count,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end),
        "decoder_start_token_id": end + 1,
        "begin_suppress_tokens": None,
    }
    return config, NAMES.give({name: tensor for name, tensor in checkpoint.tensors.items() if name != "mel_filters"})


def preprocessor(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": checkpoint.config["mel_count"]}
