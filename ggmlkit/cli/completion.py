"""Shell completion: a script that shtab makes from the parser, so that a key press does not start
Python.
"""

import argparse
import re

import shtab

from ..conversion.planning import OUTTYPES
from ..translation import FORMATS

_NAMES_A_FILE = re.compile(r"MODEL|OUT|PATH|FILE|ADAPTER|OTHER|REFERENCE|PICTURE")
# The parser has no list of these, since it ignores case, takes several or gives hints.
_CHOICES = {"to": FORMATS, "outtype": OUTTYPES, "mode": ("generate", "chat")}


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    (commands,) = (
        action for action in parser._actions if isinstance(action, argparse._SubParsersAction)
    )
    for command in commands.choices.values():
        for action in command._actions:
            if action.dest in _CHOICES:
                action.choices = list(_CHOICES[action.dest])
            elif _NAMES_A_FILE.search(str(action.metavar)):
                action.complete = shtab.FILE
    return str(shtab.complete(parser, shell))
