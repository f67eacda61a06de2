"""Named tensors from safetensors files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.errors import StartupError, first_line
from worker.weights.matrices import Matrix, Part

DTYPES = torch.float32, torch.bfloat16, torch.float16


class Format(Protocol):
    """A way in which checkpoints store quantized layers."""

    @property
    def name(self) -> str: ...

    def read(self, weights: "Weights", name: str, num_outputs: int, num_inputs: int) -> Matrix | None:
        """None if this layer was left as floats."""


class Weights:
    """A checkpoint's tensors, read one at a time."""

    format: Format | None = None

    def __init__(self, files: Sequence[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for file in files:
            with _opened(file) as tensors:
                stored = {name: name for name in tensors.keys()}  # noqa: SIM118
                # A tensor that was stored once for several names has the others in the metadata.
                aliases = {alias: name for alias, name in (tensors.metadata() or {}).items() if name in stored}
            self._places |= {alias: (file, name) for alias, name in (aliases | stored).items()}

    def __contains__(self, name: str) -> bool:
        return self._place(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def read(self, name: str, *shape: int, part: Part | None = None) -> Tensor:
        """Floats. `shape` is that of the whole tensor, also if only a part is read."""
        stored = self.read_any(name)
        if stored.dtype not in DTYPES:
            raise StartupError(
                f"tensor {name} is {stored.dtype}: that is neither floats nor a quantized format that we read"
            )
        check_shape(name, stored.shape, shape)
        return part.take(stored) if part else stored

    def matrix(self, name: str, num_outputs: int, num_inputs: int, part: Part, *, transposed: bool = False) -> Matrix:
        """Part of a layer's weight. If `transposed`, its floats are stored as `[inputs, outputs]`."""
        if self.format and (packed := self.format.read(self, name, num_outputs, num_inputs)) is not None:
            return part.of(packed)
        return self._floats(name, num_outputs, num_inputs, part, transposed)

    def _floats(self, name: str, num_outputs: int, num_inputs: int, part: Part, transposed: bool) -> Tensor:
        if transposed:
            return self.read(f"{name}.weight", num_inputs, num_outputs, part=part._replace(dim=1 - part.dim)).T
        return self.read(f"{name}.weight", num_outputs, num_inputs, part=part)

    def shaped(self, name: str, *shape: int) -> Tensor:
        """Of any type."""
        check_shape(name, (stored := self.read_any(name)).shape, shape)
        return stored

    def stored_name(self, name: str) -> str:
        """A model that was saved without its head has no `model.` or `transformer.` before its names."""
        return name if name in self._places else name.partition(".")[2]

    def read_any(self, name: str) -> Tensor:
        """Its file is mapped for it alone. So only what is touched takes memory, and only while the tensor lives."""
        if not (place := self._place(name)):
            raise missing_tensor(name)
        with _opened(place[0]) as tensors:
            return cast(Tensor, tensors.get_tensor(place[1]))

    def _place(self, name: str) -> tuple[Path, str] | None:
        return self._places.get(self.stored_name(name))


def missing_tensor(name: str) -> StartupError:
    return StartupError(f"the checkpoint has no tensor {name}: check that the model's files are complete")


def check_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> None:
    if list(stored) != list(wanted):
        raise StartupError(
            f"tensor {name} is {list(stored)}, but config.json makes it {list(wanted)}: "
            "check that both belong to the same model"
        )


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{file} cannot be read ({first_line(error)}): download it again") from error
