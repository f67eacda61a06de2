"""Images, and the models that take them. The API and the workers must read both alike."""

import io
import warnings
from enum import Enum, auto
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from common.checkpoint import Checkpoint, reading

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "TIFF"

Image.MAX_IMAGE_PIXELS = None  # the API has a limit of its own
warnings.filterwarnings("ignore", module=r"PIL\.")  # about users' files, and not for the operator's log


class Span(Enum):
    """Which tokens attend both ways."""

    IMAGE = auto()
    PROMPT = auto()


class Vision(NamedTuple):
    span: Span | None = None
    has_fixed_size: bool = False  # every image has as many tokens
    has_grid: bool = False  # an image's tokens have a row and a column, for rotary
    crosses: bool = False  # the text attends across to an image, which has no tokens of its own


VISION = {
    "idefics2": Vision(has_fixed_size=True),
    "idefics3": Vision(),
    "llava": Vision(),
    "llava_next": Vision(),
    "paligemma": Vision(Span.PROMPT, has_fixed_size=True),
    "gemma3": Vision(Span.IMAGE),
    "qwen2_vl": Vision(has_grid=True),
    "qwen2_5_vl": Vision(has_grid=True),
    "mllama": Vision(has_fixed_size=True, crosses=True),
}


def image_token_id(config: Any) -> int:
    return int(config.image_token_index if hasattr(config, "image_token_index") else config.image_token_id)


def load_image_processor(checkpoint: Checkpoint) -> Any:
    from transformers import AutoImageProcessor

    with reading(f"the image processor of {checkpoint.model_id}"):
        return AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False)


def open_image(data: bytes) -> Image.Image:
    """Reads no more than its header."""
    return Image.open(io.BytesIO(data), formats=FORMATS)


def as_rgb(image: Image.Image) -> Image.Image:
    """Its first frame as a viewer would show it: upright, and on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
