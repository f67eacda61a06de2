"""The experts' products by torch's `grouped_mm`, which is CUTLASS's grouped GEMM."""

from torch import Tensor
from torch.nn import functional

from worker.kernels.operands import Blocks, Linear

MAX_GROUPS = 1023
ALIGNMENT = 8  # 16 bytes of bfloat16
MIN_ROWS = 17  # with fewer for each expert, memory is the limit, and our kernel's small tiles waste less


def suits(layer: Linear, blocks: Blocks) -> bool:
    if not isinstance(layer.weight, Tensor) or layer.bias is not None or blocks.ends is None:
        return False
    num_rows, num_inputs = layer.weight.shape
    is_aligned = num_inputs % ALIGNMENT == 0 and num_rows // layer.num_members % ALIGNMENT == 0
    return is_aligned and layer.num_members <= MAX_GROUPS and blocks.most_rows >= MIN_ROWS


def multiply(x: Tensor, layer: Linear, blocks: Blocks) -> Tensor:
    """Return each row's product with its member. The rows after the last member's are undefined."""
    weights = layer.weight.unflatten(0, (layer.num_members, -1))
    return functional.grouped_mm(x, weights.mT, offs=blocks.ends)
