"""Where a file can be read in two ways, the one in which the model predicts text."""

from contextlib import suppress

from ..checkpoint import Checkpoint
from ..errors import Error
from ..translation import runs
from .sanity import measure

# In nats. A fine-tune may well be a little worse on plain text than a scrambled copy of it.
CLEARLY_BETTER = 1.0


def settled(model: Checkpoint, threads: int) -> Checkpoint:
    if not (model.doubts and model.reread and model.vocabulary and runs(model)):
        return model
    with suppress(Error):  # such as a tokenizer that cannot encode
        usual = measure(model, threads)
        for reading in model.doubts:
            other = model.reread(reading)
            found = measure(other, threads)
            is_better = not usual.predicts_text or found.loss < usual.loss - CLEARLY_BETTER
            if found.predicts_text and is_better:
                return other.noting(
                    f"it is read as {reading}: so its loss on plain text is {found.loss:.1f}, and "
                    f"otherwise {usual.loss:.1f}. --reading chooses."
                )
    return model
