"""The two ways in which a translation ends."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ..checkpoint import Checkpoint, Tensor
from ..errors import listing
from ..nn import Architecture
from .config import our_overrides


def accepted(
    stored: Checkpoint, config: Architecture, tensors: Mapping[str, Tensor], notes: Iterable[str]
) -> Checkpoint:
    """The canonical checkpoint. Assumptions that the user has since settled are left out."""
    values = config.as_config()
    model = replace(
        stored,
        architecture=config.name,
        config=values,
        tensors=tensors,
        canonical=True,
        overrides={},
    )
    settled = {name: values[name] for name in our_overrides(type(config), stored)}
    return model.noting(*notes).replace(config=settled)


def refused(stored: Checkpoint, *causes: str | None) -> Checkpoint:
    """It keeps its own names, so that it can still be copied."""
    return replace(stored, unsupported=tuple(dict.fromkeys(filter(None, causes))))


def left_out_note(count: int, modules: Iterable[str]) -> str:
    return (
        f"ggmlkit does not run {listing(dict.fromkeys(modules))}, so another format leaves out "
        f"those {count:,} tensors."
    )
