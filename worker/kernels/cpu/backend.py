"""The `cpu` kernels: each operation records a call, and `run` has the team carry them out."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache

import torch
from torch import Tensor

from worker.kernels.batch import Batch
from worker.kernels.cpu import attention, integer, linear, rounding, rowwise
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.matmul import WIDE_ROWS, Rows
from worker.kernels.cpu.program import Program
from worker.kernels.cpu.team import Team
from worker.kernels.cpu.tiles import WIDE_PANELS
from worker.kernels.interface import Heads, Kernels, Linear, Norm
from worker.kernels.memory import Arena, reserve
from worker.kernels.shard import WHOLE, Shard

MAX_PROGRAMS = 256
UNUSED = torch.empty(0)  # stands for a tensor that the kernel is told not to read


class CpuKernels(Kernels):
    """Weights keep their own precision; everything else is float32."""

    name = "cpu"
    page_size = attention.PAGE_SIZE

    def __init__(self, num_threads: int, shard: Shard = WHOLE) -> None:
        super().__init__(torch.device("cpu"), torch.float32, shard)
        self._team = Team(num_threads)
        self._arena = Arena()
        self._workspace = cache(lambda size: reserve((size,), self.dtype, self.device))
        # Programs, and between them the tensors that the shards must sum.
        self._recording: list[Program | Tensor] = []
        self._recordings: Callable[..., list[Program | Tensor]] = lru_cache(MAX_PROGRAMS)(lambda forward, shape: [])

    def progress(self) -> object:
        return self._team.progress()

    def prepare(self, layer: Linear) -> Linear:
        bias = torch.zeros(layer.weight.shape[0]) if layer.bias is None else layer.bias.float()
        layer = replace(layer, bias=linear.to_panels(bias[:, None], layer.gated).contiguous())
        if isinstance(layer.weight, Tensor):
            return replace(layer, weight=self._arena.copy(linear.to_panels(layer.weight, layer.gated)))
        return replace(layer, weight=integer.pack(layer.weight, layer.gated, self._arena.copy))

    def page_shape(self, heads: Heads) -> tuple[int, ...]:
        return heads.num_kv, 2, _padded(heads.size) * self.page_size

    def run(self, forward: Callable[[Batch], None], batch: Batch) -> None:
        recording = self._recordings(forward, batch.shape)
        if not recording:
            self._recording = [self._begin_program()]
            forward(batch)
            recording += self._recording
        for part in recording:
            if isinstance(part, Program):
                self._team.run(part)
            else:
                self.shard.reduce(part)

    def _begin_program(self) -> Program:
        self._program = Program()
        return self._program

    def reduce(self, x: Tensor) -> None:
        if self.shard.count > 1:
            self._recording += [x, self._begin_program()]

    def embed(self, ids: Tensor, table: Linear, out: Tensor, *, add: bool = False) -> None:
        self._program.add(rowwise.embed, rowwise.EmbedArgs(ids, table.weight, out, out.shape[1], add), len(out))

    def select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._program.add(rowwise.select, rowwise.SelectArgs(x, rows, out, out.shape[1]), len(out))

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        biased = norm.bias is not None
        bias = norm.bias if biased else UNUSED
        arguments = rowwise.NormArgs(x, norm.weight, bias, out, out.shape[1], norm.eps, norm.centered, biased)
        self._program.add(rowwise.norm, arguments, len(out))

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        weight = layer.weight
        is_wide = len(x) <= (WIDE_ROWS if isinstance(weight, Tensor) else integer.WIDE_ROWS)
        sizes = len(x), x.shape[1], out.shape[1], 1 + layer.gated
        arguments = linear.LinearArgs(
            x, weight, layer.bias, out, *sizes, layer.activation, add, WIDE_PANELS if is_wide else 1
        )
        if isinstance(weight, Tensor):
            self._program.add(linear.linear, arguments, arguments.num_tasks)
        else:
            rows, num_pairs, group_size = self._round(x, weight)
            arguments = arguments._replace(x=rows.first, panels=weight.codes, num_inputs=rows.stride)
            integers = integer.IntegerArgs(arguments, weight.grid, num_pairs, group_size)
            self._program.add(integer.linear, integers, arguments.num_tasks)

    def _round(self, x: Tensor, weight: integer.Packed) -> rounding.Rounded:
        num_rows, width = x.shape
        num_pairs = _padded(width) // 2
        stride = _padded(num_pairs + 1 + -(-width // weight.group_size))
        workspace = self._workspace(1 << (num_rows * stride).bit_length())
        rounded = rounding.Rounded(Rows(workspace, stride), num_pairs, weight.group_size)
        order = UNUSED.int() if weight.order is None else weight.order
        arguments = rounding.RoundArgs(Rows(x, width), order, weight.order is not None, weight.column_scales, rounded)
        self._program.add(rounding.round_inputs, arguments, num_rows)
        return rounded

    def rotate_and_cache(self, qkv: Tensor, heads: Heads, rotary: Tensor | None, batch: Batch, cache: Tensor) -> None:
        table = UNUSED if rotary is None else rotary
        arguments = attention.CacheArgs(qkv, _paging(heads, batch, cache), table, rotary is not None)
        self._program.add(attention.rotate_and_cache, arguments, len(qkv))

    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, cache: Tensor, out: Tensor) -> None:
        assert (batch.is_causal, heads.window, heads.softcap, heads.slopes) == (True, 0, 0, None), "no family has these"
        arguments = attention.AttendArgs(qkv, _paging(heads, batch, cache), out, len(out), heads.scale)
        self._program.add(attention.attend, arguments, len(out) * heads.num_kv)


def _padded(size: int) -> int:
    return size + -size % LANES


def _paging(heads: Heads, batch: Batch, cache: Tensor) -> attention.Paging:
    return attention.Paging(
        positions=batch.positions,
        owners=batch.owners,
        page_table=batch.page_table,
        table_width=batch.page_table.shape[1],
        cache=cache,
        num_query_heads=heads.num_query,
        num_kv_heads=heads.num_kv,
        head_size=heads.size,
        padded_size=_padded(heads.size),
    )
