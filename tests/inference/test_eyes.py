import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support import FAMILIES, PICTURES, SIGHTED, VISION, pair

import ggmlkit

WIDE, TALL = PICTURES
GREEDY = {"max_tokens": 3, "logprobs": 0}


def model_of(sample, backend="numpy", **options):
    return ggmlkit.Model(ggmlkit.load(VISION / sample, **options), backend)


def logprobs(reply):
    list(reply)
    return [step["logprob"] for step in reply.logprobs]


@pytest.mark.parametrize("sample", SIGHTED)
def test_a_reply_goes_on_at_the_right_positions(sample):
    model = model_of(sample, "jit")
    chat = ggmlkit.Chat(model, temperature=0)
    list(chat.say("First, no picture.", max_tokens=2))
    reply = chat.say("And now?", images=[WIDE, Image.open(TALL)], **GREEDY)
    stepwise = logprobs(reply)
    logits = model.logits(reply.prompt_tokens + reply.tokens, images=PICTURES)[
        -1 - len(stepwise) : -1
    ]
    whole = logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1))
    assert stepwise
    np.testing.assert_allclose(stepwise, whole, atol=3e-4)


def test_the_cache_tells_two_pictures_of_one_size_apart():
    model = model_of("gemma3")
    chat = ggmlkit.Chat(model, temperature=0)
    first = logprobs(chat.say("What?", images=WIDE, **GREEDY))
    chat.reset()
    second = logprobs(chat.say("What?", images=TALL, **GREEDY))
    alone = logprobs(ggmlkit.Chat(model, temperature=0).say("What?", images=TALL, **GREEDY))
    np.testing.assert_allclose(second, alone, atol=1e-4)
    assert first != pytest.approx(second, abs=1e-3)


def test_a_picture_is_read_once_in_a_conversation(tmp_path):
    path = tmp_path / "gone.png"
    path.write_bytes(WIDE.read_bytes())
    chat = ggmlkit.Chat(model_of("smolvlm"))
    first = chat.say("What?", images=path, max_tokens=0).prompt_tokens
    path.unlink()
    assert chat.say("And?", max_tokens=0).prompt_tokens[: len(first)] == first


def test_a_template_that_knows_only_parts_keeps_plain_text():
    text, _ = ggmlkit.Chat(model_of("smolvlm"), "Be brief.").prompt("Hello")
    assert text == "system:\nBe brief.</s>user:\nHello</s>assistant:"


def test_a_users_text_cannot_make_a_placeholder():
    model = model_of("smolvlm")
    _, plain = ggmlkit.Chat(model).prompt("", images=WIDE)
    _, forged = ggmlkit.Chat(model).prompt("<image>", images=WIDE)
    assert forged.count(model.eyes.placeholder) == plain.count(model.eyes.placeholder)


@pytest.mark.parametrize("sample", SIGHTED)
def test_one_pixel_runs_before_a_plain_text(sample):
    generation = model_of(sample).generate("a", images=Image.new("RGB", (1, 1)), max_tokens=1)
    list(generation)
    assert len(generation.prompt_tokens) > 2


def test_attention_needs_no_memory_in_the_square_of_the_patches():
    model = model_of("qwen3-vl", config={"vision.min_pixels": 24000, "vision.max_pixels": 30000})
    (view,) = model.eyes.look(WIDE)
    tracemalloc.start()
    patches = 4 * len(view.rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert patches > 6000
    one_heads_scores = 4 * patches**2
    assert peak < one_heads_scores / 2


def test_refusals(cli, out):
    tokens = ",".join(map(str, np.load(VISION / "logits.npz")["qwen4 tokens"]))
    ran = cli("eval", VISION / "qwen4", "--tokens", tokens, "--image", WIDE, status=1)
    assert "placeholders" in ran.err
    assert (
        "--mmproj" in cli("eval", FAMILIES / "qwen3", "--tokens", 1, "--image", WIDE, status=1).err
    )
    assert (
        "--image goes with"
        in cli("eval", VISION / "qwen4", "--bench", "--image", WIDE, status=2).err
    )
    Image.new("RGB", (1, 300)).save(out.with_suffix(".png"))
    ran = cli("eval", VISION / "qwen4", "-i", "a", "--image", out.with_suffix(".png"), status=1)
    assert "out.png: one side is over 200 times" in ran.prose
    ran = cli("eval", VISION / "qwen4", "--set", "vision.pixels=3", status=2)
    assert "vision.max_pixels" in ran.err


def test_the_mmproj_beside_a_gguf_is_found(cli, out):
    path = pair(VISION / "mistral3", out).name
    asked = ("--chat", "-i", "What?", "--image", WIDE, "--max-tokens", 2, "-t", 0, "--json")
    found = cli("eval", path, *asked).json
    assert found["tokens"] == cli("eval", VISION / "mistral3", *asked).json["tokens"]
    assert found["messages"][0]["content"][0] == {"type": "image", "image": str(WIDE)}
