"""The runtime stage: does a server that holds the file do what the file says?"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ...checkpoint import Vocabulary
from ...inference.context import Context
from ...quant import Floats
from ...text.sampling import log_softmax
from ...text.tokenizer import Tokenizer
from ..check import PASSAGES, TEXT
from .findings import Fault, parting
from .probes import HARD_TEXTS, PLAIN
from .rounding import is_coarse
from .servers import RefusedError, Server, Token
from .sides import SAMPLE_TOKENS, Sides
from .template import prompts_of
from .tokens import id_parting

POSITIONS = 6
# llama.cpp keeps its cache in f16 and, beside quantised weights, rounds activations to 8 bits.
MOST_KL = 0.002
MOST_KL_IF_QUANTISED = 0.03


def _fault(server: Server, what: str, cause: str) -> Fault:
    return Fault("runtime", f"{server.name}'s {what}", cause)


def _added_bos(vocabulary: Vocabulary) -> str:
    """A server takes it off a template's text, since its tokenizer adds it again."""
    if vocabulary.bos is None or not vocabulary.add_bos:
        return ""
    return vocabulary.tokens[vocabulary.bos]


def _prompt_faults(server: Server, vocabulary: Vocabulary) -> Iterator[Fault]:
    bos = _added_bos(vocabulary)
    for conversation, wanted in prompts_of(vocabulary, PLAIN):
        try:
            given = server.prompt(conversation)
            if given.removeprefix(bos) == wanted.removeprefix(bos):
                continue
            difference = parting(given, wanted, "the file's template")
        except RefusedError as error:
            difference = str(error)
        cause = f"it gives another prompt for {conversation.name}: {difference}"
        yield _fault(server, "prompt", f"{cause}. See {server.template_source}")
        return


def _id_faults(server: Server, vocabulary: Vocabulary) -> Iterator[Fault]:
    tokenizer = Tokenizer(vocabulary)
    bos = _added_bos(vocabulary)
    prompts = [prompt.text.removeprefix(bos) for prompt in prompts_of(vocabulary, PLAIN[:1])]
    for text in (*prompts, *HARD_TEXTS[:6]):
        given = server.ids(text)
        wanted = tokenizer.encode(text, bos=True, special=True)
        if isinstance(given, list) and given != wanted:
            difference = id_parting(given, wanted, vocabulary, "the file's tokenizer")
        elif isinstance(given, int) and given != len(wanted):
            difference = (
                f"it gives {given} tokens for {text!r:.40}, and the file's tokenizer {len(wanted)}"
            )
        else:
            continue
        yield _fault(server, "tokens", f"{difference}. See {server.settings_source}")
        return


def _sampling_faults(server: Server, wanted: Mapping[str, float]) -> Iterator[Fault]:
    given = server.sampling()
    differences = [
        f"{name} is {given[name]:g}, and the file's is {value:g}"
        for name, value in wanted.items()
        if isinstance(given.get(name), int | float)
        and not math.isclose(given[name], value, rel_tol=1e-4)
    ]
    if differences:
        yield _fault(server, "sampling", f"it samples otherwise: {'; '.join(differences)}")


def _kl(logits: Floats, given: Mapping[Token, float], by_bytes: Mapping[bytes, int]) -> float:
    """Over the server's likeliest tokens, and all others as one."""
    ids = {
        token if isinstance(token, int) else by_bytes.get(token, -1): value
        for token, value in given.items()
    }
    known = {index: value for index, value in ids.items() if 0 <= index < len(logits)}
    theirs = np.exp(list(known.values()))
    ours = np.exp(log_softmax(logits)[list(known)].astype(np.float64))
    theirs, ours = (np.append(odds, 1 - odds.sum()).clip(1e-9) for odds in (theirs, ours))
    return float(theirs @ np.log(theirs / ours))


def _unambiguous(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Ollama names a token by its text."""
    found: dict[bytes, int] = {}
    for index in range(len(vocabulary)):
        text = vocabulary.token_bytes(index)
        found[text] = -1 if text in found else index
    return found


def _beginnings(vocabulary: Vocabulary, room: int) -> list[tuple[str, list[int]]]:
    """Ever longer ones of one text, each with its ids."""
    tokenizer = Tokenizer(vocabulary)
    words = f"{TEXT} {PASSAGES.read_text('utf-8')}".split()[:SAMPLE_TOKENS]
    texts = [" ".join(words[:count]) for count in range(1, len(words))]
    encoded = [(text, tokenizer.encode(text, bos=True)) for text in texts]
    fitting = [(text, ids) for text, ids in encoded if len(ids) <= room]
    step = max(1, len(fitting) // POSITIONS)
    return fitting[step - 1 :: step]


def _logit_faults(server: Server, sides: Sides, vocabulary: Vocabulary) -> Iterator[Fault]:
    room = min(2 * SAMPLE_TOKENS, sides.model.config["context_length"] - 2)
    prompts = _beginnings(vocabulary, room)
    answers = [server.likeliest(text, ids) for text, ids in prompts]
    by_bytes = _unambiguous(vocabulary)
    with sides.running(sides.model) as runner:
        gaps = [
            _kl(Context(runner).feed(ids), given, by_bytes)
            for (_, ids), given in zip(prompts, answers)
            if given
        ]
    if not gaps:
        sides.notes.append(f"{server.name} gave no log probabilities, so they were not compared.")
        return
    is_quantised = any(map(is_coarse, sides.model.tensors.values()))
    kl = float(np.mean(gaps))
    if kl > (MOST_KL_IF_QUANTISED if is_quantised else MOST_KL):
        cause = (
            f"its log probabilities lie at a KL of {kl:.2g} from those of the file. "
            f"See {server.settings_source}. If they are right, the fault is the runtime's own"
        )
        yield _fault(server, "log probabilities", cause)


def faults(sides: Sides, server: Server) -> Iterator[Fault]:
    vocabulary = sides.model.require_vocabulary()
    yield from _prompt_faults(server, vocabulary)
    of_ids = list(_id_faults(server, vocabulary))
    yield from of_ids
    yield from _sampling_faults(server, sides.model.sampling)
    if not of_ids:  # or else it may be given other ids
        yield from _logit_faults(server, sides, vocabulary)
