"""A folder as transformers saves it, whose linear layers compressed-tensors has quantised."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.names import EMBEDDING, OUTPUT, layer_of, role
from ...formats import hf
from ...formats.quantised import compressed as scheme
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...models import Family
from ...nn import Architecture, Gap, Packing, Transformer, Values
from ...nn.embedder import Embedder
from ...quant import StorageType
from ..gaps import heed
from ..hf import writing
from ..hf.parts import module_of, part_of
from ..tensors import arranged
from .blocks import FolderHolding, packed_in_blocks

# vLLM multiplies by each of these sets at once, and so wants all of one quantised, or none.
_FUSED = (
    ("attn_q", "attn_k", "attn_v"),
    ("attn_q_a", "attn_kv_a_mqa"),
    ("attn_qkv", "attn_gate"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_shexp", "ffn_up_shexp"),
)
_TOO_FEW_ROWS = ("ssm_alpha", "ssm_beta", "ssm_ba")  # for its kernels
_EXPERTS = "_exps"


def _its_packings(config: Architecture) -> list[Packing]:
    """For this library alone, transformers takes Llama 4's experts apart."""
    packings = config.packings() if config.name == "llama4" else []
    return [each for each in packings if all(len(shape) == 2 for shape in each.theirs.values())]


class _Holding(FolderHolding):
    def holds(self, name: str, kind: StorageType) -> bool:
        """Only torch's `Linear` modules are quantised."""
        view = self.config.table[name].view
        is_looked_up = name.endswith(EMBEDDING) or "ngram" in name
        if is_looked_up or name == OUTPUT or role(name) in _TOO_FEW_ROWS:
            return False
        if (view and view.transposes) or not super().holds(name, kind):
            return False
        return all(len(each.shape) == 2 for each in self.stored_as(name, kind).values())

    def ties(self) -> list[list[str]]:
        """transformers takes all of a model's experts to be alike."""
        sets: dict[object, list[str]] = defaultdict(list)
        for name in (name for name in self.model.tensors if name.endswith(".weight")):
            for roles in (roles for roles in _FUSED if role(name) in roles):
                sets[layer_of(name), roles].append(name)
            if role(name).endswith(_EXPERTS):
                sets[_EXPERTS].append(name)
        return [*super().ties(), *sets.values()]


def _finish(
    family: Family,
    tensors: Mapping[str, Tensor],
    documents: Mapping[str, Values],
    source: Checkpoint,
    request: Request,
) -> list[OutputFile]:
    if source.config.get("ngram_layer") is not None:
        cause = "transformers cannot join the shards of an n-gram table beside quantised experts"
        heed(Gap(cause, effect="not load it"), request)
    if any(tensor.type == scheme.FP8 for tensor in tensors.values()):
        request.warn(
            "an fp8 folder has its runtime round activations too, which no check measures."
        )
    own = {name: tensor for name, tensor in tensors.items() if not part_of(family, name)}
    if scheme.is_mixed(own):
        request.warn(
            "the folder mixes types. Load it in transformers without dequantize=True, which would "
            "decode them all as one."
        )
    towers = dict.fromkeys(module_of(name) for name in tensors if name not in own)
    documents = {**documents, hf.CONFIG: documents[hf.CONFIG] | scheme.config_keys(own, towers)}
    stored = {**tensors, **scheme.shapes(own)}
    return hf.write_folder(stored, documents, source, request, scheme.LIBRARY)


def target(family: Family) -> Target | None:
    plain = writing.target(family)
    if not (plain and issubclass(family, Transformer)) or issubclass(family, Embedder):
        return None
    pack = partial(packed_in_blocks, prefers=_its_packings)
    return replace(
        plain,
        write=partial(writing.write, family, pack=pack, finish=partial(_finish, family)),
        holding=lambda model: _Holding(
            scheme.LIBRARY, family.of(model), model, arranged, _its_packings
        ),
        options=frozenset({"parts", "group_size"}),
        copies_from=frozenset(),
    )
