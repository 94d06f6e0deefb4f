"""A last hidden state with a huge value, which llama.cpp would round all the others away for."""

import pytest
from support import like, llama

import ggmlkit


def with_huge_value(model, output):
    """It moves every logit alike, so the model itself does not change."""
    matrix = 3 * model.tensors[output].numpy()
    matrix[:, 0] = 0
    part = "bias" if "output_norm.bias" in model.tensors else "weight"
    norm = model.tensors[f"output_norm.{part}"].numpy().copy()
    norm[0] = 600
    return model.replace(tensors={output: matrix, f"output_norm.{part}": norm})


def planned(model, output, out, **options):
    result = ggmlkit.convert(model, out, to="gguf", dry_run=True, lossy=True, **options)
    explained = any("huge values" in note for note in result.notes)
    return {each.name: each.type for each in result.tensors}[output], explained


@pytest.mark.parametrize(
    ("sample", "output"), [("gpt2", "token_embd.weight"), ("gptneox", "output.weight")]
)
def test_it_gets_a_type_that_keeps_them_unless_the_user_chose(sample, output, out):
    sound = like(sample, embedding_length=256, head_size=128)
    huge = with_huge_value(sound, output)
    assert planned(sound, output, out, outtype="q4_k_m") == ("q6_k", False)
    assert planned(huge, output, out, outtype="q4_k_m") == ("f16", True)
    assert planned(huge, output, out, outtype="q8_0") == ("f16", True)
    assert planned(huge, output, out, size="20bpw") == ("f16", True)
    assert planned(huge, output, out, outtype="q4_0", pure=True) == ("q4_0", False)
    chosen = {"tensor_types": {output: "q6_k"}}
    assert planned(huge, output, out, outtype="q4_k_m", **chosen) == ("q6_k", False)


def test_a_calibration_looks_at_any_family(out):
    huge = with_huge_value(llama(embedding_length=256), "output.weight")
    assert planned(huge, "output.weight", out, outtype="q4_0", calibrate="auto") == ("f16", True)
