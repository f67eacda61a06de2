"""The `reference` kernels."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from worker.kernels.batch import ForwardBatch
from worker.kernels.interface import Kernels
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
)
from worker.kernels.reference import attention, recurrent
from worker.kernels.reference import experts as moe
from worker.kernels.reference.linear import ACTIVATIONS, linear, write
from worker.kernels.reference.packed import pack
from worker.weights.bnb import FourBit
from worker.weights.matrices import as_floats
from worker.weights.quantized import Quantized


class ReferenceKernels(Kernels):
    name = "reference"
    page_size = 16
    _num_launches = 0

    def progress(self) -> object:
        return self._num_launches

    def prepare(self, layer: Linear) -> Linear:
        bias = self._prepare_bias(layer)
        if isinstance(layer.weight, FourBit):
            return replace(layer, weight=layer.weight.to(self.device), bias=bias)
        stays_packed = self.device.type != "cpu" and not layer.in_float32  # floats may not fit on an accelerator
        if stays_packed and isinstance(layer.weight, Quantized):
            return replace(layer, weight=pack(layer.weight, self.device, self.dtype), bias=bias)
        weight = as_floats(layer.weight).to(self.device, self.dtype_of(layer), copy=True).contiguous()
        return replace(layer, weight=weight, bias=bias)

    def _prepare_bias(self, layer: Linear) -> Tensor | None:
        if layer.bias is None:
            return None
        return layer.bias.to(self.device, self.dtype_of(layer), copy=True)

    def page_shape(self, heads: AttentionConfig) -> tuple[int, ...]:
        return self.page_size, heads.num_cached_parts, heads.num_kv_heads, heads.size

    def state_shape(self, recurrence: Recurrence) -> tuple[int, ...]:
        return recurrence.num_heads, recurrence.key_size, recurrence.value_size

    def run(self, forward: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        forward(batch)

    def embed(self, ids: Tensor, table: Linear, out: Tensor, *, add: bool = False) -> None:
        write(table.weight.index_select(0, ids), out, add)

    def select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def norm(self, x: Tensor, norm: Norm, out: Tensor, *, add: bool = False) -> None:
        groups = x.float().unflatten(1, (norm.num_groups, -1))
        normalize = functional.layer_norm if norm.centered else functional.rms_norm
        y = normalize(groups, [groups.shape[2]], eps=norm.eps).flatten(1) * norm.weight
        if norm.bias is not None:
            y = y + norm.bias
        write(y, out, add)

    def scale(self, x: Tensor, factor: float, out: Tensor, *, add: bool = False) -> None:
        if add:
            out.add_(x, alpha=factor)
        else:
            torch.mul(x, factor, out=out)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation, out: Tensor) -> None:
        out.copy_(x * ACTIVATIONS[activation](gate))

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False, blocks: Blocks | None = None) -> None:
        self._num_launches += 1
        linear(x, layer, out, add, blocks)

    def linear_by_head(self, x: Tensor, layer: Linear, out: Tensor) -> None:
        by_head = (layer.num_members, -1)
        product = torch.bmm(x.unflatten(1, by_head).transpose(0, 1), layer.weight.unflatten(0, by_head).mT)
        out.unflatten(1, by_head).copy_(product.transpose(0, 1))

    def rotate_and_cache(
        self, qkv: Tensor, heads: AttentionConfig, rotary: Tensor | None, batch: ForwardBatch, cache: Tensor
    ) -> None:
        attention.rotate_and_cache(qkv, heads, rotary, batch, cache)

    def attend(self, qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
        attention.attend(qkv, heads, batch, cache, out)

    def convolve(self, x: Tensor, convolution: Convolution, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        recurrent.convolve(x, convolution, batch, states, out)

    def scan(self, x: ScanInputs, recurrence: Recurrence, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        recurrent.scan(x, recurrence, batch, states, out)

    def route(self, logits: Tensor, routing: Routing, experts: Tensor, weights: Tensor) -> None:
        chosen_experts, chosen_weights = moe.route(logits, routing)
        experts.copy_(chosen_experts)
        weights.copy_(chosen_weights)

    def dispatch(self, x: Tensor, experts: Tensor, local_experts: range, out: ExpertRows) -> None:
        moe.dispatch(x, experts, local_experts, out, self.block_rows)

    def combine(self, rows: Tensor, row_indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
        moe.combine(rows, row_indices, weights, out)
