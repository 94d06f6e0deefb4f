"""The stops and sampling stages: does a reply end where it should, and is it drawn alike?"""

from collections.abc import Iterator, Mapping, Sequence

from ...checkpoint import Vocabulary
from ...errors import listing
from ...text.conversation import chat_stop_ids
from ...text.tokenizer import Tokenizer
from ..settings import changes
from .findings import Fault
from .probes import MANY_TURNS
from .template import Prompt

EOS = "tokenizer.ggml.eos_token_id"


def _turn_end(vocabulary: Vocabulary, prompts: Sequence[Prompt]) -> int | None:
    """The first stop that the template puts after a reply, or else EOS."""
    reply = MANY_TURNS.messages[1]["content"]
    texts = [prompt.text for prompt in prompts if prompt.conversation is MANY_TURNS]
    if not texts:
        return vocabulary.eos
    following = Tokenizer(vocabulary).encode(texts[0].partition(reply)[2], special=True)
    stops = chat_stop_ids(vocabulary)
    return next((token for token in following[:3] if token in stops), vocabulary.eos)


def _cause(ours: Vocabulary, theirs: Vocabulary, prompts: Sequence[Prompt]) -> str | None:
    """llama.cpp also stops at tokens that it knows by their spelling. Other runtimes need not."""
    our_stops = chat_stop_ids(ours) | set(ours.end_ids)
    their_stops = chat_stop_ids(theirs) | set(theirs.end_ids)
    eos = "it has no EOS" if ours.eos is None else f"its EOS is {ours.tokens[ours.eos]!r}"
    end = _turn_end(theirs, prompts)
    if end is not None and end not in ours.end_ids and (end == theirs.eos or end not in our_stops):
        cause = f"{theirs.tokens[end]} ends the reference's turn, but is no stop token here: {eos}"
        others = ". llama.cpp knows that token by its spelling, but other runtimes may go on"
        return cause + others * (end in our_stops)
    missing = [theirs.tokens[index] for index in theirs.end_ids if index not in our_stops]
    if missing:
        return f"the reference stops at {listing(missing)}, and it does not: {eos}"
    early = [repr(ours.tokens[index]) for index in ours.end_ids if index not in their_stops]
    if early:
        return f"it stops at {listing(early)}, and the reference does not"
    is_written = any("eos_token" in template for template in ours.templates.values())
    if is_written and theirs.eos is not None and ours.eos != theirs.eos:
        return f"{eos}, which its template writes in place of {theirs.tokens[theirs.eos]!r}"
    return None


def stop_faults(ours: Vocabulary, theirs: Vocabulary, prompts: Sequence[Prompt]) -> Iterator[Fault]:
    cause = _cause(ours, theirs, prompts)
    if cause:
        yield Fault("stops", EOS, cause, ("stops",))


def _value(value: float | None) -> str:
    return "left to the runtime" if value is None else f"{value:g}"


def sampling_faults(ours: Mapping[str, float], theirs: Mapping[str, float]) -> Iterator[Fault]:
    as_floats = ({name: float(value) for name, value in each.items()} for each in (ours, theirs))
    differences = [
        f"{name} is {_value(our_value)}, and the reference's is {_value(their_value)}"
        for name, (our_value, their_value) in changes(*as_floats).items()
    ]
    if differences:
        cause = f"it has other defaults for sampling: {'; '.join(differences)}"
        yield Fault("sampling", "general.sampling", cause, ("sampling",))
