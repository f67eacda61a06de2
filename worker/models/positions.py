"""What layers need to know of a step's positions: RoPE's cosines and sines, the scales of queries, and token types.

This covers RoPE scalings that depend on the length (dynamic NTK, LongRoPE) and Qwen2-VL's M-RoPE.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from worker.kernels.batch import Chunk, ForwardBatch
from worker.kernels.memory import reserve
from worker.kernels.transfers import send
from worker.models.spec.mixers import AttentionSpec, RopeConfig
from worker.models.spec.model import ModelSpec


class PositionTables:
    """Tables with a row for each token of the current step, which all layers with the same settings share."""

    def __init__(self, spec: ModelSpec, max_tokens: int, device: torch.device) -> None:
        self.rope = {config: RopeTable(config, max_tokens, device) for config in spec.rotaries}
        scalings = {mixer.query_scaling for mixer in spec.mixers if isinstance(mixer, AttentionSpec)}
        self.query_scales = {
            scaling: reserve((max_tokens, 1), torch.float32, device) for scaling in scalings if scaling
        }
        self.token_types = reserve((max_tokens,), torch.int32, device)
        self._has_token_types = spec.num_token_types > 1

    def fill(self, batch: ForwardBatch) -> None:
        if self._has_token_types:
            types = [0 < chunk.second_segment <= at for chunk in batch.chunks for at in range(chunk.start, chunk.end)]
            self.token_types[: len(types)] = send(torch.tensor(types, dtype=torch.int32), self.token_types.device)
        for table in self.rope.values():
            table.fill(batch)
        for scaling, scales in self.query_scales.items():
            num_periods = ((batch.positions + scaling.offset) / scaling.period).floor()
            scales[: len(num_periods), 0] = 1 + scaling.beta * num_periods.log1p()


class RopeTable:
    """The cosines and sines of the current step."""

    def __init__(self, config: RopeConfig, max_tokens: int, device: torch.device) -> None:
        self.cos_sin = reserve((max_tokens, 2, config.num_pairs), torch.float32, device)
        self._config = config
        self._coefficients = lru_cache(1024)(self._compute_coefficients)
        # On a CPU each operation of `_rows_for` would delay the step, so rows are kept by position where they can be.
        self._keeps_rows = device.type == "cpu" and not config.steady_length and not config.mrope_axes
        self._kept_rows = torch.empty(0)

    def fill(self, batch: ForwardBatch) -> None:
        """Write a row of `cos_sin` for each of the batch's tokens."""
        if self._keeps_rows:
            if batch.max_key_length > len(self._kept_rows):
                all_positions = torch.arange(2 * batch.max_key_length)[:, None]
                self._kept_rows = _rows_for(all_positions, *self._coefficients(0))
            torch.index_select(self._kept_rows, 0, batch.positions, out=self.cos_sin[: batch.shape[0]])
            return

        positions = batch.positions[:, None]
        if self._config.mrope_axes and any(chunk.mrope_positions is not None for chunk in batch.chunks):
            mrope_positions = torch.cat([_mrope_positions(chunk) for chunk in batch.chunks])
            positions = send(mrope_positions[:, self._config.mrope_axes], self.cos_sin.device)
        frequencies, magnitudes = self._coefficients_for(batch.chunks)
        if frequencies.dim() == 2:  # a row for each token, which padding is not
            positions = positions[: len(frequencies)]
        _rows_for(positions, frequencies, magnitudes, out=self.cos_sin[: len(positions)])

    def _coefficients_for(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return frequencies and magnitudes: `[2, pairs]` if all tokens have the same, or else `[2, tokens, pairs]`."""
        steady_length = self._config.steady_length
        if not steady_length or all(max(chunk.length, chunk.end) <= steady_length for chunk in chunks):
            return self._coefficients(steady_length)

        by_token = []
        for chunk in chunks:
            for position in range(chunk.start, chunk.end):
                # All of a prompt's tokens go by the prompt's length, as in transformers.
                length = max(steady_length, chunk.length, position + 1)
                if self._config.recomputes_when_long:  # all longer sequences have the same coefficients
                    length = min(length, steady_length + 1)
                by_token.append(self._coefficients(length))
        return torch.stack(by_token, dim=1)

    def _compute_coefficients(self, length: int) -> Tensor:
        """Return the frequencies and magnitudes for a sequence of this length, as `[2, pairs]`."""
        frequencies, magnitude = self._config.frequencies_for(length)
        return send(torch.stack([frequencies, torch.full_like(frequencies, magnitude)]), self.cos_sin.device)


def _rows_for(positions: Tensor, frequencies: Tensor, magnitudes: Tensor, out: Tensor | None = None) -> Tensor:
    angles = positions * frequencies
    return torch.stack([angles.cos() * magnitudes, angles.sin() * magnitudes], dim=1, out=out)


def rope_order(size: int, rope: RopeConfig | None) -> Tensor:
    """Order a head's dimensions as the kernels want: those that RoPE leaves, each pair's first, each pair's second.

    Queries and keys are permuted alike, so their dot product does not change.
    """
    dimensions = torch.arange(size)
    if not rope:
        return dimensions
    rotated, unrotated = dimensions.tensor_split([2 * rope.num_pairs])
    by_half = rotated.view(-1, 2).T.flatten() if rope.interleaved else rotated
    return torch.cat([unrotated, by_half])


def _mrope_positions(chunk: Chunk) -> Tensor:
    """Return each token's time, row and column. Without images, all three are its position."""
    if chunk.mrope_positions is not None:
        return chunk.mrope_positions
    return torch.arange(chunk.start, chunk.end)[:, None].expand(-1, 3)
