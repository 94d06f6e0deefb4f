"""A model that is shown pictures: where their tokens stand in a prompt, and what those hold."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint
from ..errors import Error, UnsupportedError, UsageError, listing
from ..graph.batch import Shown
from ..graph.passes import with_pictures
from ..images.reading import name_of, read_picture
from ..quant import Array, Floats
from ..translation import build_graph, projector_near
from ..translation.projector import Projector
from .encoder import Encoder
from .runner import Runner

Part = str | int


class View:
    """A picture or a tile of one, as the tower is shown it. It is encoded when that is needed."""

    def __init__(self, pixels: Array, encoder: Encoder) -> None:
        tower = encoder.projector.config
        self._pixels = pixels
        self._encoder = encoder
        self.grid = tower.grid_of(pixels)
        self.digest = hashlib.sha256(pixels.tobytes()).digest() + repr(pixels.shape).encode()
        self.run_count = self.grid.rows if tower.line_breaks else 1  # of consecutive tokens

    @cached_property
    def rows(self) -> Floats:
        return self._encoder(self._pixels)


Picture = list[str | View]  # what takes its marker's place


def _projector(model: Checkpoint) -> Projector:
    if model.lineage and model.lineage.left_out:
        raise UnsupportedError(
            "the adapter has changes to a tower that cannot be applied "
            f"({listing(model.lineage.left_out, 2)}). For a GGUF, give its --mmproj. "
            "Or merge the adapter with PEFT."
        )
    found = projector_near(model)
    if found is None:
        raise Error(
            f"{model.name} has no vision tower, so it takes only text. "
            "If it is a GGUF of a model that has one, give that with --mmproj FILE."
        )
    return found


def _views(pictures: Sequence[Picture]) -> Iterator[View]:
    return (piece for picture in pictures for piece in picture if isinstance(piece, View))


class Eyes:
    def __init__(self, runner: Runner) -> None:
        """`runner` is that of the model's text."""
        model = runner.checkpoint
        self.projector = _projector(model)
        self.tower = tower = self.projector.config
        self._encoder = Encoder(self.projector, runner.backend.name, runner.threads)
        graph = with_pictures(build_graph(model), tower.entries(), tower.is_mutual)
        batch_size = max(runner.batch_size, tower.most_mutual_tokens)
        self.runner = Runner(
            model,
            graph,
            runner.backend.name,
            runner.threads,
            batch_size,
            picture_token=tower.stand_in(model),
            keeps_pictures_whole=tower.most_mutual_tokens > 0,
        )

    def look(self, source: Any) -> Picture:
        """At a path, or a picture of pillow's."""
        picture = read_picture(source)
        try:
            pieces = self.tower.pieces(picture)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot show {name_of(source)}: {error}") from None
        return [
            piece if isinstance(piece, str) else View(np.asarray(piece), self._encoder)
            for piece in pieces
        ]

    def id_of(self, token: str) -> int:
        model = self.runner.checkpoint
        found = model.require_vocabulary().ids.get(token)
        if found is None:
            raise Error(
                f"the vocabulary of {model.name} has no {token}, which a picture needs. "
                "Give the whole model's with --tokenizer."
            )
        return found

    @property
    def placeholder(self) -> int:
        """A vocabulary may end before it. Where its row is not used, any token will do."""
        stated = self.tower.placeholder_id
        if stated is not None and stated < self.runner.checkpoint.config["vocab_size"]:
            return stated
        if self.runner.picture_token is not None:
            return self.runner.picture_token
        return self.id_of(self.tower.placeholder)

    def _spelt_out(self, picture: Picture) -> Iterator[Part]:
        ids = self.runner.checkpoint.require_vocabulary().ids
        for piece in picture:
            if isinstance(piece, str):
                yield piece if piece.isspace() else ids.get(piece, piece)
                continue
            for run in range(piece.run_count):
                yield from [self.id_of(self.tower.line_breaks)] if run else []
                yield from [self.placeholder] * (piece.grid.tokens // piece.run_count)

    def expanded(self, parts: Sequence[Part], pictures: Sequence[Picture]) -> list[Part]:
        """Each marker gives way to its picture's tokens. Texts that then meet are one text."""
        marker = self.id_of(self.tower.marker)
        if parts.count(marker) != len(pictures):
            raise UsageError(
                f"the prompt has {parts.count(marker)} of {self.tower.marker} for {len(pictures)} "
                "pictures. A chat template must give one for each: take the original model's."
            )
        waiting = iter(pictures)
        spelt: list[Part] = []
        for part in parts:
            spelt += self._spelt_out(next(waiting)) if part == marker else [part]
        joined: list[Part] = []
        for kind, same in groupby(spelt, type):
            run = list(same)
            joined += ["".join(map(str, run))] if kind is str else run
        return joined

    def before(self, ids: list[int], pictures: Sequence[Picture]) -> list[int]:
        """The pictures come first, unless the text has their markers."""
        parts: list[Part] = [*ids]
        if self.id_of(self.tower.marker) not in ids:
            opening, closing = self.tower.frame
            marks = [self.id_of(token) for token in (opening, self.tower.marker, closing) if token]
            parts[:0] = marks * len(pictures)
        return self.runner.tokenizer.encode_parts(self.expanded(parts, pictures))

    def placed(self, tokens: list[int], pictures: Sequence[Picture]) -> list[Shown]:
        """The ids have a placeholder for each token of the pictures."""
        self.runner.require_room(len(tokens))
        places = np.flatnonzero(np.array(tokens) == self.placeholder)
        needed = sum(view.grid.tokens for view in _views(pictures))
        if len(places) != needed:
            raise Error(
                f"the ids have {len(places):,} placeholders ({self.placeholder}), and the pictures "
                f"take {needed:,}. Give the ids that the processor makes for these pictures."
            )
        shown = []
        for view in _views(pictures):
            for rows in np.split(view.rows, view.run_count):
                own, places = np.split(places, [len(rows)])
                if own[-1] - own[0] >= len(rows):
                    raise Error(
                        f"the {len(rows)} placeholders from position {own[0]} on must stand "
                        "together. Give the ids that the processor makes for these pictures."
                    )
                shown.append(Shown(int(own[0]), rows, view.grid.columns, view.digest))
        return shown
