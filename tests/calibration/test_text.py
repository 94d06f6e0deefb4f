import pytest
from support import HELDOUT, WISP

import ggmlkit
from ggmlkit.calibration import text


def test_windows_come_from_all_over_a_text():
    checkpoint, words = ggmlkit.load(WISP), HELDOUT.read_text("utf-8")
    windows = text.from_text(checkpoint, "a " * len(words) + words, 6, 32)
    decoded = [ggmlkit.Tokenizer(checkpoint.vocabulary).decode(row.tolist()) for row in windows]
    assert windows.shape == (6, 32)
    assert set(decoded[0]) <= set("a ")
    assert decoded[-1].strip()[2:-2] in words


@pytest.mark.parametrize(
    "saved", [lambda b: b"\xef\xbb\xbf" + b, lambda b: b.replace(b"\n", b"\r\n")]
)
def test_a_text_as_people_save_it_gives_the_same_file(saved, tmp_path):
    (tmp_path / "saved.txt").write_bytes(saved(HELDOUT.read_bytes()))
    for name, path in (("a", HELDOUT), ("b", tmp_path / "saved.txt")):
        ggmlkit.convert(
            WISP, tmp_path / name / "m.gguf", outtype="q4_0", calibrate=path, calibration_tokens=512
        )
    assert (tmp_path / "a/m.gguf").read_bytes() == (tmp_path / "b/m.gguf").read_bytes()


@pytest.mark.parametrize("count", [1, 8, 128])
def test_no_passage_is_used_whole_twice_or_for_tuning(count):
    openings = text.openings_for(ggmlkit.load(WISP), count, 64, 40)
    whole = [tuple(ids) for ids in openings if len(ids) > text.FIRST_WORDS]
    assert len(openings) == count + 40
    assert 0 < len(whole) == len(set(whole)) <= (count + 1) // 2
    assert max(map(len, whole)) == 64
    assert max(map(len, openings[count:])) <= text.FIRST_WORDS
