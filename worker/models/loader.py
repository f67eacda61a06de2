"""Reads a shard's weights for the layers that ask for them, and puts them on the device in the kernels' layout."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.kernels.interface import Kernels
from worker.kernels.operands import Linear, Norm
from worker.models.adapters import StackedLora, load_lora
from worker.models.cache import CacheKind, LayerCache
from worker.models.slices import WeightSlice
from worker.models.spec.model import Bias, ModelSpec, NormKind
from worker.models.split import VocabSplit
from worker.weights.fp8 import Fp8
from worker.weights.lora import Adapter
from worker.weights.matrices import QUANTIZERS, Matrix, TensorSlice, as_floats, stack
from worker.weights.reader import Weights
from worker.weights.rounding import SCHEMES, quantize
from worker.weights.stacked import StackedExpert, has_stack


class Precision(NamedTuple):
    """The type of float weights, and how they are quantized at load."""

    dtype: torch.dtype
    layers: str | None = None  # a key of `QUANTIZERS`, or None to keep the floats
    head: str | None = None  # likewise
    importance: Mapping[str, Tensor] = {}  # of each input, by the name of a projection or of the head, if measured


@dataclass(eq=False)
class Projection:
    """A linear layer, and where in the checkpoint it comes from."""

    linear: Linear
    pieces: list[WeightSlice]
    is_exact: bool  # it is small and sensitive, as a router is, so it is never rounded
    top_k: int = 0  # in a stack of experts, how many each token goes through
    lora: StackedLora | None = None

    def __post_init__(self) -> None:
        num_rows = sum(piece.shape[0] for piece in self.pieces)
        self.width = num_rows // (self.linear.num_members * self.linear.num_parts)  # of its result

    @property
    def name(self) -> str:
        """The name of its first stored weight. Projections that share it also share their input."""
        return self.pieces[0].name


class WeightLoader:
    """Names are relative to `prefix`. What has been loaded under that is listed in `projections` and `caches`."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        precision: Precision,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.spec = spec
        self.weights = weights
        self.kernels = kernels
        self.shard = kernels.shard
        self.precision = precision
        self.prefix = ""
        self.projections: list[Projection] = []
        self.caches: list[LayerCache] = []
        self._adapters = adapters

    def under(self, prefix: str) -> Self:
        """Return a loader for the names that start with `prefix`."""
        loader = copy.copy(self)
        loader.prefix = f"{prefix}."
        loader.projections = []
        loader.caches = []
        return loader

    def cache(self, kind: CacheKind, shape: tuple[int, ...]) -> LayerCache:
        dtype = torch.float32 if kind is CacheKind.STATE else self.kernels.cache_dtype
        self.caches.append(LayerCache(kind, shape, dtype))
        return self.caches[-1]

    def has_stack(self, name: str) -> bool:
        return has_stack(self.weights, self.prefix + name)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        name = self.prefix + name
        return tuple(self.weights.read_any(name).shape) if name in self.weights else None

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Read a small tensor to the device, as float32."""
        return self._read_tensor(self.prefix + name, shape).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, shape: tuple[int, ...] = (), indices: Tensor | None = None, num_groups: int = 1) -> Norm:
        """Load a norm. `shape` is the stored one, by default the hidden size. `indices` picks from it, flattened."""
        spec = self.spec

        def read(kind: str) -> Tensor:
            tensor = self.tensor(f"{name}.{kind}", *shape or (spec.hidden_size,)).flatten()
            return tensor if indices is None else tensor[indices]

        weight_offset = 1.0 if spec.norm is NormKind.RMS_PLUS_ONE else 0.0
        weight = read("weight") + weight_offset
        bias = read("bias") if Bias.NORM in spec.biases else None
        return Norm(weight, bias, float(spec.norm_eps), centered=spec.norm is NormKind.LAYER, num_groups=num_groups)

    def rms_norm(self, weight: Tensor, num_groups: int = 1) -> Norm:
        """Make an RMSNorm whose weight is not stored in the family's usual way, or not at all."""
        weight = weight.to(self.kernels.device)
        return Norm(weight, None, float(self.spec.norm_eps), centered=False, num_groups=num_groups)

    def projection(
        self,
        pieces: list[WeightSlice],
        bias: Bias = Bias.NONE,
        *,
        is_exact: bool = False,
        top_k: int = 0,
        **options: Any,
    ) -> Projection:
        """Stack slices of stored weights into one projection. `options` are fields of `Linear`."""
        pieces = [piece._replace(name=self.prefix + piece.name) for piece in pieces]
        projection = Projection(Linear(weight=None, **options), pieces, is_exact, top_k)
        self._read_projection(projection, has_bias=bool(bias & self.spec.biases))
        self.projections.append(projection)
        return projection

    def embedding(self, name: str, width: int) -> Linear:
        """Load this shard's rows of a table that has one for each token."""
        split = VocabSplit(self.spec.vocab_size, self.shard)
        rows = TensorSlice(torch.tensor(split.ids))
        weight = self.weights.read(f"{self.prefix}{name}.weight", split.vocab_size, width, part=rows)
        if num_padding_rows := split.padded_size - len(split.ids):
            weight = pad(weight, (0, 0, 0, num_padding_rows))
        return self.prepare(Linear(weight))

    def derived(self, piece: WeightSlice, derive: Callable[[Tensor], Tensor], num_members: int) -> Linear:
        """Make a stack of float layers, whose weight is a function of a stored one."""
        weight = derive(as_floats(self._read_matrix(piece._replace(name=self.prefix + piece.name))))
        return self.prepare(Linear(weight, num_members=num_members, by_head=True))

    def prepare(self, linear: Linear, rounding: str | None = None, importance: Tensor | None = None) -> Linear:
        """Cast float weights and quantize them by `rounding`, then hand the layer to the kernels."""
        weight: Matrix = linear.weight
        if isinstance(weight, Tensor):
            weight = weight.to(self.kernels.device, self.precision.dtype)
            if rounding and importance is not None:
                weight = quantize(weight, SCHEMES[rounding], importance)
            elif rounding:
                weight = QUANTIZERS[rounding](weight)
        if isinstance(weight, Fp8) and self.kernels.name != "cuda":  # the other kernels would widen it to 32 bits
            weight = weight.dequantize().to(self.precision.dtype)
        return self.kernels.prepare(replace(linear, weight=weight))

    def _read_tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.weights.read(name, *shape)

    def _read_projection(self, projection: Projection, has_bias: bool) -> None:
        pieces = projection.pieces
        weight = stack([self._read_matrix(piece) for piece in pieces])
        bias = torch.cat([self._read_bias(piece) for piece in pieces]) if has_bias else None
        linear = replace(projection.linear, weight=weight, bias=bias)
        if projection.is_exact and isinstance(weight, Tensor):
            projection.linear = self.kernels.prepare(linear)
        else:
            importance = self.precision.importance.get(projection.name)
            projection.linear = self.prepare(linear, self.precision.layers, importance)
        if not projection.top_k:
            projection.lora = load_lora(self._adapters, pieces, self.kernels)

    def _read_matrix(self, piece: WeightSlice) -> Matrix:
        name, num_outputs, num_inputs, part, _ = piece
        return self._source(piece).matrix(name, num_outputs, num_inputs, part, transposed=self.spec.names.transposed)

    def _read_bias(self, piece: WeightSlice) -> Tensor:
        bias = self._source(piece).read(f"{piece.name}.bias", piece.num_outputs)
        if not piece.is_row_parallel:
            return piece.part.take(bias)
        # The shards' results are summed, so only the shard with the first inputs adds the bias.
        return bias if piece.part.indices[0] == 0 else torch.zeros_like(bias)

    def _source(self, piece: WeightSlice) -> Weights:
        return StackedExpert(self.weights, piece.name, *piece.member) if piece.member else self.weights
