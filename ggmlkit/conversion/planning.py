"""Choosing the type of each tensor in the output."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..calibration.sizing import candidates
from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import EMBEDDING, OUTPUT, ROPE_DIVISORS, layer_of, role
from ..errors import UnsupportedError, UsageError, listing
from ..formats.writing.target import Request, Target
from ..quant import F16, F32, IQ4, LAYOUTS, LOW_BITS, BlockType, CodedType, DecodedType, StorageType
from ..translation import canonical_if_sound, family_of
from .mixes import FALLBACKS, MXFP4_MOE, PLAIN_TYPES, Position, mixed_type, output_type
from .options import TypeOptions

OUTTYPES = list(
    dict.fromkeys(
        [*LAYOUTS["ggjt3"], "bf16", *PLAIN_TYPES, *IQ4, *LOW_BITS, *LAYOUTS["ggjt1"], "mxfp4"]
    )
)
# Small or delicate matrices, which runtimes expect unquantised.
_DELICATE = re.compile(
    r"_norm\.|gate_inp|position_embd|token_types|conv(?!_proj|\.in_proj|\.out_proj)|altup|laurel|per_layer_model_proj|time_mix_(?!key|value|rec|gate|out)"
    r"|rel_b|rel_pos|patch_emb|value_gate|smear_gate"
    r"|indexer\.[qk]_proj|_clip\.|_res_query|^cls\."
)
_AFTER_POOLING = re.compile(r"dense_\d")  # no mean over tokens evens out their errors
_MATRICES = ("weight", ".lora_a", ".lora_b")
_HOLDS_BITS_BELOW = {"q8_0": 8, "f16": 32, "f32": 128}


def is_matrix(name: str, tensor: Tensor) -> bool:
    """One that may be quantised."""
    has_rows = sum(n > 1 for n in tensor.shape) > 1
    return has_rows and name.endswith(_MATRICES) and not _DELICATE.search(name)


def _is_experts(name: str) -> bool:
    return name.endswith("_exps.weight")


def _layer(name: str) -> int:
    return layer_of(name) or 0


def _kind(name: str) -> str:
    """A matrix's role, as the mixes know it."""
    plain = role(name).removesuffix("_exps").removesuffix("_shexp")
    if name.endswith(EMBEDDING):
        return "token_embd"
    if "ffn_down" in plain:
        return "ffn_down"
    return "attn_v" if plain in ("attn_qkv", "attn_qkv_gate", "attn_kv_b") else plain


def nearest(storage: StorageType, width: int, types: Mapping[str, StorageType]) -> StorageType:
    """The smallest of the types that holds a tensor with no loss, or a negligible one."""
    if isinstance(storage, DecodedType) and storage.stands_for:
        usual = nearest(storage.stands_for, width, types)
        if usual.quantised and not isinstance(usual, BlockType):  # too coarse to round again
            return nearest(F16, width, types)
        return usual
    if storage in types.values():
        return storage
    fitting = sorted(
        (kind for kind in types.values() if width % kind.block == 0), key=lambda kind: kind.bits
    )
    exact = [
        kind for kind in fitting if isinstance(kind, BlockType) and kind.holds_codes_of(storage)
    ]
    if exact:
        return next((kind for kind in exact if kind.name == storage.name), exact[0])
    bits = min(storage.bits, 16) if storage.quantised else storage.bits
    wanted = (types.get(name) for name, limit in _HOLDS_BITS_BELOW.items() if bits < limit)
    return next((kind for kind in wanted if kind in fitting and kind), fitting[-1])


@dataclass
class Planner:
    checkpoint: Checkpoint
    target: Target
    request: Request
    options: TypeOptions
    calibrated: bool

    def __post_init__(self) -> None:
        self.types = self.target.types(self.checkpoint, self.request)
        model = self.checkpoint
        if model.format == self.request.to == "gguf":  # whose names are ours, even in a copy
            model = canonical_if_sound(model)
        self._known = family_of(model) is not None
        self._config = model.config
        tensors = self.checkpoint.tensors
        self._depth = 1 + max(map(_layer, tensors), default=0)
        self._value_layers = sorted(_layer(name) for name in tensors if _kind(name) == "attn_v")
        downs = [name for name in tensors if _kind(name) == "ffn_down" and name.endswith("weight")]
        self._down_names = sorted(downs, key=lambda name: (_layer(name), name))
        self._down_layers = sorted({_layer(name) for name in tensors if _kind(name) == "ffn_down"})
        self._experts = next(
            (tensor.shape[0] for name, tensor in tensors.items() if _is_experts(name)), 0
        )
        self.fallen_back: list[str] = []
        self.free_matrices: list[str] = []  # those whose type the user has not fixed
        self.bundles = {name: (name,) for name in tensors}  # that need one type

    def plan(self) -> dict[str, StorageType]:
        tensors = self.checkpoint.tensors
        outtype = self.request.outtype
        plain = self._named(PLAIN_TYPES.get(outtype, outtype)) if outtype else None
        matrices = {
            name: tensor for name, tensor in tensors.items() if self._is_matrix(name, tensor)
        }
        if outtype == MXFP4_MOE and not self._experts and not self.options.pure:
            raise UsageError(
                f"{MXFP4_MOE} is for the experts of a mixture, and this model has none. "
                "Choose q4_k_m."
            )
        if self.target.one_type:
            chosen = dict.fromkeys(matrices, self._common_type(matrices, plain))
        else:
            chosen = {
                name: self._matrix_type(name, tensor, plain) for name, tensor in matrices.items()
            }
        fixed = self._overridden(matrices)
        chosen |= fixed
        self.free_matrices = [
            name
            for name, t in matrices.items()
            if name not in fixed and (len(t.shape) == 2 or _is_experts(name))
        ]
        if self.fallen_back and not self.request.chose_types:
            self.request.warn(
                f"{len(self.fallen_back)} tensors have rows that are not whole blocks of their "
                f"type, and fall back to a larger one: {listing(self.fallen_back, 3)}."
            )
        if self.target.one_type:
            convolution = F32 if F32 in chosen.values() else F16  # ggml's kernel takes no other
            chosen |= {
                name: convolution for name, tensor in tensors.items() if len(tensor.shape) == 3
            }
        return {
            name: chosen.get(name) or self._other_type(tensor, plain)
            for name, tensor in tensors.items()
        }

    @property
    def mixes_types(self) -> bool:
        return self.target.mixes is not None

    def choices(self, name: str) -> list[CodedType]:
        """For --size, smallest first."""
        return candidates(self.checkpoint.tensors[name], self.types)

    def _named(self, name: str) -> StorageType:
        offered = [
            each
            for each in OUTTYPES
            if PLAIN_TYPES.get(each, each) in self.types and each != "mxfp4"
        ]
        if name not in OUTTYPES:
            raise UsageError(
                f"{name} is no type that ggmlkit writes. For {self.request.to}: "
                f"{', '.join(offered)}."
            )
        if name not in self.types:
            raise UnsupportedError(
                f"{self.request.to} has no {name}. Choose one of: {', '.join(offered)}."
            )
        return self.types[name]

    def _is_matrix(self, name: str, tensor: Tensor) -> bool:
        if not (tensor.storage.is_float and tensor.size) or name == ROPE_DIVISORS:
            return False
        return not self.target.f32_vectors or is_matrix(name, tensor)

    def _other_type(self, tensor: Tensor, plain: StorageType | None) -> StorageType:
        """Runtimes want floats that are not matrices in f32. A copy keeps its delicate matrices."""
        if not (tensor.storage.is_float and tensor.size):
            return tensor.storage
        is_widened = self._known and (self.checkpoint.canonical or len(tensor.shape) == 1)
        return F32 if is_widened or plain is F32 else tensor.storage

    def _common_type(
        self, matrices: Mapping[str, Tensor], plain: StorageType | None
    ) -> StorageType:
        options = {
            nearest(tensor.storage, tensor.width, self.types) for tensor in matrices.values()
        }
        if plain is None and len(options) > 1:
            floats = [kind for kind in (F32, F16) if kind in options]
            return floats[0] if floats else self.types.get("q8_0", F16)
        common = plain or options.pop()
        for name, tensor in matrices.items():
            if tensor.width % common.block:
                raise UnsupportedError(
                    f"the rows of {name} have {tensor.width} weights, which is not whole {common} "
                    f"blocks, and {self.request.to} cannot mix types. "
                    "Choose another type, or a format that can."
                )
        return common

    def _matrix_type(self, name: str, tensor: Tensor, plain: StorageType | None) -> StorageType:
        # Which ggml cannot multiply.
        if plain is None and self._known and self.target.mixes and tensor.type == "f64":
            return F32
        if plain is None:
            return nearest(tensor.storage, tensor.width, self.types)
        wanted = plain.name
        table = self.target.mixes
        if (
            self.request.outtype == MXFP4_MOE
            and not _is_experts(name)
            and not (self.options.pure and table)
        ):
            others = self.types.get("q8_0") or nearest(tensor.storage, tensor.width, self.types)
            return self._fitting(name, tensor, others)
        # A tensor that is in the requested type already can only lose by being given more bits.
        if table and plain.quantised and not self.options.pure and tensor.type != wanted:
            if name == OUTPUT or (
                name.endswith(EMBEDDING) and OUTPUT not in self.checkpoint.tensors
            ):
                wanted = output_type(table, wanted, tensor.shape, plain.block)
                return self._fitting(name, tensor, self.types[wanted], quietly=wanted != plain.name)
            if _AFTER_POOLING.match(name):
                return self._fitting(name, tensor, self.types["q8_0"], quietly=True)
            wanted = mixed_type(
                table, self.request.outtype or wanted, _kind(name), self._position(name)
            )
        return self._fitting(name, tensor, self.types[wanted])

    def _count(self, key: str) -> int | None:
        value = self._config.get(key)
        return value if type(value) is int and value > 0 else None

    def _position(self, name: str) -> Position:
        heads = self._count("head_count") or 1
        sharing = heads // (self._count("kv_head_count") or heads)
        layer = _layer(name)
        layers = max(self._count("layer_count") or 1, self._depth)
        if _kind(name) == "attn_v" and layer in self._value_layers:
            layer = self._value_layers.index(layer)
            layers = len(self._value_layers)
        if _kind(name) == "ffn_down" and not self._experts:
            layer = self._down_layers.index(layer)
        earlier = self._down_names.index(name) if name in self._down_names else 0
        return Position(layer, layers, sharing, self.calibrated, self._experts, earlier)

    def _fitting(
        self, name: str, tensor: Tensor, wanted: StorageType, *, quietly: bool = False
    ) -> StorageType:
        options = (wanted, self.types.get(FALLBACKS.get(wanted.name, ""), F16), F16)
        chosen = next(kind for kind in options if tensor.width % kind.block == 0)
        if chosen is not wanted and not quietly:
            self.fallen_back.append(f"{name} ({chosen} for {wanted})")
        return chosen

    def _overridden(self, matrices: Mapping[str, Tensor]) -> dict[str, StorageType]:
        if self.options.by_glob and self.target.one_type:
            raise UnsupportedError(
                f"{self.request.to} cannot mix types. Leave out --tensor-type, or choose gguf."
            )
        kinds = {name: self._named(name) for name in map(str.lower, self.options.by_glob.values())}
        wanted = self.options.by_name(matrices).items()
        return {name: self._fitting(name, matrices[name], kinds[kind]) for name, kind in wanted}
