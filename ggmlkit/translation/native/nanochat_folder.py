"""nanochat's folder: model_STEP.pt and meta_STEP.json. Its generation shows only in its keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...checkpoint import Checkpoint, Tensor, assumed
from ...checkpoint.names import EMBEDDING
from ...formats.reading.documents import Document, to_json
from ...formats.state_dicts import TORCH_TARGET, dimension, refuse_shards, unwrapped
from ...formats.torch import write_saved
from ...formats.torch.folders import STEP
from ...formats.vocabularies import ranks
from ...formats.vocabularies.write import FILE_NAMES
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request
from ...models.decoders.nanochat import Nanochat
from .naming import Naming

ANCHOR = "transformer.wte.weight"
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 1.0}
_IN_LAYER = {
    "attn_q": "attn.c_q", "attn_k": "attn.c_k", "attn_v": "attn.c_v", "attn_output": "attn.c_proj",
    "value_gate": "attn.ve_gate", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj",
}  # fmt: skip
NAMES = Naming(
    {"token_embd": "transformer.wte", "output": "lm_head", "blk.{}.value_embd": "value_embeds.{}"}
    | {"blk.{}." + ours: "transformer.h.{}." + theirs for ours, theirs in _IN_LAYER.items()}
)
_SIZES = {
    "sequence_len": "training_length", "vocab_size": "vocab_size", "n_layer": "layer_count",
    "n_head": "head_count", "n_kv_head": "kv_head_count", "n_embd": "embedding_length",
}  # fmt: skip


def _generation(tensors: Mapping[str, Tensor], length: int) -> tuple[str, dict[str, Any]]:
    """Constants that are never stored, but changed in the same commits as a key or a shape did."""
    gate = next(
        (tensor.width for name, tensor in tensors.items() if name.endswith("value_gate.weight")), 0
    )
    smear = "smear_lambda" in tensors
    scalars = "resid_lambdas" in tensors
    first = {
        "norm_eps": 1.1920929e-07,  # float32's epsilon
        "rope_base": 10000.0,
        "rope_bf16": True,
        "qk_multiplier": 1.0,
        "logit_cap": 15.0,
        "short_window": 0,
        "long_window": 0,
        "residual_scalars": scalars,
        "value_gate_channels": gate,
        "value_gate_range": 2.0,
        "smear_channels": tensors["smear_gate.weight"].width
        if smear and "smear_gate.weight" in tensors
        else 0,
    }
    second = first | {"short_window": length // 2, "long_window": length}
    third = second | {"rope_base": 100000.0, "rope_bf16": False, "value_gate_range": 3.0}
    if smear:
        return "14 March 2026 on", third | {
            "qk_multiplier": 1.2,
            "short_window": 128 * -(-length // 512),
        }
    if gate == 12:
        return "9 to 14 March 2026", third | {
            "qk_multiplier": 1.15,
            "short_window": 128 * -(-length // 384),
        }
    if gate or scalars:
        return "January to March 2026", second
    return "October 2025 to January 2026", first


def read(state: Checkpoint) -> Checkpoint | None:
    path = state.files[0]
    beside = path.with_name(path.stem.replace("model_", "meta_", 1) + ".json")
    if not beside.exists():
        return None
    saved = Document.read(beside)
    stated = saved.section("model_config")
    tensors = NAMES.adopt(unwrapped(state.tensors, ANCHOR))
    sizes: dict[str, Any] = {ours: stated.size(theirs) for theirs, ours in _SIZES.items()}
    dates, constants = _generation(tensors, sizes["training_length"])
    nanochat = Nanochat(
        **sizes | constants,
        context_length=10 * sizes["training_length"],
        head_size=sizes["embedding_length"] // sizes["head_count"],
        feed_forward_length=4 * sizes["embedding_length"],
        padded_vocab_size=dimension(tensors, EMBEDDING, 0, path),
        window_pattern=stated.get("window_pattern", "L"),
    )
    notes = [
        f"by its keys this is nanochat of {dates}. Constants that it does not store, such as "
        "rope_base and qk_multiplier, are upstream's of that time; "
        "a fork's can be given with --set."
    ]
    if nanochat.value_gate_channels == 32:
        notes.append(assumed("logit_cap", 15, "it was 20 only from 2 to 9 March 2026"))
    if nanochat.long_window and "window_pattern" not in stated:
        notes.append(
            assumed(
                "window_pattern", "L", "the config omits it, though the model may have had SSSL"
            )
        )
    unknown = sorted(stated.values.keys() - {*_SIZES, "window_pattern", *state.ignored_keys})
    step = STEP.fullmatch(path.name)
    found = replace(
        state,
        architecture="nanochat",
        config=nanochat.as_config(),
        tensors=tensors,
        files=(*state.files, beside),
        description="nanochat checkpoint",
        sampling=SAMPLING,
        canonical=True,
        programs=("nanochat",),
        unsupported=tuple(f"its model_config has the unknown key {key}" for key in unknown),
        metadata={**saved.values, "step": int(step[1]) if step else 0},
    )
    return found.noting(*notes)


def _write(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    refuse_shards(request)
    nanochat = Nanochat.of(checkpoint)
    folder = request.path
    step = checkpoint.metadata.get("step", 0)
    implied = _generation(checkpoint.tensors, nanochat.training_length)[1]
    request.warn_of_assumption("norm_eps", nanochat.norm_eps, implied.pop("norm_eps"))
    request.warn_of_assumption(
        "context_length", nanochat.context_length, 10 * nanochat.training_length
    )
    for key, value in implied.items():
        if getattr(nanochat, key) != value:
            request.cannot_store(
                f"a {key} of {getattr(nanochat, key)} (its readers use {value})", "Choose gguf"
            )
    config = {theirs: getattr(nanochat, ours) for theirs, ours in _SIZES.items()}
    if nanochat.long_window:
        config["window_pattern"] = nanochat.window_pattern
    files = [
        write_saved(folder / f"model_{step:06}.pt", NAMES.give(checkpoint.tensors)),
        OutputFile(
            folder / f"meta_{step:06}.json", to_json({"step": step, "model_config": config})
        ),
    ]
    files[0].supersedes = FILE_NAMES
    if checkpoint.vocabulary:
        files.append(
            OutputFile(
                folder / "tokenizer.pkl", ranks.encode_pickle(checkpoint.vocabulary, request)
            )
        )
    return files


TARGET = replace(TORCH_TARGET, write=_write)
