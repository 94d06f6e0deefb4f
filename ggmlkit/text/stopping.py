"""Ending a stream of text at a stop string, which may arrive in pieces."""

from collections.abc import Iterable, Iterator, Sequence


class StopStrings:
    def __init__(self, stops: str | Sequence[str]) -> None:
        self._stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
        self.found = False

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """Text that may be the beginning of a stop string is held back until that is known."""
        held = ""
        for piece in pieces:
            held += piece
            starts = [held.index(stop) for stop in self._stops if stop in held]
            self.found = bool(starts)
            doubtful = (
                n
                for n in range(len(held))
                if any(stop.startswith(held[n:]) for stop in self._stops)
            )
            safe = min(starts) if starts else next(doubtful, len(held))
            if safe:
                yield held[:safe]
            if self.found:
                return
            held = held[safe:]
        if held:
            yield held
