import re

import numpy as np
import pytest
import torch
import transformers
from support import written

import ggmlkit
from ggmlkit.translation.native.whisper_files import mel_filters

NAME = "openai/whisper-tiny"
SENTENCE = "thank you very much for your help"


@pytest.mark.parametrize("outtype", [None, "q5_0", "q8_0"])
def test_whisper_cli_transcribes_with_our_file(outtype, peer, out):
    peer(
        "espeak-ng",
        "-v",
        "en-us",
        "-s",
        150,
        "-w",
        speech := out.with_suffix(".wav"),
        f"{SENTENCE}.",
    )
    attended = peer(
        "whisper-cli",
        "-m",
        written(f"hf:{NAME}", out, "ggml", outtype=outtype),
        "-f",
        speech,
        "-nt",
    )[0]
    assert re.findall(r"\w+", attended.lower()) == SENTENCE.split()


def test_quantising_gives_whisper_quantizes_bytes(peer, out):
    half, theirs = written(f"hf:{NAME}", out.with_name("f16"), "ggml"), out.with_name("theirs")
    peer("whisper-quantize", half, theirs, "q5_0")
    assert written(half, out, "ggml", outtype="q5_0").read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("count", [80, 128])
def test_mel_filters_are_transformers(count):
    theirs = transformers.WhisperFeatureExtractor(feature_size=count).mel_filters.T
    np.testing.assert_allclose(mel_filters(count).numpy(), theirs, atol=1e-6, rtol=0)


def test_the_way_back_gives_the_original_model(out):
    written(written(f"hf:{NAME}", out.with_name("f16"), "ggml"), out, "hf")
    assert ggmlkit.load(out).architecture == "whisper"
    features = transformers.AutoFeatureExtractor.from_pretrained(out)(
        np.sin(np.arange(16000)), sampling_rate=16000, return_tensors="pt"
    )
    with torch.no_grad():
        ours, theirs = (
            transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)(
                **features, decoder_input_ids=torch.tensor([[50258, 50259]])
            ).logits
            for name in (out, NAME)
        )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
