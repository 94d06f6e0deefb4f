"""llama.cpp's adapters: today's GGUF, and the ggla of 2023.

Each matrix's scale is alpha over its rank.
"""

from ..checkpoint import Checkpoint
from ..checkpoint.names import EMBEDDING
from ..checkpoint.views import TRANSPOSED
from ..errors import UnsupportedError
from ..formats.gguf.read import keys_of
from ..translation.native.meta_layout import META
from .changes import (
    Adapter,
    Change,
    LowRank,
    Replacement,
    by_module,
    misfit,
    require_pair,
    require_parts,
)
from .places import Places

ALPHA = "adapter.lora.alpha"


def read_gguf(stored: Checkpoint, places: Places) -> Adapter:
    keys = keys_of(stored.metadata, stored.name)
    tensors = dict(stored.tensors)
    if keys.get("adapter.type", "lora") != "lora" or "adapter.alora.invocation_tokens" in keys:
        raise UnsupportedError(
            f"{stored.name} is no plain LoRA adapter, so it cannot be merged. Run it in llama.cpp."
        )
    if stored.architecture != places.config.gguf_name():
        raise misfit(
            stored,
            "it",
            f"is for {stored.architecture}, and the model is {places.config.gguf_name()}",
        )
    alpha = keys.get(ALPHA, 0.0)
    changes: list[Change] = []
    for name, parts in by_module(tensors, ("lora_a", "lora_b")).items():
        a, b = require_parts(stored, name, parts, "lora_a", "lora_b")
        require_pair(stored, name, a, b, dimensions=(2,) if name == EMBEDDING else (2, 3))
        up, down = (a, TRANSPOSED.apply(b)) if name == EMBEDDING else (b, a)
        changes.append(
            LowRank(name, f"{name}.lora_a", up, down, alpha / up.width if alpha else 1.0)
        )
    changes += [Replacement(name, name, values) for name, values in tensors.items()]
    return Adapter(changes, alpha, canonical=True)


def read_ggla(stored: Checkpoint, places: Places) -> Adapter:
    """Most were converted from PEFT, rows and all.

    llama.cpp's own trainer, which also trained norms, had our order.
    """
    tensors = dict(stored.tensors)
    alpha = float(stored.config["alpha"])
    modules = by_module(tensors, ("loraA", "loraB"))
    is_native = any("_norm." in name for name in modules)
    changes: list[Change] = []
    for name, parts in modules.items():
        a, b = require_parts(stored, name, parts, "loraA", "loraB")
        require_pair(stored, name, a, b)
        row = places.config.table.get(META.ours(name))
        target = name
        if row:
            target = row.name if is_native else row.hf or name
        changes.append(LowRank(target, f"{name}.loraA", b, TRANSPOSED.apply(a), alpha / b.width))
    changes += [Replacement(name, name, values) for name, values in tensors.items()]
    note = (
        "assumed that the ggla adapter was converted from PEFT, so its rows for Q and K are put "
        "in the base's order. llama.cpp of 2023 did not do that, and computed something else than "
        "was trained."
    )
    is_reordered = not is_native and any(
        META.ours(name).endswith(("attn_q.weight", "attn_k.weight")) for name in modules
    )
    return Adapter(changes, alpha, canonical=is_native, notes=[note] if is_reordered else [])
