"""mlx-lm's adapters. A matrix's pair is stored transposed, and those of experts and embeddings are not."""

from ..errors import UnsupportedError
from ..formats import adapter_files
from ..formats.reading.documents import Document
from ..registry import Checkpoint
from ..registry.names import EMBEDDING
from ..registry.views import TRANSPOSED
from .changes import Adapter, Change, LowRank, Replacement, by_module, require_pair, require_parts
from .places import Places


def read(listed: Checkpoint, places: Places) -> Adapter:
    config = Document(listed.metadata[adapter_files.CONFIG], listed.files[-1])
    if (kind := config.get("fine_tune_type", "lora")) not in ("lora", "dora"):
        raise UnsupportedError(
            f"{listed.name} is mlx-lm's fine-tune of the type {kind:.20}, and no LoRA adapter. "
            "Run mlx_lm.fuse, and convert that folder."
        )
    settings, tensors = config.section("lora_parameters"), dict(listed.tensors)
    scale, alpha = settings.need("scale", float), settings.maybe("alpha", float)
    if alpha is not None and alpha != settings.size("rank"):  # its first versions multiplied by alpha / rank too
        raise UnsupportedError(
            f"{config.origin} has both a scale and an alpha, and versions of mlx-lm differ on whether alpha counts. "
            "Remove it, after multiplying scale by alpha / rank if the version that trained the adapter did so."
        )
    changes: list[Change] = []
    for module, parts in by_module(tensors, ("lora_a", "lora_b", "m")).items():
        a, b = require_parts(listed, module, parts, "lora_a", "lora_b")
        require_pair(listed, module, a, b, dimensions=(2, 3))
        if places.ours(f"{module}.weight") == EMBEDDING:
            up, down = a, b
        elif len(a.shape) == len(b.shape) == 2:
            up, down = TRANSPOSED.apply(b), TRANSPOSED.apply(a)
        else:
            up, down = b, a
        changes.append(LowRank(f"{module}.weight", f"{module}.lora_a", up, down, scale, parts.get("m"), shared=True))
    changes += [Replacement(key, key, values, shared=True) for key, values in tensors.items()]
    return Adapter(changes, scale * settings.get("rank", 1))
