"""Decoding an image file the way a viewer would show it."""

import contextlib
import io
from typing import TYPE_CHECKING

from ..utils.errors import RequestError, first_line, importing_media_extra, invalid

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # none of which runs a program
# By EXIF's orientation. Pillow's own function writes all tags back, and fails on a mistyped one.
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101  # TIFF 6.0's NewSubfileType
_MAX_SUBFILES = 32


def read_image(data: bytes, param: str = "media", max_pixels: int | None = None) -> "Image":
    """The image upright, in RGB and on white. An animation gives its first frame."""
    with importing_media_extra():
        from PIL import ExifTags, Image

    too_large = f"more than media_config.max_image_pixels ({max_pixels})"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if max_pixels and image.width * image.height > max_pixels:  # by its header alone
            raise invalid(param, f"has {image.width} by {image.height} pixels, {too_large}")
        if image.format == "TIFF" and _has_more_pages(image):
            raise invalid(param, "is a TIFF of several pages. Send each as an image of its own")
        image.load()
        with contextlib.suppress(Exception):  # a viewer shows it, whatever is wrong with its tags
            orientation = image.getexif()[ExifTags.Base.Orientation]
            image = image.transpose(Image.Transpose[_TRANSPOSES[orientation]])
        if image.mode.startswith("I;16"):  # which `convert` would clip
            image = image.convert("I").point(lambda level: level / 257).convert("L")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise invalid(param, f"has {too_large}") from None
    except Image.UnidentifiedImageError:
        raise invalid(param, f"is not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder has errors of its own
        raise invalid(param, f"is a damaged image: {first_line(error)}") from None


def _has_more_pages(tiff: "Image") -> bool:
    try:
        for index in range(1, _MAX_SUBFILES):
            tiff.seek(index)
            if not tiff.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                return True
    except EOFError:
        pass
    tiff.seek(0)
    return False
