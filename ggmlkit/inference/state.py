"""A context, as a user's program holds one."""

from collections.abc import Iterable

from ..arguments import checked, require
from ..quant import Floats
from .context import Context


class State:
    """One sequence, fed piece by piece."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self.context.tokens)

    def feed(self, tokens: Iterable[int]) -> Floats:
        """Append tokens, and return the logits of the next one: float32 [vocabulary]."""
        return self.context.feed(list(require("tokens", tokens, Iterable)))

    @checked
    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self.context.rewind(length)
