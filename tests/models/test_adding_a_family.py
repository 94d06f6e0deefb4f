"""One new file gives a family reading, writing, checking and inference."""

import re
import sys

import numpy as np
import pytest
from support import FAMILIES, ROOT, as_stored, copied, edit_json, family_logit_error, written

import ggmlkit
from ggmlkit.models import decoders, families
from ggmlkit.models.families import _all_named

# The manual's example, as a newcomer would copy it.
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)[1]
TOY = """
from dataclasses import dataclass

from ...checkpoint.views import PLUS_ONE
from ...graph.ops import Bias
from ...nn import LanguageHead, Weight, setting
from .qwen3 import Qwen3


@dataclass(frozen=True, kw_only=True)
class BiasedHead(LanguageHead):
    favourites: Weight
    loudness: float

    def weights(self):
        return [*super().weights(), self.favourites]

    def __call__(self, x, w):
        return Bias(super().__call__(x, w) * self.loudness, w.values("favourites"))


class Toy(Qwen3):
    name = "toy"
    hf = Qwen3.hf.extend(model_types=("toy",), class_name="ToyForCausalLM")

    loudness: float = setting(gguf="logit_scale", hf="volume", default=1.0)

    def head(self):
        favourites = Weight("favourites", (self.vocab_size,), "head.likes", PLUS_ONE)
        return BiasedHead(**vars(super().head()), favourites=favourites, loudness=self.loudness)
"""


def forget_families():
    _all_named.cache_clear()
    families.cache_clear()


@pytest.fixture
def toy_family(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    (tmp_path / "example.py").write_text(EXAMPLE.replace("qwen3", "example"))
    monkeypatch.setattr(decoders, "__path__", [*decoders.__path__, str(tmp_path)])
    forget_families()
    yield
    forget_families()
    for name in ("toy", "example"):
        sys.modules.pop(f"{decoders.__name__}.{name}")


def test_the_manuals_example_is_a_whole_file(toy_family, tmp_path, out):
    folder = copied(FAMILIES / "qwen3", tmp_path)
    edit_json(folder / "config.json", model_type="example")
    assert ggmlkit.load(written(folder, out, "gguf")).architecture == "example"
    assert family_logit_error(out, "qwen3") < 1e-4


def test_a_toy_converts_both_ways_and_runs(toy_family, tmp_path, out):
    likes, tokens = np.linspace(0, 1, 48), [3, 4, 5]
    base = as_stored(copied(FAMILIES / "qwen3", tmp_path))
    folder = written(base.replace(tensors={"head.likes.weight": likes}), out, "hf")
    edit_json(folder / "config.json", model_type="toy", volume=3)
    wanted = 3 * ggmlkit.Model(base, "numpy").logits(tokens) + likes + 1

    gguf = written(folder, out.with_suffix(".gguf"))
    back = written(gguf, out.with_name("back"), "hf")

    assert as_stored(gguf).config["logit_scale"] == as_stored(back).config["volume"] == 3
    np.testing.assert_allclose(
        ggmlkit.load(gguf).tensors["favourites.weight"].numpy(), likes + 1, atol=1e-6
    )
    np.testing.assert_allclose(
        as_stored(back).tensors["head.likes.weight"].numpy(), likes, atol=1e-6
    )
    for path in (folder, gguf, back):
        for backend in ("numpy", "jit"):
            np.testing.assert_allclose(
                ggmlkit.Model(ggmlkit.load(path), backend).logits(tokens), wanted, atol=1e-4
            )
