"""Named tensors from safetensors files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from common.checkpoints.tensor_names import unwrapped
from common.errors import StartupError
from worker.weights.matrices import Matrix, TensorSlice
from worker.weights.safetensors_file import FLOATS_BY_NAME, StoredTensor, list_tensors

FLOAT_DTYPES = tuple(FLOATS_BY_NAME.values())


class Format(Protocol):
    """A way in which checkpoints store quantized layers."""

    @property
    def name(self) -> str: ...

    def read(self, weights: "Weights", name: str, num_outputs: int, num_inputs: int) -> Matrix | None:
        """Read a layer's weight, or return None if it was left as floats."""


class Weights:
    """A checkpoint's tensors, read one at a time."""

    format: Format | None = None

    def __init__(self, files: Sequence[Path]) -> None:
        self._locations: dict[str, StoredTensor] = {}
        for file in files:
            for name, location in list_tensors(file).items():
                self._add(unwrapped(name), location)

    def __contains__(self, name: str) -> bool:
        return self._locate(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def read(self, name: str, *shape: int, part: TensorSlice | None = None) -> Tensor:
        """Read a tensor of floats, or a part of it. `shape` is the one that the whole tensor must have."""
        stored = self.read_any(name)
        if stored.dtype not in FLOAT_DTYPES:
            raise StartupError(
                f"tensor {name} is {stored.dtype}: that is neither floats nor a quantized format that we read"
            )
        check_shape(name, stored.shape, shape)
        return part.take(stored) if part else stored

    def matrix(
        self, name: str, num_outputs: int, num_inputs: int, part: TensorSlice, *, transposed: bool = False
    ) -> Matrix:
        """Read part of a layer's weight, quantized or not. With `transposed`, floats are `[inputs, outputs]`."""
        if self.format:
            quantized = self.format.read(self, name, num_outputs, num_inputs)
            if quantized is not None:
                return part.of(quantized)
        return self._float_matrix(name, num_outputs, num_inputs, part, transposed)

    def read_shaped(self, name: str, *shape: int) -> Tensor:
        """Read a tensor of any dtype, which must have this shape."""
        stored = self.read_any(name)
        check_shape(name, stored.shape, shape)
        return stored

    def read_any(self, name: str) -> Tensor:
        """Read a tensor of any dtype and shape."""
        location = self._locate(name)
        if location is None:
            raise missing_tensor(name)
        return location.read()

    def stored_name(self, name: str) -> str:
        """Give a tensor's name in this checkpoint. One saved without its head lacks `model.` or `transformer.`."""
        return name if name in self._locations else name.partition(".")[2]

    def float_dtype(self, name: str) -> torch.dtype | None:
        """Give the type in which a tensor is stored, or None if it is not stored as plain floats."""
        location = self._locate(name)
        return FLOATS_BY_NAME.get(location.dtype) if location else None

    def are_equal(self, name: str, other: str) -> bool:
        """Compare two tensors in full."""
        return name == other or _are_equal(self.read_any(name), self.read_any(other))

    def _add(self, name: str, location: StoredTensor) -> None:
        first = self._locations.setdefault(name, location)
        if first != location and not _are_equal(first.read(), location.read()):
            raise StartupError(
                f"{first.name} in {first.file.name} and {location.name} in {location.file.name} are two versions "
                "of one tensor: remove one"
            )

    def _locate(self, name: str) -> StoredTensor | None:
        return self._locations.get(self.stored_name(name))

    def _float_matrix(
        self, name: str, num_outputs: int, num_inputs: int, part: TensorSlice, transposed: bool
    ) -> Tensor:
        if transposed:
            transposed_part = part._replace(dim=1 - part.dim)
            return self.read(f"{name}.weight", num_inputs, num_outputs, part=transposed_part).T
        return self.read(f"{name}.weight", num_outputs, num_inputs, part=part)


def missing_tensor(name: str) -> StartupError:
    return StartupError(f"the checkpoint has no tensor {name}: check that the model's files are complete")


def check_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> None:
    if list(stored) != list(wanted):
        raise StartupError(
            f"tensor {name} is {list(stored)}, but config.json makes it {list(wanted)}: "
            "check that both belong to the same model"
        )


def _are_equal(first: Tensor, second: Tensor) -> bool:
    are_floats = first.dtype in FLOAT_DTYPES and second.dtype in FLOAT_DTYPES
    is_comparable = are_floats or first.dtype == second.dtype
    return is_comparable and torch.equal(first, second)
