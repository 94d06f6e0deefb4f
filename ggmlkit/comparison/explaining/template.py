"""The template stage: do the two chat templates give the same prompts?"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...checkpoint import Vocabulary
from ...formats.gguf.vocabulary_keys import TEMPLATE
from ...text.conversation import Conversation, Rendered, render_all
from .findings import Fault, parting


class Prompt(NamedTuple):
    conversation: Conversation
    text: str


def prompts_of(vocabulary: Vocabulary, conversations: Sequence[Conversation]) -> list[Prompt]:
    """Those that its template accepts."""
    if not vocabulary.chat_template:
        return []
    rendered = zip(conversations, render_all(vocabulary, conversations))
    return [Prompt(conversation, each.text) for conversation, each in rendered if not each.error]


def _cause(ours: Rendered, prompt: Prompt, theirs: Vocabulary, adds_bos: bool) -> str | None:
    name = prompt.conversation.name
    bos = theirs.tokens[theirs.bos] if theirs.bos is not None else ""
    if ours.error:
        return f"its chat template fails on a conversation with {name} ({ours.error})"
    if bos and ours.text == bos + prompt.text:
        if adds_bos or prompt.text.startswith(bos):
            return f"its chat template begins with one {bos} too many, which gives a doubled BOS"
        return f"its chat template begins with the BOS {bos}, and the reference's does not"
    if ours.text == prompt.text or (adds_bos and bos + ours.text == prompt.text):
        return None
    return f"its chat template gives another prompt for {name}: {parting(ours.text, prompt.text)}"


def faults(ours: Vocabulary, theirs: Vocabulary, prompts: Sequence[Prompt]) -> Iterator[Fault]:
    if not prompts or ours.templates == theirs.templates:
        return
    if not ours.chat_template:
        cause = "it has no chat template, so a runtime falls back on one that it was not trained on"
        yield Fault("template", TEMPLATE, cause, ("template",))
        return
    # With the reference's BOS and EOS, since other stages speak for those.
    alike = theirs.with_templates(ours.templates)
    rendered = render_all(alike, [prompt.conversation for prompt in prompts])
    causes = (_cause(each, prompt, theirs, ours.add_bos) for each, prompt in zip(rendered, prompts))
    first = next(filter(None, causes), None)
    if first:
        yield Fault("template", TEMPLATE, first, ("template",))
