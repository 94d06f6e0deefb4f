import pytest

from ggmlkit.text.tool_calls import tool_calls

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}, "code": {"type": "string"}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": {"properties": PROPERTIES}}}
]
ARGUMENTS = '{"port": "Brest, {x: 1}", "days": 2}'
OBJECT = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
CALL = {"name": "tide", "arguments": {"port": "Brest, {x: 1}", "days": 2}}
MARKED = {
    "hermes": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "smollm2": f"<tool_call>[{OBJECT}]</tool_call>",
    "granite and phi": f"<|tool_call|>[{OBJECT}]",
    "qwen3.5": (
        "<tool_call>\n<function=tide>\n<parameter=port>\nBrest, {x: 1}\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    ),
    "gemma4": '<|tool_call>call:tide{port:<|"|>Brest, {x: 1}<|"|>,days:2}<tool_call|>',
    "gpt-oss": f"to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}",
    "mistral": f"[TOOL_CALLS] [{OBJECT}]",
    "newer mistral": f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}",
    "deepseek": f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n{ARGUMENTS}\n```",
    "llama 3.1": f"<function=tide>{ARGUMENTS}</function>",
}
BARE = {
    "llama 3": OBJECT.replace("arguments", "parameters"),
    "llama 3.2": '[tide(port="Brest, {x: 1}", days=2)]',
}


@pytest.mark.parametrize("form", MARKED)
def test_marked_calls_come_after_any_text_and_may_repeat(form):
    assert tool_calls(f"Let me see.{MARKED[form]}\n{MARKED[form]}", TOOLS) == ([CALL] * 2, 11)


@pytest.mark.parametrize("form", BARE)
def test_a_bare_call_must_name_a_tool_that_was_offered(form):
    assert tool_calls(BARE[form], TOOLS) == ([CALL], 0)
    assert tool_calls(BARE[form], [])[0] == []


@pytest.mark.parametrize("form", [*MARKED.values(), *BARE.values()])
def test_a_call_that_is_cut_short_is_none(form):
    for length in range(form.rindex("days") + 5):
        assert tool_calls(form[:length], TOOLS)[0] == []


def test_a_call_that_is_only_thought_of_is_none():
    assert tool_calls(f"<think>{MARKED['hermes']}</think>No.", TOOLS)[0] == []


def test_bare_values_have_the_types_of_the_schema():
    text = (
        "<function=tide><parameter=code>\n7\n</parameter><parameter=days>7</parameter></function>"
    )
    assert tool_calls(text, TOOLS)[0][0]["arguments"] == {"code": "7", "days": 7}
