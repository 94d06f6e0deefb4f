"""Pictures beside transformers' processors and PEFT, and a real model in llama.cpp."""

from pathlib import Path

import make_vision
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from support import FIXTURES, PICTURES, SIGHTED, VISION, pair, written

import ggmlkit
from ggmlkit.formats import hub

SMOLVLM = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
DRAWING = FIXTURES / "circle.png"
QUESTION = "What colour is the circle?"
each_sample = pytest.mark.parametrize("sample", SIGHTED)


def assert_computes(checkpoint, theirs, inputs, pictures=PICTURES):
    ours = ggmlkit.Model(checkpoint, "numpy").logits(
        inputs["input_ids"][0].tolist(), images=pictures
    )
    np.testing.assert_allclose(
        ours[-make_vision.LAST :], make_vision.logits(theirs, inputs), atol=5e-4
    )


@each_sample
def test_transformers_loads_the_way_back_whole(sample, out):
    back = written(pair(VISION / sample, out), out, "hf")
    _, report = transformers.AutoModelForImageTextToText.from_pretrained(
        back, output_loading_info=True
    )
    assert not any(report.values())
    inputs = make_vision.processed(back, PICTURES)
    reference = np.load(VISION / "logits.npz")
    assert inputs["input_ids"][0].tolist() == reference[f"{sample} tokens"].tolist()
    logits = make_vision.logits(make_vision.pretrained(back), inputs)
    np.testing.assert_allclose(logits, reference[sample], atol=1e-4)


@each_sample
def test_pictures_of_any_size_are_prepared_as_by_the_processor(sample, tmp_path):
    random = np.random.default_rng(1)
    model = ggmlkit.load(VISION / sample)
    theirs = make_vision.pretrained(VISION / sample)
    for height, width in [(5, 5), (90, 31), (33, 100), (400, 401)]:
        path = tmp_path / f"{width}.png"
        Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
        assert_computes(model, theirs, make_vision.processed(VISION / sample, [path]), [path])


@each_sample
def test_an_adapter_of_every_matrix_is_merged_as_by_peft(sample, out, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(make_vision.pretrained(VISION / sample), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    merged = pair(VISION / sample, out, lora=tmp_path / "adapter")
    assert_computes(merged, tuned, make_vision.processed(VISION / sample, PICTURES))


def test_a_real_model_converts_in_one_command_and_sees(cli, peer, out):
    """Without tiles the test is thirteen times as quick."""
    path = out.with_suffix(".gguf")
    cli("convert", SMOLVLM, path, "--outtype", "f16", "--set", "vision.longest_edge=512")
    folder = Path(hub.fetch(SMOLVLM)).parent
    inputs = make_vision.processed(folder, [DRAWING], QUESTION, size={"longest_edge": 512})
    theirs = make_vision.pretrained(folder).generate(**inputs, do_sample=False, max_new_tokens=6)
    asked = ("--chat", "-i", QUESTION, "--image", DRAWING, "-t", 0, "--max-tokens", 6, "--json")
    ours = cli("eval", path, *asked).json
    assert "red" in ours["text"].lower()
    assert ours["prompt_tokens"] == inputs["input_ids"][0].tolist()
    reply = theirs[0, len(ours["prompt_tokens"]) :].tolist()
    assert ours["tokens"] == reply[: len(reply) - (ours["stopped_by"] == "stop_token")]
    answer, _ = peer(
        "llama-mtmd-cli", "-m", path, "--mmproj", path.with_name("mmproj-out.gguf"),
        "--image", DRAWING, "-p", QUESTION, "--temp", 0, "-n", 8, "-t", 1, "--no-warmup",
        "-fa", "off",
    )  # fmt: skip
    assert "red" in answer.lower()


def test_tiles_that_are_no_whole_patches(tmp_path, monkeypatch):
    sample = make_vision.SAMPLES["smolvlm"]
    monkeypatch.setitem(sample, "vision", sample["vision"] | {"image_size": 13})
    sizes = {"size": {"longest_edge": 26}, "max_image_size": {"longest_edge": 13}}
    monkeypatch.setitem(sample, "pictures", sizes)
    make_vision.save("smolvlm", tmp_path)
    inputs = make_vision.processed(tmp_path, PICTURES)
    assert_computes(ggmlkit.load(tmp_path), make_vision.pretrained(tmp_path), inputs)
