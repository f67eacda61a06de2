"""A step's input: one flat run of tokens, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

SPARE_PAGES = 8


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Its earlier positions are already in `pages`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    num_logits: int = 1  # of its last tokens


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    owners: Tensor  # [tokens] each token's row of `page_table`
    page_table: Tensor  # [sequences, the most pages a sequence can have]
    logit_rows: Tensor  # the tokens whose logits are wanted

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tokens), len(self.logit_rows)


class BatchBuffers:
    """Builds every batch in the same memory, which recorded forward passes point into."""

    def __init__(self, max_tokens: int, max_sequences: int, max_pages: int, device: torch.device) -> None:
        self._device = device
        self._columns = torch.zeros(4, max_tokens, dtype=torch.int32).numpy()
        # Kernels that fetch ahead may look a little past the end of a row.
        self._page_table = torch.zeros(max_sequences, max_pages + SPARE_PAGES, dtype=torch.int32).numpy()

    def fill(self, chunks: Sequence[Chunk]) -> Batch:
        """The batch is valid until the next call."""
        tokens, positions, owners, logit_rows = self._columns
        end = num_logits = 0
        for owner, chunk in enumerate(chunks):
            begin, end = end, end + len(chunk.tokens)
            tokens[begin:end] = chunk.tokens
            positions[begin:end] = range(chunk.start, chunk.start + end - begin)
            owners[begin:end] = owner
            self._page_table[owner, : len(chunk.pages)] = chunk.pages
            logit_rows[num_logits : num_logits + chunk.num_logits] = range(end - chunk.num_logits, end)
            num_logits += chunk.num_logits
        page_table = self._page_table[: len(chunks)]
        arrays = tokens[:end], positions[:end], owners[:end], page_table, logit_rows[:num_logits]
        return Batch(*(torch.from_numpy(array).to(self._device) for array in arrays))
