"""The optional parts of the `cuda` kernels. Each is used only if it passes its start-up check."""

from enum import Enum


class FastPath(Enum):
    """The values name them in the log."""

    FLASH_ATTN_2 = "flash-attn"
    FLASH_ATTN_3 = "FlashAttention 3"
    FUSED_ROUTING = "fused routing"
    GROUPED_MM = "torch's grouped_mm"
    INT4_MM = "torch's int4 product"
    SCALED_MM = "torch's FP8 product"
    UNPACKED_MM = "unpacking for cuBLAS"
