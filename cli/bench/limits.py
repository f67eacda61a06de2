"""What a device can do at best, and what a step asks of it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from worker.kernels.choice import torch_threads
from worker.kernels.memory import reserve
from worker.models.decoder import Decoder, page_bytes

STREAM_BYTES = 2**29  # more than any cache holds
TRIAL_S = 0.5
LAUNCHES = 4  # in a row, so that a GPU's pause between them and the host counts for little


class Limits(NamedTuple):
    bytes_per_s: float
    flops: float

    def step_s(self, model: Decoder, num_sequences: int, start: int, num_tokens: int) -> float:
        """The least time in which each sequence can get from `start` through `num_tokens`, and have its logits."""
        spec, parameters, end = model.spec, model.parameters, start + num_tokens
        linears = [part for layer in parameters.layers for part in layer.linears] + [parameters.head]
        cached = num_sequences * end * page_bytes(spec, model.kernels) / model.kernels.page_size
        attended, mlp_parts = spec.heads.widths[0], 3 if spec.gated_mlp else 2
        layer_weights = spec.hidden_size * (sum(spec.heads.widths) + attended + mlp_parts * spec.mlp_size)
        products = num_tokens * spec.num_layers * (layer_weights + attended * (start + end))
        products += spec.vocab_size * spec.hidden_size
        num_bytes: float = cached + sum(linear.weight.nbytes for linear in linears)
        return max(num_bytes / self.bytes_per_s, 2 * num_sequences * products / self.flops)


def measure_limits(device: torch.device, dtype: torch.dtype, num_threads: int) -> Limits:
    """By torch's own sums of a large tensor, and its product of two large matrices."""
    size = 1536 if device.type == "cpu" else 8192
    with torch_threads(num_threads):
        stream = reserve((STREAM_BYTES // 4,), torch.float32, device).fill_(1)
        matrix = torch.randn(size, size, dtype=dtype, device=device)
        # A CPU may read faster in several places at once, as the second way does.
        read_s = min(_best_s(stream.sum), _best_s(lambda: stream.view(-1, 2**18).mv(stream[: 2**18])[0]))
        return Limits(STREAM_BYTES / read_s, 2 * size**3 / _best_s(lambda: (matrix @ matrix)[0, 0]))


def _best_s(compute: Callable[[], torch.Tensor]) -> float:
    times: list[float] = []
    while sum(times) < TRIAL_S or len(times) < 3:
        began = time.perf_counter()
        results = [compute() for _ in range(LAUNCHES)]
        results[-1].item()  # waits for the device
        times.append((time.perf_counter() - began) / LAUNCHES)
    return min(times)
