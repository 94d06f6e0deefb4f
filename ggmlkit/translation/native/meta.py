"""LLaMA under Meta's names: their folders of shards with a params.json, and llama2.c's ckpt.pt."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.names import EMBEDDING, OUTPUT
from ...errors import DamagedError
from ...formats import state_dicts
from ...formats.reading.documents import Document, to_json
from ...formats.reading.opening import open_part
from ...formats.state_dicts import unwrapped
from ...formats.torch import write_saved
from ...formats.torch.folders import PARAMS, SHARD
from ...formats.vocabularies import write as vocabularies
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request
from ...models.decoders.llama import Llama
from ...nn import Keys
from ..divisors import without_divisors
from .meta_layout import (
    META,
    join_shards,
    meta_order,
    require_first_generation,
    sizes_from,
    split_shard,
    stated_multiple,
    usual_hidden_width,
)
from .meta_params import settings, usual_context

ANCHOR = "tok_embeddings.weight"
_LLAMA_3_1_SCALING = {
    "rope_scaling": "llama3", "rope_factor": 8.0, "rope_original_context_length": 8192,
    "rope_low_frequency_factor": 1.0, "rope_high_frequency_factor": 4.0,
}  # fmt: skip


def read(state: Checkpoint) -> Checkpoint | None:
    path = state.files[0]
    if isinstance(arguments := state.metadata.get("model_args"), dict):
        found = _model(state, [state], Document({"norm_eps": 1e-5} | arguments, path))
        return replace(found, description=f"llama2.c training checkpoint, in a {found.description}")
    if not path.with_name(PARAMS).exists():
        return None
    params = Document.read(path.with_name(PARAMS))
    shards = _all_shards(state, _query_rows(params))
    found = _model(state_dicts.merged(shards), shards, params)
    return replace(found, description="Meta folder", files=(*found.files, path.with_name(PARAMS)))


def _query_rows(params: Document) -> int:
    if "head_dim" in params:
        return params.size("n_heads") * params.size("head_dim")
    return params.size("dim")


def _all_shards(state: Checkpoint, width: int) -> list[Checkpoint]:
    """Shards split the queries by rows, so the `width` of all the heads counts them."""
    path = state.files[0]
    if not SHARD.fullmatch(path.name):
        return [state]
    present = [
        int(found[1]) for other in path.parent.iterdir() if (found := SHARD.fullmatch(other.name))
    ]
    queries = state_dicts.dimension(
        unwrapped(state.tensors, ANCHOR), "layers.0.attention.wq.weight", 0, path
    )
    count = max(present) + 1
    if queries and width % queries == 0 and width // queries <= 100:
        count = width // queries
    paths = [path.with_name(f"consolidated.{number:02}.pth") for number in range(count)]
    if path not in paths:
        raise DamagedError(
            f"{path} belongs to no model of {count} shards, as {PARAMS} implies. Check the folder."
        )
    return [
        state
        if other == path
        else state_dicts.read(open_part(other, number + 1, count, zip_expected=True))
        for number, other in enumerate(paths)
    ]


def _tied_if_shared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Torch saves tied weights as one storage under two names."""
    shared = (
        OUTPUT in tensors
        and EMBEDDING in tensors
        and tensors[OUTPUT].source is tensors[EMBEDDING].source
    )
    return {name: tensor for name, tensor in tensors.items() if not (shared and name == OUTPUT)}


def _model(source: Checkpoint, shards: list[Checkpoint], params: Document) -> Checkpoint:
    width = params.size("dim")
    heads = params.size("n_heads")
    parts = [_tied_if_shared(META.adopt(unwrapped(shard.tensors, ANCHOR))) for shard in shards]
    tensors = join_shards(parts, [shard.files[0] for shard in shards], width)
    keys = Keys(params.values, params.origin)
    llama = Llama(
        **sizes_from(tensors, heads, source.name),
        embedding_length=width,
        head_count=heads,
        **settings(keys, source.ignored_keys),
    )
    is_tied = params.get("tied_embeddings", False)
    if (
        OUTPUT not in tensors
        and not is_tied
        and META.theirs(OUTPUT) not in unwrapped(shards[0].tensors, ANCHOR)
    ):
        raise DamagedError(f"{source.name} lacks {META.theirs(OUTPUT)}. Take a whole copy.")
    metadata = source.metadata if "model_args" in source.metadata else params.values
    found = replace(
        source,
        architecture="llama",
        config=llama.as_config(),
        tensors=tensors,
        metadata=metadata,
        canonical=True,
    )
    programs = ("Meta's or llama2.c's PyTorch code",) if source.format == "torch" else ()
    return replace(found, programs=programs, unsupported=tuple(keys.unsupported)).noting(
        *keys.notes
    )


def _state_dict(
    checkpoint: Checkpoint, llama: Llama, index: int = 0, parts: int = 1
) -> dict[str, Tensor]:
    tensors = {OUTPUT: checkpoint.tensors[EMBEDDING], **checkpoint.tensors}
    axis = 1
    if checkpoint.vocabulary and checkpoint.vocabulary.kind != "sentencepiece":
        axis = 0
    names = meta_order(llama.layer_count)
    shard = {
        name: split_shard(name, tensors[name], index, parts, embedding_axis=axis) for name in names
    }
    if OUTPUT not in checkpoint.tensors and shard[OUTPUT].shape == shard[EMBEDDING].shape:
        shard[OUTPUT] = shard[EMBEDDING]
    return META.give(shard)


def _sizes(llama: Llama) -> dict[str, Any]:
    names = {"dim": "embedding_length", "n_layers": "layer_count", "n_heads": "head_count"}
    names |= {"n_kv_heads": "kv_head_count", "vocab_size": "vocab_size"}
    return {theirs: getattr(llama, ours) for theirs, ours in names.items()}


def _hidden_rule(llama: Llama, checkpoint: Checkpoint) -> dict[str, Any]:
    hidden = llama.feed_forward_length
    base = usual_hidden_width(llama.embedding_length)
    multiple = stated_multiple(checkpoint)
    if usual_hidden_width(llama.embedding_length, multiple) == hidden:
        return {"multiple_of": multiple}
    if hidden < base:
        return {"multiple_of": hidden, "ffn_dim_multiplier": hidden / base}
    return {"multiple_of": hidden}


def _write_folder(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    llama = without_divisors(Llama.of(checkpoint), checkpoint.tensors, request)
    folder = request.path
    parts = request.parts or 1
    params = _sizes(llama) | _hidden_rule(llama, checkpoint) | {"norm_eps": llama.norm_eps}
    if llama.rope_base != 10000:
        params["rope_theta"] = llama.rope_base
    if llama.sliding_window:
        params["sliding_window"] = llama.sliding_window
    if llama.sliding_layers:
        request.cannot_store("a sliding window in only some layers")
    if not llama.has_usual_head_size:
        params["head_dim"] = llama.head_size
        request.cannot_store(
            f"a head size (head_dim) of {llama.head_size} in a way that Meta's code reads"
        )
    if OUTPUT not in checkpoint.tensors and parts > 1:
        request.warn(
            "shards may not be able to tie the output to the embedding, and then store that "
            "matrix twice."
        )
    if llama.rope_scaling:
        params["use_scaled_rope"] = True
        if not llama.as_config().items() >= _LLAMA_3_1_SCALING.items():
            request.cannot_store(
                f"{llama.rope_scaling} rope scaling with settings other than Llama 3.1's"
            )
    if llama.context_length != usual_context(
        llama.rope_base, bool(llama.rope_scaling), llama.norm_eps
    ):
        params["max_seq_len"] = llama.context_length
        request.warn(
            f"{PARAMS} holds max_seq_len. Meta's own loader takes that as an argument: "
            "remove it there."
        )
    earlier = rf"{SHARD.pattern}|{vocabularies.FILE_NAMES}"
    files = [OutputFile(folder / PARAMS, to_json(params), supersedes=earlier)]
    for index in range(parts):
        files.append(
            write_saved(
                folder / f"consolidated.{index:02}.pth",
                _state_dict(checkpoint, llama, index, parts),
            )
        )
    return files + _tokenizer(folder, checkpoint, request)


def _write_training_checkpoint(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    state_dicts.refuse_shards(request)
    llama = require_first_generation(checkpoint, request)
    request.warn_of_assumption("norm_eps", llama.norm_eps, 1e-5)
    arguments = _sizes(llama) | {
        "hidden_dim": llama.feed_forward_length,
        "max_seq_len": llama.context_length,
    }
    saved = write_saved(
        request.path, {"model": _state_dict(checkpoint, llama), "model_args": arguments}
    )
    return [saved, *_tokenizer(request.path.parent, checkpoint, request, shared=True)]


def _tokenizer(
    folder: Path, checkpoint: Checkpoint, request: Request, *, shared: bool = False
) -> list[OutputFile]:
    vocabulary = checkpoint.vocabulary
    if vocabulary:
        return vocabularies.as_tokenizer_model(folder, vocabulary, request, shared=shared)
    return []


def _write(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    if state_dicts.is_one_file(request):
        return _write_training_checkpoint(checkpoint, request)
    return _write_folder(checkpoint, request)


TARGET = replace(state_dicts.TORCH_TARGET, write=_write)
