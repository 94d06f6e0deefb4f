"""Markdown in which others' text stays text."""

import re
from collections.abc import Iterable

from ..errors import printable


def escaped(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>()|!#&~$@:]", r"\\\g<0>", printable(text))


def unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def code_block(lines: Iterable[str]) -> str:
    text = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}sh\n{text}\n{fence}"
