"""The stages that a message passes, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ... import adapters
from ...arguments import checked
from ...checkpoint import Checkpoint, Vocabulary
from ...checkpoint.names import layer_of
from ...errors import UsageError
from ...formats.conversations import read_conversations
from ...host import Progress, thread_count
from ...inference.readings import settled
from ...inference.runner import NotFiniteError
from ...loading import Location, load_whole
from ...text.conversation import Conversation
from ...translation import build_graph, embedder_of, require_canonical
from ..check import explicable_kl
from ..tensors import arranged_like
from ..vocabulary import can_encode
from . import (
    activations,
    config,
    framing,
    mending,
    probes,
    replies,
    servers,
    stops,
    template,
    tokens,
    towers,
    weights,
)
from .findings import Explanation, Fault, Finding
from .mending import Place
from .rounding import is_coarse
from .runtime import faults as runtime_faults
from .sides import Sides

MOST_CONVERSATIONS = 50


def _opened(
    model: Location | Checkpoint, base: Location | None, threads: int
) -> tuple[Checkpoint, Place | None]:
    if isinstance(model, Checkpoint):
        checkpoint = model
        place = Place.of(model)
    else:
        checkpoint, found_base = load_whole(model, base)
        place = Place(str(model), found_base)
    adapters.refuse_alone(checkpoint)
    _, checkpoint = require_canonical(checkpoint, "run")
    build_graph(checkpoint)
    return settled(checkpoint, threads), place


def _as_run(model: Checkpoint) -> Checkpoint:
    """Without layers that only draft tokens ahead, which tools often leave out."""
    if not model.config.get("prediction_layers"):
        return model
    drafting = [
        name for name in model.tensors if (layer_of(name) or 0) >= model.config["layer_count"]
    ]
    return model.replace(tensors=dict.fromkeys(drafting), config={"prediction_layers": 0})


def _token_faults(
    ours: Vocabulary, theirs: Vocabulary, prompts: Sequence[template.Prompt], sides: Sides
) -> Iterator[Fault]:
    other = tokens.other_token(ours, theirs)
    if other:
        yield other
        return
    size = max(len(ours), len(theirs))
    ours = ours.resized(size)
    theirs = theirs.resized(size)
    texts = [prompt.text for prompt in prompts]
    yield from tokens.bos_faults(ours, theirs, texts)
    if can_encode(ours):
        # With the reference's BOS and stops, which are judged apart.
        alike = replace(ours, bos=theirs.bos, eos=theirs.eos, stops=theirs.stops)
        yield from filter(None, [tokens.split_fault(alike, theirs, texts, sides.notes)])
    else:
        yield Fault(
            "tokens",
            "tokenizer.ggml.pre",
            "its tokenizer has no rule that is known for splitting text",
            ("tokens",),
        )
    if not embedder_of(sides.reference):
        yield from stops.stop_faults(ours, theirs, prompts)


def _text_faults(sides: Sides, own: Sequence[Conversation]) -> Iterator[Fault]:
    ours = sides.model.vocabulary
    theirs = sides.reference.vocabulary
    if theirs is None or not can_encode(theirs):
        sides.notes.append("the reference has no tokenizer that runs, so texts are not compared.")
    elif ours is None:
        yield Fault(
            "tokens", "tokenizer.ggml.tokens", "it has no tokenizer", ("tokens", "template")
        )
    elif embedder_of(sides.reference):
        yield from list(_token_faults(ours, theirs, [], sides)) or framing.faults(sides)
        return
    else:
        asked = [conversation for conversation, _ in replies.before_replies(own)]
        prompts = template.prompts_of(theirs, [*probes.CONVERSATIONS, *asked])
        if ours.chat_template and not theirs.chat_template:
            sides.notes.append("the reference has no chat template to compare its own with.")
        yield from template.faults(ours, theirs, prompts)
        yield from _token_faults(ours, theirs, prompts, sides)
    yield from stops.sampling_faults(sides.model.sampling, sides.reference.sampling)


def _bits(sides: Sides) -> float | None:
    """Of the smallest type in either."""
    tensors = [*sides.model.tensors.values(), *sides.reference.tensors.values()]
    return min((each.storage.original.bits for each in tensors if is_coarse(each)), default=None)


def _findings(
    faults: Sequence[Fault], model: Checkpoint, ours: Place | None, theirs: Place | None
) -> tuple[tuple[Finding, ...], str | None]:
    """And the command that mends them all. No command mends a server."""

    def mend(some: Sequence[Fault]) -> str | None:
        of_file = [fault for fault in some if fault.stage != "runtime"]
        if not (of_file and ours and theirs) or ours.base:
            return None
        return mending.command(of_file, model, ours, theirs)

    findings = (
        Finding(fault.stage, fault.where, f"{fault.cause}.", mend([fault])) for fault in faults
    )
    return tuple(findings), mend(faults)


@checked
def explain(
    model: Location | Checkpoint,
    reference: Location | Checkpoint,
    *,
    messages: Location | None = None,
    runtime: str | None = None,
    base: Location | None = None,
    backend: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Explanation:
    """Say where a model behaves otherwise than the reference, why, and what mends it.

    `messages` is a JSONL file of conversations, and `runtime` the address of a server that holds
    the model. The reference may be an adapter, on `base` or else on the base that it names.
    """
    threads = thread_count(threads)
    own = read_conversations(Path(messages), MOST_CONVERSATIONS) if messages else []
    server = servers.connect(runtime) if runtime else None
    ours, our_place = _opened(model, None, threads)
    theirs, their_place = _opened(reference, base, threads)
    ours = _as_run(ours)
    theirs = arranged_like(_as_run(theirs), ours)
    sides = Sides(ours, theirs, backend, threads)
    is_embedder = bool(embedder_of(ours) or embedder_of(theirs))
    if is_embedder and (messages or runtime):
        raise UsageError("--messages and --runtime are for models that chat. Leave them out.")

    faults = list(_text_faults(sides, own))
    loss = None
    layer_errors: tuple[float, ...] = ()
    reply_loss = None
    misfit = config.other_structure(ours, theirs)
    of_model = [misfit] if misfit else [*config.faults(sides), *weights.faults(sides, progress)]
    try:
        if not misfit:
            loss, layer_errors = sides.distance(ours)
        if loss and not of_model and loss * sides.head.nats > explicable_kl(_bits(sides)):
            of_model = [activations.gap_fault(sides, loss)]
        if own and can_encode(ours.vocabulary) and can_encode(theirs.vocabulary):
            reply_loss = replies.loss(sides, own)
        of_server = list(runtime_faults(sides, server)) if server else []
    except NotFiniteError:
        if not of_model:
            raise
        sides.notes.append("it computes NaN or infinity, so its logits are not compared.")
        of_server = []
    faults += [*of_model, *towers.faults(ours, theirs, sides.notes), *of_server]
    findings, mend = _findings(faults, ours, our_place, their_place)
    notes = tuple(dict.fromkeys([*ours.notes, *theirs.notes, *sides.notes]))
    kl = None if is_embedder else loss
    words = None if loss is None else sides.head.in_words(loss)
    return Explanation(not findings, findings, mend, kl, layer_errors, reply_loss, notes, words)
