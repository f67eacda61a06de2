"""What transformers saves of a model that bitsandbytes has quantized."""

from dataclasses import dataclass

from worker.weights.bnb import FourBit, from_int8, library
from worker.weights.matrices import Matrix
from worker.weights.reader import Weights, check_shape


@dataclass(frozen=True)
class BitsAndBytes:
    name = "bitsandbytes"

    def read(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Matrix | None:
        if f"{name}.SCB" in weights:
            codes = weights.shaped(f"{name}.weight", num_outputs, num_inputs)
            return from_int8(codes, weights.read(f"{name}.SCB", num_outputs))
        if f"{name}.weight.absmax" not in weights:
            return None
        prefix = weights.stored_name(f"{name}.weight") + "."
        parts = {own.removeprefix(prefix): weights.read_any(own) for own in weights if own.startswith(prefix)}
        state = library().functional.QuantState.from_dict(parts, "cpu")
        check_shape(f"{name}.weight", state.shape, (num_outputs, num_inputs))
        return FourBit.of(weights.read_any(f"{name}.weight"), state)
