"""The input of a forward pass: the tokens of all its sequences in one flat run, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

SPARE_PAGES = 8  # kernels that prefetch may look a little past the end of a sequence's pages
ALIGNMENT = 4  # in int32s, of each tensor in the buffer
NUM_BY_TOKEN = 6
NUM_BY_SEQUENCE = 4
NO_SLOT = -1


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, from position `start` on. Its earlier positions are already in `pages`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    num_logits: int = 1  # how many of its last tokens get logits
    spans: Sequence[range] = ()  # positions within it that attend to each other both ways, as an image's may
    length: int = 0  # of its sequence so far, if that goes on past this chunk
    # Each is an index in `tokens`, and embeddings that replace those from there on.
    input_embeddings: Sequence[tuple[int, Tensor]] = ()
    mrope_positions: Tensor | None = None  # [tokens, 3] time, row and column, which M-RoPE takes in place of positions
    adapter: int = 0  # the LoRA adapter, counted from 1; 0 for none
    context: Any = None  # for a model that needs to know more of the sequence
    window_pages: Sequence[int] = ()  # as `pages`, for the sliding-window layers, if those have a pool of their own
    state_slot: int = NO_SLOT  # has the recurrent state at `start`. Without one, the state starts as zeros
    saved_states: Sequence[tuple[int, int]] = ()  # a length of the sequence, and the slot for its state at that length
    state_rows: Sequence[int] = ()  # for multi-token prediction: each token's row of the last pass's final states

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class ForwardBatch:
    """One step's chunks, and the same as int32 tensors on the device."""

    chunks: Sequence[Chunk]  # on the host, so a recorded forward pass does not see them change
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    last_visible: Tensor  # [tokens] the last position that each attends to: its own, or the last of its span
    sequence_indices: Tensor  # [tokens] the sequence that each belongs to
    state_writes: Tensor  # [tokens] the slot that gets the recurrent state after each, or `NO_SLOT`
    logit_rows: Tensor  # the tokens whose logits are wanted
    lengths: Tensor  # [sequences] in the cache, with this step's tokens
    query_starts: Tensor  # [sequences + 1] the running total of their tokens: flash-attn's `cu_seqlens_q`
    key_starts: Tensor  # [sequences + 1] the running total of their lengths: flash-attn's `cu_seqlens_k`
    state_reads: Tensor  # [sequences] the slot that has each one's recurrent state, or `NO_SLOT`
    page_table: Tensor  # [sequences, the most pages a sequence can have]
    window_page_table: Tensor  # likewise

    @property
    def shape(self) -> tuple[int, int]:
        """The number of tokens, and the number that get logits."""
        return self.tokens.shape[0], self.logit_rows.shape[0]

    @cached_property
    def windowed(self) -> "ForwardBatch":
        """The batch as sliding-window layers see it."""
        return replace(self, page_table=self.window_page_table)

    @cached_property
    def causal(self) -> "ForwardBatch":
        """The batch as layers see it in which no token attends to a later one, whatever the spans."""
        return replace(self, last_visible=self.positions)

    @cached_property
    def num_decodes(self) -> int:
        """The number of sequences at the front that have one token each."""
        for index, chunk in enumerate(self.chunks):
            if len(chunk.tokens) > 1:
                return index
        return len(self.chunks)

    @cached_property
    def max_query_length(self) -> int:
        return max(len(chunk.tokens) for chunk in self.chunks)

    @cached_property
    def max_key_length(self) -> int:
        return max(chunk.end for chunk in self.chunks)

    @cached_property
    def is_causal(self) -> bool:
        return not any(chunk.spans for chunk in self.chunks)


class BatchBuffers:
    """Builds every `ForwardBatch` in the same memory, which recorded forward passes point into.

    All its tensors are parts of one buffer, so a GPU gets them in one copy.
    """

    def __init__(
        self, max_tokens: int, max_sequences: int, max_pages: int, device: torch.device, has_window_pages: bool = False
    ) -> None:
        # In the order of ForwardBatch's fields: six by token, four by sequence, and last the page tables.
        sizes = [_aligned(max_tokens)] * NUM_BY_TOKEN + [_aligned(max_sequences + 1)] * NUM_BY_SEQUENCE
        self._table_start = sum(sizes)
        self._table_width = max_pages + SPARE_PAGES
        self._row_width = self._table_width * (2 if has_window_pages else 1)  # a sequence's tables lie side by side
        sizes.append(max_sequences * self._row_width)

        self._host_buffer = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device_buffer = self._host_buffer.to(device)
        self._host_arrays = [part.numpy() for part in self._host_buffer.split(sizes)]
        self._device_tensors = self._device_buffer.split(sizes)

        # Decode steps repeat their shape, so the last views are kept.
        self._views: list[Tensor] = []
        self._view_counts: tuple[int, int, int] | None = None

    def fill(self, chunks: Sequence[Chunk]) -> ForwardBatch:
        """Build the input for these chunks. It is valid until the next call."""
        num_tokens, num_logits = self._write(chunks)
        if self._device_buffer is not self._host_buffer:
            used = self._table_start + len(chunks) * self._row_width
            # This waits for the copy, so the next call cannot overwrite what is still being sent.
            self._device_buffer[:used].copy_(self._host_buffer[:used])

        counts = (num_tokens, num_logits, len(chunks))
        if counts != self._view_counts:
            self._views = self._make_views(*counts)
            self._view_counts = counts
        return ForwardBatch(chunks, *self._views)

    def _write(self, chunks: Sequence[Chunk]) -> tuple[int, int]:
        """Write the chunks to the host's buffer. Return the number of tokens, and the number that get logits."""
        tokens, positions, last_visible, sequence_indices, state_writes, logit_rows = self._host_arrays[:NUM_BY_TOKEN]
        lengths, query_starts, key_starts, state_reads, page_tables = self._host_arrays[NUM_BY_TOKEN:]
        state_writes.fill(NO_SLOT)
        num_tokens = 0
        num_logits = 0
        num_keys = 0
        for index, chunk in enumerate(chunks):
            first_row = num_tokens
            num_tokens += len(chunk.tokens)
            rows = slice(first_row, num_tokens)
            tokens[rows] = chunk.tokens
            sequence_indices[rows] = index
            positions[rows] = range(chunk.start, chunk.end)
            last_visible[rows] = positions[rows]
            for span in chunk.spans:
                span_row = first_row + span.start - chunk.start
                last_visible[span_row : span_row + len(span)] = span[-1]

            logit_rows[num_logits : num_logits + chunk.num_logits] = range(num_tokens - chunk.num_logits, num_tokens)
            num_logits += chunk.num_logits

            num_keys += chunk.end
            lengths[index] = chunk.end
            query_starts[index + 1] = num_tokens
            key_starts[index + 1] = num_keys
            first_page = index * self._row_width
            page_tables[first_page : first_page + len(chunk.pages)] = chunk.pages
            if chunk.window_pages:
                first_page += self._table_width
                page_tables[first_page : first_page + len(chunk.window_pages)] = chunk.window_pages

            state_reads[index] = chunk.state_slot
            for length, slot in chunk.saved_states:
                state_writes[first_row + length - 1 - chunk.start] = slot
        return num_tokens, num_logits

    def _make_views(self, num_tokens: int, num_logits: int, num_sequences: int) -> list[Tensor]:
        """Cut each tensor on the device to the part that is in use."""
        *by_token, logit_rows = self._device_tensors[:NUM_BY_TOKEN]
        lengths, query_starts, key_starts, state_reads, page_tables = self._device_tensors[NUM_BY_TOKEN:]
        page_tables = page_tables.view(-1, self._row_width)[:num_sequences]
        return [
            *(tensor[:num_tokens] for tensor in by_token),
            logit_rows[:num_logits],
            lengths[:num_sequences],
            query_starts[: num_sequences + 1],
            key_starts[: num_sequences + 1],
            state_reads[:num_sequences],
            page_tables[:, : self._table_width],
            page_tables[:, -self._table_width :],  # the same table, if there is only one
        ]


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
