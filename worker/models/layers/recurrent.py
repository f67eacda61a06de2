"""The mixers that keep a state of a fixed size in place of a KV cache: gated delta networks, Mamba-2 and LFM2's."""

from dataclasses import replace

import torch
from torch import Tensor

from worker.kernels.operands import Activation, Convolution, Norm, Recurrence, ScanInputs
from worker.models.cache import CacheKind
from worker.models.forward_pass import ForwardPass
from worker.models.loader import WeightLoader
from worker.models.slices import column_parallel, fused_rows, row_parallel
from worker.models.spec.mixers import GatedDeltaNetSpec, LinearAttentionSpec, Mamba2Spec, ShortConvSpec
from worker.models.spec.model import Bias
from worker.models.split import HeadSplit, ShardedNorm, partition, rows_of_heads

L2_NORM_EPS = 1e-6


class CausalConv:
    """A short convolution over some of a stored one's channels."""

    def __init__(
        self, loader: WeightLoader, name: str, width: int, channels: Tensor, num_taps: int, activation: Activation
    ) -> None:
        weight = loader.tensor(f"{name}.weight", width, 1, num_taps)[channels, 0].T.contiguous()
        has_bias = Bias.CONVOLUTION in loader.spec.biases
        bias = loader.tensor(f"{name}.bias", width)[channels] if has_bias else torch.zeros_like(weight[0])
        self._convolution = Convolution(weight, bias, activation)
        self._cache = loader.cache(CacheKind.STATE, (num_taps - 1, len(channels)))

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        out = run.buffer("convolved", x.shape[1])
        states = run.memory.caches[self._cache]
        run.with_sequences(lambda batch: run.kernels.convolve(x, self._convolution, batch, states, out))
        return out


class LinearAttention:
    """What a gated delta network and Mamba-2 have in common: their heads, the recurrence and the output projection."""

    def __init__(self, spec: LinearAttentionSpec, loader: WeightLoader, has_skips: bool) -> None:
        module = loader.spec.names.recurrent
        split = HeadSplit(spec.num_heads, spec.num_key_heads, loader.shard)
        self._heads = torch.tensor(split.heads)
        self._key_width = spec.num_key_heads * spec.key_size
        self._value_width = spec.num_heads * spec.value_size
        self._key_rows = rows_of_heads(split.kv_heads, spec.key_size)
        self._value_rows = rows_of_heads(split.heads, spec.value_size)

        def by_head(name: str) -> Tensor:
            return loader.tensor(f"{module}.{name}", spec.num_heads)[self._heads]

        rates = by_head("A_log").exp()
        self._recurrence = Recurrence(
            num_heads=len(split.heads),
            num_key_heads=len(split.kv_heads),
            key_size=spec.key_size,
            value_size=spec.value_size,
            rates=rates,
            step_biases=by_head("dt_bias"),
            skips=by_head("D") if has_skips else torch.zeros_like(rates),
        )
        self._cache = loader.cache(CacheKind.STATE, loader.kernels.state_shape(self._recurrence))
        out = row_parallel(f"{module}.out_proj", loader.spec.hidden_size, self._value_width, self._value_rows)
        self.out_projection = loader.projection(out, Bias.RECURRENT)

    def _scan(self, run: ForwardPass, inputs: ScanInputs) -> Tensor:
        out = run.buffer("attended", len(self._value_rows))
        states = run.memory.caches[self._cache]
        run.with_sequences(lambda batch: run.kernels.scan(inputs, self._recurrence, batch, states, out))
        return out


class GatedDeltaNet(LinearAttention):
    def __init__(self, spec: GatedDeltaNetSpec, loader: WeightLoader) -> None:
        super().__init__(spec, loader, has_skips=False)
        module = loader.spec.names.recurrent
        hidden_size = loader.spec.hidden_size

        # The queries, keys, values and output gates, and then each head's beta and step.
        widths = [self._key_width, self._key_width, self._value_width, self._value_width]
        rows = [self._key_rows, self._key_rows, self._value_rows, self._value_rows]
        if spec.is_grouped:
            num_groups = spec.num_key_heads
            pieces = column_parallel([f"{module}.in_proj_qkvz"], widths, hidden_size, rows, num_groups)
            per_head_names = [f"{module}.in_proj_ba"]
        else:
            num_groups = 1
            pieces = column_parallel([f"{module}.in_proj_qkv"], widths[:3], hidden_size, rows[:3])
            pieces += column_parallel([f"{module}.in_proj_z"], widths[3:], hidden_size, rows[3:])
            per_head_names = [f"{module}.in_proj_b", f"{module}.in_proj_a"]
        per_head = column_parallel(per_head_names, [spec.num_heads] * 2, hidden_size, [self._heads] * 2, num_groups)
        self._in_projection = loader.projection(pieces)
        self._betas_and_steps = loader.projection(per_head, is_exact=True)
        self._qkv_widths = [len(part) for part in rows[:3]]

        channels = fused_rows(widths[:3], rows[:3])
        self._conv = CausalConv(loader, f"{module}.conv1d", sum(widths[:3]), channels, spec.num_taps, Activation.SILU)

        # Each query and key gets a length of 1, and a query is then scaled as in attention.
        factors = torch.tensor([1 / spec.key_size, spec.key_size**-0.5]).repeat_interleave(len(self._key_rows))
        l2_norm = loader.rms_norm(factors, num_groups=2 * self._recurrence.num_key_heads)
        self._qk_norm = replace(l2_norm, eps=L2_NORM_EPS / spec.key_size)
        out_weight = loader.tensor(f"{module}.norm.weight", spec.value_size).repeat(len(self._heads))
        self._out_norm = loader.rms_norm(out_weight, num_groups=len(self._heads))

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        qkv, gates = run.linear(x, self._in_projection, "qkv").tensor_split([sum(self._qkv_widths)], dim=1)
        betas, steps = run.linear(x, self._betas_and_steps, "betas and steps").chunk(2, dim=1)
        qkv = self._conv.forward(run, qkv)
        run.norm_in_place(qkv[:, : sum(self._qkv_widths[:2])], self._qk_norm)
        queries, keys, values = qkv.split_with_sizes(self._qkv_widths, dim=1)

        y = self._scan(run, ScanInputs(queries, keys, values, steps, betas))
        run.norm_in_place(y, self._out_norm)
        run.kernels.gate(y, gates, Activation.SILU, y)
        return y


class Mamba2(LinearAttention):
    def __init__(self, spec: Mamba2Spec, loader: WeightLoader) -> None:
        super().__init__(spec, loader, has_skips=True)
        module = loader.spec.names.recurrent

        # The output gates, the values, keys and queries (x, B and C), and each head's step.
        widths = [self._value_width, self._value_width, self._key_width, self._key_width, spec.num_heads]
        rows = [self._value_rows, self._value_rows, self._key_rows, self._key_rows, self._heads]
        pieces = column_parallel([f"{module}.in_proj"], widths, loader.spec.hidden_size, rows)
        self._in_projection = loader.projection(pieces, Bias.RECURRENT)
        self._conv_widths = [len(part) for part in rows[1:4]]

        channels = fused_rows(widths[1:4], rows[1:4])
        self._conv = CausalConv(loader, f"{module}.conv1d", sum(widths[1:4]), channels, spec.num_taps, Activation.SILU)

        norm = loader.rms_norm(loader.tensor(f"{module}.norm.weight", self._value_width)[self._value_rows])
        self._out_norm: Norm | ShardedNorm
        if spec.num_key_heads % loader.shard.count:
            self._out_norm = ShardedNorm(norm, self._value_rows, self._value_width, num_groups=spec.num_key_heads)
        else:
            self._out_norm = replace(norm, num_groups=spec.num_key_heads // loader.shard.count)

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        widths = [len(self._value_rows), sum(self._conv_widths), len(self._heads)]
        gates, conv_inputs, steps = run.linear(x, self._in_projection, "qkv").split_with_sizes(widths, dim=1)
        values, keys, queries = self._conv.forward(run, conv_inputs).split_with_sizes(self._conv_widths, dim=1)

        y = self._scan(run, ScanInputs(queries, keys, values, steps))
        run.kernels.gate(y, gates, Activation.SILU, y)
        run.norm_in_place(y, self._out_norm)
        return y


class ShortConv:
    def __init__(self, spec: ShortConvSpec, loader: WeightLoader) -> None:
        module = loader.spec.names.recurrent
        width = loader.spec.hidden_size
        channels = torch.tensor(partition(width, loader.shard))
        pieces = column_parallel([f"{module}.in_proj"], [width] * 3, width, [channels] * 3)
        self._in_projection = loader.projection(pieces, Bias.RECURRENT)
        self._conv = CausalConv(loader, f"{module}.conv", width, channels, spec.num_taps, Activation.NONE)
        out = row_parallel(f"{module}.out_proj", width, width, channels)
        self.out_projection = loader.projection(out, Bias.RECURRENT)

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        in_gates, out_gates, values = run.linear(x, self._in_projection, "qkv").chunk(3, dim=1)
        run.kernels.gate(values, in_gates, Activation.NONE, values)
        y = self._conv.forward(run, values)
        run.kernels.gate(y, out_gates, Activation.NONE, y)
        return y
