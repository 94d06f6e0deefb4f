"""Each tower beside transformers, and its mmproj beside that of llama.cpp's converter."""

import gguf
import numpy as np
import pytest
from support import PICTURES, SIGHTED, VISION, as_stored, pair, picture_logit_error, put, written

import ggmlkit
from ggmlkit.formats.gguf.container import write_contents
from ggmlkit.jit.runtime.program import Program
from ggmlkit.models import towers
from ggmlkit.translation import projector_of

each_sample = pytest.mark.parametrize("sample", SIGHTED)
EXACT = 3e-4
BREAK_ROW = "v.token_embd.img_break"  # which the converter loses


def test_every_tower_has_a_sample():
    found = {projector_of(ggmlkit.load(VISION / sample)).config.name for sample in SIGHTED}
    assert found == set(towers())


@each_sample
@pytest.mark.parametrize(("backend", "batch"), [("numpy", None), ("jit", None), ("jit", 5)])
def test_logits_are_transformers(sample, backend, batch):
    assert picture_logit_error(VISION / sample, sample, backend, batch=batch) < EXACT


@each_sample
def test_a_chat_has_the_processors_ids(sample):
    chat = ggmlkit.Chat(ggmlkit.Model(ggmlkit.load(VISION / sample), "numpy"))
    wanted = np.load(VISION / "logits.npz")[f"{sample} tokens"].tolist()
    assert chat.prompt("What?", images=PICTURES)[1] == wanted


@each_sample
def test_a_pair_computes_the_same_and_so_does_the_way_back(sample, out):
    model = pair(VISION / sample, out)
    assert picture_logit_error(model, sample) < EXACT
    assert picture_logit_error(written(model, out, "hf", check=False), sample) < EXACT


@each_sample
def test_the_mmproj_has_the_converters_keys_and_tensors(sample, out):
    ours = gguf.GGUFReader(pair(VISION / sample, out).mmproj.name)
    theirs = gguf.GGUFReader(VISION / f"mmproj-{sample}.gguf")
    for key, field in theirs.fields.items():
        if key.startswith(("clip.", "general.type", "general.architecture")):
            assert ours.fields[key].types == field.types, key
            assert ours.fields[key].contents() == field.contents(), key
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    assert tensors.keys() - {BREAK_ROW} == {tensor.name for tensor in theirs.tensors} - {BREAK_ROW}
    for tensor in theirs.tensors:
        np.testing.assert_allclose(
            tensors[tensor.name], tensor.data, 1e-3, 1e-6, err_msg=tensor.name
        )


# What the converter's file does not say of these samples.
SIZES = {
    "gemma4": {"vision.most_tokens": 70},
    "gemma4-small": {"vision.most_tokens": 70},
    "qwen2.5-vl": {"vision.min_pixels": 20000, "vision.max_pixels": 40000},
    "qwen3-vl": {"vision.min_pixels": 256, "vision.max_pixels": 900},
    "qwen4": {"vision.min_pixels": 256, "vision.max_pixels": 900},
}


@each_sample
def test_the_converters_mmproj_runs(sample):
    mmproj = VISION / f"mmproj-{sample}.gguf"
    model = ggmlkit.load(VISION / sample, mmproj=mmproj, config=SIZES.get(sample))
    assert picture_logit_error(model, sample) < 0.01


def test_an_older_mmproj_with_its_matrices_swapped(out):
    stored = as_stored(VISION / "mmproj-smolvlm.gguf")
    swapped = {
        name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up"): tensor
        for name, tensor in stored.tensors.items()
    }
    put(write_contents(out, stored.metadata, swapped))
    assert picture_logit_error(ggmlkit.load(VISION / "smolvlm", mmproj=out), "smolvlm") < 0.01


@each_sample
def test_only_the_inputs_of_a_tower_are_left_to_numpy(sample):
    model = ggmlkit.Model(ggmlkit.load(VISION / sample), "jit")
    list(model.generate("a", images=PICTURES[0], max_tokens=1))
    encoder = model.eyes._encoder
    for backend in (encoder._patches.backend, encoder._tokens.backend, model.eyes.runner.backend):
        for binding in backend._bindings.values():
            assert not any(
                stage.inputs for stage in binding.stages if not isinstance(stage, Program)
            )


@pytest.mark.parametrize("sample", ["qwen3-vl", "smolvlm"])
def test_a_kernel_with_its_colours_last_as_in_mlx(sample, out):
    stored = as_stored(VISION / sample)
    kernels = {name: each.numpy() for name, each in stored.tensors.items() if len(each.shape) > 3}
    turned = stored.replace(tensors={name: np.moveaxis(x, 1, -1) for name, x in kernels.items()})
    assert picture_logit_error(written(turned, out, "hf", check=False), sample) < EXACT
