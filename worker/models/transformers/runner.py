"""Runs the engine's steps on transformers' modules.

There is no PagedAttention here: each sequence has a transformers cache, and the engine's pages only count its memory.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from common.errors import StartupError, first_line
from worker.kernels.batch import Chunk
from worker.models.interface import Capacity, ChunkFailed, Placement
from worker.models.transformers import probes
from worker.models.transformers.cache import CacheRow, join_rows, size_in_bytes
from worker.models.transformers.calls import CausalLMCaller

SPARE_PADDING = 256  # a row may be padded to twice its length, and this much more
CACHE_ROW = "cache_row"  # the key of a sequence's `CacheRow` in its context's state
# These concern the whole step. Anything else that a model raises is blamed on one sequence.
DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)

log = logging.getLogger(__name__)


class TransformersRunner:
    """Batches a step's decodes, padded on the left, and gives each prefill chunk a forward pass of its own."""

    runs_ahead = False
    sampled_ids: Tensor | None = None

    def __init__(self, calls: CausalLMCaller, capacity: Capacity) -> None:
        self.capacity = capacity
        self.placement = Placement("transformers", calls.device, "torch")
        self._calls = calls

        # A forward pass is advancing as long as modules with a weight matrix keep being called.
        self._num_module_calls = 0
        self.progress: Callable[[], object] = lambda: self._num_module_calls
        for module in calls.module.modules():
            if any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
                module.register_forward_pre_hook(self._count_module_call)

        self._chunks_prefills = True
        self._batches_decodes = True
        self._probe()

    def _probe(self) -> None:
        """Find the vocabulary's size. Turn off chunked prefill and padded decodes unless they give the same logits."""
        dtype = self._calls.module.dtype
        long_logits = probes.run_whole(self.forward, probes.LONG)
        short_logits = probes.run_whole(self.forward, probes.SHORT)
        self.vocab_size = long_logits.shape[1]

        with_later_tokens = partial(probes.run_with_later_tokens, self.forward)
        if probes.find_problem(with_later_tokens, short_logits, dtype):
            raise StartupError("the model's tokens attend to later ones, so it does not generate text")

        chunked_prefill = partial(probes.run_chunked_prefill, self.forward, self._continues_cache)
        if problem := probes.find_problem(chunked_prefill, long_logits, dtype):
            log.warning("Prompts are read whole, since the model would otherwise give: %s", problem)
            self._chunks_prefills = False

        padded_decode = partial(probes.run_padded_decode, self.forward, self._is_batchable)
        if problem := probes.find_problem(padded_decode, torch.cat([long_logits, short_logits]), dtype):
            log.warning(
                "Each sequence has a forward pass of its own, since the model would otherwise give: %s", problem
            )
            self._batches_decodes = False

    def measure_bytes(self) -> tuple[int, int]:
        """Measure a sequence's cache. Return its fixed size, such as Mamba's state, and what each token adds."""
        long = probes.probe_sequence(probes.LONG)
        short = probes.probe_sequence(probes.SHORT)
        self.forward([probes.chunk_of(long, 0, probes.LONG), probes.chunk_of(short, 0, probes.SHORT)])
        long_bytes = size_in_bytes(long.state)
        short_bytes = size_in_bytes(short.state)
        bytes_per_token = max(1, (long_bytes - short_bytes) // (probes.LONG - probes.SHORT))
        fixed_bytes = max(1, short_bytes - bytes_per_token * probes.SHORT)
        return fixed_bytes, bytes_per_token

    @torch.no_grad()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batched_logits = self._run_batched_decodes(chunks) if self._batches_decodes else {}
        logits = []
        for index, chunk in enumerate(chunks):
            if index in batched_logits:
                logits.append(batched_logits[index])
                continue
            try:
                chunk_logits = self._run_alone(chunk)
            except DEVICE_ERRORS:
                raise
            except Exception as error:
                raise ChunkFailed(index, f"the model failed at this sequence: {first_line(error)}") from error
            if chunk_logits is not None:
                logits.append(chunk_logits)
        return torch.cat(logits) if logits else torch.empty(0, self.vocab_size)

    def _run_batched_decodes(self, chunks: Sequence[Chunk]) -> dict[int, Tensor]:
        """Run the decodes in buckets of similar length, and return their logits by the index of the chunk.

        The chunks of a bucket that fails are left out. They are then run alone, which finds the one that is to blame.
        """
        lengths = {index: _cache_length(chunk) for index, chunk in enumerate(chunks) if self._is_batchable(chunk)}
        logits: dict[int, Tensor] = {}
        for bucket in _length_buckets(lengths):
            try:
                bucket_logits = self._decode([chunks[index] for index in bucket])
                logits.update(zip(bucket, bucket_logits, strict=True))
            except DEVICE_ERRORS:
                raise
            except Exception:
                continue
        return logits

    def _decode(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run one token of each sequence in one forward pass."""
        contexts = [chunk.context for chunk in chunks]
        # The rows are taken out first, because a pass that fails leaves their cache half written.
        rows = [context.state.pop(CACHE_ROW) for context in contexts]
        cache = join_rows(rows, self._calls.cross_attention_layers)
        logits = self._calls.forward(cache, contexts, [chunk.tokens for chunk in chunks], num_logits=1)
        for row, context in enumerate(contexts):
            context.state[CACHE_ROW] = CacheRow(cache, row)
        return logits

    def _run_alone(self, chunk: Chunk) -> Tensor | None:
        """Run one chunk, after any earlier tokens that its cache lacks. Return None if it is put off until later."""
        calls = self._calls
        context = chunk.context
        positions = self._decoder_positions(chunk)
        may_chunk = self._chunks_prefills and len(context.tokens) <= calls.steady_length
        is_encoder_input = positions.stop <= 0
        if chunk.num_logits == 0 and (is_encoder_input or not may_chunk):
            return None

        if self._continues_cache(chunk) and (may_chunk or len(positions) == 1):
            cache = join_rows([context.state.pop(CACHE_ROW)], calls.cross_attention_layers)
            start = positions.start
        else:
            cache = calls.new_cache(context)
            start = 0

        tokens = calls.decoder_tokens(context)
        max_tokens = self.capacity.max_prefill_tokens
        while may_chunk and start + max_tokens <= positions.start:
            calls.forward(cache, [context], [tokens[start : start + max_tokens]], num_logits=0)
            start += max_tokens
        logits = calls.forward(cache, [context], [tokens[start : positions.stop]], chunk.num_logits)
        context.state[CACHE_ROW] = CacheRow(cache, 0)
        return logits[0]

    def _decoder_positions(self, chunk: Chunk) -> range:
        """Return the chunk's positions among the decoder's tokens. Most of an encoder's prompt has negative ones."""
        offset = len(chunk.context.tokens) - len(self._calls.decoder_tokens(chunk.context))
        return range(chunk.start - offset, chunk.end - offset)

    def _is_batchable(self, chunk: Chunk) -> bool:
        """Tell whether a chunk is a decode that may share a forward pass."""
        is_decode = len(chunk.tokens) == chunk.num_logits == 1
        return is_decode and chunk.end < self._calls.steady_length and self._continues_cache(chunk)

    def _continues_cache(self, chunk: Chunk) -> bool:
        """Tell whether the sequence's cache ends where the chunk starts. After a failed step, it may not."""
        row: CacheRow | None = chunk.context.state.get(CACHE_ROW)
        if row is None or row.batch.past_key_values is None:
            return False
        return row.length == self._decoder_positions(chunk).start

    def _count_module_call(self, *_: object) -> None:
        self._num_module_calls += 1


def _cache_length(chunk: Chunk) -> int:
    row: CacheRow = chunk.context.state[CACHE_ROW]
    return row.length + row.cross_length


def _length_buckets(lengths: dict[int, int]) -> Iterator[list[int]]:
    """Group chunks by length, longest first, so that one long sequence does not pad all the others to its length."""
    remaining = sorted(lengths, key=lambda index: -lengths[index])
    while remaining:
        longest = lengths[remaining[0]]
        bucket = [index for index in remaining if 2 * lengths[index] + SPARE_PADDING >= longest]
        remaining = remaining[len(bucket) :]
        yield bucket
