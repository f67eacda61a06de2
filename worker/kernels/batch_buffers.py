"""Writes a step's chunks to the device, where recorded forward passes find them."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from worker.kernels.batch import NO_SLOT, Chunk, ForwardBatch
from worker.kernels.transfers import Fence

SPARE_PAGES = 8  # kernels that prefetch may look a little past the end of a sequence's pages
ALIGNMENT = 4  # in int32s, of each tensor in the buffer
BY_TOKEN = "tokens", "positions", "last_visible", "sequence_indices", "state_writes", "logit_rows"
BY_SEQUENCE = "lengths", "query_starts", "key_starts", "state_reads", "fed_rows", "sampled_rows"


class BatchBuffers:
    """Builds every `ForwardBatch` in the same memory.

    A step's tensors are parts of one buffer, so a GPU gets them in one copy. The page tables stay on the device, and
    only their changes travel, at the end of that buffer.
    """

    def __init__(
        self,
        max_tokens: int,
        max_sequences: int,
        max_pages: int,
        device: torch.device,
        null_pages: Sequence[int] = (0,),
    ) -> None:
        """`null_pages` has the page that padding writes to, and another if windows have a page table of their own."""
        self._device = device
        self._padding_sequence = max_sequences
        tables = torch.zeros(max_sequences + 1, len(null_pages), max_pages + SPARE_PAGES, dtype=torch.int32)
        tables[self._padding_sequence, :, 0] = torch.tensor(null_pages)
        self._tables = tables.to(device)
        self._pages_in_tables: dict[int, list[int]] = {}  # by where their row starts

        sizes = [_aligned(max_tokens)] * len(BY_TOKEN) + [_aligned(max_sequences + 1)] * len(BY_SEQUENCE)
        self._changes_start = sum(sizes)
        size = self._changes_start + 2 * tables.numel()
        self._host_buffer = torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._host_buffer[: self._changes_start] = 0
        self._device_buffer = self._host_buffer.to(device)
        self._sent = Fence(device)

        def by_name(buffer: Tensor) -> dict[str, Tensor]:
            return dict(zip(BY_TOKEN + BY_SEQUENCE, buffer[: self._changes_start].split(sizes), strict=True))

        self._host_arrays = {name: part.numpy() for name, part in by_name(self._host_buffer).items()}
        self._device_tensors = by_name(self._device_buffer)
        # Decode steps repeat their shape, so the last views are kept.
        self._views: dict[str, Tensor] = {}
        self._view_lengths: list[int] = []

    def fill(self, chunks: Sequence[Chunk], num_rows: int = 0) -> ForwardBatch:
        """Build the input for these chunks, which is valid until the next call. It is padded to any `num_rows`."""
        columns = _columns(chunks)
        num_padding_rows = max(0, num_rows - len(columns["tokens"]))
        padding = {"sequence_indices": self._padding_sequence, "state_writes": NO_SLOT}
        for name in BY_TOKEN[:-1]:
            columns[name] += [padding.get(name, 0)] * num_padding_rows

        # This also keeps the host at most two steps ahead of the device.
        self._sent.wait()
        for name, values in columns.items():
            self._host_arrays[name][: len(values)] = values
        self._send_with_table_changes(chunks)

        lengths = [len(values) for values in columns.values()]
        if lengths != self._view_lengths:
            self._views = {name: self._device_tensors[name][: len(values)] for name, values in columns.items()}
            self._views["page_table"] = self._tables[: len(chunks), 0]
            self._views["window_page_table"] = self._tables[: len(chunks), -1]
            self._view_lengths = lengths
        return ForwardBatch(chunks, is_padded=num_rows > 0, **self._views)

    def _send_with_table_changes(self, chunks: Sequence[Chunk]) -> None:
        _, num_tables, width = self._tables.shape
        changed_rows = {}
        places: list[int] = []
        new_pages: list[int] = []
        for index, chunk in enumerate(chunks):
            for table, pages in enumerate((chunk.pages, chunk.window_pages)[:num_tables]):
                row_start = (index * num_tables + table) * width
                old = self._pages_in_tables.get(row_start, [])
                if pages != old:
                    new = changed_rows[row_start] = list(pages)
                    first = len(old) if new[: len(old)] == old else 0
                    places += range(row_start + first, row_start + len(new))
                    new_pages += new[first:]

        end = self._changes_start + 2 * len(places)
        self._host_buffer.numpy()[self._changes_start : end] = places + new_pages
        if self._device_buffer is not self._host_buffer:
            self._device_buffer[:end].copy_(self._host_buffer[:end], non_blocking=self._device.type == "cuda")
            self._sent = Fence(self._device)
        if places:
            device_places, device_pages = self._device_buffer[self._changes_start : end].chunk(2)
            self._tables.view(-1)[device_places] = device_pages
        self._pages_in_tables |= changed_rows


def _columns(chunks: Sequence[Chunk]) -> dict[str, list[int]]:
    """Work out the values of a batch's tensors, but for its page tables."""
    tokens: list[int] = []
    positions: list[int] = []
    sequence_indices: list[int] = []
    logit_rows: list[int] = []
    query_starts = [0]
    lengths = []
    for index, chunk in enumerate(chunks):
        count = len(chunk.tokens)
        tokens += chunk.tokens
        positions += range(chunk.start, chunk.start + count)
        sequence_indices += [index] * count
        logit_rows += range(len(tokens) - chunk.num_logits, len(tokens))
        query_starts.append(len(tokens))
        lengths.append(chunk.start + count)

    last_visible = positions.copy()
    state_writes = [NO_SLOT] * len(tokens)
    for first_row, chunk in zip(query_starts, chunks, strict=False):
        for span in chunk.spans:
            row = first_row + span.start - chunk.start
            last_visible[row : row + len(span)] = [span[-1]] * len(span)
        for length, slot in chunk.saved_states:
            state_writes[first_row + length - 1 - chunk.start] = slot

    ends_and_chunks = zip(query_starts[1:], chunks, strict=True)
    fed = {end - 1: chunk.sampled_row for end, chunk in ends_and_chunks if chunk.sampled_row is not None}
    return {
        "tokens": tokens,
        "positions": positions,
        "last_visible": last_visible,
        "sequence_indices": sequence_indices,
        "state_writes": state_writes,
        "logit_rows": logit_rows,
        "lengths": lengths,
        "query_starts": query_starts,
        "key_starts": list(accumulate(lengths, initial=0)),
        "state_reads": [chunk.state_slot for chunk in chunks],
        "fed_rows": list(fed),
        "sampled_rows": list(fed.values()),
    }


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
