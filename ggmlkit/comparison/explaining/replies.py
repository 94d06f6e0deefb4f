"""`--messages`: how well each model predicts the replies in a user's own conversations."""

from collections.abc import Sequence

from ...checkpoint import Checkpoint
from ...inference.context import Context
from ...text.conversation import Conversation, render_all
from ...text.sampling import log_softmax
from ...text.tokenizer import Tokenizer
from .findings import ReplyLoss
from .sides import Sides

MOST_TOKENS = 2048  # in all the prompts and replies that are scored


def before_replies(conversations: Sequence[Conversation]) -> list[tuple[Conversation, str]]:
    """Each reply's text, with all that came before it."""
    return [
        (conversation._replace(messages=conversation.messages[:index]), message["content"])
        for conversation in conversations
        for index, message in enumerate(conversation.messages)
        if index and message["role"] == "assistant"
    ]


def _encoded(
    model: Checkpoint, turns: Sequence[tuple[Conversation, str]]
) -> list[tuple[list[int], list[int]]]:
    """The ids of each prompt and reply. A prompt that its template refuses has none."""
    vocabulary = model.require_vocabulary()
    tokenizer = Tokenizer(vocabulary)
    rendered = render_all(vocabulary, [conversation for conversation, _ in turns])
    return [
        (
            [] if prompt.error else tokenizer.encode(prompt.text, bos=True, special=True),
            tokenizer.encode_continuation(reply, special=True),
        )
        for prompt, (_, reply) in zip(rendered, turns)
    ]


def _surprise(
    sides: Sides, model: Checkpoint, turns: Sequence[tuple[list[int], list[int]]]
) -> float:
    total = 0.0
    with sides.running(model) as runner:
        for prompt, reply in turns:
            rows = Context(runner).rows(prompt + reply[:-1], skip=len(prompt) - 1)
            total -= sum(float(log_softmax(row)[token]) for row, token in zip(rows, reply))
    return total


def loss(sides: Sides, conversations: Sequence[Conversation]) -> ReplyLoss | None:
    """Each has its own template and tokenizer. Both are divided by the reference's tokens."""
    turns = [turn for turn in before_replies(conversations) if turn[1]]
    room = min(
        MOST_TOKENS, *(each.config["context_length"] for each in (sides.model, sides.reference))
    )
    chosen = []
    spent = 0
    for both in zip(_encoded(sides.model, turns), _encoded(sides.reference, turns)):
        longest = max(len(prompt) for prompt, _ in both)
        if min(len(prompt) for prompt, _ in both) > 0 and longest < room and spent < MOST_TOKENS:
            chosen.append([(prompt, reply[: room - longest]) for prompt, reply in both])
            spent += longest + len(chosen[-1][1][1])
    if not chosen:
        sides.notes.append(
            f"no reply was scored: none has text and a prompt of under {room:,} tokens."
        )
        return None
    ours, theirs = zip(*chosen)
    tokens = sum(len(reply) for _, reply in theirs)
    return ReplyLoss(
        _surprise(sides, sides.model, ours) / tokens,
        _surprise(sides, sides.reference, theirs) / tokens,
        len(chosen),
    )
