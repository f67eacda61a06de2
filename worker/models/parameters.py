"""The decoder's weights. A checkpoint's names and layouts are settled here, at load."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import trange

from worker.kernels.interface import Kernels, Linear, Norm
from worker.models.spec import Spec
from worker.models.split import Split
from worker.weights.quantized import SCHEMES, Scheme, quantize
from worker.weights.reader import Part, Weights

HEAD_SCHEME = SCHEMES["int8"]  # at 4 bits, the head would cost more quality than any layer


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear

    @property
    def linears(self) -> list[Linear]:
        return [self.qkv, self.attention_out, self.mlp_in, self.mlp_out]


@dataclass(frozen=True)
class Parameters:
    embedding: Linear
    position_embedding: Linear | None
    layers: list[Layer]
    final_norm: Norm
    head: Linear


def stored_dtype(spec: Spec, weights: Weights) -> torch.dtype:
    name = f"{_embedding_name(spec, weights)}.weight"
    return weights.read(name, spec.vocab_size, spec.hidden_size, part=Part([range(1)])).dtype


def load_parameters(
    spec: Spec, weights: Weights, kernels: Kernels, dtype: torch.dtype, scheme: Scheme | None = None
) -> Parameters:
    """The part that belongs to the kernels' shard."""
    loader, names = _Loader(spec, Split(spec, kernels.shard), weights, kernels, dtype, scheme), spec.names
    embedding_name = _embedding_name(spec, weights)
    embedding, head_name = loader.tokens(embedding_name), embedding_name if spec.tied_head else names.head
    numbers = trange(
        spec.num_layers, desc="Loading", unit="layer", leave=False, disable=bool(kernels.shard.rank) or None
    )
    return Parameters(
        embedding=embedding,
        position_embedding=loader.positions(names.position_embedding) if names.position_embedding else None,
        layers=[loader.layer(index) for index in numbers],
        final_norm=loader.norm(names.final_norm),
        head=embedding if spec.tied_head and not scheme else loader.tokens(head_name, scheme and HEAD_SCHEME),
    )


def _embedding_name(spec: Spec, weights: Weights) -> str:
    """Tied weights are stored once, under either name."""
    names = spec.names
    under_head = spec.tied_head and f"{names.embedding}.weight" not in weights and f"{names.head}.weight" in weights
    return names.head if under_head else names.embedding


@dataclass(frozen=True)
class _Loader:
    spec: Spec
    split: Split
    weights: Weights
    kernels: Kernels
    dtype: torch.dtype
    scheme: Scheme | None

    def layer(self, index: int) -> Layer:
        spec, names, split, num_parts = self.spec, self.spec.names, self.split, 2 if self.spec.gated_mlp else 1
        qkv_names, mlp_names = ([name.format(index) for name in parts] for parts in (names.qkv, names.mlp_in))
        qkv = self._first_of_branch(qkv_names, spec.heads.widths, split.qkv, spec.attention_bias)
        mlp_in = self._first_of_branch(mlp_names, [spec.mlp_size] * num_parts, [[split.mlp]] * num_parts, spec.mlp_bias)
        attention_out = names.attention_out.format(index), spec.heads.widths[0], split.qkv[0], spec.attention_bias
        mlp_out = names.mlp_out.format(index), spec.mlp_size, [split.mlp], spec.mlp_bias
        return Layer(
            attention_norm=self.norm(names.attention_norm.format(index)),
            qkv=self._prepare(qkv, self.scheme),
            attention_out=self._prepare(self._last_of_branch(*attention_out), self.scheme),
            mlp_norm=self.norm(names.mlp_norm.format(index)),
            mlp_in=self._prepare(replace(mlp_in, activation=spec.activation, gated=spec.gated_mlp), self.scheme),
            mlp_out=self._prepare(self._last_of_branch(*mlp_out), self.scheme),
        )

    def tokens(self, name: str, scheme: Scheme | None = None) -> Linear:
        own = self.split.vocabularies[self.kernels.shard.rank]
        weight = self.weights.read(f"{name}.weight", self.spec.vocab_size, self.spec.hidden_size, part=Part([own]))
        if missing := self.split.table_rows - len(own):
            weight = pad(weight, (0, 0, 0, missing))
        return self._prepare(Linear(weight), scheme)

    def positions(self, name: str) -> Linear:
        return self._prepare(
            Linear(self.weights.read(f"{name}.weight", self.spec.max_positions, self.spec.hidden_size))
        )

    def norm(self, name: str) -> Norm:
        spec = self.spec
        bias = self._vector(f"{name}.bias", spec.hidden_size) if spec.layer_norm else None
        weight = self._vector(f"{name}.weight", spec.hidden_size)
        return Norm(weight, bias, float(spec.norm_eps), centered=spec.layer_norm)

    def _first_of_branch(self, names: list[str], widths: list[int], own: list[list[range]], biased: bool) -> Linear:
        """Several projections, stacked. Of each, only the outputs in `own`."""
        if len(names) == 1:  # already stacked in the checkpoint
            offsets = zip(accumulate(widths, initial=0), own, strict=False)
            own = [[range(at + part.start, at + part.stop) for at, ranges in offsets for part in ranges]]
            widths = [sum(widths)]
        parts = list(zip(names, widths, map(Part, own), strict=True))
        weight = torch.cat([self._matrix(name, width, self.spec.hidden_size, part) for name, width, part in parts])
        biases = [self._vector(f"{name}.bias", width, part) for name, width, part in parts if biased]
        return Linear(weight, torch.cat(biases) if biased else None)

    def _last_of_branch(self, name: str, num_inputs: int, own: list[range], biased: bool) -> Linear:
        """The shards' results are summed, so only one adds the bias."""
        size = self.spec.hidden_size
        bias = self._vector(f"{name}.bias", size) if biased and self.kernels.shard.rank == 0 else None
        return Linear(self._matrix(name, size, num_inputs, Part(own, dim=1)), bias)

    def _prepare(self, layer: Linear, scheme: Scheme | None = None) -> Linear:
        weight = layer.weight.to(self.dtype)
        return self.kernels.prepare(replace(layer, weight=quantize(weight, scheme) if scheme else weight))

    def _matrix(self, name: str, outputs: int, inputs: int, part: Part) -> Tensor:
        if self.spec.names.transposed:
            return self.weights.read(f"{name}.weight", inputs, outputs, part=part._replace(dim=1 - part.dim)).T
        return self.weights.read(f"{name}.weight", outputs, inputs, part=part)

    def _vector(self, name: str, size: int, part: Part | None = None) -> Tensor:
        return self.weights.read(name, size, part=part).to(self.kernels.device, self.kernels.dtype, copy=True)
