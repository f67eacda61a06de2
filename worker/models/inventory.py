"""Compares the tensors that a spec needs with those that a checkpoint has, before any is loaded."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from worker.kernels.operands import Linear
from worker.kernels.reference.backend import ReferenceKernels
from worker.models.layers.block import Layer, load_layer
from worker.models.layers.per_layer_embedding import PerLayerEmbedding
from worker.models.loader import Precision, Projection, WeightLoader
from worker.models.slices import WeightSlice
from worker.models.spec.model import Bias, ModelSpec
from worker.weights import stacked
from worker.weights.formats.tensor_names import LAYER_TENSORS, OTHER_TENSORS
from worker.weights.matrices import TensorSlice
from worker.weights.reader import Weights
from worker.weights.unused import TOWERS, refuse_unused


class Inventory(WeightLoader):
    """A dry run of loading the whole model, which reads no weights and notes their names."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__(spec, weights, ReferenceKernels(torch.device("cpu"), torch.float32), Precision(torch.float32))
        self.all_projections: list[Projection] = []
        self._format_name = weights.format.name if weights.format else ""
        self._names: set[str] = set()  # of every tensor that would be read, if the checkpoint has it

        names = spec.names
        self._note_layer(names.head, has_bias=Bias.HEAD in spec.biases)
        for table in filter(None, [names.embedding, names.position_embedding, names.token_type_embedding]):
            self._names.add(f"{table}.weight")
        for norm in filter(None, [names.embedding_norm, names.final_norm]):
            self.norm(norm)
        if spec.per_layer_size:
            PerLayerEmbedding(self)
        layers: list[Layer] = []
        for index in range(spec.num_layers):
            layers.append(load_layer(self, index, layers))

    def check_all_used(self) -> None:
        """Refuse a checkpoint that has tensors which the decoder would drop."""
        weights = self.weights
        used = {weights.stored_name(name) for name in self._names if name in weights}
        unused = set(weights) - used - self.spec.tower_tensors
        refuse_unused(unused, weights, [*TOWERS, *OTHER_TENSORS.get(self._format_name, ()), *self.spec.spare_tensors])

    def stored_dtype(self) -> torch.dtype:
        """Find the narrowest type that holds the embedding, the head and every projection exactly."""
        spec = self.spec
        embedding_weight = f"{embedding_name(spec, self.weights)}.weight"
        first_row = TensorSlice(torch.arange(1))
        embedding = self.weights.read(embedding_weight, spec.vocab_size, spec.hidden_size, part=first_row)
        names = {f"{spec.names.head}.weight"}
        for projection in self.all_projections:
            if not projection.is_exact:  # which keeps its own type
                names.update(piece.name if piece.member else f"{piece.name}.weight" for piece in projection.pieces)
        return reduce(torch.promote_types, filter(None, map(self.weights.float_dtype, names)), embedding.dtype)

    def adaptable_names(self) -> set[str]:
        """Name the projections that a LoRA adapter may change, which are all but the routed experts."""
        dense = [projection for projection in self.all_projections if not projection.top_k]
        return {piece.name for projection in dense for piece in projection.pieces}

    def embedding(self, name: str, width: int) -> Linear:
        self._names.add(f"{self.prefix}{name}.weight")
        return Linear(weight=None)

    def derived(self, piece: WeightSlice, derive: Callable[[Tensor], Tensor], num_members: int) -> Linear:
        self._note_layer(self.prefix + piece.name, has_bias=False)
        return Linear(weight=None)

    def _read_tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._names.add(name)
        return torch.zeros(shape)

    def _read_projection(self, projection: Projection, has_bias: bool) -> None:
        self.all_projections.append(projection)
        for piece in projection.pieces:
            if piece.member:
                endings = [ending for plain, ending in stacked.ENDINGS.items() if has_bias or plain != ".bias"]
                self._names.update(piece.name + ending for ending in endings)
            else:
                self._note_layer(piece.name, has_bias)

    def _note_layer(self, name: str, has_bias: bool) -> None:
        self._names.update(f"{name}.{ending}" for ending in ("weight", *LAYER_TENSORS.get(self._format_name, ())))
        if has_bias:
            self._names.add(f"{name}.bias")


def embedding_name(spec: ModelSpec, weights: Weights) -> str:
    """Find the embedding. Tied weights are stored once, under either name."""
    names = spec.names
    under_head = spec.tied_head and f"{names.embedding}.weight" not in weights and f"{names.head}.weight" in weights
    return names.head if under_head else names.embedding


def has_own_head(spec: ModelSpec, weights: Weights) -> bool:
    """Tell whether the head differs from the embedding. Training may have untied it, whatever the config says."""
    head = spec.names.head
    is_quantized = f"{head}.qweight" in weights or f"{head}.weight_packed" in weights
    if is_quantized or not spec.tied_head:
        return True
    embedding = embedding_name(spec, weights)
    return f"{head}.weight" in weights and not weights.are_equal(f"{head}.weight", f"{embedding}.weight")
