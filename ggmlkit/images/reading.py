"""Any picture as the upright, opaque RGB picture that it stands for."""

import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import ArgumentError, DamagedError, Error, UnsupportedError

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
WHITE = (255, 255, 255, 255)
_MAY_BE_CUT = (OSError, ValueError, SyntaxError, EOFError)  # as pillow's decoders report it


def name_of(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "a picture"


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits, which pillow would clip to 8
        levels = np.asarray(picture).clip(0, 65535) / 257
        picture = Image.fromarray(levels.round().astype(np.uint8))
    if picture.has_transparency_data:
        ground = Image.new("RGBA", picture.size, WHITE)
        picture = Image.alpha_composite(ground, picture.convert("RGBA"))
    return picture.convert("RGB")


def _upright(picture: Image.Image, name: str) -> Image.Image:
    if picture.mode == "F" or 0 in picture.size:
        cause = "holds floats of an unknown range" if picture.mode == "F" else "has no pixels"
        raise UnsupportedError(f"{name} {cause}. Save it as a PNG.")
    return _in_rgb(ImageOps.exif_transpose(picture))


def read_picture(source: Any) -> Image.Image:
    """From a path, or from a picture of pillow's. Of an animation, the first frame."""
    name = name_of(source)
    if isinstance(source, Image.Image):
        return _upright(source, name)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"{source!r:.40} is no picture. Give a path, or an Image of pillow's.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(name, formats=FORMATS) as picture:
            return _upright(picture, name)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise Error(f"cannot read {name}: {error.strerror}. Check the path.") from None
    except UnidentifiedImageError:
        raise Error(f"{name} is no picture. Give one of: {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise UnsupportedError(f"{name} has more than {limit:,} pixels. Shrink it.") from None
    except _MAY_BE_CUT as error:
        raise DamagedError(f"{name} is cut or damaged: {error}. Take a sound copy.") from None
