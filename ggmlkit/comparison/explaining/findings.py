"""What a comparison finds."""

from dataclasses import dataclass
from typing import NamedTuple

from ...inference.decoding import common_prefix_length

EXCERPT = 40  # characters that are shown after the place where two texts part


class Fault(NamedTuple):
    """A finding, before it has a command."""

    stage: str
    where: str
    cause: str
    parts: tuple[str, ...] = ()  # to take from the reference. With none, all is converted again
    flags: tuple[str, ...] = ()  # more for `convert`


@dataclass(frozen=True)
class Finding:
    stage: str  # template, tokens, stops, sampling, config, weights or runtime
    where: str
    cause: str
    mend: str | None


@dataclass(frozen=True)
class ReplyLoss:
    """In nats for each token of the replies."""

    model: float
    reference: float
    replies: int  # that were scored


@dataclass(frozen=True)
class Explanation:
    same: bool
    findings: tuple[Finding, ...]
    mend: str | None  # one command for all the findings that have one
    kl_mean: float | None  # None for embedders, and if the two cannot run on the same ids
    layer_errors: tuple[float, ...]  # of the residual stream, relative to the reference's
    reply_loss: ReplyLoss | None
    notes: tuple[str, ...]
    distance: str | None = None  # of its answers, in words, by the measure of its head


def parting(ours: str, theirs: str, other: str = "the reference") -> str:
    """The first place at which two texts differ, in words."""
    place = common_prefix_length(ours, theirs)
    mark = max(ours.rfind("<", 0, place), ours.rfind("[", 0, place))
    if mark >= 0 and not set(ours[mark:place]) & set(">] \n"):
        place = mark  # so that a turn mark is shown whole
    before = ours[max(0, place - EXCERPT // 2) : place]
    rests = [
        repr(text[place : place + EXCERPT]) if text[place:] else "nothing"
        for text in (ours, theirs)
    ]
    where = f"after {before!r}" if before else "at its start"
    return f"{where} it has {rests[0]}, and {other} has {rests[1]}"
