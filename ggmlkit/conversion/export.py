"""`--base`: an adapter that is written for llama.cpp, and not merged."""

from typing import NamedTuple

from .. import adapters
from ..checkpoint import Checkpoint


class Export(NamedTuple):
    adapter: Checkpoint
    base: Checkpoint

    def merged(self, adapter: Checkpoint) -> Checkpoint:
        """The base with that adapter: the one that was given, or the one that was written."""
        return adapters.merged(self.base, [(adapter, 1)], tokenizers=False)
