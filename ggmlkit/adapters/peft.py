"""PEFT's folder: adapter_config.json, and tensors that are named after the modules that they
change.
"""

import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.readings import EXPERTS_BY_RANK, EXPERTS_GROUPED
from ..checkpoint.stacks import columns_of, reshaped, stack, transposed_stack
from ..checkpoint.views import TRANSPOSED
from ..errors import DamagedError, UnsupportedError, listing
from ..formats import adapter_files
from ..formats.reading.documents import Document
from .changes import (
    Adapter,
    Change,
    LowRank,
    NewRows,
    Offset,
    Replacement,
    by_module,
    misfit,
    require_pair,
    require_parts,
)
from .places import Places

A = "lora_A.weight"
B = "lora_B.weight"
BIAS = "lora_B.bias"
MAGNITUDES = "lora_magnitude_vector"
EMBEDDING_A = "lora_embedding_A"
EMBEDDING_B = "lora_embedding_B"
TOKENS = "token_adapter.trainable_tokens_delta"
PATTERN_SECONDS = 1
_PLAIN_NAME = re.compile(r"\w+(\.\w+)*")
_WRAPPING = re.compile(
    r"^base_model\.model\.|_orig_mod\.|\.default\b|(?<=lora_magnitude_vector)(\.default)?\.weight"
)
_VARIANTS = {
    "alora_invocation_tokens": "activated LoRA", "arrow_config": "Arrow routing",
    "use_qalora": "QA-LoRA", "use_bdlora": "block-diagonal LoRA", "kasa_config": "KaSA",
    "layer_replication": "layer replication", "monteclora_config": "MonteCLoRA",
}  # fmt: skip
# The other ways to start training also change the base's weights, or do so each time the adapter is
# loaded.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# Keys that are heeded here, that the tensors' names repeat, or that matter only while training.
_KNOWN = (
    "r", "lora_alpha", "*_pattern", "use_rslora", "use_dora", "lora_bias", "bias",
    "init_lora_weights", "peft_*", "modules_to_*", "target_*", "exclude_modules", "layers_*",
    "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out", "base_model_name_or_path",
    "revision", "task_type", "auto_mapping", "inference_mode", "lora_dropout", "megatron_*",
    "qalora_group_size", "eva_config", "loftq_config", "corda_config", "runtime_config",
    "lora_ga_config", "astra_config", "velora_config", "lora_B_layout", "enable_lora",
    "merge_weights",
)  # fmt: skip


def _validate(stored: Checkpoint, config: Document) -> list[str]:
    """Refuses what is not plain LoRA, and returns notes."""
    remedy = "Merge it with PEFT's merge_and_unload, and convert that folder."
    method = config.need("peft_type", str)
    if method != "LORA":
        raise UnsupportedError(
            f"{stored.name} is of PEFT's method {method:.40}, and ggmlkit applies LoRA. {remedy}"
        )
    for key, variant in _VARIANTS.items():
        if config.values.get(key):
            raise UnsupportedError(
                f"{stored.name} uses {variant} ({key}), which ggmlkit does not apply. {remedy}"
            )
    start = config.values.get("init_lora_weights")
    if start not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{stored.name} was started by {start!s:.40} (init_lora_weights), so it is not for "
            "the base as that was published. Save it with "
            "path_initial_model_for_weight_conversion; or give the changed base, and set that "
            "key to true."
        )
    stated = (key for key, value in config.values.items() if value)
    unknown = [key for key in stated if not any(fnmatchcase(key, glob) for glob in _KNOWN)]
    if unknown:
        return [f"the adapter's config has keys that are not used: {listing(unknown)}."]
    return []


def _layout(stored: Checkpoint, config: Document) -> str | None:
    """How the experts share the columns of B, if the user or the adapter says."""
    for layout in (*stored.readings, config.maybe("lora_B_layout", str)):
        if layout in (EXPERTS_BY_RANK, EXPERTS_GROUPED, None):
            return layout
    raise UnsupportedError(
        f"{stored.name} has a lora_B_layout that ggmlkit does not know. "
        f"If it is one of them, give --reading {EXPERTS_BY_RANK} or {EXPERTS_GROUPED}."
    )


class _ByModule:
    """A setting that patterns of module names override. The first that matches counts."""

    def __init__(self, config: Document, key: str, patterns_key: str) -> None:
        import regex  # which a run without adapters can do without

        self._config = config
        self._key = patterns_key
        self._overrides = config.section(patterns_key)
        self.usual = config.need(key, float)
        # Tools that choose a rank for each module list thousands of plain names.
        self._places = {text: place for place, text in enumerate(self._overrides.values)}
        patterns = [text for text in self._places if not _PLAIN_NAME.fullmatch(text)]
        try:
            self._patterns = {text: regex.compile(rf"(.*\.)?({text})$") for text in patterns}
        except (regex.error, RecursionError):
            raise config.wrong(patterns_key, "keyed by regular expressions") from None

    def of(self, module: str) -> float:
        steps = module.split(".")
        endings = [".".join(steps[start:]) for start in range(len(steps))]
        matching = [text for text in endings if text in self._places]
        try:
            for text, pattern in self._patterns.items():
                if pattern.match(module, timeout=PATTERN_SECONDS):
                    matching.append(text)
                    break
        except TimeoutError:
            expected = f"keyed by patterns that match within {PATTERN_SECONDS} s"
            raise self._config.wrong(self._key, expected) from None
        if not matching:
            return self.usual
        return self._overrides.need(min(matching, key=self._places.__getitem__), float)


class _Reader:
    def __init__(self, stored: Checkpoint, config: Document, places: Places) -> None:
        self.stored = stored
        self.config = config
        self.places = places
        self.ranks = _ByModule(config, "r", "rank_pattern")
        self.alphas = _ByModule(config, "lora_alpha", "alpha_pattern")

        self.layout = _layout(stored, config)
        self.is_grouped = self.layout == EXPERTS_GROUPED
        self.is_ambiguous = False

    def scale(self, module: str, rank: int) -> float:
        stated = self.ranks.of(module)
        if stated != rank:
            raise DamagedError(
                f"{self.stored.name} has rank {rank} for {module:.200}, and {self.config.origin} "
                f"says {stated:g}. Take both from one save."
            )
        return self.alphas.of(module) / (
            math.sqrt(rank) if self.config.get("use_rslora", False) else rank
        )

    def magnitudes(self, module: str, parts: dict[str, Tensor]) -> Tensor | None:
        if self.config.get("use_dora", False):
            return require_parts(self.stored, module, parts, MAGNITUDES)[0]
        return None

    def linear(self, module: str, parts: dict[str, Tensor]) -> Iterator[Change]:
        down, up = require_parts(self.stored, module, parts, A, B)
        if len(up.shape) == 3 and self.is_grouped:  # [out, experts, rank]
            up = reshaped(up, (up.shape[0], up.shape[1] * up.shape[2]))
        require_pair(self.stored, module, down, up)
        # A module with two target_parameters is wrapped twice.
        plain = re.sub(r"(\.base_layer)+$", "", module)
        if self.places.stacks(plain):
            yield self.experts(plain, up, down, is_inner=module != plain)
            return
        is_parameter = any(
            f"{plain}.weight".endswith(name) for name in self.config.items("target_parameters", str)
        )
        scale = self.scale(f"{plain}.weight" if is_parameter else plain, down.shape[0])
        yield LowRank(
            f"{plain}.weight", f"{module}.{A}", up, down, scale, self.magnitudes(module, parts)
        )
        if BIAS in parts:
            yield Offset(f"{plain}.bias", f"{module}.{BIAS}", parts.pop(BIAS), scale)

    def _stack_of(self, module: str, b: Tensor, a: Tensor, is_inner: bool) -> str:
        """The names of A and B do not say which stack they are for, but their shapes mostly do."""
        stacks = self.places.stacks(module)
        sides = sorted((b.shape[0], a.width))
        names = [name for name, shape in stacks.items() if sorted(shape[1:]) == sides]
        if len(names) > 1:  # as where there is no gate
            targets = tuple(self.config.items("target_parameters", str))
            names = [name for name in names if name.endswith(targets)]
        if not names or a.shape[0] != b.width or b.width % stacks[names[0]][0]:
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            raise misfit(self.stored, f"{module}.{A}", f"and its B, {shapes}, fit no experts")
        return names[0] if is_inner else names[-1]

    def _is_taken_transposed(self, name: str) -> bool:
        """Whether PEFT mistook a stack's inputs for its outputs."""
        version = tuple(map(int, re.findall(r"\d{1,9}", self.config.get("peft_version", "0"))))
        if version < (0, 19):  # which took every stack to be [experts, in, out]
            return not self.places.is_transposed(name)
        return self.places.config.hf.hides_transposed_experts

    def experts(self, module: str, b: Tensor, a: Tensor, *, is_inner: bool) -> LowRank:
        """A is [experts * rank, in] and B is [out, rank * experts]."""
        name = self._stack_of(module, b, a, is_inner)
        count, rows, width = self.places.stacks(module)[name]
        rank = b.width // count
        columns = [slice(expert, None, count) for expert in range(count)]
        if self.is_grouped:
            columns = [slice(expert * rank, (expert + 1) * rank) for expert in range(count)]
        self.is_ambiguous |= self.layout is None and min(rank, count) > 1
        up = stack([columns_of(b, each) for each in columns])
        down = reshaped(a, (count, rank, a.width))
        if a.width != width or (rows == width and self._is_taken_transposed(name)):
            up, down = transposed_stack(down), transposed_stack(up)
        return LowRank(name, f"{module}.{A}", up, down, self.scale(name, rank))

    def embedding(self, module: str, parts: dict[str, Tensor]) -> Iterator[Change]:
        """A has a column for each token, so the product is the transpose of the change."""
        a, b = require_parts(self.stored, module, parts, EMBEDDING_A, EMBEDDING_B)
        require_pair(self.stored, module, a, b)
        up = TRANSPOSED.apply(a)
        down = TRANSPOSED.apply(b)
        scale = self.scale(module, a.shape[0])
        magnitudes = self.magnitudes(module, parts)
        yield LowRank(
            f"{module}.weight",
            f"{module}.{EMBEDDING_A}",
            up,
            down,
            scale,
            magnitudes,
            of_columns=True,
        )

    def tokens(self, module: str, parts: dict[str, Tensor]) -> Iterator[Change]:
        """In spite of its name, the delta holds the new rows themselves."""
        holder = self.config
        key = "trainable_token_indices"
        if isinstance(holder.values.get(key), dict):
            holder = holder.section(key)
            key = next((name for name in holder.values if module.endswith(name)), key)
        yield NewRows(
            f"{module}.weight",
            f"{module}.{TOKENS}",
            holder.items(key, int),
            parts.pop(TOKENS),
            shared=True,
        )

    def replacement(self, key: str, values: Tensor) -> Replacement:
        """A saved module is a copy, and tied to nothing. Any other tensor is the base's own."""
        name = re.sub(r"\.(token_adapter|base_layer|modules_to_save)(?=\.)", "", key)
        module = name.rpartition(".")[0]
        is_copy = module.endswith(tuple(self.config.items("modules_to_save", str)))
        return Replacement(name, key, values, shared=not is_copy)


def read(stored: Checkpoint, places: Places) -> Adapter:
    config = Document(stored.metadata[adapter_files.CONFIG], stored.files[-1])
    notes = _validate(stored, config)
    reader = _Reader(stored, config, places)
    tensors = {_WRAPPING.sub("", name): tensor for name, tensor in stored.tensors.items()}
    changes: list[Change] = []
    for module, parts in by_module(
        tensors, (A, B, BIAS, MAGNITUDES, EMBEDDING_A, EMBEDDING_B, TOKENS)
    ).items():
        if TOKENS in parts:
            changes += reader.tokens(module, parts)
        elif EMBEDDING_A in parts or EMBEDDING_B in parts:
            changes += reader.embedding(module, parts)
        else:
            changes += reader.linear(module, parts)
        if parts:
            raise DamagedError(
                f"{stored.name} has {module:.200}.{next(iter(parts))}, which {config.origin} does "
                "not provide for. Take both from one save."
            )
    for key, values in tensors.items():
        copies = (key.replace(".original_module.", name) for name in (".", ".modules_to_save."))
        # Or it is what a trained copy stands in for.
        if not any(copy != key and copy in tensors for copy in copies):
            changes.append(reader.replacement(key, values))
    doubts = [EXPERTS_GROUPED] if reader.is_ambiguous else []
    if doubts and "unsloth" in repr(config.values).lower():
        notes.append(
            "assumed that the experts' columns of B are in PEFT's order, though Unsloth has also "
            f"written another. --reading {EXPERTS_GROUPED} chooses that."
        )
    return Adapter(changes, reader.alphas.usual, notes=notes, doubts=doubts)
