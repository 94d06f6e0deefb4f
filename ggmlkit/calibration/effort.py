"""How much time a calibration spends on each way of gaining quality."""

from typing import NamedTuple

from .rounding import Search


class Effort(NamedTuple):
    tokens: int
    search: Search
    # Of a matrix's rows, each of which makes up for those before. With none, no backward pass.
    tiers: int = 0
    tuning_steps: int = 0


EFFORTS = {
    "low": Effort(2048, Search(tries=1, passes=0)),
    "medium": Effort(12288, Search(tries=3, passes=1), tiers=16),
    "high": Effort(32768, Search(tries=6, passes=2), tiers=16, tuning_steps=32),
}
USUAL_EFFORT = "medium"
