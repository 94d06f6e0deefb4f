import pytest
from make_mixes import MIXES, SHAPE, types_and_errors
from support import expected, llama, written


@pytest.mark.parametrize("mix", MIXES)
def test_types_are_llama_quantizes_and_errors_no_larger(mix, out):
    source = written(llama(**SHAPE), out.with_suffix(".gguf"))
    ours = types_and_errors(source, written(source, out, "gguf", outtype=mix))
    for kind, (types, error) in expected("mixes")[mix].items():
        assert ours[kind][0] == types
        assert ours[kind][1] <= 1.01 * error
