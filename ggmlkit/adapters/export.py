"""llama.cpp's adapter GGUF: a pair for each matrix, in the base's arrangement, with every scale
folded in.
"""

from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import EMBEDDING, OUTPUT, role
from ..errors import UnsupportedError, listing
from ..formats.gguf.model_card import card_keys
from ..formats.gguf.read import describe
from . import reading
from .adapted import Adapted
from .changes import Adapter, LowRank, Replacement
from .llama_cpp import ALPHA
from .merging import Merger, validated_base
from .places import Places
from .vocabulary import with_tokenizer

# llama.cpp looks up rows of these, or reads them in some other way that takes no adapter.
_NOT_MULTIPLIED = (
    "position_embd.weight",
    "per_layer_token_embd.weight",
    "per_layer_model_proj.weight",
)


def _cannot_hold(stored: Checkpoint, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"llama.cpp's adapters cannot hold {what}, as {stored.name} has. "
        "Merge it instead: ggmlkit convert BASE OUT --lora ADAPTER."
    )


def _products(stored: Checkpoint, adapter: Adapter, base: Checkpoint, places: Places) -> Adapter:
    """PEFT saves an embedding beside its LoRA even if it never changed.

    That is all that may be left out.
    """

    def is_the_bases(change: Replacement) -> bool:
        if change.values.shape != places.stored_shape(change.target):
            return False
        tensors = {OUTPUT: base.tensors[EMBEDDING], **base.tensors}
        if not tensors.keys() >= set(places.all_ours(change.target)):
            return False
        pairs = [
            (new, tensors[name])
            for name, new in places.replaced(tensors, change.target, change.values).items()
        ]
        return all(
            np.array_equal(new.rows(*tile), old.rows(*tile))
            for new, old in pairs
            for tile in new.tiles()
        )

    products = [change for change in adapter.changes if isinstance(change, LowRank)]
    others = (change for change in adapter.changes if not isinstance(change, LowRank))
    trained = [
        change.key
        for change in others
        if not (isinstance(change, Replacement) and is_the_bases(change))
    ]
    if trained:
        raise _cannot_hold(stored, f"tensors that replace the base's ({listing(trained, 2)})")
    if any(change.magnitudes for change in products):
        raise _cannot_hold(stored, "DoRA's magnitudes")
    return replace(adapter, changes=products)


def as_gguf(stored: Checkpoint, base: Checkpoint) -> Checkpoint:
    config, base = validated_base(base)
    if not config.gguf.in_llama_cpp:
        raise _cannot_hold(stored, f"changes to {config.name}, which llama.cpp does not run")
    adapter = reading.read(stored, config, 1.0)
    if not adapter.changes:
        raise _cannot_hold(stored, "changes to a tower, and it has no others")
    adapter = _products(stored, adapter, base, Places(config, canonical=adapter.canonical))
    merger = Merger(base, config)
    merger.add(stored, adapter)
    if OUTPUT not in base.tensors and (
        OUTPUT in merger.tensors or merger.tensors[EMBEDDING] is not base.tensors[EMBEDDING]
    ):
        raise _cannot_hold(stored, "changes to an embedding that is tied to the output")

    alpha = np.float32(abs(adapter.alpha) or 1)
    tensors = dict[str, Tensor]()
    for name, tensor in merger.tensors.items():
        if tensor is not base.tensors[name] and isinstance(tensor.source, Adapted):
            is_passed_over = name in _NOT_MULTIPLIED or role(name) in config.gguf.unadapted
            if is_passed_over or len(tensor.shape) == 1:
                raise _cannot_hold(stored, f"changes to {name}")
            up, down = tensor.source.factors()
            up *= up.shape[-1] / alpha  # llama.cpp multiplies by alpha over the rank
            a, b = (up, down.T) if name == EMBEDDING else (down, up)
            tensors |= {f"{name}.lora_a": Tensor.of(a), f"{name}.lora_b": Tensor.of(b)}
    keys = {
        "general.architecture": config.gguf_name(),
        "general.type": "adapter",
        "adapter.type": "lora",
        ALPHA: alpha,
    }
    card, notes = card_keys(stored, tensors)
    if with_tokenizer(base, [stored]).vocabulary != base.vocabulary:
        notes.append(
            "an adapter GGUF has no place for the tokenizer settings and chat template in the "
            "adapter's folder."
        )
    result = describe(card | keys, tensors, (*stored.files, *base.files))
    return replace(result, notes=(*adapter.notes, *notes))
