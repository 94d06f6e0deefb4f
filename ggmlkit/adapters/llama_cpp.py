"""llama.cpp's adapters: today's GGUF, and the ggla of 2023. Each matrix's scale is alpha over its rank."""

from ..architectures.native.meta_layout import META
from ..errors import UnsupportedError
from ..formats.gguf.read import keys_of
from ..registry import Checkpoint
from ..registry.names import EMBEDDING
from ..registry.views import TRANSPOSED
from .changes import Adapter, Change, LowRank, Replacement, by_module, misfit, require_pair, require_parts
from .places import Places

ALPHA = "adapter.lora.alpha"


def read_gguf(listed: Checkpoint, places: Places) -> Adapter:
    keys, tensors = keys_of(listed.metadata, listed.name), dict(listed.tensors)
    if keys.get("adapter.type", "lora") != "lora" or "adapter.alora.invocation_tokens" in keys:
        raise UnsupportedError(f"{listed.name} is no plain LoRA adapter, so it cannot be merged. Run it in llama.cpp.")
    if listed.architecture != places.config.names.in_gguf:
        raise misfit(listed, "it", f"is for {listed.architecture}, and the model is {places.config.names.in_gguf}")
    alpha = keys.get(ALPHA, 0.0)
    changes: list[Change] = []
    for name, parts in by_module(tensors, ("lora_a", "lora_b")).items():
        a, b = require_parts(listed, name, parts, "lora_a", "lora_b")
        require_pair(listed, name, a, b, dimensions=(2,) if name == EMBEDDING else (2, 3))
        up, down = (a, TRANSPOSED.apply(b)) if name == EMBEDDING else (b, a)
        changes.append(LowRank(name, f"{name}.lora_a", up, down, alpha / up.width if alpha else 1.0))
    changes += [Replacement(name, name, values) for name, values in tensors.items()]
    return Adapter(changes, alpha, canonical=True)


def read_ggla(listed: Checkpoint, places: Places) -> Adapter:
    """Most were converted from PEFT, rows and all. llama.cpp's own trainer, which also trained norms, had our order."""
    tensors, alpha = dict(listed.tensors), float(listed.config["alpha"])
    modules = by_module(tensors, ("loraA", "loraB"))
    is_native = any("_norm." in name for name in modules)
    changes: list[Change] = []
    for name, parts in modules.items():
        a, b = require_parts(listed, name, parts, "loraA", "loraB")
        require_pair(listed, name, a, b)
        row = places.config.table.get(META.ours(name))
        target = (row.name if is_native else row.hf or name) if row else name
        changes.append(LowRank(target, f"{name}.loraA", b, TRANSPOSED.apply(a), alpha / b.width))
    changes += [Replacement(name, name, values) for name, values in tensors.items()]
    note = (
        "assumed that the ggla adapter was converted from PEFT, so its rows for Q and K are put in the base's order. "
        "llama.cpp of 2023 did not do that, and computed something else than was trained."
    )
    is_reordered = not is_native and any(
        META.ours(name).endswith(("attn_q.weight", "attn_k.weight")) for name in modules
    )
    return Adapter(changes, alpha, canonical=is_native, notes=[note] if is_reordered else [])
