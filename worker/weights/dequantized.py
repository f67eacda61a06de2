"""A vision tower's tensors as floats, since transformers' modules run it and do not take our quantized layouts."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from common.errors import StartupError
from worker.weights.formats.bitsandbytes import read_quant_state
from worker.weights.formats.tensor_names import LAYER_TENSORS
from worker.weights.matrices import TensorSlice, as_floats
from worker.weights.reader import Weights

PACKED_ENDINGS = "qweight", "weight_packed"


class DequantizedTower(Weights):
    """Shows only the tower's tensors. A quantized layer has a `weight` of floats, and none of its format's tensors."""

    def __init__(self, weights: Weights, is_in_tower: Callable[[str], bool]) -> None:
        super().__init__(files=[])
        self._weights = weights
        format_name = weights.format.name if weights.format else ""
        names = [name for name in weights if is_in_tower(name)]
        for name in names:
            layer, _, ending = name.rpartition(".")
            if ending in PACKED_ENDINGS:
                raise StartupError(
                    f"the vision tower's {layer} is packed as {format_name}: use a checkpoint whose tower is floats"
                )

        endings = LAYER_TENSORS.get(format_name, ())
        layers = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
        of_format = {f"{layer}.{ending}" for layer in layers for ending in endings}
        self._names = [name for name in names if name not in of_format]

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def read_any(self, name: str) -> Tensor:
        weights = self._weights
        layer, _, ending = name.rpartition(".")
        if not weights.format or ending != "weight":
            return weights.read_any(name)

        if state := read_quant_state(weights, layer):  # its codes are stored as one column
            num_outputs, num_inputs = state.shape
        elif weights.float_dtype(name) is None:
            num_outputs, num_inputs = weights.read_any(name).shape
        else:
            return weights.read_any(name)
        return as_floats(weights.matrix(layer, num_outputs, num_inputs, TensorSlice(torch.arange(num_outputs))))
