"""The conversations and texts on which two models' text stages are tried."""

from typing import Any

from ...text.conversation import Conversation

_SYSTEM = {"role": "system", "content": "Answer in one sentence."}
_QUESTION = {"role": "user", "content": "How high is the tide in Brest?"}
_ANSWER = {"role": "assistant", "content": "About six metres."}
_FOLLOWING = {"role": "user", "content": "And tomorrow?"}
_UNTIDY = {"role": "user", "content": '  Is "5 < 7" & true in the café?\n'}
_THOUGHT = "Spring tides are higher."
_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The height of the tide in a port.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "The name of the port."}},
            "required": ["port"],
        },
    },
}
_CALL_ID = "call00001"  # Mistral's templates want nine letters and digits
_FUNCTION = {"name": "tide", "arguments": {"port": "Brest"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": _CALL_ID, "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "name": "tide", "tool_call_id": _CALL_ID, "content": "6.1"}
_THINKING_IN_TEXT = _ANSWER | {"content": f"<think>\n{_THOUGHT}\n</think>\n\n{_ANSWER['content']}"}
_THINKING_APART = _ANSWER | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}

MANY_TURNS = Conversation("several turns", [_QUESTION, _ANSWER, _FOLLOWING], {})
PLAIN = (
    Conversation("one message", [_QUESTION], {}),
    Conversation("a system turn", [_SYSTEM, _QUESTION], {}),
    MANY_TURNS,
    Conversation("a system turn and several turns", [_SYSTEM, _QUESTION, _ANSWER, _FOLLOWING], {}),
)
WITH_TOOLS = Conversation("tools", [_QUESTION], {"tools": [_TOOL]})
CONVERSATIONS = (
    *PLAIN,
    Conversation("a message with spaces and quotes", [_UNTIDY], {}),
    WITH_TOOLS,
    Conversation("a tool's result", [_QUESTION, _CALL, _RESULT], {"tools": [_TOOL]}),
    Conversation("thinking turned on", [_QUESTION], {"enable_thinking": True}),
    Conversation("thinking turned off", [_QUESTION], {"enable_thinking": False}),
    Conversation("earlier thinking", [_QUESTION, _THINKING_IN_TEXT, _FOLLOWING], {}),
    Conversation("earlier thinking in a field", [_QUESTION, _THINKING_APART, _FOLLOWING], {}),
)

# Each is split differently by some of the rules in use.
HARD_TEXTS = (
    "The keeper lit the lamp.",
    " a space comes first, and two come last  ",
    "1 12 123 1234 12345 3.14159 1,000,000 2024-05-17",
    "It's what they've said; I'M SURE WE'LL see. don't",
    "one\ntwo\n\nthree \n \n\tfour\r\nfive\n\n\n",
    "def f(x):\n    if x >= 0:\n        return {'a': x ** 2}  # fine\n",
    "camelCaseName HTTPServer snake_case_name /usr/bin/env",
    '(so) ...yes?! "no" -- [a].b, $5 #tag a.b@c.d',
    "naïve café Straße Ελληνικά привет",
    "cafe\u0301, decomposed",
    "今天天气很好。東京タワー 안녕하세요 नमस्ते สวัสดี",
    "🙂 👩‍🔬 \u00a0\u2009 ①",
)
