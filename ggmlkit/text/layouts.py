"""The fixed text that a chat template puts around an embedder's text, or a reranker's pair."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from ..checkpoint import Vocabulary
from ..errors import UnsupportedError
from .conversation import prompt_text

RERANK = "rerank"  # llama.cpp's name for a template with these two slots
SLOTS = ("{query}", "{document}")
PAIR_ROLES = ("query", "document")
_PROMPT_SLOT = "{prompt}"
# The words that Qwen's rerankers were trained on.
QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {prompt}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
USUAL_TASK = "Given a web search query, retrieve relevant passages that answer the query"

Layout = list[str]  # what comes before, between and after the texts


def _around(text: str, marks: Sequence[str]) -> Layout:
    parts = re.split(f"({'|'.join(map(re.escape, marks))})", text)
    if parts[1::2] != list(marks):
        raise UnsupportedError(
            "the model's chat template does not give its texts as they are, once each. "
            "Open it with --set templated=false, and put the texts in their form yourself."
        )
    return parts[::2]


def of_template(vocabulary: Vocabulary, roles: Sequence[str], prompt: str) -> Layout:
    """The marks have spaces and both cases, so that a template which changes them shows."""
    marks = [f" \U000f0002{role}Text\U000f0002 " for role in roles]
    turns = [("system", prompt)] if prompt else []
    messages = [{"role": role, "content": text} for role, text in [*turns, *zip(roles, marks)]]
    rendered = prompt_text(vocabulary, messages, variables={"add_generation_prompt": False})
    return _around(rendered, marks)


def of_own_template(vocabulary: Vocabulary, prompt: str) -> Layout | None:
    """For a pair, if that template has a place for one."""
    with suppress(UnsupportedError):
        return of_template(vocabulary, PAIR_ROLES, prompt) if vocabulary.chat_template else None
    return None


def of_pair(vocabulary: Vocabulary, prompt: str, usual: str | None) -> Layout:
    """By its chat template, or else by llama.cpp's kind of template, or else by its family's."""
    own = of_own_template(vocabulary, prompt)
    stated = vocabulary.templates.get(RERANK)
    slotted = usual if prompt else stated or usual
    if own or slotted is None:
        return own or of_template(vocabulary, PAIR_ROLES, prompt)
    return [part.replace(_PROMPT_SLOT, prompt or USUAL_TASK) for part in _around(slotted, SLOTS)]


def filled(layout: Layout, texts: Sequence[str]) -> str:
    return "".join(part + text for part, text in zip(layout, [*texts, ""]))


def as_chat_template(layout: Layout) -> str:
    """Each of its parts is a literal, so that it stays text."""
    literals = [f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" for part in layout]
    slots = [
        f'{{{{ (messages | selectattr("role", "eq", "{role}") | first).content }}}}'
        for role in PAIR_ROLES
    ]
    return filled(literals, slots)
