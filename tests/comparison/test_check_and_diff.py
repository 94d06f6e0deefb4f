import numpy as np
import pytest
from support import CHATML, HF, by_another, llama, with_vocabulary, written

import ggmlkit
from ggmlkit.comparison.check import check_result


def test_check_fails_a_result_that_computes_other_logits(cli, out):
    flags = ["--to", "gguf", "--check", "--meta", "llama.rope.freq_base=3"]
    assert "computes other logits" in cli("convert", HF, out, *flags, status=1).err


def test_check_fails_a_result_that_splits_text_otherwise():
    source = llama()
    found = check_result(source, with_vocabulary(source, add_space=False), bits=4)
    assert not found.passed
    assert not found.same_tokens


@pytest.mark.parametrize(
    ("key", "value", "field"),
    [
        ("tokenizer.chat_template", CHATML, "chat_template"),
        ("tokenizer.ggml.eos_token_id", np.uint32(7), "eos"),
        ("tokenizer.ggml.add_bos_token", np.bool_(False), "add_bos"),
        ("tokenizer.ggml.scores", np.zeros(512, np.float32), "scores"),
    ],
)
def test_diff_sees_a_change_to_the_vocabulary(key, value, field, out):
    source = written(HF, out, "gguf")
    assert list(ggmlkit.diff(source, by_another(source, **{key: value}))["vocabulary"]) == [field]
