"""A GGUF file's tensors, under transformers' names. common/checkpoints/gguf.py has listed where they lie."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from common.checkpoints.gguf import parts_of
from worker.weights.matrices import Matrix
from worker.weights.quantized import Quantized, to_unsigned
from worker.weights.reader import Weights, check_shape, missing_tensor
from worker.weights.rounding import Scheme, quantize
from worker.weights.safetensors_file import FLOATS_BY_NAME

BLOCK_SIZE = 32  # weights in a block of Q8_0 or Q4_0
SCALE_BYTES = 2  # such a block starts with its scale, a float16
REQUANTIZED = Scheme(8, BLOCK_SIZE, scales_columns=False)  # for all other types, than which it is far finer
DEQUANTIZED_ROWS = 1024  # at a time: as float32, a large embedding would take gigabytes


class GgufWeights(Weights):
    """`table` gives each tensor's type, shape and place in the file's parts."""

    def __init__(self, file: Path, table: dict[str, Any]) -> None:
        super().__init__(files=[])
        is_all_floats = all(entry["type"] in FLOATS_BY_NAME for entry in table.values())
        self.format = None if is_all_floats else _GgufBlocks()
        self._parts = parts_of(file)
        self._table = table

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def stored_name(self, name: str) -> str:
        return name

    def read_any(self, name: str) -> Tensor:
        """Read a tensor as floats. A quantized one is dequantized to float16."""
        ggml_type, rows = self.read_bytes(name)
        if ggml_type in FLOATS_BY_NAME:
            return torch.from_numpy(rows).view(FLOATS_BY_NAME[ggml_type]).view(self.shape(name))
        floats = torch.empty(self.shape(name), dtype=torch.float16)
        for first_row in range(0, len(rows), DEQUANTIZED_ROWS):
            some_rows = slice(first_row, first_row + DEQUANTIZED_ROWS)
            dequantized = gguf.dequantize(rows[some_rows], gguf.GGMLQuantizationType[ggml_type])
            floats[some_rows] = torch.from_numpy(dequantized)
        return floats

    def read_bytes(self, name: str) -> tuple[str, Any]:
        """Return a tensor's GGML type, and an array with the bytes of each of its rows."""
        entry = self._table.get(name)
        if not entry:
            raise missing_tensor(name)
        file = self._parts[entry["part"]]
        data = np.memmap(file, np.uint8, mode="c", offset=entry["offset"], shape=entry["bytes"])
        rows = data.reshape(entry["shape"][0], -1)
        if num_heads := entry.get("paired_heads"):  # llama.cpp puts the two numbers of a rotary pair side by side
            rows = rows.reshape(num_heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        return entry["type"], np.asarray(rows)

    def shape(self, name: str) -> list[int]:
        return list(self._table[name]["shape"])


class _GgufBlocks:
    """The format of GGUF's quantized layers. Q8_0 and Q4_0 are read exactly, and the others are requantized."""

    name = "gguf"

    def read(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Matrix | None:
        assert isinstance(weights, GgufWeights)
        tensor_name = f"{name}.weight"
        if tensor_name not in weights:
            return None
        ggml_type, rows = weights.read_bytes(tensor_name)
        check_shape(tensor_name, weights.shape(tensor_name), (num_outputs, num_inputs))
        if ggml_type in FLOATS_BY_NAME:
            return None
        if ggml_type not in ("Q8_0", "Q4_0"):
            return quantize(weights.read_any(tensor_name), REQUANTIZED)
        blocks = torch.from_numpy(rows).view(num_outputs, num_inputs // BLOCK_SIZE, -1)
        return _from_blocks(blocks, bits=8 if ggml_type == "Q8_0" else 4)


def _from_blocks(blocks: Tensor, bits: int) -> Quantized:
    """Put the bytes of Q8_0 or Q4_0, as `[outputs, blocks, bytes]`, in our integer layout."""
    scales = blocks[..., :SCALE_BYTES].contiguous().view(torch.float16)[..., 0]
    zeros = torch.full_like(scales, 2 ** (bits - 1))
    packed = blocks[..., SCALE_BYTES:]
    # In Q4_0 the low halves of a block's bytes are its first 16 codes, and the high halves the rest.
    codes = to_unsigned(packed) if bits == 8 else torch.cat([packed & 15, packed >> 4], dim=2)
    return Quantized(codes.flatten(1), scales, zeros, bits, BLOCK_SIZE)
