import gc
import io
import json
import sys
from typing import NamedTuple

import pytest

from ggmlkit.cli import main
from ggmlkit.formats.writing import receipts


class Ran(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def prose(self):
        """Both streams, with line breaks and padding undone."""
        return " ".join((self.out + self.err).split())


def pytest_collection_finish():
    """A conversion collects garbage, which would go through all the tests each time."""
    gc.freeze()


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command in this process, and check its exit status."""

    def run(*arguments, status=0, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        ran = Ran(*capsys.readouterr())
        assert code == status, ran.err
        assert "a fault in ggmlkit" not in ran.err, ran.err
        return ran

    return run


@pytest.fixture(autouse=True)
def _own_receipts(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(receipts, "_folder", lambda: tmp_path_factory.getbasetemp() / "receipts")


@pytest.fixture
def out(tmp_path):
    """A name to write to, with no tokenizer near it."""
    (tmp_path / "models" / "here").mkdir(parents=True)
    return tmp_path / "models" / "here" / "out"
