"""A config is a frozen dataclass that checks its own values and knows its tensors' shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, get_args

from ..errors import DamagedError, UnsupportedError, UsageError, listing
from ..registry import Checkpoint, Tensor

Shapes = dict[str, tuple[int, ...]]
MAX_LAYERS = 4096
MAX_SIZE = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Schema:
    optional_tensors: ClassVar[frozenset[str]] = frozenset()
    may_be_zero: ClassVar[frozenset[str]] = frozenset()

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, allowed = getattr(self, spec.name), get_args(spec.type) or (spec.type,)
            if type(value) is int and float in allowed and abs(value) < 1e38:
                object.__setattr__(self, spec.name, value := float(value))
            sound = type(value) in allowed
            if sound and type(value) in (int, float):
                limit = MAX_LAYERS if "layer" in spec.name else MAX_SIZE if type(value) is int else 1e38
                sound = (value > 0 or (value == 0 and spec.name in self.may_be_zero)) and value <= limit
            if not sound:
                raise DamagedError(f"the config's {spec.name} cannot be {value!r:.40}. Correct it at its source.")

    def shapes(self) -> Shapes:
        raise NotImplementedError

    def as_config(self) -> dict[str, Any]:
        return {spec.name: getattr(self, spec.name) for spec in fields(self)}

    def obstacles(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """A tensor that we do not know means a term that we do not compute."""
        shapes = self.shapes()
        strangers = [tensor.source_name or name for name, tensor in tensors.items() if name not in shapes]
        return [f"it has tensors that the architecture lacks: {listing(strangers)}"] if strangers else []

    def fault(self, tensors: Mapping[str, Tensor]) -> str | None:
        shapes = self.shapes()
        missing = [name for name in shapes if name not in tensors and name not in self.optional_tensors]
        return f"it lacks {listing(missing)}" if missing else self.misfit(tensors)

    def misfit(self, tensors: Mapping[str, Tensor]) -> str | None:
        """The first tensor that has the wrong shape or holds no weights, in words."""
        for name, shape in self.shapes().items():
            tensor = tensors.get(name)
            if tensor and tensor.shape != shape:
                return f"{tensor.source_name or name} has shape {list(tensor.shape)}, not {list(shape)}"
            if tensor and not tensor.storage.is_float:
                return f"{tensor.source_name or name} holds {tensor.type} values, not weights"
        return None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """A checkpoint's config, typed and checked."""
        known = [spec.name for spec in fields(cls)]
        if unknown := checkpoint.config.keys() - known:
            raise UsageError(f"{listing(sorted(unknown))} is not a config key. The keys: {', '.join(known)}.")
        return cls(**checkpoint.config)

    @classmethod
    def of_whole(cls, checkpoint: Checkpoint, action: str) -> Self:
        """The same, for a checkpoint that must be exactly this architecture to undergo the action."""
        checkpoint.require_no_obstacles(action)
        schema, tensors = cls.of(checkpoint), checkpoint.tensors
        if fault := "".join(schema.obstacles(tensors)) or schema.fault(tensors):
            raise UnsupportedError(f"cannot {action} {checkpoint.name}: {fault}.")
        return schema


@dataclass(frozen=True, kw_only=True)
class Transformer(Schema):
    """What the language models share."""

    vocab_size: int
    context_length: int
    embedding_length: int
    feed_forward_length: int
    layer_count: int
    head_count: int
    kv_head_count: int
    head_size: int
    norm_eps: float
    rope_base: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_count % self.kv_head_count or self.head_size % 2:
            raise DamagedError(
                f"{self.head_count} heads of size {self.head_size} cannot share {self.kv_head_count} key/value "
                "heads: the size must be even and the counts must divide. Correct the config."
            )

    @property
    def has_usual_head_size(self) -> bool:
        return self.head_size * self.head_count == self.embedding_length

    def rope_frequencies(self) -> list[float]:
        return [math.pow(self.rope_base, -pair / self.head_size) for pair in range(0, self.head_size, 2)]

    def attention_shapes(self) -> Shapes:
        width = self.embedding_length
        queries, keys = self.head_count * self.head_size, self.kv_head_count * self.head_size
        return {
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_output": (width, queries),
        }
