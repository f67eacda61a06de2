"""The operations in plain torch: they run on any device, and the other kernels are checked against them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from worker.kernels.batch import Batch
from worker.kernels.interface import Activation, Heads, Kernels, Linear, Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: functional.relu,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


class ReferenceKernels(Kernels):
    name = "reference"
    page_size = 16
    _num_linears = 0

    def progress(self) -> object:
        return self._num_linears

    def prepare(self, layer: Linear) -> Linear:
        bias = None if layer.bias is None else layer.bias.to(self.device, self.dtype)
        weight = layer.weight if isinstance(layer.weight, Tensor) else layer.weight.dequantize()
        return replace(layer, weight=weight.to(self.device, self.dtype), bias=bias)

    def page_shape(self, heads: Heads) -> tuple[int, ...]:
        return self.page_size, 2, heads.num_kv, heads.size

    def run(self, forward: Callable[[Batch], None], batch: Batch) -> None:
        forward(batch)

    def embed(self, ids: Tensor, table: Linear, out: Tensor, *, add: bool = False) -> None:
        assert isinstance(table.weight, Tensor)
        _write(table.weight[ids], out, add)

    def select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x[rows])

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        if norm.centered:
            out.copy_(functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.eps))
        else:
            out.copy_(functional.rms_norm(x, list(x.shape[1:]), norm.weight, norm.eps))

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        assert isinstance(layer.weight, Tensor)
        self._num_linears += 1
        y = functional.linear(x, layer.weight, layer.bias)
        activate = ACTIVATIONS[layer.activation]
        if layer.gated:
            gate, up = y.chunk(2, dim=1)
            _write(activate(gate) * up, out, add)
        else:
            _write(activate(y), out, add)

    def rotate_and_cache(self, qkv: Tensor, heads: Heads, rotary: Tensor | None, batch: Batch, cache: Tensor) -> None:
        by_head = qkv.unflatten(1, (-1, heads.size))
        if rotary is not None:
            queries_and_keys = by_head[:, : heads.num_query + heads.num_kv]
            cos, sin = rotary[batch.positions].chunk(2, dim=1)
            low, high = queries_and_keys.chunk(2, dim=2)
            queries_and_keys.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))
        pages = batch.page_table[batch.owners, batch.positions // self.page_size]
        keys_and_values = by_head[:, heads.num_query :].unflatten(1, (2, heads.num_kv))
        cache[pages, batch.positions % self.page_size] = keys_and_values

    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, cache: Tensor, out: Tensor) -> None:
        queries = qkv.unflatten(1, (-1, heads.size))[:, : heads.num_query]
        for owner, pages in enumerate(batch.page_table):
            rows = batch.owners == owner
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            context = cache[pages[: -(-length // self.page_size)]].flatten(0, 1)[:length]
            keys, values = context.permute(1, 2, 0, 3)  # each [kv heads, length, size]
            visible = torch.arange(length, device=self.device) <= positions[:, None]
            attended = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1), keys, values, visible, scale=heads.scale, enable_gqa=True
            )
            out[rows] = attended.transpose(0, 1).flatten(1)


def _write(result: Tensor, out: Tensor, add: bool) -> None:
    if add:
        out.add_(result)
    else:
        out.copy_(result)
