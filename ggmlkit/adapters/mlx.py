"""mlx-lm's adapters.

A matrix's pair is stored transposed, and those of experts and embeddings are not.
"""

from ..checkpoint import Checkpoint
from ..checkpoint.names import EMBEDDING
from ..checkpoint.views import TRANSPOSED
from ..errors import UnsupportedError
from ..formats import adapter_files
from ..formats.reading.documents import Document
from .changes import Adapter, Change, LowRank, Replacement, by_module, require_pair, require_parts
from .places import Places


def read(stored: Checkpoint, places: Places) -> Adapter:
    config = Document(stored.metadata[adapter_files.CONFIG], stored.files[-1])
    kind = config.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise UnsupportedError(
            f"{stored.name} is mlx-lm's fine-tune of the type {kind:.20}, and no LoRA adapter. "
            "Run mlx_lm.fuse, and convert that folder."
        )
    settings = config.section("lora_parameters")
    tensors = dict(stored.tensors)
    scale = settings.need("scale", float)
    alpha = settings.maybe("alpha", float)
    # Its first versions multiplied by alpha / rank too.
    if alpha is not None and alpha != settings.size("rank"):
        raise UnsupportedError(
            f"{config.origin} has both a scale and an alpha, and versions of mlx-lm differ on "
            "whether alpha counts. Remove it, after multiplying scale by alpha / rank if the "
            "version that trained the adapter did so."
        )
    changes: list[Change] = []
    for module, parts in by_module(tensors, ("lora_a", "lora_b", "m")).items():
        a, b = require_parts(stored, module, parts, "lora_a", "lora_b")
        require_pair(stored, module, a, b, dimensions=(2, 3))
        if places.ours(f"{module}.weight") == EMBEDDING:
            up = a
            down = b
        elif len(a.shape) == len(b.shape) == 2:
            up = TRANSPOSED.apply(b)
            down = TRANSPOSED.apply(a)
        else:
            up = b
            down = a
        changes.append(
            LowRank(
                f"{module}.weight", f"{module}.lora_a", up, down, scale, parts.get("m"), shared=True
            )
        )
    changes += [Replacement(key, key, values, shared=True) for key, values in tensors.items()]
    return Adapter(changes, scale * settings.get("rank", 1))
