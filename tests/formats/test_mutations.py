"""Each parser meets mutated and cut files.

Whatever it makes of one, only our own errors may come out.

`make fuzz` sets FUZZ_EXAMPLES, which makes the run longer and unseeded, and caps its memory.
"""

import gc
import json
import os
import re
import shutil
import struct
from contextlib import suppress
from functools import reduce

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    FIXTURES,
    IS_WINDOWS,
    NANOCHAT,
    PIECES,
    bpe_tokenizer,
    copied,
    llama,
    rank_list,
    whisper,
    written,
)

import ggmlkit
from ggmlkit.text.conversation import chat_stop_ids

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
MEMORY_CAP = 2 << 30
fuzzing = settings(
    max_examples=EXAMPLES or 25,
    derandomize=not EXAMPLES,
    deadline=20_000 if EXAMPLES else None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def tiny(**options):
    return llama(
        embedding_length=32,
        feed_forward_length=32,
        layer_count=1,
        head_count=2,
        kv_head_count=1,
        **options,
    )


def converted(to, victim="", **options):
    return lambda out: (written(tiny(), out, to, **options), out / victim)


def with_bpe(to, victim="", **options):
    def make(out):
        return written(
            tiny(tokenizer=bpe_tokenizer(out.parents[2] / "bpe")), out, to, **options
        ), out / victim

    return make


def alone(source):
    return lambda out: (shutil.copy(source, out), out)


def nanochat(victim):
    return lambda out: (folder := copied(NANOCHAT, out.parent), folder / victim)


def speech(to, victim=""):
    return lambda out: (
        written(whisper(rank_list(out.parents[2] / "ranks"), mel_count=2), out, to),
        out / victim,
    )


# Each makes a model, and returns its path and the file to damage.
BINARY = {
    "gguf": converted("gguf", outtype="q4_0"),
    "gguf bpe": with_bpe("gguf"),
    "gguf nanochat": alone(FIXTURES / "nanochat-v1.gguf"),
    "ggml": converted("ggml", outtype="q4_1"),
    "ggmf parts": converted("ggmf", parts=2),
    "ggjt3": converted("ggjt3", outtype="q8_0"),
    "whisper": speech("ggml"),
    **{f"llama2c-v{version}": converted(f"llama2c-v{version}") for version in range(3)},
    "safetensors": converted("hf", "model.safetensors"),
    "meta": converted("torch", "consolidated.00.pth"),
    **{
        name: alone(FIXTURES / "torch" / name)
        for name in ("views.pt", "legacy.pt", "deflated.pt", "protocol5.pt")
    },
    "tokenizer.model": alone(PIECES),
    "tokenizer.bin": alone(FIXTURES / "llama2c" / "tok512.bin"),
    "tokenizer.pkl": nanochat("tokenizer.pkl"),
    "rank list": lambda out: (rank_list(out.parent),) * 2,
}
JSON = {
    **{
        f"{name}.json": with_bpe("hf", f"{name}.json", parts=2)
        for name in (
            "config",
            "generation_config",
            "model.safetensors.index",
            "tokenizer",
            "tokenizer_config",
        )
    },
    "sentencepiece json": lambda out: (written(PIECES, out.with_name("tokenizer.json")),) * 2,
    "params.json": converted("torch", "params.json"),
    "meta.json": nanochat("meta_000331.json"),
    "whisper config": speech("hf", "config.json"),
}

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 2**15, 2**31 - 1, -(2**31), 2**32, 2**62]
PATCHES = st.binary(min_size=1, max_size=4) | st.builds(
    lambda number, size: struct.pack("<q", number)[:size],
    st.sampled_from(NUMBERS),
    st.sampled_from([1, 4, 8]),
)
JSON_VALUES = st.recursive(
    st.sampled_from(
        [*NUMBERS, None, True, 0.5, 1e300, float("nan"), "", "x", "\ud800", "llama3", "(", 10**400]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "id", "0"]), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.fixture(autouse=True)
def memory_cap():
    if IS_WINDOWS:
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, before[1]) if EXAMPLES else before)
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def use(path, out):
    """Everything that a user might do next. Returns whether the file opened."""
    try:
        checkpoint = ggmlkit.load(path)
    except ggmlkit.Error:
        return False
    json.dumps(ggmlkit.inspect(checkpoint))
    for action in (
        lambda: ggmlkit.verify(checkpoint),
        lambda: ggmlkit.inspect(checkpoint, stats=True),
        lambda: ggmlkit.diff(checkpoint, checkpoint),
        lambda: ggmlkit.Model(checkpoint, "numpy").logits([1, 2]),
        lambda: ggmlkit.Model(checkpoint, "jit", threads=1).logits([1, 2]),
        lambda: ggmlkit.convert(checkpoint, out.with_suffix(".gguf"), outtype="q8_0", force=True),
        lambda: (tokenizer := ggmlkit.Tokenizer(checkpoint.require_vocabulary())).decode(
            tokenizer.encode("A é", bos=True)
        ),
        lambda: chat_stop_ids(checkpoint.require_vocabulary()),
        *(
            lambda to=to: ggmlkit.convert(checkpoint, out, to=to, dry_run=True)
            for to in ("hf", "ggml", "torch")
        ),
    ):
        with suppress(ggmlkit.Error):
            action()
    return True


def replace_file(path, data):
    """A new file, since the old one may still be mapped."""
    if IS_WINDOWS:
        gc.collect()
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("kind", BINARY)
def test_mutated_and_cut_bytes(kind, out):
    model, victim = BINARY[kind](out)
    original = victim.read_bytes()
    assert use(model, out.with_name("result"))
    # Structure lies near the ends of a file, and around its names.
    names = [found.start() for found in re.finditer(rb"[a-z_./]{7,}", original)] or [0]
    near_name = st.builds(int.__add__, st.sampled_from(names), st.integers(-28, 60))
    offsets = (st.integers(0, 64) | st.integers(-400, 2000) | near_name).map(
        lambda offset: offset % len(original)
    )

    @fuzzing
    @given(st.lists(st.tuples(offsets, PATCHES), max_size=3), st.none() | st.none() | offsets)
    def survive(patches, length):
        data = bytearray(original)
        for offset, patch in patches:
            data[offset : offset + len(patch)] = patch
        replace_file(victim, data[:length])
        use(model, out.with_name("result"))

    survive()


def paths_in(value, path=()):
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in list(children)[: 40 if len(path) < 2 else 4]:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


@pytest.mark.parametrize("kind", JSON)
def test_json_with_any_value_anywhere(kind, out):
    model, victim = JSON[kind](out)
    original = victim.read_bytes()
    assert use(model, out.with_name("result"))

    @fuzzing
    @given(st.sampled_from(list(paths_in(json.loads(original)))), JSON_VALUES)
    def survive(path, value):
        document = json.loads(original)
        reduce(lambda holder, key: holder[key], path[:-1], document)[path[-1]] = value
        replace_file(victim, json.dumps(document).encode())
        use(model, out.with_name("result"))

    survive()
