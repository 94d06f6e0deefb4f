"""GGUF holds Llama 3's rope scaling as a table of divisors. Other formats need the settings."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import TypeVar

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.names import ROPE_DIVISORS
from ..formats.writing.target import Request
from ..nn import Architecture
from ..nn.rotary import Rotary

Config = TypeVar("Config", bound=Architecture)


def _candidates(config: Rotary, largest_divisor: float) -> Iterator[dict[str, object]]:
    highs = (4.0, 1.0, 2.0, 8.0, 32.0)
    contexts = (8192, config.context_length, *(1 << power for power in range(4, 21)))
    factors = dict.fromkeys([largest_divisor, 8.0, 32.0])
    for high, context, factor in product(highs, contexts, factors):
        yield {
            "rope_scaling": "llama3",
            "rope_factor": factor,
            "rope_high_frequency_factor": high,
            "rope_original_context_length": context,
        }


def without_divisors(config: Config, tensors: Mapping[str, Tensor], request: Request) -> Config:
    """The config with the settings that give the table."""
    if ROPE_DIVISORS not in tensors or not isinstance(config, Rotary):
        return config
    divisors = tensors[ROPE_DIVISORS].numpy()
    if np.all(divisors == 1):
        return config
    if not config.rope_scaling and np.all((divisors >= 1) & (divisors < 1e6)):
        for settings in _candidates(config, float(f"{divisors.max():.6g}")):
            candidate = config.changed(**settings)
            if np.allclose(candidate.rope_divisors(), divisors, rtol=1e-5, atol=0):
                return candidate
    request.cannot_store(
        f"the rope scaling in {ROPE_DIVISORS}, which follows no known formula", "Choose gguf"
    )
    return config
