"""llama-cli has some of our short flags for other things."""

import pytest
from support import DEMO


@pytest.mark.parametrize(
    ("flags", "status", "hint"),
    [
        (["-p", "Once upon a time"], 2, "give -i"),
        (["-m", "model.gguf"], 2, "needs no flag"),
        (["-i", "Once upon a time, long ago", "-n", 2], 0, "give --max-tokens"),
        (["-t", 4, "--max-tokens", 1], 0, "give --threads"),
    ],
)
def test_each_gets_a_hint(flags, status, hint, cli):
    assert hint in " ".join(cli("eval", DEMO, *flags, status=status).err.split())
