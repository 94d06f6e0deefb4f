"""The manual's tables and its example say what the code does."""

import inspect
import re

from support import ROOT

from ggmlkit.models import families
from ggmlkit.translation import targets_of


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_table_of_families_and_formats():
    section = page("formats.md").partition("## Architectures")[2].partition("\n\nAll but")[0]
    listed = dict(re.findall(r"(?m)^\| `([\w-]+)` \|.*\| (.*) \|$", section))
    known = {name: targets_of(family).keys() for name, family in families().items()}
    assert listed == {
        name: ", ".join(each for each in formats if each != "compressed-tensors")
        for name, formats in known.items()
    }


def test_every_config_key_is_listed():
    listed = set(re.findall(r"`(\w+)`", page("python-api.md").partition("## Config keys")[2]))
    assert {key for family in families().values() for key in family.settings} <= listed


def test_the_example_family_is_the_real_one():
    assert inspect.getsource(inspect.getmodule(families()["qwen3"])) in page("architecture.md")
