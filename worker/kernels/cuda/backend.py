"""The `cuda` kernels.

Float weights, pages and states are laid out as for `reference`, which also does lookups, gates and routing to experts.
"""

import atexit
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.cuda import attention, flash, fused, matmul, recurrent
from worker.kernels.cuda.graphs import CudaGraphs
from worker.kernels.operands import (
    Activation,
    AttentionConfig,
    Blocks,
    Convolution,
    Linear,
    Norm,
    Recurrence,
    ScanInputs,
)
from worker.kernels.reference.backend import ReferenceKernels
from worker.kernels.shard import UNSHARDED, Shard
from worker.weights.bnb import FourBit
from worker.weights.fp8 import Fp8
from worker.weights.quantized import Quantized

# Past the last, a step takes the GPU longer than it takes Python to launch.
PADDED_SIZES = 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 512, 64), *range(512, 1024, 128), *range(1024, 2049, 256)


class CudaKernels(ReferenceKernels):
    name = "cuda"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        shard: Shard = UNSHARDED,
        graph_sizes: Sequence[int] = (),
        use_flash: bool = False,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, dtype, shard)
        self.page_size = flash.PAGE_SIZE if use_flash else attention.PAGE_SIZE
        self.cache_dtype = cache_dtype or dtype
        self.graph_sizes = graph_sizes
        self.padded_sizes = PADDED_SIZES if graph_sizes and device.type == "cuda" else ()
        self._graphs = CudaGraphs(graph_sizes, device)
        self._use_flash = use_flash
        if shard.count > 1:  # NCCL does not shut down while a graph holds one of its all-reduces
            atexit.register(self._graphs.clear)

    def prepare(self, layer: Linear) -> Linear:
        if not isinstance(layer.weight, Quantized | Fp8):
            return super().prepare(layer)
        weight = matmul.pack(layer.weight, self.device, self.dtype)
        return replace(layer, weight=weight, bias=self._prepare_bias(layer))

    def run(self, forward: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        self._num_launches += 1
        if self.device.type == "cuda":  # Triton launches on the calling thread's current device
            torch.cuda.set_device(self.device)
        self._graphs.run(forward, batch)

    def with_sequences(self, operations: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        self._graphs.between_pieces(operations, batch)

    def norm(self, x: Tensor, norm: Norm, out: Tensor, *, add: bool = False) -> None:
        fused.add_and_norm(x, None, norm, out, add)

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False, blocks: Blocks | None = None) -> None:
        self._num_launches += 1
        if isinstance(layer.weight, FourBit):
            super().linear(x, layer, out, add=add, blocks=blocks)
            return
        result = torch.empty_like(out) if add else out
        product = x.new_empty(len(x), 2 * out.shape[1]) if layer.gated else result
        _multiply_and_add_bias(x, layer, blocks, product)
        if layer.row_bias is not None:
            product += layer.row_bias
        if layer.gated or layer.activation is not Activation.NONE:
            fused.activate(product, layer, result)
        if add:
            out += result

    def finish_residual_branch(self, x: Tensor, layer: Linear, hidden: Tensor, norm: Norm, out: Tensor) -> None:
        self.linear(x, layer, out)
        self.all_reduce(out)
        fused.add_and_norm(hidden, out, norm, out)

    def rotate_and_cache(
        self, qkv: Tensor, heads: AttentionConfig, rotary: Tensor | None, batch: ForwardBatch, cache: Tensor
    ) -> None:
        fused.rotate_and_cache(qkv, heads, rotary, batch, cache)

    def attend(self, qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
        if self._use_flash and flash.suits(heads, batch):
            flash.attend(qkv, heads, batch, cache, out)
        else:
            attention.attend(qkv, heads, batch, cache, out)

    def convolve(self, x: Tensor, convolution: Convolution, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        recurrent.convolve(x, convolution, batch, states, out)

    def scan(self, x: ScanInputs, recurrence: Recurrence, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        recurrent.scan(x, recurrence, batch, states, out)


def _multiply_and_add_bias(x: Tensor, layer: Linear, blocks: Blocks | None, out: Tensor) -> None:
    """Use cuBLAS for a plain float layer, and Triton for a quantized or stacked one."""
    if blocks or not isinstance(layer.weight, Tensor):
        matmul.multiply(x, layer.weight, layer.bias, blocks, out)
        return
    x = x.to(layer.weight.dtype)
    if layer.bias is None:
        torch.mm(x, layer.weight.T, out=out)
    else:
        torch.addmm(layer.bias, x, layer.weight.T, out=out)
