"""Named tensors from safetensors files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.errors import StartupError, first_line

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Weights:
    """A checkpoint's tensors, read one at a time."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Path] = {}
        for file in files:
            with _opened(file) as tensors:
                self._files |= dict.fromkeys(tensors.keys(), file)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def read(self, name: str, *shape: int) -> Tensor:
        stored_name = self._stored_name(name)
        if stored_name is None:
            raise StartupError(f"the checkpoint has no tensor {name}: check that the model's files are complete")
        # The file is mapped anew each time, so the pages of what was read before do not stay in memory.
        with _opened(self._files[stored_name]) as tensors:
            tensor: Tensor = tensors.get_tensor(stored_name)
        if tensor.dtype not in DTYPES:
            raise StartupError(f"tensor {name} is {tensor.dtype}: use a checkpoint with 16- or 32-bit floats")
        if tensor.shape != shape:
            raise StartupError(
                f"tensor {name} is {list(tensor.shape)}, but config.json makes it {list(shape)}: "
                "check that both belong to the same model"
            )
        return tensor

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
