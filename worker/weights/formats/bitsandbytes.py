"""Reads what transformers saves of a model that bitsandbytes has quantized."""

from dataclasses import dataclass
from typing import Any

from worker.weights.bnb import FourBit, from_int8, import_bitsandbytes
from worker.weights.formats.tensor_names import FOUR_BIT_PARTS
from worker.weights.matrices import Matrix
from worker.weights.reader import Weights, check_shape


@dataclass(frozen=True)
class BitsAndBytes:
    name = "bitsandbytes"

    def read(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Matrix | None:
        if f"{name}.SCB" in weights:
            codes = weights.read_shaped(f"{name}.weight", num_outputs, num_inputs)
            absmax = weights.read(f"{name}.SCB", num_outputs)
            return from_int8(codes, absmax)
        state = read_quant_state(weights, name)
        if state is None:
            return None
        check_shape(f"{name}.weight", state.shape, (num_outputs, num_inputs))
        return FourBit.from_quant_state(weights.read_any(f"{name}.weight"), state)


def read_quant_state(weights: Weights, name: str) -> Any:
    """Read a layer's `QuantState`, or return None if it does not have 4 bits."""
    prefix = f"{name}.weight."
    if f"{prefix}absmax" not in weights:
        return None
    parts = {part: weights.read_any(prefix + part) for part in FOUR_BIT_PARTS if prefix + part in weights}
    return import_bitsandbytes().functional.QuantState.from_dict(parts, "cpu")
