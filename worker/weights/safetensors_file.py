"""Finds and maps the tensors of one safetensors file.

`safe_open` parses the whole header each time. A file of quantized experts lists tens of thousands of tensors, so
opening it for each would take hours. And keeping it open would keep every page that was read in memory.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.errors import StartupError, first_line, is_out_of_memory

LENGTH_BYTES = 8  # the header's length comes first
FLOATS_BY_NAME = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}  # safetensors' names, and GGUF's
DTYPES_BY_NAME = FLOATS_BY_NAME | {
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class StoredTensor(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: list[int]
    start: int  # in bytes, from the start of the file
    end: int

    def read(self) -> Tensor:
        """Map the file for this tensor alone. So only what is touched takes memory, and only while the tensor lives."""
        if self.dtype not in DTYPES_BY_NAME:
            raise StartupError(f"tensor {self.name} is {self.dtype}, which no format that we read has")
        with _reading(self.file):
            storage = torch.UntypedStorage.from_file(str(self.file), shared=False, nbytes=self.end)
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage[self.start :])
        return data.view(DTYPES_BY_NAME[self.dtype]).view(self.shape)


def list_tensors(file: Path) -> dict[str, StoredTensor]:
    with _reading(file), safe_open(file, "pt"), file.open("rb") as stream:  # `safe_open` checks the header
        header_length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        header = json.loads(stream.read(header_length))
    metadata = header.pop("__metadata__", None) or {}
    stored = {}
    for name, entry in sorted(header.items()):
        start, end = (LENGTH_BYTES + header_length + offset for offset in entry["data_offsets"])
        stored[name] = StoredTensor(file, name, entry["dtype"], entry["shape"], start, end)
    # A tensor that was stored once for several names has the others in the metadata.
    aliases = {alias: stored[name] for alias, name in metadata.items() if name in stored}
    return aliases | stored


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, RuntimeError) as error:  # the last is torch's, if it cannot map the file
        advice = "free some memory" if is_out_of_memory(error) else "download it again"
        raise StartupError(f"{file} cannot be read ({first_line(error)}): {advice}") from error
