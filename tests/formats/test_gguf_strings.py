"""Arrays of strings, which the gguf package writes.

Most are read a window at a time, and the unusual singly.
"""

import random

import gguf
import pytest

import ggmlkit

UNUSUAL = [
    b"",
    b"\0",
    b"\0a",
    b"a\0",
    b"\0" * 8,
    b"\1" + b"\0" * 7 + b"a",
    b"a" * 255,
    b"a" * 256,
    b"a" * 257,
    b"\xe2",
]


def stored(path, strings):
    writer = gguf.GGUFWriter(path, "other")
    for key in ("first", "last"):
        writer.add_key_value(key, strings, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("count", [1, 2, 9000])
@pytest.mark.parametrize("unusual", UNUSUAL, ids=lambda data: f"{data[:2]}{len(data)}")
def test_any_string_is_read_wherever_it_stands(unusual, count, tmp_path):
    chance = random.Random(count)
    usual = [
        "".join(chance.choices("ab é日", k=chance.randint(1, 9))).encode() for _ in range(count)
    ]
    strings = [*usual[: count // 2], unusual, *usual[count // 2 :], unusual]
    metadata = ggmlkit.load(stored(tmp_path / "m.gguf", strings)).metadata
    assert (
        metadata["first"]
        == metadata["last"]
        == [data.decode(errors="surrogateescape") for data in strings]
    )


def test_a_length_with_a_high_byte_is_not_taken_for_its_low_byte(tmp_path):
    path = stored(tmp_path / "m.gguf", [b"one", b"two", b"three"])
    path.write_bytes(path.read_bytes().replace(b"\0two", b"\1two"))
    with pytest.raises(ggmlkit.DamagedError):
        ggmlkit.load(path)
