"""Works out the memory that the KV cache must leave for draft heads and for images."""

import io
import logging
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from common.errors import first_line
from worker.weights.reader import Weights

DRAFT_HEAD_PREFIXES = "medusa_head.", "speculator."
IMAGE_SIDES = 4096, 2048, 1024, 512  # the first is as much as any family's processor keeps by default

log = logging.getLogger(__name__)


def draft_head_bytes(weights: Weights, dtype_name: str | None) -> int:
    """Count the bytes of draft heads, which are loaded after the decoder since they use its kernels."""
    min_itemsize = 4 if dtype_name == "float32" else 2
    tensors = (weights.read_any(name) for name in weights if name.startswith(DRAFT_HEAD_PREFIXES))
    return sum(tensor.numel() * max(tensor.itemsize, min_itemsize) for tensor in tensors)


def vision_tower_bytes(encode: Callable[[bytes], object], device: torch.device) -> int:
    """Measure the temporaries of a vision tower on a GPU, for the largest image that it can encode."""
    if device.type != "cuda":
        return 0
    for side in IMAGE_SIDES:
        file = io.BytesIO()
        Image.new("RGB", (side, side)).save(file, "BMP")
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        try:
            encode(file.getvalue())
        except Exception as error:  # out of memory, or whatever a processor raises at a size that does not suit it
            log.warning("An image of %d by %d pixels cannot be encoded: %s", side, side, first_line(error))
        else:
            return torch.cuda.max_memory_allocated(device) - before
        finally:
            torch.cuda.empty_cache()  # or what torch keeps for reuse would be counted twice
    return 0


def cross_attention_bytes(config: Any, dtype: torch.dtype) -> int:
    """Count the keys and values that Mllama caches for one image."""
    vision, text = config.vision_config, config.text_config
    num_patches = (vision.image_size // vision.patch_size) ** 2 + 1  # with the class token
    head_size = text.hidden_size // text.num_attention_heads
    per_patch = len(text.cross_attention_layers) * 2 * text.num_key_value_heads * head_size
    return int(vision.max_num_tiles * num_patches * per_patch * dtype.itemsize)
