"""`convert`'s keywords, dealt by the step that heeds them. The writer's are in its `Request`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..arguments import require, texts
from ..calibration.effort import EFFORTS, USUAL_EFFORT, Effort
from ..calibration.procedure import StageProgress
from ..checkpoint import Tensor
from ..checkpoint.names import matching
from ..errors import UsageError, listing
from ..host import Progress
from ..loading import Location
from .mixes import ALIASES

TYPE_FIELD = "{type}"
AUTO = "auto"
TOKEN_RANGE = range(16, (1 << 24) + 1)


def with_text_values(given: Mapping[str, str] | None) -> dict[str, str]:
    return {key: require(f"the value of {key}", value, str) for key, value in (given or {}).items()}


@dataclass(frozen=True)
class TypeOptions:
    outtype: str | Sequence[str] | None
    pure: bool
    by_glob: Mapping[str, str]

    @property
    def are_several(self) -> bool:
        """A list of one counts as several."""
        if isinstance(self.outtype, str):
            return "," in self.outtype
        return self.outtype is not None

    def by_name(self, matrices: Mapping[str, Tensor]) -> dict[str, str]:
        """The types that the globs give. The first that matches a matrix decides."""
        found: dict[str, str] = {}
        for glob, outtype in self.by_glob.items():
            matches = matching(matrices, glob)
            if not matches:
                names = listing(matrices, 3)
                raise UsageError(f"--tensor-type {glob} matches no matrix. Names are like {names}.")
            found = dict.fromkeys(matches, outtype.lower()) | found
        return found

    def outputs(self, out: Location) -> list[tuple[str | None, Path]]:
        """Each type, and where it goes."""
        if not (self.outtype or self.are_several):
            return [(None, Path(out))]
        given = self.outtype.split(",") if isinstance(self.outtype, str) else self.outtype or ()
        names = [name.strip().lower() for name in texts("outtype", given)]
        if not names or not all(names) or len(set(names)) < len(names):
            raise UsageError(
                "--outtype has an empty or a repeated type. Give each once, as in q4_k_m,q8_0."
            )
        if len(names) > 1 and TYPE_FIELD not in str(out):
            raise UsageError(
                f"several types need several names. Put {TYPE_FIELD} in OUT, "
                f"as in model-{TYPE_FIELD}.gguf."
            )
        return [
            (ALIASES.get(name, name), Path(str(out).replace(TYPE_FIELD, name))) for name in names
        ]


@dataclass(frozen=True)
class CalibrationOptions:
    calibrate: Location | None
    calibration_tokens: int | None
    calibration_effort: str | None
    imatrix: Location | None
    save_imatrix: Location | None
    size: int | str | None

    def __post_init__(self) -> None:
        if self.calibrate is not None and self.imatrix is not None:
            raise UsageError(
                "--calibrate measures what --imatrix would give, and more. Give one of them."
            )
        if self.calibration_effort not in (None, *EFFORTS):
            raise UsageError(
                f"--calibration-effort cannot be {self.calibration_effort!r:.40}. "
                f"Give one of: {', '.join(EFFORTS)}."
            )
        if self.effort.tokens not in TOKEN_RANGE:
            raise UsageError(
                f"--calibration-tokens must be from {TOKEN_RANGE[0]} to {TOKEN_RANGE[-1]:,}."
            )

    def refuse_unused(self) -> None:
        needing_text = {
            "--save-imatrix": self.save_imatrix,
            "--calibration-tokens": self.calibration_tokens,
            "--calibration-effort": self.calibration_effort,
        }
        for flag, value in needing_text.items():
            if value is not None and self.text is None:
                raise UsageError(
                    f"{flag} goes with --calibrate. Add --calibrate auto, or give it a text file."
                )

    @property
    def text(self) -> Location | None:
        """A budget calibrates unasked, unless it has an importance matrix."""
        if self.calibrate is None and self.imatrix is None and self.size is not None:
            return AUTO
        return self.calibrate

    @property
    def effort(self) -> Effort:
        effort = EFFORTS[self.calibration_effort or USUAL_EFFORT]
        if self.calibration_tokens is None:
            return effort
        return effort._replace(tokens=self.calibration_tokens)

    @property
    def are_given(self) -> bool:
        return self.text is not None or self.imatrix is not None

    @property
    def runs_model(self) -> bool:
        return self.text is not None or self.size is not None

    @property
    def inputs(self) -> list[Path]:
        return [Path(each) for each in (self.text, self.imatrix) if each and each != AUTO]


@dataclass(frozen=True)
class RunOptions:
    dry_run: bool
    force: bool
    tries_text: bool
    threads: int
    progress: Progress | None
    stage_progress: StageProgress | None
