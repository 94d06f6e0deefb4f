import pytest
from make_mixes import (
    LOW_MIXES,
    MIXES,
    SHAPE,
    SHAPES,
    WEIGHED,
    by_role,
    importance_of,
    model_of,
    types_and_errors,
    weighed_error,
    write_imatrix,
)
from support import expected, llama, written

import ggmlkit
from ggmlkit.conversion.recoding import recoded
from ggmlkit.quant import LOW_BITS


@pytest.mark.parametrize("mix", MIXES)
def test_types_are_llama_quantizes_and_errors_no_larger(mix, out):
    source = written(llama(**SHAPE), out.with_suffix(".gguf"))
    ours = types_and_errors(source, written(source, out, "gguf", outtype=mix))
    for kind, (types, error) in expected("mixes")[mix].items():
        assert ours[kind][0] == types
        assert ours[kind][1] <= 1.01 * error


@pytest.mark.parametrize("shape", SHAPES)
def test_below_four_bits_the_types_are_llama_quantizes(shape, out):
    model = model_of(shape)
    options = {"imatrix": write_imatrix(model, out.with_name("imatrix")), "lossy": True}
    for mix in (mix for mix in LOW_MIXES if f"{shape}, {mix}" in expected("low_mixes")):
        planned = ggmlkit.convert(model, out, to="gguf", outtype=mix, dry_run=True, **options)
        types = {each.name: each.type for each in planned.tensors}
        assert by_role(types) == expected("low_mixes")[f"{shape}, {mix}"], mix


@pytest.mark.parametrize(("name", "error"), expected("low_mixes")["errors"].items())
def test_below_four_bits_the_weighted_error_is_no_larger(name, error):
    tensor = model_of(SHAPES[0]).tensors[WEIGHED]
    ours = recoded(
        WEIGHED, tensor, LOW_BITS[name], compiled=False, importance=importance_of(tensor)
    )
    assert weighed_error(tensor, ours.numpy()) <= error
