"""A sampler from a user's settings and a model's own defaults."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ..arguments import require
from ..checkpoint import Checkpoint
from ..errors import UsageError, listing
from ..text.sampling import Sampler, Sampling


def sampler_for(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Sampler:
    known = [field.name for field in fields(Sampling)]
    unknown = sorted(settings.keys() - known)
    if unknown:
        raise UsageError(
            f"there is no sampling setting {listing(unknown)}. Choose among {', '.join(known)}."
        )
    given = {
        name: require(name, value, int if name == "seed" else float)
        for name, value in settings.items()
        if value is not None
    }
    asked = Sampling(**given)
    defaults: dict[str, Any] = {
        name: value for name, value in checkpoint.sampling.items() if name not in given
    }
    try:
        sampling = replace(asked, **defaults)
    except UsageError as error:
        raise UsageError(
            f"the model's own default for {error} Any setting of yours replaces it."
        ) from None
    return Sampler(sampling, checkpoint.vocabulary.suppressed if checkpoint.vocabulary else ())
