import numpy as np
import pytest
from support import DEMO

import ggmlkit

WRONG = {
    "path": lambda model: ggmlkit.load(3),
    "config": lambda model: ggmlkit.load(DEMO, config="norm_eps=1"),
    "model": lambda model: ggmlkit.inspect(None),
    "outtype": lambda model: ggmlkit.convert(DEMO, "x.gguf", outtype=8),
    "the value of a": lambda model: ggmlkit.convert(DEMO, "x.gguf", meta={"a": 1}),
    "out_type": lambda model: ggmlkit.convert(DEMO, "x.gguf", out_type="f16"),
    "threads": lambda model: ggmlkit.Model(model.checkpoint, threads="2"),
    "'a' is no token": lambda model: model.generate(["a", "b"]),
    r"\[1\] is no token": lambda model: model.logits([[1], [2]]),
    "1.5 is no token": lambda model: model.start().feed([1.5]),
    "tokens": lambda model: model.start().feed(1),
    "max_tokens": lambda model: model.generate("a", max_tokens=1.5),
    "temperature": lambda model: model.generate("a", temperature="0"),
    "stop": lambda model: model.generate("a", stop=[1]),
    "text": lambda model: model.tokenizer.encode(b"a"),
    "vocabulary": lambda model: ggmlkit.Tokenizer(model.checkpoint),
    "a Model": lambda model: ggmlkit.Chat(model.checkpoint),
    "against": lambda model: ggmlkit.perplexity(model, "a", against=model.checkpoint),
}


@pytest.fixture(scope="module")
def model():
    return ggmlkit.Model(ggmlkit.load(DEMO), "numpy")


@pytest.mark.parametrize("named", WRONG)
def test_a_wrong_type_is_our_error_and_a_type_error(named, model):
    with pytest.raises(ggmlkit.UsageError, match=named) as raised:
        WRONG[named](model)
    assert isinstance(raised.value, TypeError)


def test_numpys_numbers_and_any_iterable_serve(model):
    wanted = "".join(model.generate([1, 50], max_tokens=3, temperature=0))
    assert (
        "".join(model.generate(np.array([1, 50]), max_tokens=np.int8(3), temperature=np.float32(0)))
        == wanted
    )
    assert (
        "".join(model.generate(iter((1, 50)), max_tokens=3.0, stop=None, temperature=0)) == wanted
    )
