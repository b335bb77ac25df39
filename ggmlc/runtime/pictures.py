"""Reads the pictures that users give: upright, in RGB, and not too large."""

import io
import warnings
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from ggmlc.support.errors import GgmlcError, last_line, quoted

type Picture = str | PathLike[str] | bytes | Image.Image

MAX_PIXELS = 120_000_000  # above the photos of a 108-megapixel camera
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's others run outside programs
_SAVE_IT = "Save it as JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF."


def read_pictures(pictures: Iterable[Picture] | Picture) -> Iterator[Image.Image]:
    listed = [pictures] if isinstance(pictures, str | PathLike | bytes | Image.Image) else pictures
    return (_read(picture, index) for index, picture in enumerate(listed))


def _read(picture: Picture, index: int) -> Image.Image:
    name = f"Picture {index}"
    if isinstance(picture, str | PathLike):
        if not Path(picture).is_file():
            raise GgmlcError(f"There is no file {quoted(str(picture), 300)}.", "Check the path of the picture.")
        name = quoted(Path(picture).name)
    elif not isinstance(picture, bytes | Image.Image):
        raise GgmlcError(f"{name} is of the type {type(picture).__name__}.", "Give a path, bytes or a Pillow image.")
    too_large = GgmlcError(f"{name} has over {MAX_PIXELS:,} pixels, the limit.", "Make it smaller.")
    try:
        if isinstance(picture, Image.Image):
            return _flattened(picture, too_large)
        file = io.BytesIO(picture) if isinstance(picture, bytes) else Path(picture)
        # Pillow warns of sizes that are below our limit, and of odd metadata.
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            return _flattened(image, too_large)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise GgmlcError(f"{name} is not a picture of a known format.", _SAVE_IT) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise GgmlcError(f"{name} cannot be read: {quoted(last_line(error), 200)}.", _SAVE_IT) from None


def _flattened(image: Image.Image, too_large: GgmlcError) -> Image.Image:
    """As a viewer shows it: turned as its camera was, and on white where it is transparent."""
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
