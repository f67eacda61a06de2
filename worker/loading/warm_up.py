"""Runs a step of each kind and size, so that no request waits for a compiler or for a graph's capture."""

from collections.abc import Iterator

from worker.kernels.batch import Chunk
from worker.models.decoder import Decoder
from worker.models.mtp import DecoderWithMtp


def warm_up(decoder: Decoder, has_adapters: bool) -> None:
    for chunks in _steps(decoder):
        decoder.forward(chunks)
        if has_adapters:
            decoder.forward([chunk._replace(adapter=1) for chunk in chunks])
        if isinstance(decoder, DecoderWithMtp):
            decoder.forward([chunk._replace(state_rows=[0] * len(chunk.tokens)) for chunk in chunks])


def _steps(decoder: Decoder) -> Iterator[list[Chunk]]:
    """Yield prefills, and then steps that only decode. The largest come first, so that their memory serves the rest."""
    capacity = decoder.capacity
    for num_tokens in reversed(decoder.padded_sizes or [2]):
        lengths = [min(capacity.max_length, num_tokens - first) for first in range(0, num_tokens, capacity.max_length)]
        yield [Chunk([0] * length, start=0, pages=[0] * capacity.pages_for(length)) for length in lengths]
    for batch_size in reversed(decoder.graph_sizes or [1]):
        yield [Chunk([0], start=0, pages=[0])] * batch_size
