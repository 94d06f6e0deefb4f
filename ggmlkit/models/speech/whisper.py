"""Whisper, under OpenAI's tensor names.

It has no forward pass here: ggmlkit converts it, and whisper.cpp runs it.
"""

from typing import Any

from ...checkpoint import Checkpoint, TokenType, Vocabulary
from ...formats import hf
from ...formats.writing.target import Request
from ...nn import Architecture, FolderRules, GgufRules, TokenizerRules, Values, Weight, setting

EMBEDDING = "decoder.token_embedding.weight"
MEL_FILTERS = "mel_filters"
_END_OF_TEXT = {51864: 50256, 51865: 50257, 51866: 50257}  # by the size of the vocabulary
ENGLISH_SIZE = 51864
TIMESTAMPS = 1501
PREPROCESSOR = "preprocessor_config.json"
_LANGUAGES = (
    "en zh de es ru ko fr ja pt tr pl ca nl ar sv it id hi fi vi he uk el ms cs ro da hu ta no th "
    "ur hr bg lt la mi ml cy sk te fa lv bn sr az sl kn et mk br eu is hy ne mn bs kk sq sw gl mr "
    "pa si km sn yo so af oc ka be tg sd gu am yi lo uz fo ht ps tk nn mt sa lb my bo tl mg as tt "
    "haw ln ha ba jw su yue "
)


def _measured(hf: str | None, tensor: str, axis: int) -> Any:
    return setting(hf=hf, measured=(tensor, axis))


def _block(width: int, attentions: dict[str, str]) -> list[Weight]:
    rows = []
    for ours, theirs in attentions.items():
        rows += [
            Weight(f"{ours}.key", (width, width), f"{theirs}.k_proj"),
            Weight(f"{ours}.value", (width, width), f"{theirs}.v_proj", bias=True),
            Weight(f"{ours}.query", (width, width), f"{theirs}.q_proj", bias=True),
            Weight(f"{ours}.out", (width, width), f"{theirs}.out_proj", bias=True),
            Weight(f"{ours}_ln", (width,), f"{theirs}_layer_norm", bias=True),
        ]
    return [
        *rows,
        Weight("mlp.0", (4 * width, width), "fc1", bias=True),
        Weight("mlp.2", (width, 4 * width), "fc2", bias=True),
        Weight("mlp_ln", (width,), "final_layer_norm", bias=True),
    ]


class Whisper(Architecture):
    """The fields are in the order of whisper.cpp's header."""

    name = "whisper"
    hf = FolderRules(
        model_types=("whisper",),
        class_name="WhisperForConditionalGeneration",
        fixed={"activation_function": ("gelu",)},
        harmless=("*",),  # the rest are for training and generating, or show in the shapes
        copies={"proj_out.weight": EMBEDDING},
    )
    gguf = GgufRules(is_possible=False)
    tokenizer = TokenizerRules(implied_specials=True)

    vocab_size: int = _measured("vocab_size", EMBEDDING, 0)
    audio_context_length: int = _measured("max_source_positions", "encoder.positional_embedding", 0)
    audio_embedding_length: int = _measured(None, "encoder.positional_embedding", 1)
    audio_head_count: int = setting(hf="encoder_attention_heads")
    audio_layer_count: int = setting(hf="encoder_layers")
    context_length: int = _measured("max_target_positions", "decoder.positional_embedding", 0)
    embedding_length: int = _measured("d_model", EMBEDDING, 1)
    head_count: int = setting(hf="decoder_attention_heads")
    layer_count: int = setting(hf="decoder_layers")
    mel_count: int = _measured("num_mel_bins", "encoder.conv1.weight", 1)

    def weights(self) -> list[Weight]:
        audio = self.audio_embedding_length
        text = self.embedding_length
        encoder = [
            Weight("conv1", (audio, self.mel_count, 3), "conv1", bias=True),
            Weight("conv2", (audio, audio, 3), "conv2", bias=True),
            Weight(
                "positional_embedding",
                (self.audio_context_length, audio),
                "embed_positions.weight",
                suffix="",
            ),
            *self._layers(self.audio_layer_count, _block(audio, {"attn": "self_attn"})),
            Weight("ln_post", (audio,), "layer_norm", bias=True),
        ]
        decoder = [
            Weight("token_embedding", (self.vocab_size, text), "embed_tokens"),
            Weight(
                "positional_embedding",
                (self.context_length, text),
                "embed_positions.weight",
                suffix="",
            ),
            *self._layers(
                self.layer_count, _block(text, {"attn": "self_attn", "cross_attn": "encoder_attn"})
            ),
            Weight("ln", (text,), "layer_norm", bias=True),
        ]
        return [
            Weight(MEL_FILTERS, (self.mel_count, 201), optional=True, suffix=""),
            *(weight.under("encoder.", "model.encoder.") for weight in encoder),
            *(weight.under("decoder.", "model.decoder.") for weight in decoder),
        ]

    @staticmethod
    def _layers(count: int, block: list[Weight]) -> list[Weight]:
        return [
            weight.under(f"blocks.{n}.", f"layers.{n}.") for n in range(count) for weight in block
        ]

    def to_hf(self) -> Values:
        return {
            "encoder_ffn_dim": 4 * self.audio_embedding_length,
            "decoder_ffn_dim": 4 * self.embedding_length,
        }

    def _end_of_text(self, vocabulary: Vocabulary | None) -> int:
        if self.vocab_size in _END_OF_TEXT:
            return _END_OF_TEXT[self.vocab_size]
        ordinary = len(vocabulary.of_type(TokenType.NORMAL)) if vocabulary else 0
        return max(0, min(ordinary, self.vocab_size - 2))

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        if self.audio_embedding_length != self.embedding_length:
            request.cannot_store("an encoder and a decoder of different widths", "Choose ggml")
        end = self._end_of_text(checkpoint.vocabulary)
        ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
        ids["decoder_start_token_id"] = end + 1
        documents: dict[str, Values] = {hf.CONFIG: ids | {"begin_suppress_tokens": None}}
        is_folder = checkpoint.format == "hf"  # whose own files say more
        if not is_folder and self.vocab_size in _END_OF_TEXT:
            documents[hf.GENERATION_CONFIG] = ids | self._prompt_keys(end)
        if not (is_folder and checkpoint.files[0].with_name(PREPROCESSOR).exists()):
            documents[PREPROCESSOR] = {
                "feature_extractor_type": "WhisperFeatureExtractor",
                "feature_size": self.mel_count,
            }
        return documents

    def _prompt_keys(self, end: int) -> Values:
        """After a text's end and start come the languages, six fixed tokens, and the times."""
        no_timestamps = self.vocab_size - TIMESTAMPS - 1
        translate = no_timestamps - 5
        keys: Values = {
            "_from_model_config": False,
            "is_multilingual": self.vocab_size > ENGLISH_SIZE,
            "max_length": self.context_length,
            "no_timestamps_token_id": no_timestamps,
            "prev_sot_token_id": no_timestamps - 2,
        }
        if keys["is_multilingual"]:
            languages = zip(_LANGUAGES.split(), range(end + 2, translate))
            keys["lang_to_id"] = {f"<|{code}|>": index for code, index in languages}
            keys["task_to_id"] = {"translate": translate, "transcribe": translate + 1}
        return keys

    def special_token_fault(self, vocabulary: Vocabulary | None) -> str | None:
        """whisper.cpp counts back from the last row to find the special tokens."""
        place = vocabulary.ids.get("<|notimestamps|>") if vocabulary else None
        if place:
            fitting = [place + 1 + TIMESTAMPS]
        elif self.vocab_size > 50000:
            fitting = list(_END_OF_TEXT)
        else:
            return None
        if self.vocab_size in fitting:
            return None
        return (
            f"a vocabulary of {self.vocab_size:,} rows, where its special tokens imply "
            f"{fitting[0]:,}"
        )
