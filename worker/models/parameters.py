"""The decoder's weights, read from a checkpoint and handed to the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from tqdm import trange

from worker.kernels.interface import Kernels
from worker.kernels.operands import Linear, Norm
from worker.models.adapters import check_adapters
from worker.models.cache import LayerCache
from worker.models.inventory import Inventory, embedding_name, has_own_head
from worker.models.layers.block import Layer, load_layer
from worker.models.layers.per_layer_embedding import PerLayerEmbedding
from worker.models.loader import Precision, Projection, WeightLoader
from worker.models.spec.model import Bias, ModelSpec
from worker.models.split import VocabSplit
from worker.weights.lora import Adapter
from worker.weights.matrices import TensorSlice
from worker.weights.reader import Weights


@dataclass(frozen=True)
class Parameters:
    embedding: Linear
    position_embedding: Linear | None
    token_type_embedding: Linear | None
    embedding_norm: Norm | None
    per_layer_embedding: PerLayerEmbedding | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Linear | None

    @property
    def projections(self) -> list[Projection]:
        of_layers = [projection for layer in self.layers for projection in layer.projections]
        return [self.per_layer_embedding.projection, *of_layers] if self.per_layer_embedding else of_layers

    @property
    def adaptable(self) -> list[Projection]:
        """The projections that a LoRA adapter may change, which are all but the routed experts."""
        return [projection for projection in self.projections if not projection.top_k]

    @property
    def caches(self) -> list[LayerCache]:
        return [cache for layer in self.layers for cache in layer.caches]


def load_parameters(
    spec: ModelSpec, weights: Weights, kernels: Kernels, precision: Precision, adapters: Sequence[Adapter] = ()
) -> Parameters:
    """Load the part of a model, and of its LoRA adapters, that belongs to the kernels' shard."""
    inventory = Inventory(spec, weights)
    inventory.check_all_used()
    check_adapters(adapters, inventory.adaptable_names())
    loader = WeightLoader(spec, weights, kernels, precision, adapters)
    parameters = load_without_layers(loader)

    hides_progress = True if kernels.shard.rank else None  # with None, tqdm shows it only on a terminal
    layers: list[Layer] = []
    for index in trange(spec.num_layers, desc="Loading", unit="layer", leave=False, disable=hides_progress):
        layers.append(load_layer(loader, index, layers))
    return replace(parameters, layers=layers)


def load_without_layers(loader: WeightLoader) -> Parameters:
    """Load the embeddings, the final norm and the head."""
    spec = loader.spec
    names = spec.names
    embedding = loader.embedding(embedding_name(spec, loader.weights), spec.hidden_size)
    return Parameters(
        embedding=embedding,
        position_embedding=_load_positions(loader, names.position_embedding) if names.position_embedding else None,
        token_type_embedding=_load_token_types(loader) if spec.num_token_types else None,
        embedding_norm=loader.norm(names.embedding_norm) if names.embedding_norm else None,
        per_layer_embedding=PerLayerEmbedding(loader) if spec.per_layer_size else None,
        layers=[],
        final_norm=loader.norm(names.final_norm) if names.final_norm else None,
        head=_load_head(loader, embedding) if spec.has_head else None,
    )


def _load_head(loader: WeightLoader, embedding: Linear) -> Linear:
    """Load the head. A tied one is the embedding itself, unless it is quantized or has a bias."""
    spec = loader.spec
    weights = loader.weights
    is_tied = not has_own_head(spec, weights)
    has_bias = Bias.HEAD in spec.biases
    if is_tied and not loader.precision.head and not has_bias:
        return embedding

    name = embedding_name(spec, weights) if is_tied else spec.names.head
    split = VocabSplit(spec.vocab_size, loader.shard)
    rows = TensorSlice(torch.tensor(split.ids))
    # The padding repeats the last row. Its logits are dropped.
    padded = TensorSlice(torch.arange(split.padded_size).clamp(max=len(split.ids) - 1))
    weight = padded.of(weights.matrix(name, spec.vocab_size, spec.hidden_size, rows))
    bias = None
    if has_bias:
        bias = padded.take(weights.read(f"{spec.names.head}.bias", spec.vocab_size, part=rows))
    precision = loader.precision
    return loader.prepare(Linear(weight, bias), precision.head, precision.importance.get(spec.names.head))


def _load_positions(loader: WeightLoader, name: str) -> Linear:
    """Load learned position embeddings."""
    spec = loader.spec
    offset = spec.names.position_offset
    table = loader.weights.read(f"{name}.weight", offset + spec.max_positions, spec.hidden_size)
    return loader.prepare(Linear(table[offset:]))


def _load_token_types(loader: WeightLoader) -> Linear:
    spec = loader.spec
    table = loader.weights.read(f"{spec.names.token_type_embedding}.weight", spec.num_token_types, spec.hidden_size)
    return loader.prepare(Linear(table))
