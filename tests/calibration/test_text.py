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
