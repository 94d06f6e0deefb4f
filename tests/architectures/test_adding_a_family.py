"""One new file gives a family reading, writing, checking and inference."""

import sys

import numpy as np
import pytest
from support import FAMILIES, copied, edit_json, written

import ggmlkit
from ggmlkit import architectures

TOY = """
from ..graph.ops import Bias
from ..registry.views import PLUS_ONE
from .base import Names, Weight, setting
from .qwen3 import Qwen3


class Toy(Qwen3):
    names = Names("toy", hf=("toy",), hf_class="ToyForCausalLM")

    loudness: float = setting(gguf="logit_scale", hf="volume", default=1.0)

    def output_weights(self):
        return [*super().output_weights(), Weight("favourites", (self.vocab_size,), "head.likes", PLUS_ONE)]

    def logits(self, x, w):
        return Bias(super().logits(x, w) * self.loudness, w.values("favourites"))
"""


@pytest.fixture
def toy_family(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    architectures.families.cache_clear()
    yield
    architectures.families.cache_clear()
    sys.modules.pop("ggmlkit.architectures.toy")


def test_a_toy_converts_both_ways_and_runs(toy_family, tmp_path, out):
    likes, tokens = np.linspace(0, 1, 48), [3, 4, 5]
    base = ggmlkit.load(copied(FAMILIES / "qwen3", tmp_path))
    folder = written(base.replace(tensors={"head.likes.weight": likes}), out, "hf")
    edit_json(folder / "config.json", model_type="toy", volume=3)
    wanted = 3 * ggmlkit.Model(base, "numpy").logits(tokens) + likes + 1

    gguf = written(folder, out.with_suffix(".gguf"))
    back = written(gguf, out.with_name("back"), "hf")

    assert ggmlkit.load(gguf).config["logit_scale"] == ggmlkit.load(back).config["volume"] == 3
    np.testing.assert_allclose(ggmlkit.load(gguf).tensors["favourites.weight"].numpy(), likes + 1, atol=1e-6)
    np.testing.assert_allclose(ggmlkit.load(back).tensors["head.likes.weight"].numpy(), likes, atol=1e-6)
    for path in (folder, gguf, back):
        for backend in ("numpy", "jit"):
            np.testing.assert_allclose(ggmlkit.Model(ggmlkit.load(path), backend).logits(tokens), wanted, atol=1e-4)
