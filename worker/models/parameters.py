"""The decoder's weights, read from a checkpoint and handed to the kernels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import trange

from worker.kernels.interface import Kernels, Linear, Norm
from worker.models.layout import Layout, Piece
from worker.models.spec import Bias, NormKind, QkNorm, Spec
from worker.models.split import Split
from worker.weights.quantized import SCHEMES, Scheme, quantize
from worker.weights.reader import Part, Weights

HEAD_SCHEME = SCHEMES["int8"]  # at 4 bits, the head would cost more quality than any layer


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    qk_norms: list[Norm]  # none, or one for the queries and one for the keys
    attention_out: Linear
    after_attention_norm: Norm | None
    mlp_norm: Norm | None
    router: Linear | None
    mlp_in: Linear
    mlp_out: Linear
    after_mlp_norm: Norm | None

    @property
    def linears(self) -> list[Linear]:
        return [self.qkv, self.attention_out, self.mlp_in, self.mlp_out]


@dataclass(frozen=True)
class Parameters:
    embedding: Linear
    position_embedding: Linear | None
    embedding_norm: Norm | None
    layers: list[Layer]
    final_norm: Norm
    head: Linear


def stored_dtype(spec: Spec, weights: Weights) -> torch.dtype:
    name = f"{_embedding_name(spec, weights)}.weight"
    return weights.read(name, spec.vocab_size, spec.hidden_size, part=Part(torch.arange(1))).dtype


def load_parameters(
    spec: Spec, weights: Weights, kernels: Kernels, dtype: torch.dtype, scheme: Scheme | None = None
) -> Parameters:
    """The part that belongs to the kernels' shard."""
    loader, names = _Loader(spec, Layout(spec, Split(spec, kernels.shard)), weights, kernels, dtype, scheme), spec.names
    embedding_name, head_bias = _embedding_name(spec, weights), f"{names.head}.bias" * (Bias.HEAD in spec.biases)
    is_tied = spec.tied_head and not _has_other_head(spec, weights, embedding_name)
    embedding = head = loader.tokens(embedding_name)
    if scheme or head_bias or not is_tied:
        head = loader.tokens(embedding_name if is_tied else names.head, head_bias, scheme and HEAD_SCHEME)
    numbers = trange(
        spec.num_layers, desc="Loading", unit="layer", leave=False, disable=bool(kernels.shard.rank) or None
    )
    return Parameters(
        embedding=embedding,
        position_embedding=loader.positions(names.position_embedding) if names.position_embedding else None,
        embedding_norm=loader.norm(names.embedding_norm) if names.embedding_norm else None,
        layers=[loader.layer(index) for index in numbers],
        final_norm=loader.norm(names.final_norm),
        head=head,
    )


def _has_other_head(spec: Spec, weights: Weights, embedding_name: str) -> bool:
    """Training may have untied it, whatever the config says."""
    head, embedding = f"{spec.names.head}.weight", f"{embedding_name}.weight"
    return head in weights and not torch.equal(weights.read_any(head)[::64], weights.read_any(embedding)[::64])


def _embedding_name(spec: Spec, weights: Weights) -> str:
    """Tied weights are stored once, under either name."""
    names = spec.names
    under_head = spec.tied_head and f"{names.embedding}.weight" not in weights and f"{names.head}.weight" in weights
    return names.head if under_head else names.embedding


@dataclass(frozen=True)
class _Loader:
    spec: Spec
    layout: Layout
    weights: Weights
    kernels: Kernels
    dtype: torch.dtype
    scheme: Scheme | None

    def layer(self, index: int) -> Layer:
        spec, names, pieces, experts = (
            self.spec,
            self.spec.names,
            self.layout.pieces(index),
            self.spec.experts_of(index),
        )

        def norm(name: str | None) -> Norm | None:
            return self.norm(self.layout.name(index, name)) if name else None

        def linear(role: str, bias: Bias, **changes: object) -> Linear:
            return self._prepare(replace(self._stack(pieces[role], bias in spec.biases), **changes), self.scheme)  # type: ignore[arg-type]

        router, num_members = self.layout.name(index, f"{names.router}.weight"), experts.count if experts else 1
        return Layer(
            attention_norm=norm(names.attention_norm),
            qkv=linear("qkv", Bias.QKV),
            qk_norms=[self._qk_norm(index, which) for which in range(2 if spec.qk_norm else 0)],
            attention_out=linear("attention_out", Bias.ATTENTION_OUT),
            after_attention_norm=norm(names.after_attention_norm),
            mlp_norm=norm(names.mlp_norm),
            router=self._prepare(Linear(self.weights.read(router, num_members, spec.hidden_size))) if experts else None,
            mlp_in=linear(
                "mlp_in", Bias.MLP, activation=spec.activation, gated=spec.gated_mlp, num_members=num_members
            ),
            mlp_out=linear("mlp_out", Bias.MLP, num_members=num_members),
            after_mlp_norm=norm(names.after_mlp_norm),
        )

    def tokens(self, name: str, bias_name: str = "", scheme: Scheme | None = None) -> Linear:
        spec, split = self.spec, self.layout.split
        own = split.vocabularies[self.kernels.shard.rank]
        part, missing = Part(torch.arange(own.start, own.stop)), split.table_rows - len(own)
        weight = self.weights.read(f"{name}.weight", spec.vocab_size, spec.hidden_size, part=part)
        bias = pad(self.weights.read(bias_name, spec.vocab_size, part=part), (0, missing)) if bias_name else None
        return self._prepare(Linear(pad(weight, (0, 0, 0, missing)) if missing else weight, bias), scheme)

    def positions(self, name: str) -> Linear:
        spec, offset = self.spec, self.spec.names.position_offset
        table = self.weights.read(f"{name}.weight", offset + spec.max_positions, spec.hidden_size)
        return self._prepare(Linear(table[offset:]))

    def norm(self, name: str, shape: tuple[int, ...] = (), rows: Tensor | None = None, num_groups: int = 1) -> Norm:
        spec = self.spec

        def read(kind: str) -> Tensor:
            stored = self.weights.read(f"{name}.{kind}", *shape or [spec.hidden_size]).flatten()
            return (stored if rows is None else stored[rows]).to(self.kernels.device, torch.float32, copy=True)

        weight = read("weight") + float(spec.norm is NormKind.RMS_PLUS_ONE)
        bias = read("bias") if Bias.NORM in spec.biases else None
        return Norm(weight, bias, float(spec.norm_eps), spec.norm is NormKind.LAYER, num_groups)

    def _qk_norm(self, layer: int, which: int) -> Norm:
        size, width, rows = self.spec.heads.size, self.spec.heads.widths[which], self.layout.qkv_rows[which]
        name = self.layout.name(layer, self.spec.names.qk_norms[which])
        if self.spec.qk_norm is QkNorm.WHOLE:
            return self.norm(name, (width,), rows)
        if self.spec.qk_norm is QkNorm.PER_HEAD:
            return self.norm(name, (width // size, size), rows, len(rows) // size)
        return self.norm(name, (size,), rows % size, len(rows) // size)

    def _stack(self, pieces: list[Piece], biased: bool) -> Linear:
        weights = [self._matrix(piece) for piece in pieces]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        by_columns = pieces[0].part.dim == 1
        if not biased or (by_columns and self.kernels.shard.rank):  # the shards' results are summed, so one adds it
            return Linear(weight)
        parts = [(f"{name}.bias", size, None if by_columns else part) for name, size, _, part in pieces]
        return Linear(weight, torch.cat([self.weights.read(name, size, part=part) for name, size, part in parts]))

    def _matrix(self, piece: Piece) -> Tensor:
        name, outputs, inputs, part = piece
        if self.spec.names.transposed:
            return self.weights.read(f"{name}.weight", inputs, outputs, part=part._replace(dim=1 - part.dim)).T
        return self.weights.read(f"{name}.weight", outputs, inputs, part=part)

    def _prepare(self, layer: Linear, scheme: Scheme | None = None) -> Linear:
        weight = layer.weight.to(self.dtype)
        return self.kernels.prepare(replace(layer, weight=quantize(weight, scheme) if scheme else weight))
