"""The `cuda` kernels.

Float weights, pages and states are laid out as for `reference`, which also does lookups and gates.
"""

import atexit
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.cuda import attention, flash, flash3, fused, grouped_mm, int4, matmul, recurrent, scaled_mm
from worker.kernels.cuda import experts as moe
from worker.kernels.cuda.fast_paths import FastPath
from worker.kernels.cuda.graphs import CudaGraphs
from worker.kernels.operands import (
    Activation,
    AttentionConfig,
    Blocks,
    Convolution,
    ExpertRows,
    Linear,
    Norm,
    Recurrence,
    Routing,
    ScanInputs,
    Scoring,
)
from worker.kernels.reference.backend import ReferenceKernels
from worker.kernels.reference.packed import multiply_unpacked, pack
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
        fast_paths: Collection[FastPath] = (),
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, dtype, shard)
        self.page_size = flash.PAGE_SIZE if FastPath.FLASH_ATTN_2 in fast_paths else attention.PAGE_SIZE
        self.cache_dtype = cache_dtype or dtype
        self.fast_paths = fast_paths
        self.graph_sizes = graph_sizes
        self.padded_sizes = PADDED_SIZES if graph_sizes and device.type == "cuda" else ()
        self._graphs = CudaGraphs(graph_sizes, device)
        if shard.count > 1:  # NCCL does not shut down while a graph holds one of its all-reduces
            atexit.register(self._graphs.clear)

    def prepare(self, layer: Linear) -> Linear:
        if layer.in_float32 or not isinstance(layer.weight, Quantized | Fp8):
            return super().prepare(layer)
        bias = self._prepare_bias(layer)
        may_tile = FastPath.INT4_MM in self.fast_paths and layer.num_members == 1
        if may_tile and isinstance(layer.weight, Quantized) and int4.suits(layer.weight):
            return replace(layer, weight=int4.pack(layer.weight, self.device), bias=bias)
        return replace(layer, weight=pack(layer.weight, self.device, self.dtype), bias=bias)

    def run(self, forward: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        self._num_launches += 1
        if self.device.type == "cuda":  # Triton launches on the calling thread's current device
            torch.cuda.set_device(self.device)
        self._graphs.run(forward, batch)

    def forget(self, forwards: Collection[Callable[[ForwardBatch], None]]) -> None:
        self._graphs.forget(forwards)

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
        product = self._multiply_groups(x, layer, blocks, product) if blocks else self._multiply(x, layer, product)
        if layer.row_bias is not None:
            product += layer.row_bias
        if layer.gated or layer.activation is not Activation.NONE:
            fused.activate(product, layer, result)
            product = result
        if add:
            out += product
        elif product is not out:
            out.copy_(product)

    def _multiply(self, x: Tensor, layer: Linear, out: Tensor) -> Tensor:
        """Return `x @ weight.T + bias`. It is in `out`, unless the kernel can only allocate its own result."""
        weight, bias = layer.weight, layer.bias
        if isinstance(weight, Tensor):
            x = x.to(weight.dtype)
            return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
        if isinstance(weight, int4.TiledInt4):
            return _add_bias(int4.multiply(x, weight, out), bias)
        if FastPath.SCALED_MM in self.fast_paths and scaled_mm.suits(weight):
            scaled_mm.multiply(x, weight, bias, out)
        elif FastPath.UNPACKED_MM in self.fast_paths and len(x) > matmul.MAX_ROWS:
            multiply_unpacked(weight.arrange(x), partial(matmul.unpack, weight), slice(0, out.shape[1]), out)
            _add_bias(out, bias)
        else:
            matmul.multiply(x, weight, bias, None, out)
        return out

    def _multiply_groups(self, x: Tensor, layer: Linear, blocks: Blocks, out: Tensor) -> Tensor:
        """As `_multiply`, with a member of the layer for each block of rows."""
        if isinstance(layer.weight, int4.TiledInt4):  # a mixture of one expert
            return self._multiply(x, layer, out)
        if FastPath.GROUPED_MM in self.fast_paths and grouped_mm.suits(layer, blocks):
            return grouped_mm.multiply(x, layer, blocks)
        matmul.multiply(x, layer.weight, layer.bias, blocks, out)
        return out

    def finish_residual_branch(self, x: Tensor, layer: Linear, hidden: Tensor, norm: Norm, out: Tensor) -> None:
        self.linear(x, layer, out)
        self.all_reduce(out)
        fused.add_and_norm(hidden, out, norm, out)

    def rotate_and_cache(
        self, qkv: Tensor, heads: AttentionConfig, rotary: Tensor | None, batch: ForwardBatch, cache: Tensor
    ) -> None:
        fused.rotate_and_cache(qkv, heads, rotary, batch, cache)

    def attend(self, qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
        if FastPath.FLASH_ATTN_3 in self.fast_paths and flash3.suits(heads, batch):
            flash3.attend(qkv, heads, batch, cache, out)
        elif FastPath.FLASH_ATTN_2 in self.fast_paths and flash.suits(heads, batch):
            flash.attend(qkv, heads, batch, cache, out)
        else:
            attention.attend(qkv, heads, batch, cache, out)

    def convolve(self, x: Tensor, convolution: Convolution, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        recurrent.convolve(x, convolution, batch, states, out)

    def scan(self, x: ScanInputs, recurrence: Recurrence, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        recurrent.scan(x, recurrence, batch, states, out)

    def route(self, logits: Tensor, routing: Routing, experts: Tensor, weights: Tensor) -> None:
        if FastPath.FUSED_ROUTING in self.fast_paths and routing.scoring is not Scoring.SPARSE_MIXER:
            moe.route(logits, routing, experts, weights)
        else:
            super().route(logits, routing, experts, weights)

    def dispatch(self, x: Tensor, experts: Tensor, local_experts: range, out: ExpertRows) -> None:
        if FastPath.FUSED_ROUTING in self.fast_paths:
            moe.dispatch(x, experts, local_experts, out, self.block_rows)
        else:
            super().dispatch(x, experts, local_experts, out)

    def combine(self, rows: Tensor, row_indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
        if FastPath.FUSED_ROUTING in self.fast_paths:
            moe.combine(rows, row_indices, weights, out)
        else:
            super().combine(rows, row_indices, weights, out)


def _add_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)
