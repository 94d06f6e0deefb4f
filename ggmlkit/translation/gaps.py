"""What a format stores, and the program that runs it computes otherwise."""

from ..errors import UnsupportedError
from ..formats.writing.target import Request
from ..nn import Architecture, Gap


def heed(gap: Gap, request: Request) -> None:
    """One that no context avoids."""
    if gap.is_minor:
        request.warn(f"{gap.cause}.")
    elif request.lossy:
        request.warn(f"{gap.cause}, so it will {gap.effect}.")
    else:
        raise UnsupportedError(
            f"{gap.cause}, so it would {gap.effect}. Keep the model in another "
            "format, or pass --lossy for a file that only ggmlkit runs rightly."
        )


def context_to_declare(config: Architecture, request: Request) -> int | None:
    """The context within which that program is right, if it is shorter than the model's.

    A gap that no context avoids is refused.
    """
    true = config.as_config().get("context_length", 0)
    limits = []
    for gap in config.runtime_gaps(request.to):
        if gap.within is not None and gap.within >= true:
            continue
        if gap.within is None or gap.is_minor or request.lossy:
            heed(gap, request)
        else:
            limits.append(gap.within)
            request.warn(
                f"{gap.cause}. So the file declares a context of {gap.within:,}, within which "
                f"that changes nothing, and keeps the true {true:,} for ggmlkit. "
                "--lossy declares it all."
            )
    return min(limits, default=None)
