"""`eval --embed` and `--rerank`"""

import tracemalloc

import numpy as np
import pytest
from support import EMBEDDERS

import ggmlkit

BERT, RERANKER = EMBEDDERS / "bert", EMBEDDERS / "bert-reranker"
TEXTS = ["Who goes there?", "", "a\x0cb\u2028c", "Zoë \x1b[2J", "word " * 100]


@pytest.fixture
def lines(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("\n".join(TEXTS) + "\n", "utf-8")
    return path


def model(path):
    return ggmlkit.Model(ggmlkit.load(path))


def test_each_way_of_giving_vectors(cli, lines, out):
    wanted = model(BERT).embed(TEXTS)
    ran = cli("eval", BERT, "--embed", "-f", lines)
    assert "limit of 40 tokens cut 1 of 5 texts" in ran.err
    np.testing.assert_allclose(np.loadtxt(ran.out.splitlines()), wanted, atol=1e-6)
    found = cli("eval", BERT, "--embed", "-i", TEXTS[0], "--json").json["embeddings"]
    np.testing.assert_allclose(found, wanted[:1], atol=1e-6)
    cli("eval", BERT, "--embed", "-f", lines, "--save-embeddings", out.with_suffix(".npy"))
    np.testing.assert_allclose(np.load(out.with_suffix(".npy")), wanted, atol=1e-6)


@pytest.mark.parametrize("content", [b"a\r\n\r\nb\r\n", b"\xef\xbb\xbfa\n\nb", b"a\r\rb"])
def test_lines_as_editors_save_them(cli, lines, content):
    lines.write_bytes(content)
    folder = EMBEDDERS / "roberta"  # whose tokenizer sees every byte
    found = cli("eval", folder, "--embed", "-f", lines, "--json").json["embeddings"]
    np.testing.assert_allclose(found, model(folder).embed(["a", "", "b"]), atol=1e-6)


def test_a_fault_late_in_the_file_leaves_nothing(cli, lines, out):
    lines.write_bytes(b"a\n" * 9000 + b"caf\xe9\n")
    ran = cli("eval", BERT, "--embed", "-f", lines, "--save-embeddings", out, status=1)
    assert "UTF-8" in ran.err
    assert not list(out.parent.iterdir())


def test_an_empty_file(cli, lines):
    lines.write_bytes(b"")
    assert "is empty" in cli("eval", BERT, "--embed", "-f", lines, status=1).err


def test_the_lines_are_not_overwritten(cli, lines):
    before = lines.read_bytes()
    cli("eval", BERT, "--embed", "-f", lines, "--save-embeddings", lines, status=1)
    assert lines.read_bytes() == before


def test_memory_does_not_grow_with_the_file(cli, lines, out):
    peaks = []
    for count in (1000, 1000, 12000):
        lines.write_text("a\n" * count)
        tracemalloc.start()
        cli(
            "eval",
            BERT,
            "--embed",
            "-f",
            lines,
            "--save-embeddings",
            out.with_name(f"{len(peaks)}"),
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 11000 * 32  # a quarter of the further vectors' bytes


def test_a_ranking(cli, lines):
    wanted = model(RERANKER).rerank("Who?", TEXTS)
    asked = ("eval", RERANKER, "--rerank", "-i", "Who?", "-f", lines)
    np.testing.assert_allclose(cli(*asked, "--json").json["scores"], wanted, atol=1e-6)
    shown = cli(*asked).out
    assert "\x1b" not in shown
    assert [int(line.split()[1]) - 1 for line in shown.splitlines()] == [*np.argsort(-wanted)]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--embed"], "-i TEXT or -f FILE"),
        (["--rerank", "-i", "a"], "-i QUERY and -f FILE"),
        (["--embed", "-i", "a", "--prompt-name", "q"], "query"),
        (["-i", "a", "--prompt-name", "query"], "--embed or --rerank"),
        (["-i", "a"], "Use --embed"),
        (["--chat"], "Use --embed"),
        (["--bench"], "Use --embed"),
    ],
)
def test_flags_that_do_not_fit(cli, flags, advice):
    assert advice in cli("eval", BERT, *flags, status=2).prose
