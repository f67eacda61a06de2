"""The models that take images. The API and the workers must agree on how each does."""

from enum import Enum, auto
from typing import Any, NamedTuple

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.reading import reading


class BidirectionalSpan(Enum):
    """Which tokens have bidirectional attention: each image's, or the whole prompt's."""

    IMAGE = auto()
    PROMPT = auto()


class Layout(Enum):
    """What says which tokens an image takes. Some families' processors need torchvision, so we do their part."""

    PROCESSOR = auto()  # transformers' processor, for one image at a time
    FIXED = auto()  # transformers' processor, for the whole text. Every image has as many tokens
    GRID = auto()  # Qwen's: a token for each cell of a grid, whose row and column RoPE takes
    SOFT_TOKENS = auto()  # Gemma 4's: as many as the image processor counts
    ROWS = auto()  # Pixtral's: a token for each patch, and one after each row
    TILES = auto()  # Llama 4's: the tokens of each tile, and then those of a thumbnail


class Vision(NamedTuple):
    """How a family of models takes images."""

    layout: Layout = Layout.PROCESSOR
    span: BidirectionalSpan | None = None
    has_cross_attention: bool = False  # the text has cross-attention to an image, which has no tokens of its own


VISION = {
    "idefics2": Vision(Layout.FIXED),
    "idefics3": Vision(),
    "llava": Vision(),
    "llava_next": Vision(),
    "mistral3": Vision(Layout.ROWS),
    "paligemma": Vision(Layout.FIXED, BidirectionalSpan.PROMPT),
    "gemma3": Vision(span=BidirectionalSpan.IMAGE),
    "gemma4": Vision(Layout.SOFT_TOKENS, BidirectionalSpan.IMAGE),
    "qwen2_vl": Vision(Layout.GRID),
    "qwen2_5_vl": Vision(Layout.GRID),
    "qwen3_vl": Vision(Layout.GRID),
    "qwen3_vl_moe": Vision(Layout.GRID),
    "qwen3_5": Vision(Layout.GRID),
    "qwen3_5_moe": Vision(Layout.GRID),
    "llama4": Vision(Layout.TILES),
    "mllama": Vision(Layout.FIXED, has_cross_attention=True),
}


def vision_of(config: Any) -> Vision | None:
    """Say how a model takes images, or return None if it takes none."""
    vision = VISION.get(config.model_type)
    if not vision or not config.vision_config or not getattr(config, "has_image_processor", True):
        return None
    is_causal = getattr(config.text_config, "use_bidirectional_attention", None) != "vision"
    if vision.layout is Layout.SOFT_TOKENS and is_causal:  # as the small Gemma 4 models are
        return vision._replace(span=None)
    return vision


def image_token_id(config: Any) -> int:
    return int(config.image_token_index if hasattr(config, "image_token_index") else config.image_token_id)


def load_image_processor(checkpoint: Checkpoint, config: Any) -> Any:
    from transformers import AutoImageProcessor  # slow to import

    from common.images.tiling import Tiler

    layout = VISION[config.model_type].layout
    with reading(f"the image processor of {checkpoint.model_id}"):
        if layout is Layout.TILES:
            return Tiler.from_folder(checkpoint.folder)
        processor = AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False)
    if layout is Layout.ROWS:  # an image must be a whole number of merged patches
        processor.patch_size = config.vision_config.patch_size * config.spatial_merge_size
    return processor
