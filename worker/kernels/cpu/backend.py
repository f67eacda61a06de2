"""The `cpu` kernels: each operation records a call, and `run` has a team of threads carry the calls out."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.cpu import attention, integer, kv_cache, linear, packing, recurrent, rounding, rowwise, twelve_bits
from worker.kernels.cpu import experts as moe
from worker.kernels.cpu.arguments import (
    UNUSED_FLOATS,
    UNUSED_INTS,
    floats_or_unused,
    linear_arguments,
    padded,
    paging,
    route_arguments,
    row_arguments,
    rows_of,
    sequences,
)
from worker.kernels.cpu.llvm import LANES, cpu_has
from worker.kernels.cpu.matmul import Rows
from worker.kernels.cpu.packing import PackedWeight
from worker.kernels.cpu.recording import Recorder
from worker.kernels.interface import Kernels
from worker.kernels.memory import Arena, reserve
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
from worker.kernels.shard import UNSHARDED, Shard
from worker.weights.bnb import FourBit
from worker.weights.matrices import as_floats
from worker.weights.quantized import Quantized


class CpuKernels(Kernels):
    """Kernels in numba. Activations are float32.

    With `rounds`, and AVX2, bfloat16 weights are multiplied as integers too, and 4-bit weights with 8-bit inputs.
    """

    name = "cpu"
    page_size = kv_cache.PAGE_SIZE
    block_rows = linear.BLOCK_ROWS

    def __init__(
        self, num_threads: int, shard: Shard = UNSHARDED, cache_dtype: torch.dtype = torch.float32, rounds: bool = False
    ) -> None:
        super().__init__(torch.device("cpu"), torch.float32, shard)
        self.cache_dtype = cache_dtype
        self._rounds = rounds and cpu_has("avx2")
        self._recorder = Recorder(num_threads)
        self._arena = Arena()
        # There is one workspace of each size, and it is never freed, since recordings point into it.
        self._workspace = cache(lambda size: reserve((size,), self.dtype, self.device))

    def progress(self) -> object:
        return self._recorder.team.progress()

    def prepare(self, layer: Linear) -> Linear:
        weight = layer.weight.as_quantized() if isinstance(layer.weight, FourBit) else layer.weight
        bias = torch.zeros(weight.shape[0]) if layer.bias is None else layer.bias.float()
        bias = linear.to_panels(bias[:, None], layer).contiguous()
        if isinstance(weight, Quantized):
            packed = packing.pack(weight, layer, self._rounds)
        elif self._rounds and not layer.by_head and isinstance(weight, Tensor) and weight.dtype == torch.bfloat16:
            packed = twelve_bits.pack(weight, layer, self._recorder.run_kernel)
        else:
            panels = linear.to_panels(as_floats(weight), layer)
            return replace(layer, weight=self._arena.copy(panels), bias=bias)
        return replace(layer, weight=packed.copied(self._arena.copy), bias=bias)

    def page_shape(self, heads: AttentionConfig) -> tuple[int, ...]:
        return heads.num_kv_heads, heads.num_cached_parts, kv_cache.part_size(padded(heads.size), self.cache_dtype)

    def state_shape(self, recurrence: Recurrence) -> tuple[int, ...]:
        return recurrence.num_heads, padded(recurrence.value_size) // LANES, recurrence.key_size, LANES

    def run(self, forward: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        self._recorder.run(forward, batch)

    def forget(self, forwards: Collection[Callable[[ForwardBatch], None]]) -> None:
        if forwards:
            self._recorder.clear()  # of all, which are quickly made again

    def run_once(self, operations: Callable[[], None]) -> None:
        self._recorder.run_once(operations)

    def call(self, function: Callable[[], object]) -> None:
        self._recorder.call(function)

    def embed(self, ids: Tensor, table: Linear, out: Tensor, *, add: bool = False) -> None:
        weight = table.weight
        width = out.shape[1]
        if isinstance(weight, Tensor):
            self._recorder.add(rowwise.embed, rowwise.EmbedArgs(ids, weight, out, width, add), num_tasks=len(out))
            return
        num_lines = padded(width) // twelve_bits.LINE_INPUTS
        codes = weight.codes.view(torch.uint8)
        arguments = twelve_bits.EmbedArgs(ids, codes, weight.scales, out, width, num_lines, weight.num_groups, add)
        self._recorder.add(twelve_bits.embed, arguments, num_tasks=len(out))

    def select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        arguments = rowwise.SelectArgs(x, rows, out, out.shape[1])
        self._recorder.add(rowwise.select, arguments, num_tasks=len(out))

    def norm(self, x: Tensor, norm: Norm, out: Tensor, *, add: bool = False) -> None:
        arguments = rowwise.NormArgs(
            x=rows_of(x),
            weight=norm.weight,
            bias=floats_or_unused(norm.bias),
            out=rows_of(out),
            num_groups=norm.num_groups,
            width=x.shape[1] // norm.num_groups,
            eps=norm.eps,
            centered=norm.centered,
            has_bias=norm.bias is not None,
            add=add,
        )
        self._recorder.add(rowwise.norm, arguments, num_tasks=len(x))

    def scale(self, x: Tensor, factor: float, out: Tensor, *, add: bool = False) -> None:
        arguments = rowwise.ScaleArgs(rows_of(x), rows_of(out), x.shape[1], float(factor), add)
        self._recorder.add(rowwise.scale, arguments, num_tasks=len(x))

    def gate(self, x: Tensor, gate: Tensor, activation: Activation, out: Tensor) -> None:
        has_one_gate = gate.shape[1] == 1
        arguments = rowwise.GateArgs(rows_of(x), rows_of(gate), rows_of(out), x.shape[1], has_one_gate, int(activation))
        self._recorder.add(rowwise.gate, arguments, num_tasks=len(x))

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False, blocks: Blocks | None = None) -> None:
        arguments = linear_arguments(x, layer, out, add, blocks)
        weight = layer.weight
        if isinstance(weight, Tensor):
            self._recorder.add(linear.linear, arguments, arguments.num_tasks)
            return
        rounded = self._round_inputs(x, weight)
        table = floats_or_unused(weight.table)
        integer_arguments = integer.IntegerArgs(arguments, rounded, weight.scales, weight.num_groups, table)
        self._recorder.add(integer.linear, integer_arguments, arguments.num_tasks)

    def _round_inputs(self, x: Tensor, weight: PackedWeight) -> rounding.RoundedRows:
        """Record the rounding of `x` to integers, and return where they will be."""
        num_rows, num_inputs = x.shape
        num_columns = len(weight.column_scales)
        num_words = num_rows * weight.num_groups * weight.encoding.row_words
        workspace = self._workspace(1 << num_words.bit_length())  # powers of two, so that there are few
        rounded = rounding.RoundedRows(workspace, num_rows, padded(num_columns), weight.group_size, weight.encoding)
        arguments = rounding.RoundArgs(
            x=Rows(x, num_inputs),
            order=UNUSED_INTS if weight.order is None else weight.order,
            has_order=weight.order is not None,
            column_scales=weight.column_scales,
            num_columns=num_columns,
            num_groups=weight.num_groups,
            out=rounded,
        )
        self._recorder.add(rounding.round_inputs, arguments, num_tasks=num_rows)
        return rounded

    def linear_by_head(self, x: Tensor, layer: Linear, out: Tensor) -> None:
        num_heads, panels_per_member = layer.weight.shape[:2]
        arguments = linear.ByHeadArgs(
            x=rows_of(x),
            panels=layer.weight,
            out=rows_of(out),
            num_rows=len(x),
            num_inputs=x.shape[1] // num_heads,
            num_outputs=out.shape[1] // num_heads,
            panels_per_member=panels_per_member,
        )
        self._recorder.add(linear.linear_by_head, arguments, num_tasks=num_heads * panels_per_member)

    def rotate_and_cache(
        self, qkv: Tensor, heads: AttentionConfig, rotary: Tensor | None, batch: ForwardBatch, cache: Tensor
    ) -> None:
        arguments = kv_cache.CacheArgs(
            qkv=rows_of(qkv),
            paging=paging(heads, batch, cache),
            num_key_heads=heads.num_kv_heads if qkv.shape[1] > heads.widths[0] else 0,
            rotary=floats_or_unused(rotary),
            num_pairs=0 if rotary is None else rotary.shape[2],
        )
        self._recorder.add(kv_cache.rotate_and_cache, arguments, num_tasks=len(qkv))

    def attend(self, qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
        arguments = attention.AttendArgs(
            qkv=rows_of(qkv),
            paging=paging(heads, batch, cache),
            out=out,
            num_tokens=len(out),
            value_size=heads.value_size,
            last_visible=batch.last_visible,
            scale=float(heads.scale),
            window=heads.window,
            is_chunked=heads.is_chunked,
            softcap=float(heads.softcap),
            slopes=floats_or_unused(heads.slopes),
            has_slopes=heads.slopes is not None,
            sinks=floats_or_unused(heads.sinks),
            has_sinks=heads.sinks is not None,
        )
        self._recorder.add(attention.attend, arguments, num_tasks=len(out) * heads.num_kv_heads)

    def convolve(self, x: Tensor, convolution: Convolution, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        num_taps, num_channels = convolution.weight.shape
        arguments = recurrent.ConvolveArgs(
            x=rows_of(x),
            out=rows_of(out),
            sequences=sequences(batch, states),
            weight=convolution.weight,
            bias=convolution.bias,
            num_taps=num_taps,
            num_channels=num_channels,
            activation=int(convolution.activation),
        )
        num_tasks = len(x) * math.ceil(num_channels / recurrent.TASK_CHANNELS)
        self._recorder.add(recurrent.convolve, arguments, num_tasks)

    def scan(self, x: ScanInputs, recurrence: Recurrence, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        arguments = recurrent.ScanArgs(
            queries=rows_of(x.queries),
            keys=rows_of(x.keys),
            values=rows_of(x.values),
            steps=rows_of(x.steps),
            betas=Rows(UNUSED_FLOATS, 0) if x.betas is None else rows_of(x.betas),
            has_delta_rule=x.betas is not None,
            out=rows_of(out),
            sequences=sequences(batch, states),
            rates=recurrence.rates,
            step_biases=recurrence.step_biases,
            skips=recurrence.skips,
            group_size=recurrence.num_heads // recurrence.num_key_heads,
            key_size=recurrence.key_size,
            value_size=recurrence.value_size,
        )
        self._recorder.add(recurrent.scan, arguments, num_tasks=len(out) * recurrence.num_heads)

    def route(self, logits: Tensor, routing: Routing, experts: Tensor, weights: Tensor) -> None:
        self._recorder.add(moe.route, route_arguments(logits, routing, experts, weights), num_tasks=len(logits))

    def dispatch(self, x: Tensor, experts: Tensor, local_experts: range, out: ExpertRows) -> None:
        rows, row_indices, (table, *_) = out
        sorting = moe.SortArgs(
            experts, row_indices, len(rows), local_experts.start, len(local_experts), table, len(table)
        )
        self._recorder.add(moe.sort, sorting, num_tasks=1)
        self._recorder.add(moe.scatter, row_arguments(x, rows, row_indices, None), num_tasks=len(x))

    def combine(self, rows: Tensor, row_indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
        self._recorder.add(moe.combine, row_arguments(out, rows, row_indices, weights), num_tasks=len(out))
