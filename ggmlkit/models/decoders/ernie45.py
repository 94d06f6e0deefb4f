"""ERNIE 4.5: LLaMA whose rope pairs neighbours in a folder too."""

from ...nn import Decoder, setting


class Ernie45(Decoder):
    name = "ernie4_5"
    hf = Decoder.hf.extend(
        model_types=("ernie4_5",),
        class_name="Ernie4_5ForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "tie_word_embeddings": True,
        },
    )
    folder_halves = False
    sliding_window: int | None = setting(gguf=False, hf=None)
