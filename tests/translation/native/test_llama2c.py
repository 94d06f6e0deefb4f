import numpy as np
import pytest
from support import FIXTURES, WISP, expected, llama, logit_error, logits_of, sha256, written

import ggmlkit

CROSSING, TOKENIZER = (WISP.with_name(name) for name in ("wisp-v2.bin", "tok512.bin"))


@pytest.mark.parametrize("case", expected("llama2c-runs"), ids=lambda case: " ".join(case["args"]))
def test_a_command_line_of_run_c_prints_the_same_text(case, cli):
    model = FIXTURES / "llama2c" / case["model"]
    assert (
        cli("eval", model, "-z", TOKENIZER, "--backend", "numpy", *case["args"]).out
        == case["stdout"]
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wisp-v1.bin", {"to": "llama2c-v1"}),
        ("wisp-v2-g4.bin", {"to": "llama2c-v2", "group_size": 4}),
    ],
)
def test_export_pys_files_are_remade_byte_for_byte(name, options, out):
    assert (
        sha256(written(WISP, out, **options).read_bytes()) == expected("digests")["llama2c"][name]
    )
    assert out.with_name("tokenizer.bin").read_bytes() == TOKENIZER.read_bytes()


def test_version_0_is_remade_with_its_rope_tables(out):
    again = written(
        written(WISP, out, "llama2c-v1"), out.with_name("v0"), "llama2c-v0"
    ).read_bytes()
    assert again[:28] == WISP.read_bytes()[:28]
    np.testing.assert_allclose(
        *(np.frombuffer(data, "<f4", offset=28) for data in (again, WISP.read_bytes())), atol=5e-5
    )


def test_groups_that_cross_rows_are_read_rightly_and_never_written(out):
    checkpoint = ggmlkit.load(CROSSING)
    assert logit_error(checkpoint, "llama2c/wisp-v2.bin") < 1e-3
    assert any("runq.c computes wrong results" in note for note in checkpoint.notes)
    with pytest.raises(ggmlkit.UnsupportedError, match="does not divide"):
        ggmlkit.convert(checkpoint, out, to="llama2c-v2", group_size=64)
    mended = ggmlkit.load(written(checkpoint, out, "llama2c-v2"))
    assert not any("runq.c" in note for note in mended.notes)
    np.testing.assert_array_equal(logits_of(mended), logits_of(checkpoint))


def test_an_identical_tokenizer_is_left_alone_and_another_needs_force(out):
    ggmlkit.convert(llama(), out, to="llama2c-v0")
    assert ggmlkit.convert(llama(), out.with_name("second"), to="llama2c-v0").files == (
        out.with_name("second"),
    )
    out.with_name("tokenizer.bin").write_bytes(b"another")
    with pytest.raises(ggmlkit.Error, match=r"tokenizer\.bin already exists"):
        ggmlkit.convert(llama(), out.with_name("third"), to="llama2c-v0")
    assert not out.with_name("third").exists()
