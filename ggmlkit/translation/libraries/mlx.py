"""A folder of a language model alone, in mlx-lm's names and layouts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.stacks import TURNED_MATRICES, reshaped
from ...checkpoint.views import PLUS_ONE
from ...formats import hf
from ...formats.quantised import mlx as scheme
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...models import Family
from ...nn import Architecture, Gap, Packing, Values
from ...nn.latent_attention import EXPANDING
from ...nn.rope import yarn_amplitude
from ...quant import F32, PLAIN
from ..divisors import without_divisors
from ..gaps import heed
from ..hf.writing import documents_of, refuse_lost_settings, wrapped_config
from ..tensors import Tensors, arranged
from .blocks import FolderHolding, packed_in_blocks
from .mlx_families import IN_MLX, InMlx

_CONVOLUTION = re.compile(r"\.conv(1d)?\.weight$")


def _its_packings(config: Architecture) -> list[Packing]:
    own = [packing for packing in config.packings() if packing.is_of_mlx]
    rules = IN_MLX[config.name]
    if rules.splits_latent(config):
        apart = (each for each in config.packings() if each.ours[0].endswith(EXPANDING))
        own += [replace(each, pack=list) for each in apart if len(each.theirs) == len(EXPANDING)]
    return [*own, *rules.packings(config)]


def _arranged(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """It has every matrix as [out, in], as we do."""
    found = arranged(config, tensors)
    rules = IN_MLX[config.name]
    as_ours = [PLUS_ONE] * rules.shifts_gains + [TURNED_MATRICES] * rules.splits_latent(config)
    for name, tensor in tensors.items():
        view = config.table[name].view
        if view and (view.transposes or view in as_ours):
            found[name] = tensor
    return found


def _gaps(config: Any, rules: InMlx, model: Checkpoint) -> Iterator[Gap]:
    """It passes over the keys that it does not know."""
    scaling = config.as_config().get("rope_scaling")
    if scaling and scaling not in rules.scalings:
        yield Gap(f"mlx-lm does not scale this family's rope by {scaling} as transformers does")
    if scaling == "yarn" and config.rope_truncate is False:
        yield Gap("mlx-lm rounds the ends of YaRN's ramp", is_minor=config.name == "gpt-oss")
    window = config.as_config().get("sliding_window")
    if window and window < config.context_length and not rules.heeds_window(config):
        remedy = f"which --set context_length={window} would make idle"
        yield Gap(f"mlx-lm passes over this family's window of {window:,} tokens, {remedy}")
    for key in (key for key, value in rules.forgoes.items() if getattr(config, key) != value):
        yield Gap(f"mlx-lm does without the rounding that {key} asks for", is_minor=True)
    assumed = dict(rules.assumes(config))
    if not rules.reads_head_size:
        assumed["head_size"] = config.embedding_length // config.head_count
    for key, value in assumed.items():
        if getattr(config, key) != value:
            yield Gap(f"mlx-lm takes {key} to be {value}, and it is {getattr(config, key)}")
    yield from map(Gap, rules.lacks(config, model))


def _rope_keys(config: Any, keys: Values) -> Values:
    """It reads an older spelling, and YaRN's amplitude only as a multiple of its usual strength."""
    stated: Values = keys.get("rope_parameters") or {}
    section = dict(stated.get("full_attention") or stated)
    if not section:
        return {}
    base = section.pop("rope_theta", config.rope_base)
    if not config.as_config().get("rope_scaling"):
        return {"rope_theta": base, "rope_scaling": None}
    amplitude = config.rope_attention_factor
    if config.rope_scaling == "yarn" and amplitude and config.rope_factor > 1:
        unit = yarn_amplitude(config.rope_factor) - 1
        section["mscale"] = (amplitude * (1 + unit * section.get("mscale_all_dim", 0)) - 1) / unit
    scaling = section | {"type": section["rope_type"]}
    if "rope_type" not in stated:  # it has a section for each kind of layer
        return {"rope_theta": base, "rope_scaling": scaling}
    return {
        "rope_theta": base,
        "rope_scaling": scaling,
        "rope_parameters": section | {"rope_theta": base},
    }


def _under_its_names(rules: InMlx, tensors: Tensors) -> dict[str, Tensor]:
    found = {}
    for name, tensor in tensors.items():
        for usual, own in rules.renames.items():
            name = re.sub(usual, own, name)
        if _CONVOLUTION.search(name):
            tensor = reshaped(tensor, (tensor.shape[0], tensor.shape[-1], 1))
        found[name] = tensor
    return found


def _write(family: Family, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    rules = IN_MLX[family.name]
    config = without_divisors(family.of(checkpoint), checkpoint.tensors, request)
    for gap in _gaps(config, rules, checkpoint):
        heed(gap, request)
    config = config.changed(**rules.forgoes)
    # No key of the source's config.json is kept, since mlx-lm might read it otherwise.
    model = replace(checkpoint, metadata={**checkpoint.metadata, hf.CONFIG: {}})
    documents = documents_of(config, model, request)
    keys = documents[hf.CONFIG]
    keys |= _rope_keys(config, keys)
    keys |= rules.keys(config, keys)
    if rules.whole_type:
        keys = wrapped_config(rules.whole_type, keys)
    refuse_lost_settings(config, keys, request)
    tensors = _under_its_names(rules, packed_in_blocks(config, model.tensors, _its_packings))
    documents[hf.CONFIG] = keys | scheme.config_keys(tensors)
    return hf.write_folder(tensors, documents, checkpoint, request, scheme.LIBRARY)


def _holding(family: Family, model: Checkpoint) -> FolderHolding:
    floats = F32 if IN_MLX[family.name].overflows_f16 else None
    return FolderHolding(scheme.LIBRARY, family.of(model), model, _arranged, _its_packings, floats)


def target(family: Family) -> Target | None:
    if family.name not in IN_MLX:
        return None
    return Target(
        write=partial(_write, family),
        types=lambda *_: PLAIN,
        arrange=lambda model: model.replace(tensors=_arranged(family.of(model), model.tensors)),
        options=frozenset({"parts", "group_size"}),
        output=IN_MLX[family.name].output,
        holding=partial(_holding, family),
    )
