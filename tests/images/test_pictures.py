import numpy as np
import pytest
from PIL import Image
from support import PICTURES

import ggmlkit
from ggmlkit.images.reading import read_picture

PLAIN = Image.open(PICTURES[0])
GREY = PLAIN.convert("L")


def upright_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def half_clear():
    picture = PLAIN.convert("RGBA")
    picture.paste((9, 9, 9, 0), (0, 0, 20, 30))
    meaning = PLAIN.copy()
    meaning.paste("white", (0, 0, 20, 30))
    return picture, meaning


@pytest.mark.parametrize(
    ("name", "picture", "meaning", "options"),
    [
        ("turned.png", PLAIN.rotate(90, expand=True), PLAIN, {"exif": upright_exif()}),
        ("grey.png", GREY, GREY, {}),
        ("deep.png", Image.fromarray(np.array(GREY, np.uint16) * 257), GREY, {}),
        ("palette.gif", PLAIN.quantize(32), PLAIN, {}),
        ("cmyk.tiff", PLAIN.convert("CMYK"), PLAIN, {}),
        ("misnamed.jpg", PLAIN, PLAIN, {"format": "WEBP", "lossless": True}),
        ("clear.png", *half_clear(), {}),
    ],
)
def test_each_kind_gives_the_picture_that_it_stands_for(name, picture, meaning, options, tmp_path):
    picture.save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_picture(tmp_path / name), meaning.convert("RGB"))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".gif", ".bmp", ".tiff"])
@pytest.mark.parametrize("share", [0, 0.1, 0.6])
def test_a_cut_file_is_refused_by_name(suffix, share, tmp_path):
    path = tmp_path / f"cut{suffix}"
    PLAIN.save(path)
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ggmlkit.Error, match=path.name):
        read_picture(path)


def test_absurd_dimensions_are_refused_before_any_pixel_is_read(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 90000 90000 255 ")
    with pytest.raises(ggmlkit.UnsupportedError, match="more than 178,956,970 pixels"):
        read_picture(tmp_path / "huge.ppm")
