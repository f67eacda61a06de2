"""Linear layers and activations."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from worker.kernels.operands import SWIGLU_ALPHA, Activation, Blocks, Linear
from worker.kernels.reference.packed import PackedWeight, multiply_unpacked, unpack
from worker.weights.bnb import FourBit

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: functional.relu,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU_SQUARED: lambda x: x.relu().square(),
    Activation.SIGMOID: functional.sigmoid,
}


def linear(x: Tensor, layer: Linear, out: Tensor, add: bool, blocks: Blocks | None) -> None:
    num_outputs = out.shape[1] * layer.num_parts
    table = blocks.table.tolist() if blocks else [(0, 0, len(x))]
    for member, first_row, num_rows in table:
        if not num_rows:
            continue
        rows = slice(first_row, first_row + num_rows)
        outputs = slice(member * num_outputs, (member + 1) * num_outputs)
        y = _multiply(x[rows], layer.weight, outputs)
        if layer.bias is not None:
            y = y + layer.bias[outputs]
        if layer.row_bias is not None:
            y = y + layer.row_bias[rows]
        write(_activate(y, layer), out[rows], add)


def write(result: Tensor, out: Tensor, add: bool) -> None:
    if add:
        out.add_(result)
    else:
        out.copy_(result)


def _multiply(x: Tensor, weight: Tensor | FourBit | PackedWeight, outputs: slice) -> Tensor:
    if isinstance(weight, PackedWeight):
        out = x.new_empty(len(x), outputs.stop - outputs.start)
        multiply_unpacked(weight.arrange(x), partial(unpack, weight), outputs, out)
        return out
    if isinstance(weight, FourBit):
        return weight.rows(outputs).multiply(x)
    return x.to(weight.dtype) @ weight[outputs].T


def _activate(y: Tensor, layer: Linear) -> Tensor:
    if not layer.gated:
        return ACTIVATIONS[layer.activation](y)
    gate, up = y.chunk(2, dim=1)
    if layer.activation is Activation.CLAMPED_SWIGLU:
        gate = gate.clamp(max=layer.limit)
        up = up.clamp(-layer.limit, layer.limit)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    return ACTIVATIONS[layer.activation](gate) * up
