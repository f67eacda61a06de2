"""Decodes images. The API and the workers must read them alike."""

import io
import warnings
from functools import cache

from PIL import ExifTags, Image

from common.images.pixels import check_high_bytes, grey_to_8_bits, is_deep_colour, is_deep_grey

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF"  # Pillow opens an MPO as a JPEG
# What sets an image upright, for each EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # the API has a limit of its own
warnings.filterwarnings("ignore", module=r"PIL\.")  # about users' files, and not for the operator's log


def open_image(data: bytes) -> Image.Image:
    """Open an image, and read no more than its header."""
    _register_heif()
    return Image.open(io.BytesIO(data), formats=FORMATS)


def as_rgb(image: Image.Image, within: tuple[int, int] | None = None) -> Image.Image:
    """Decode the first frame as a viewer would show it: upright, and on white. It is shrunk to fit `within`."""
    loses_low_bytes = is_deep_colour(image)
    if within:
        _shrink(image, within)
    image.load()
    turn = _turn_upright(image)
    if loses_low_bytes:
        check_high_bytes(image)
    if is_deep_grey(image):
        image = grey_to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener  # here, since the engine's GPU tests run where it is not installed

    register_heif_opener(thumbnails=False)


def _shrink(image: Image.Image, size: tuple[int, int]) -> None:
    """Shrink an image in place, before it is loaded. A JPEG is then never decoded at its full size."""
    # To average other modes, Pillow would need a second copy at full size, or would mix up signed values.
    can_average = image.mode in ("RGB", "L", "CMYK") and not is_deep_grey(image)
    image.thumbnail(size, Image.Resampling.BICUBIC if can_average else Image.Resampling.NEAREST, reducing_gap=1.0)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    """Read the turn that the EXIF asks for. Pillow's exif_transpose also rewrites it, and fails at any damaged tag."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow may raise anything at damaged EXIF, which a viewer ignores
        return None
