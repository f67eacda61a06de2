"""Named tensors from safetensors files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.errors import StartupError, first_line

DTYPES = "F32", "BF16", "F16"


class Part(NamedTuple):
    """Some of a tensor's rows or columns, to be joined in this order."""

    ranges: Sequence[range]
    dim: int = 0

    def take(self, tensor: Any) -> Tensor:
        pieces = [tensor[(slice(None),) * self.dim + (slice(part.start, part.stop),)] for part in self.ranges]
        return torch.cat(pieces, self.dim) if len(pieces) > 1 else cast(Tensor, pieces[0])


class Weights:
    """A checkpoint's tensors, read one at a time."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Path] = {}
        for file in files:
            with _opened(file) as tensors:
                self._files |= dict.fromkeys(tensors.keys(), file)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def read(self, name: str, *shape: int, part: Part | None = None) -> Tensor:
        """`shape` is that of the whole tensor, also if only a part is read."""
        stored_name = self._stored_name(name)
        if stored_name is None:
            raise StartupError(f"the checkpoint has no tensor {name}: check that the model's files are complete")
        # The file is mapped anew each time, so the pages of what was read before do not stay in memory.
        with _opened(self._files[stored_name]) as tensors:
            stored = tensors.get_slice(stored_name)
            if stored.get_dtype() not in DTYPES:
                raise StartupError(f"tensor {name} is {stored.get_dtype()}: use a checkpoint with 16- or 32-bit floats")
            if stored.get_shape() != list(shape):
                raise StartupError(
                    f"tensor {name} is {stored.get_shape()}, but config.json makes it {list(shape)}: "
                    "check that both belong to the same model"
                )
            return (part or Part([range(shape[0])])).take(stored)

    def _stored_name(self, name: str) -> str | None:
        """A model that was saved without its head has no `model.` or `transformer.` before its names."""
        return next((stored for stored in (name, name.partition(".")[2]) if stored in self._files), None)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{file} cannot be read ({first_line(error)}): download it again") from error
