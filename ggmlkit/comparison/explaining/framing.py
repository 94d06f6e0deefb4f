"""Whether two embedders put the same tokens around a text, or two rerankers around a pair."""

from collections.abc import Iterator

from ...inference.packing import Packer
from ...text.framing import Framed
from ...translation import embedder_of
from .findings import Fault
from .sides import Sides
from .tokens import KEY, id_parting

QUERY = "Who is there?"
TEXT = "It is the keeper."


def _framed(packer: Packer) -> Framed:
    framing = packer.framing("")
    return framing.pairs(QUERY, [TEXT])[0] if packer.config.ranks else framing.singles([TEXT])[0]


def faults(sides: Sides) -> Iterator[Fault]:
    """Of two whose tokenizers split plain text alike."""
    ours = embedder_of(sides.model)
    theirs = embedder_of(sides.reference)
    if not (ours and theirs) or (ours.ranks, ours.templated) != (theirs.ranks, theirs.templated):
        return  # which their configs show
    given = _framed(Packer(sides.model, ours))
    wanted = _framed(Packer(sides.reference, theirs))
    if given.ids != wanted.ids:
        vocabulary = sides.reference.require_vocabulary()
        cause = f"around a text, {id_parting(given.ids, wanted.ids, vocabulary, 'the reference')}"
        if ours.templated:
            yield Fault("template", "tokenizer.chat_template", cause, ("template",))
        else:
            yield Fault("tokens", f"{KEY}add_eos_token", cause, ("tokens", "stops"))
    elif given.types != wanted.types and sides.reference.config.get("token_type_count", 1) > 1:
        cause = "a document's tokens get another type than in the reference"
        yield Fault("tokens", f"{KEY}token_type_count", cause, ("tokens",))
