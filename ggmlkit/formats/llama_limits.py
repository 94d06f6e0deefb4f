"""What a format cannot store of a LLaMA config, and what follows from that."""

from dataclasses import replace

import numpy as np

from ..registry import Checkpoint
from ..schemas import Llama, Schema
from .llama_names import ROPE_DIVISORS
from .writing.target import Request


def with_named_scaling(checkpoint: Checkpoint, request: Request) -> Llama:
    """The config, with GGUF's table of rope divisors turned back into the Llama 3 settings that give it."""
    llama = Llama.of(checkpoint)
    if ROPE_DIVISORS not in checkpoint.tensors:
        return llama
    divisors = checkpoint.tensors[ROPE_DIVISORS].numpy()
    if np.all(divisors == 1):
        return llama
    if not llama.rope_scaling and np.all((divisors >= 1) & (divisors < 1e6)):
        factors = dict.fromkeys([float(f"{divisors.max():.6g}"), 8.0, 32.0])
        contexts = [8192, llama.context_length, *(1 << power for power in range(4, 21))]
        for factor, context, high in ((f, c, h) for h in (4.0, 2.0, 8.0, 32.0) for c in contexts for f in factors):
            scaled = replace(
                llama,
                rope_scaling="llama3",
                rope_factor=factor,
                rope_high_frequency_factor=high,
                rope_original_context_length=context,
            )
            if np.allclose(scaled.rope_divisors(), divisors, rtol=1e-5, atol=0):
                return scaled
    request.cannot_store(f"the rope scaling in {ROPE_DIVISORS}, which follows no known formula", "Choose gguf")
    return llama


def require_first_generation(checkpoint: Checkpoint, request: Request) -> Llama:
    """The config, for a format that has no room for anything that came after LLaMA 1."""
    llama = with_named_scaling(checkpoint, request)
    window = llama.sliding_window
    if llama.rope_base != 10000:
        request.cannot_store(f"a rope base of {llama.rope_base:g} (its readers use 10000)")
    if llama.rope_scaling:
        request.cannot_store(f"{llama.rope_scaling} rope scaling")
    if window and window < llama.context_length:
        request.cannot_store(f"a sliding window of {window}")
    if not llama.has_usual_head_size:
        request.cannot_store(f"a head size (head_dim) of {llama.head_size}, which is not the width over the heads")
    return llama


def warn_of_changes(config: Schema, request: Request, **assumed: object) -> None:
    for key, value in assumed.items():
        if (real := getattr(config, key)) != value:
            request.warn(
                f"{request.to} does not store {key}: it is {real}, and readers will assume {value}. "
                f"Open the result with --set {key}={real}."
            )
