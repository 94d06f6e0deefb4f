import numpy as np
import pytest
from support import CHATML, DEMO, HELDOUT, HF, WISP, copied

import ggmlkit

NUMPY = ("--backend", "numpy")


def test_no_output_replaces_an_input(cli, tmp_path):
    (text := tmp_path / "text").write_text(CHATML)
    config = copied(HF, tmp_path) / "config.json"
    for path, command in [
        (text, ("eval", DEMO, *NUMPY, "-f", text, "--save-logits", text)),
        (
            text,
            (
                "convert",
                DEMO,
                text,
                "--to",
                "gguf",
                "--force",
                "--meta",
                f"tokenizer.chat_template=@{text}",
            ),
        ),
        (config, ("inspect", DEMO, "--diff", config.parent, "--graph", config)),
    ]:
        before = path.read_bytes()
        assert "never overwritten" in cli(*command, status=1).err
        assert path.read_bytes() == before


def test_logits_are_saved_batch_by_batch(cli, out):
    cli("eval", DEMO, *NUMPY, "--tokens", "1,2,3,4,5", "--batch", 2, "--save-logits", out)
    np.testing.assert_allclose(
        np.load(out), ggmlkit.Model(ggmlkit.load(DEMO), "numpy").logits(range(1, 6)), atol=1e-4
    )


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_crlf_is_scored_with_a_note(ending, cli, out):
    out.write_bytes(HELDOUT.read_bytes().replace(b"\n", ending))
    assert (
        "CRLF" in cli("eval", DEMO, *NUMPY, "--perplexity", out, "-c", 16, "--chunks", 1).err
    ) == (len(ending) == 2)


def test_a_tokenizer_that_is_cut_short_is_named(cli, out):
    model = copied(WISP, out.parent)
    out.with_name("tok512.bin").write_bytes(next(WISP.parent.glob("tok*.bin")).read_bytes()[:3000])
    assert "tok512.bin" in cli("eval", model, *NUMPY, status=1).err
