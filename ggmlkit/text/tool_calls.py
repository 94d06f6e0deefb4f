"""The tool calls in a reply, in the form that its family writes them.

Hermes, Qwen, Granite   <tool_call>{"name": NAME, "arguments": {...}}</tool_call>, or a list
Qwen 3.5, Qwen3-Coder   <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function>
Gemma 4                 <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>}<tool_call|>
gpt-oss                 to=functions.NAME ... <|message|>{...}
Mistral                 [TOOL_CALLS]NAME[ARGS]{...}, or a list
DeepSeek                its own marks, then NAME ```json {...} ```
Llama 3                 {"name": NAME, "parameters": {...}}, or [NAME(KEY=VALUE)], and nothing else
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Call = dict[str, Any]  # its name and its arguments
Schemas = Mapping[str, Mapping[str, Any]]  # for each tool, those of its parameters
_NAME = r"[\w.-]+"
_THINKING = re.compile(r"(?s)\A.*</think>|\A\s*<think>.*|<\|channel>.*?(<channel\|>|\Z)")
_QUOTES = re.compile(r'<\|"\|>|<escape>')


class Reading(NamedTuple):
    calls: list[Call]
    end: int  # where they end in the text


def _call(name: object, arguments: object) -> Call:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("no call")
    return {"name": name, "arguments": arguments}


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return json.JSONDecoder(strict=False).raw_decode(text, start)


def _as_objects(found: re.Match[str], schemas: Schemas) -> Reading:
    value, end = _json_at(found.string, found.end())
    objects = value if isinstance(value, list) else [value]
    return Reading(
        [
            _call(each["name"], each.get("arguments", each.get("parameters", {})))
            for each in objects
        ],
        end,
    )


def _as_name_and_object(found: re.Match[str], schemas: Schemas) -> Reading:
    arguments, end = _json_at(found.string, found.end())
    return Reading([_call(found[1], arguments)], end)


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """This form writes text bare, so only the tool's schema tells "7" from 7."""
    if "string" not in schema.get("type", ""):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(text)
    return text


def _as_tags(found: re.Match[str], schemas: Schemas) -> Reading:
    known = schemas.get(found[1], {})
    pairs = re.findall(r"(?s)<parameter=([^>]+)>\n?(.*?)\n?</parameter>", found[2])
    arguments = {key: _typed(text, known.get(key, {})) for key, text in pairs}
    return Reading([_call(found[1], arguments)], found.end())


def _as_gemma(found: re.Match[str], schemas: Schemas) -> Reading:
    """JSON, but for its quotation marks and its bare keys."""
    pieces = _QUOTES.split(found[2])
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = [re.sub(rf"([{{,]\s*)({_NAME})\s*:", r'\1"\2":', piece) for piece in pieces[::2]]
    return Reading([_call(found[1], "".join(pieces))], found.end())


def _as_python(found: re.Match[str], schemas: Schemas) -> Reading:
    tree: Any = ast.parse(found[1], mode="eval").body
    if any(call.args for call in tree.elts):
        raise ValueError("an argument has no name")
    calls = [
        _call(
            ast.unparse(call.func),
            {each.arg: ast.literal_eval(each.value) for each in call.keywords},
        )
        for call in tree.elts
    ]
    return Reading(calls, found.end())


Form = tuple[str, Callable[[re.Match[str], Schemas], Reading]]
_MARKED: tuple[Form, ...] = (
    (
        rf"(?:<tool_call>\s*)?<function=({_NAME})>((?:\s*<parameter=.*?</parameter>)*)\s*</function>",
        _as_tags,
    ),
    (
        rf"(?:<\|tool_call>|<start_function_call>)call:({_NAME})(\{{.*?\}})(?=<tool_call\|>|<end_function_call>|\Z)",
        _as_gemma,
    ),
    (rf"to=functions\.({_NAME})(?:(?!<\|message\|>).)*<\|message\|>\s*", _as_name_and_object),
    (rf"\[TOOL_CALLS\]\s*({_NAME})(?:\[CALL_ID\]\w+)?\[ARGS\]\s*", _as_name_and_object),
    (
        rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?({_NAME})(?:<｜tool▁sep｜>)?\s*(?:```json\s*)?",
        _as_name_and_object,
    ),
    (rf"<function=({_NAME})>\s*", _as_name_and_object),
    (r"(?:<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>)\s*", _as_objects),
)
# These could be plain answers, so they count only if they name tools that were offered.
_BARE: tuple[Form, ...] = (
    (r"\A\s*(?=[{\[])", _as_objects),
    (r"\A\s*(?:<\|python_tag\|>|<\|python_start\|>|<\|tool_call_start\|>)?(\[.*\)\])", _as_python),
)


def _readings(text: str, forms: Sequence[Form], schemas: Schemas) -> Iterator[tuple[int, Reading]]:
    for pattern, read in forms:
        for found in re.finditer(pattern, text, re.DOTALL):
            with suppress(
                ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError
            ):
                yield found.start(), read(found, schemas)


def _schemas(tools: Sequence[Any]) -> Schemas:
    schemas = {}
    for tool in tools:
        with suppress(AttributeError, KeyError, TypeError):  # a template may take any JSON
            function = tool.get("function", tool)
            schemas[function["name"]] = function.get("parameters", {}).get("properties", {})
    return schemas


def tool_calls(reply: str, tools: Sequence[Any]) -> tuple[list[Call], int]:
    """Of a reply with its special tokens spelled out: its calls, and where the first begins."""
    schemas = _schemas(tools)
    text = _THINKING.sub(lambda thinking: " " * len(thinking[0]), reply)
    bare = [
        (len(text) - len(text.lstrip()), reading)
        for _, reading in _readings(text, _BARE, schemas)
        if all(call["name"] in schemas for call in reading.calls)
    ]
    readings = sorted([*_readings(text, _MARKED, schemas), *bare], key=lambda each: each[0])
    calls = []
    end = 0
    for start, reading in readings:
        if start >= end:  # or else it is text in an argument
            calls += reading.calls
            end = reading.end
    return calls, readings[0][0] if calls else len(reply)
