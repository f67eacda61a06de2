"""The dense MLP."""

from typing import Any

import torch
from torch import Tensor

from worker.models.forward_pass import ForwardPass
from worker.models.loader import WeightLoader
from worker.models.slices import WeightSlice, column_parallel, row_parallel
from worker.models.spec.model import Bias, ModelSpec
from worker.models.spec.names import MlpNames
from worker.models.split import partition


class Mlp:
    def __init__(self, size: int, names: MlpNames, loader: WeightLoader) -> None:
        spec = loader.spec
        gate_and_up, down = mlp_pieces(spec, names, size, spec.hidden_size, partition(size, loader.shard))
        self._gate_and_up = loader.projection(gate_and_up, Bias.MLP, **activation_options(spec))
        self.out_projection = loader.projection(down, Bias.MLP)

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        return run.linear(x, self._gate_and_up, "intermediate")


def mlp_pieces(
    spec: ModelSpec, names: MlpNames, size: int, width: int, part: range, is_interleaved: bool = False
) -> tuple[list[WeightSlice], list[WeightSlice]]:
    """Slice a `part` of an MLP's intermediate `size`, in the gate and up projections and in the down projection."""
    indices = torch.arange(part.start, part.stop)
    num_projections = 2 if spec.gated_mlp else 1
    num_groups = size if is_interleaved else 1
    rows = [indices] * num_projections
    gate_and_up = column_parallel(names.gate_and_up, [size] * num_projections, width, rows, num_groups)
    return gate_and_up, row_parallel(names.down, width, size, indices)


def activation_options(spec: ModelSpec) -> dict[str, Any]:
    """Return the fields of `Linear` by which an MLP's first layer applies the activation and the gate."""
    return {"activation": spec.activation, "gated": spec.gated_mlp, "limit": spec.activation_limit}
