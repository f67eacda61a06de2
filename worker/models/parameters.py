"""The decoder's weights. A checkpoint's names and layouts are settled here, at load."""

from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import trange

from worker.kernels.interface import Activation, Kernels, Linear, Norm
from worker.models.spec import Spec
from worker.weights.quantized import SCHEMES, Scheme, quantize
from worker.weights.reader import Weights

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
    return weights.read(f"{_embedding_name(spec, weights)}.weight", spec.vocab_size, spec.hidden_size).dtype


def load_parameters(
    spec: Spec, weights: Weights, kernels: Kernels, dtype: torch.dtype, scheme: Scheme | None = None
) -> Parameters:
    loader, names = _Loader(spec, weights, kernels, dtype, scheme), spec.names
    embedding_name, positions = _embedding_name(spec, weights), names.position_embedding
    embedding = loader.table(embedding_name, spec.vocab_size)
    head_name = embedding_name if spec.tied_head else names.head
    return Parameters(
        embedding=embedding,
        position_embedding=loader.table(positions, spec.max_positions) if positions else None,
        layers=[
            loader.layer(index)
            for index in trange(spec.num_layers, desc="Loading", unit="layer", leave=False, disable=None)
        ],
        final_norm=loader.norm(names.final_norm),
        head=embedding
        if spec.tied_head and not scheme
        else loader.table(head_name, spec.vocab_size, scheme and HEAD_SCHEME),
    )


def _embedding_name(spec: Spec, weights: Weights) -> str:
    """Tied weights are stored once, under either name."""
    names = spec.names
    under_head = spec.tied_head and f"{names.embedding}.weight" not in weights and f"{names.head}.weight" in weights
    return names.head if under_head else names.embedding


@dataclass(frozen=True)
class _Loader:
    spec: Spec
    weights: Weights
    kernels: Kernels
    dtype: torch.dtype
    scheme: Scheme | None

    def layer(self, index: int) -> Layer:
        spec, names = self.spec, self.spec.names
        hidden, attended = spec.hidden_size, spec.heads.widths[0]
        mlp_widths = [spec.mlp_size] * (2 if spec.gated_mlp else 1)

        def linear(
            parts: tuple[str, ...], widths: list[int], inputs: int, biased: bool, activation: Activation | None = None
        ) -> Linear:
            if len(parts) == 1:  # already fused in the checkpoint
                widths = [sum(widths)]
            named = [(part.format(index), width) for part, width in zip(parts, widths, strict=True)]
            weight = torch.cat([self._projection(name, width, inputs) for name, width in named])
            bias = torch.cat([self._vector(f"{name}.bias", width) for name, width in named]) if biased else None
            gated = activation is not None and spec.gated_mlp
            stored = quantize(weight, self.scheme) if self.scheme else weight
            return self.kernels.prepare(Linear(stored, bias, activation or Activation.NONE, gated))

        return Layer(
            attention_norm=self.norm(names.attention_norm.format(index)),
            qkv=linear(names.qkv, spec.heads.widths, hidden, spec.attention_bias),
            attention_out=linear((names.attention_out,), [hidden], attended, spec.attention_bias),
            mlp_norm=self.norm(names.mlp_norm.format(index)),
            mlp_in=linear(names.mlp_in, mlp_widths, hidden, spec.mlp_bias, spec.activation),
            mlp_out=linear((names.mlp_out,), [hidden], spec.mlp_size, spec.mlp_bias),
        )

    def table(self, name: str, num_rows: int, scheme: Scheme | None = None) -> Linear:
        weight = self.weights.read(f"{name}.weight", num_rows, self.spec.hidden_size)
        return self.kernels.prepare(Linear(quantize(weight, scheme) if scheme else weight.to(self.dtype)))

    def norm(self, name: str) -> Norm:
        spec = self.spec
        bias = self._vector(f"{name}.bias", spec.hidden_size) if spec.layer_norm else None
        weight = self._vector(f"{name}.weight", spec.hidden_size)
        return Norm(weight, bias, float(spec.norm_eps), centered=spec.layer_norm)

    def _projection(self, name: str, outputs: int, inputs: int) -> Tensor:
        if self.spec.names.transposed:
            return self.weights.read(f"{name}.weight", inputs, outputs).T.to(self.dtype)
        return self.weights.read(f"{name}.weight", outputs, inputs).to(self.dtype)

    def _vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(name, size).to(self.kernels.device, self.kernels.dtype, copy=True)
