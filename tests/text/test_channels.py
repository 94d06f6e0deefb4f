"""Chat with models that think in channels. The backend is scripted, so the reply is known."""

import json

import numpy as np
import pytest
import tokenizers
from support import bpe_tokenizer, edit_json, llama

import ggmlkit

MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
THINKING = "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant"
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor "
    "%}<|start|>assistant"
)


def chat_that_says(script, markers, folder):
    theirs = tokenizers.Tokenizer.from_file(str(bpe_tokenizer(folder)))
    theirs.add_special_tokens(markers)
    (folder / "tokenizer.json").write_text(json.dumps(json.loads(theirs.to_str())))
    edit_json(folder / "tokenizer_config.json", chat_template=HARMONY)
    model, ids = (
        ggmlkit.Model(llama(tokenizer=folder / "tokenizer.json"), "numpy"),
        iter(theirs.encode(script).ids),
    )
    model.runner.backend.run = lambda batch: {
        "logits": np.eye(theirs.get_vocab_size(), dtype="f4")[[next(ids)]]
    }
    return ggmlkit.Chat(model, temperature=0)


@pytest.mark.parametrize(
    ("script", "markers", "thinking"),
    [
        (THINKING + "<|channel|>final<|message|>Paris.<|return|>", MARKERS, "Let me see."),
        (THINKING + "<|channel|>final<|message|>Paris.<|end|>", MARKERS, "Let me see."),
        ("<|channel|>final<|message|>Paris.<|return|>", MARKERS, ""),
        ("Paris.<|end|>", MARKERS, ""),
        ("Paris.<|end|>", ["<|end|>"], ""),
        (
            "<|channel>thought\nLet me see.<channel|>Paris.<turn|>",
            ["<|channel>", "<channel|>", "<turn|>"],
            "Let me see.",
        ),
    ],
)
def test_only_the_final_channel_is_the_reply(script, markers, thinking, tmp_path):
    chat = chat_that_says(script, markers, tmp_path)
    reply = chat.say("Capital?")
    assert ("".join(reply), reply.thinking, reply.stopped_by) == ("Paris.", thinking, "stop_token")
    assert chat.messages[-1] == {"role": "assistant", "content": "Paris."}
