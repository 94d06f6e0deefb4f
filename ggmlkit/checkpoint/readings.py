"""The names by which a user chooses how an ambiguous file is read."""

from collections.abc import Iterable

from ..errors import UsageError

GPTQ_1 = "gptq"  # each zero point is stored less one
GPTQ_2 = "gptq_v2"
EXPERTS_BY_RANK = "grouped_by_rank"  # the columns of an adapter's B, as PEFT has them
EXPERTS_GROUPED = "grouped_by_expert"
ALTERNATIVES = ({GPTQ_1, GPTQ_2}, {EXPERTS_BY_RANK, EXPERTS_GROUPED})


def validated(readings: Iterable[str]) -> tuple[str, ...]:
    chosen = {reading.lower() for reading in readings}
    known = sorted(name for names in ALTERNATIVES for name in names)
    unknown = sorted(chosen.difference(known))
    if unknown:
        raise UsageError(f"there is no reading {unknown[0]}. Choose among {', '.join(known)}.")
    for names in ALTERNATIVES:
        if names <= chosen:
            raise UsageError(f"{' and '.join(sorted(names))} exclude each other. Give one.")
    return tuple(sorted(chosen))
