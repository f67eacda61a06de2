"""Gemma 4's per-layer embeddings: each token has a short further embedding for each layer, which that layer gates in.

The projections are small, so every shard has all of them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from worker.kernels.operands import Activation
from worker.models.forward_pass import ForwardPass
from worker.models.loader import WeightLoader
from worker.models.slices import replicated

BUFFER = "per-layer inputs"
MIX = 0.5**0.5  # of each of the two terms


class PerLayerEmbedding:
    """Computes all layers' inputs at the start of a pass, from a table and from a projection of the main embedding."""

    def __init__(self, loader: WeightLoader) -> None:
        spec = loader.spec
        size = spec.per_layer_size
        width = spec.num_layers * size
        loader = loader.under(spec.names.embedding.rpartition(".")[0])
        self._table = loader.embedding("embed_tokens_per_layer", width)
        self._table_scale = size**0.5 * MIX
        self.projection = loader.projection(replicated("per_layer_model_projection", width, spec.hidden_size))
        self._projection_scale = spec.hidden_size**-0.5
        norm = loader.norm("per_layer_projection_norm", (size,), torch.arange(width) % size, spec.num_layers)
        self._norm = replace(norm, weight=norm.weight * MIX)

    def forward(self, run: ForwardPass) -> None:
        kernels = run.kernels
        inputs = run.buffer(BUFFER, self.projection.width)
        kernels.embed(run.batch.tokens, self._table, inputs)
        kernels.all_reduce(inputs)
        kernels.scale(inputs, self._table_scale, inputs)

        projected = run.linear(run.hidden, self.projection, "projected embedding")
        kernels.scale(projected, self._projection_scale, projected)
        kernels.norm(projected, self._norm, inputs, add=True)


class PerLayerInput:
    """The branch that adds one layer's input to the residual stream."""

    AFTER_NORM = "post_per_layer_input_norm"
    out_projection = None

    def __init__(self, index: int, loader: WeightLoader) -> None:
        spec = loader.spec
        size = spec.per_layer_size
        self._all_layers_width = spec.num_layers * size
        self._columns = slice(index * size, (index + 1) * size)
        gate = replicated("per_layer_input_gate", size, spec.hidden_size)
        self._gate = loader.projection(gate, activation=spec.activation)
        self._projection = loader.projection(replicated("per_layer_projection", spec.hidden_size, size))

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        inputs = run.kept_rows(run.memory.rows(BUFFER, self._all_layers_width), f"kept {BUFFER}")
        y = run.linear(x, self._gate, "intermediate")
        run.kernels.gate(y, inputs[:, self._columns], Activation.NONE, y)
        return run.linear(y, self._projection, "branch")
