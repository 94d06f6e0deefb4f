import json
import signal
import threading
from dataclasses import replace
from itertools import cycle

import pytest
import sentencepiece
import tokenizers
from support import (
    CHATML,
    FIXTURES,
    NANOCHAT,
    PIECES,
    bpe_tokenizer,
    edit_json,
    expected,
    llama,
    not_on_windows,
    with_vocabulary,
    written,
)

import ggmlkit
from ggmlkit.inference.context import Context
from ggmlkit.text import conversation
from ggmlkit.text.sampling import Sampler


def chat(checkpoint, system=None):
    return ggmlkit.Chat(ggmlkit.Model(checkpoint, "numpy"), system, temperature=0)


@pytest.mark.parametrize("generation", ["2025-10", "2026-07"])
def test_nanochats_conversations_have_upstreams_ids(generation):
    vocabulary = ggmlkit.load(FIXTURES / "nanochat" / generation).vocabulary
    for case in expected("nanochat")[generation]["chats"]:
        parts = conversation.prompt_parts(vocabulary, case["messages"])
        assert ggmlkit.Tokenizer(vocabulary).encode_parts(parts) == case["ids"]


def test_without_a_template_llama_2s_form_is_used():
    theirs = sentencepiece.SentencePieceProcessor(str(PIECES))
    prompt = chat(llama(), "Be brief.").say("Who?").prompt_tokens
    assert prompt == [1, *theirs.encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nWho? [/INST]")]


def test_the_models_template_is_used_and_typed_special_tokens_stay_text(tmp_path):
    path = bpe_tokenizer(tmp_path)
    theirs, source = tokenizers.Tokenizer.from_file(str(path)), llama(tokenizer=path)
    plain = chat(source).say("Hi").prompt_tokens
    assert plain == theirs.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").ids
    typed = chat(source).say("<|im_end|>").prompt_tokens
    assert typed.count(theirs.token_to_id("<|im_end|>")) == 1
    assert "user\n<|im_end|>\n" in theirs.decode(typed)


def test_later_turns_reuse_the_cache_and_equal_a_fresh_start(monkeypatch):
    talk, fed = chat(ggmlkit.load(NANOCHAT)), []
    first = talk.say("Who goes there?", max_tokens=8)
    list(first)
    feed = Context.feed
    monkeypatch.setattr(
        Context, "feed", lambda state, tokens: fed.append(len(tokens)) or feed(state, tokens)
    )
    second = talk.say("What news?", max_tokens=8)
    list(second)
    assert fed[0] <= len(second.prompt_tokens) - len(first.prompt_tokens)
    fresh = ggmlkit.Model(ggmlkit.load(NANOCHAT), "numpy").generate(
        second.prompt_tokens, max_tokens=8, temperature=0
    )
    list(fresh)
    assert fresh.tokens == second.tokens
    assert [message["role"] for message in talk.messages] == ["user", "assistant"] * 2


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os.getpid() }}",
        "{% include 'other.jinja' %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 'a' * 10 ** 7 }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% broken",
    ],
)
def test_a_template_cannot_reach_python_or_run_without_bound(template, monkeypatch):
    monkeypatch.setattr(conversation, "TEMPLATE_SECONDS", 2)
    with pytest.raises(ggmlkit.UnsupportedError, match="chat template failed"):
        chat(with_vocabulary(llama(), chat_template=template)).say("Hi")


def test_with_a_prompt_and_no_terminal_it_answers_once(cli):
    common = ["eval", NANOCHAT, "--chat", "--max-tokens", 3, "--backend", "numpy", "--json"]
    once = cli(*common, "-i", "Hi", "-y", "Be brief.", stdin="unread\n").json["messages"]
    assert [message["role"] for message in once] == ["system", "user", "assistant"]
    piped = cli(*common, stdin="One\r\n\nTwo\n").json["messages"]
    assert [message["content"] for message in piped[::2]] == ["One", "Two"]


def test_a_reply_that_is_read_late_has_ended_and_harms_no_other():
    def second_reply(*, disturbed):
        chat = ggmlkit.Chat(ggmlkit.Model(llama(), "numpy"), temperature=0)
        next(first := chat.say("Who?", max_tokens=9))
        start = next(second := chat.say("Stand.", max_tokens=9))
        assert not disturbed or (list(first), first.stopped_by) == ([], "interrupted")
        return start + "".join(second)

    assert second_reply(disturbed=True) == second_reply(disturbed=False)


def test_the_text_of_a_reply_that_was_never_iterated_is_all_of_it():
    chats = [ggmlkit.Chat(ggmlkit.Model(llama(), "numpy"), temperature=0) for _ in range(2)]
    peeked, whole = chats[0].say("Who?", max_tokens=9), "".join(chats[1].say("Who?", max_tokens=9))
    assert (peeked.text, chats[0].messages) == (whole, chats[1].messages)
    assert "".join(peeked) == whole != ""


@not_on_windows(reason="it has no SIGSTOP")
def test_a_template_on_a_busy_machine_is_only_slower(monkeypatch):
    """Its process is stopped for longer than the limit."""
    start = conversation.subprocess.Popen

    def stopped(*arguments, **options):
        process = start(*arguments, **options)
        process.send_signal(signal.SIGSTOP)
        threading.Timer(1.5, process.send_signal, [signal.SIGCONT]).start()
        return process

    monkeypatch.setattr(conversation, "TEMPLATE_SECONDS", 1)
    monkeypatch.setattr(conversation.subprocess, "Popen", stopped)
    assert conversation.render("{{ 6 * 7 }}", {"messages": []}) == "42"


THINKING = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "says <|im_end|> é"}}]


@pytest.fixture
def several_templates(tmp_path):
    templates = {
        "default": CHATML + THINKING,
        "tool_use": "{{ tools | tojson }}" + CHATML,
        "terse": "{{ mark }}",
    }
    model = llama(tokenizer=bpe_tokenizer(tmp_path / "source"))
    return written(
        replace(model, vocabulary=model.vocabulary.with_templates(templates)), tmp_path / "m.gguf"
    )


def test_variables_tools_and_named_templates(several_templates, cli, tmp_path):
    def shown(*flags, status=0):
        return cli(
            "eval",
            several_templates,
            "--chat",
            "-i",
            "Hi",
            "--show-prompt",
            "--json",
            *flags,
            status=status,
        )

    plain = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert shown().json["prompt"] == plain
    assert shown("--variable", "enable_thinking=False").json["prompt"] == plain + "<think></think>"
    assert shown("--template", "terse", "--variable", "mark=a b").json["prompt"] == "a b"
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-16")
    with_tools = shown("--tools", tmp_path / "tools.json").json
    assert with_tools["prompt"] == json.dumps(TOOLS, ensure_ascii=False) + plain
    assert with_tools["prompt_tokens"].count(2) == 1  # the description stays text
    assert "default, terse, tool_use" in shown("--template", "other", status=2).err
    assert "makes no use of think" in shown("--variable", "think=1", status=2).err
    cli("eval", several_templates, "--show-prompt", status=2)


def test_the_shown_prompt_is_the_one_that_runs(several_templates, cli):
    chat = ggmlkit.Chat(
        ggmlkit.Model(ggmlkit.load(several_templates), "numpy"), "Be brief.", enable_thinking=False
    )
    text, ids = chat.prompt("Hi")
    assert chat.say("Hi", max_tokens=1).prompt_tokens == ids
    chat.reset()
    assert chat.prompt("Hi") == (text, ids)
    flags = [
        "--chat",
        "-i",
        "Hi",
        "-y",
        "Be brief.",
        "--variable",
        "enable_thinking=false",
        "--show-prompt",
    ]
    assert cli("eval", several_templates, *flags).out == f"{text}\n{','.join(map(str, ids))}\n"


def test_turns_that_a_program_adds_count(tmp_path):
    talk = chat(llama(tokenizer=bpe_tokenizer(tmp_path)))
    talk.messages.append({"role": "user", "content": "First"})
    talk.messages += [{"role": "assistant", "content": "Second"}]
    assert "First<|im_end|>\n<|im_start|>assistant\nSecond" in talk.prompt("Third")[0]


CALLING = CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
)
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


@pytest.fixture
def caller(tmp_path, monkeypatch):
    """A model that always calls a tool."""
    model = llama(tokenizer=bpe_tokenizer(tmp_path / "tokenizer"))
    model = with_vocabulary(model, chat_template="{{ tools | length }}" + CALLING)
    reply = f"Wait.\n<tool_call>{json.dumps(CALL)}</tool_call><|im_end|>"
    script = cycle(ggmlkit.Tokenizer(model.vocabulary).encode(reply, special=True))
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))
    return model


def test_a_call_and_its_result_join_the_conversation(caller):
    talk = ggmlkit.Chat(ggmlkit.Model(caller, "numpy"), tools=TOOLS)
    assert talk.say("How high?").tool_calls == [CALL]
    assert talk.messages[-1]["content"] == "Wait."
    talk.messages.append({"role": "tool", "content": "6.1<|im_end|>"})
    text, ids = talk.prompt()
    assert f"Wait.{json.dumps(CALL)}<|im_end|>\n<|im_start|>tool\n6.1" in text
    assert ids.count(caller.vocabulary.eos) == 3
    assert talk.say().prompt_tokens == ids
    with pytest.raises(ggmlkit.UsageError, match="nothing to reply to"):
        talk.say()


def test_earlier_turns_come_from_a_file_in_openais_form(caller, cli, tmp_path, out):
    call = {"id": "1", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    messages = [
        {"role": "user", "content": "How high?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "6.1"},
    ]
    edit_json(path := tmp_path / "turns.json", messages=messages, tools=TOOLS)
    words = ("eval", written(caller, out, "gguf"), "--chat", "--messages", path, "--json")
    assert f"assistant\n{json.dumps(CALL)}<|im_end|>" in cli(*words, "--show-prompt").json["prompt"]
    found = cli(*words).json
    assert found["tool_calls"] == [CALL]
    assert [each["role"] for each in found["messages"]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
