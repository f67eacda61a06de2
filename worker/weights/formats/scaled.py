"""Reads compressed-tensors and the FP8 formats, which all put a `weight_scale` beside a layer's codes.

Scales for activations are not read. Where activations become FP8, each token's scale is computed as it runs.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.errors import StartupError
from worker.weights.formats.gptq import read_g_idx
from worker.weights.formats.packing import group_indices, num_words, unpack
from worker.weights.fp8 import E4M3, Fp8
from worker.weights.quantized import MIN_GROUP_SIZE, Quantized, to_unsigned
from worker.weights.reader import Weights

SUPPORTED_TYPES = ("int", 4), ("int", 8), ("float", 8)


@dataclass(frozen=True)
class Scaled:
    name: str
    block_sizes: tuple[int, ...]  # the sizes of groups and blocks that the config names
    has_fp8_activations: bool  # the checkpoint was made for W8A8 in FP8

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Scaled":
        config_groups = config.get("config_groups") or {}
        block_sizes = list(config.get("weight_block_size") or ())
        schemes = [group.get("weights") or {} for group in config_groups.values()]
        for scheme in schemes:
            _check_type(scheme)
            block_sizes += scheme.get("block_structure") or [scheme.get("group_size") or 0]
        has_only_floats = all(scheme.get("type") == "float" for scheme in schemes)
        name = "fp8" if has_only_floats else "compressed-tensors"
        activations = [group.get("input_activations") or {} for group in config_groups.values()]
        has_fp8_activations = not config_groups or all(scheme.get("type") == "float" for scheme in activations)
        return cls(name, tuple(size for size in block_sizes if size > 0), has_fp8_activations)

    def read(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Quantized | Fp8 | Tensor | None:
        scale_name = _find_scale_name(weights, name)
        if scale_name is None:
            return None
        scales, group_size = self._read_scales(weights, scale_name, num_outputs, num_inputs)

        if f"{name}.weight_packed" in weights:
            codes, bits = _read_packed(weights, f"{name}.weight_packed", num_outputs, num_inputs)
        else:
            stored = weights.read_shaped(f"{name}.weight", num_outputs, num_inputs)
            if stored.dtype == E4M3:
                return _from_fp8(stored, scales, group_size)
            if stored.dtype != torch.int8:  # rounded, but saved as floats; or a dtype that `Weights.read` refuses
                return None
            codes = to_unsigned(stored)
            bits = 8

        groups = group_indices(num_inputs, group_size)
        if f"{name}.weight_g_idx" in weights:
            groups = read_g_idx(weights, f"{name}.weight_g_idx", groups)
        zeros = _read_zeros(weights, name, scales, bits)
        return Quantized.from_groups(codes, scales, zeros, bits, groups)

    def _read_scales(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> tuple[Tensor, int]:
        """Read the scales of a tensor, of channels, groups or blocks as `[outputs, groups]`, with the groups' size."""
        scales = weights.read_any(name)
        num_rows = len(scales) if scales.dim() else 1
        scales = scales.reshape(num_rows, -1)
        block_height = self._block_size(name, num_outputs, num_scales=scales.shape[0])
        block_width = self._block_size(name, num_inputs, num_scales=scales.shape[1])
        return scales[group_indices(num_outputs, block_height)], block_width

    def _block_size(self, name: str, num_weights: int, num_scales: int) -> int:
        """Work out how many weights share a scale, along one dimension."""
        for block_size in (num_weights, 1, *self.block_sizes):
            if math.ceil(num_weights / block_size) == num_scales:
                return block_size
        raise StartupError(
            f"tensor {name} has {num_scales} scales for {num_weights} weights, which config.json does not explain"
        )


def _check_type(scheme: dict[str, Any]) -> None:
    number_type = scheme.get("type", "int")
    bits = scheme.get("num_bits", 8)
    if (number_type, bits) not in SUPPORTED_TYPES:
        raise StartupError(f"{number_type}{bits} weights are not supported: use int4, int8 or float8")


def _find_scale_name(weights: Weights, name: str) -> str | None:
    for scale_name in (f"{name}.weight_scale", f"{name}.weight_scale_inv"):
        if scale_name in weights:
            return scale_name
    return None


def _read_packed(weights: Weights, name: str, num_outputs: int, num_inputs: int) -> tuple[Tensor, int]:
    """Return a packed layer's codes, and the bits that its shape shows them to have."""
    has_4_bits = weights.read_any(name).shape[-1] == num_words(num_inputs, 4)
    bits = 4 if has_4_bits else 8
    words = weights.read_shaped(name, num_outputs, num_words(num_inputs, bits))
    return unpack(words, bits, num_inputs), bits


def _from_fp8(stored: Tensor, scales: Tensor, group_size: int) -> Fp8 | Tensor:
    """Keep the weights as FP8, or return floats if the kernels do not take groups of this size."""
    matrix = Fp8(stored.view(torch.uint8), scales.float(), group_size)
    has_several_groups = group_size < stored.shape[1]
    if has_several_groups and group_size % MIN_GROUP_SIZE:
        return matrix.dequantize()
    return matrix


def _read_zeros(weights: Weights, name: str, scales: Tensor, bits: int) -> Tensor:
    """Read the zero points, in the shape of `scales`. The format's numbers have a sign, and ours do not."""
    sign_offset = 2 ** (bits - 1)
    if f"{name}.weight_zero_point" not in weights:
        return torch.full_like(scales, sign_offset)
    stored = weights.read_any(f"{name}.weight_zero_point")
    if stored.dtype == torch.int32:  # packed, and with that already unsigned
        return unpack(stored.T, bits, len(scales)).T
    signed_zeros = stored.reshape(-1, scales.shape[1]).expand_as(scales).float()
    return signed_zeros.add(sign_offset)
