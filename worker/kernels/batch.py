"""The input of a forward pass: the tokens of all its sequences in one flat run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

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
    second_segment: int = 0  # the position from which its tokens are of type 1, as a pair's second text is; 0 for none
    adapter: int = 0  # the LoRA adapter, counted from 1; 0 for none
    context: Any = None  # for a model that needs to know more of the sequence
    window_pages: Sequence[int] = ()  # as `pages`, for the sliding-window layers, if those have a pool of their own
    state_slot: int = NO_SLOT  # has the recurrent state at `start`. Without one, the state starts as zeros
    saved_states: Sequence[tuple[int, int]] = ()  # a length of the sequence, and the slot for its state at that length
    sampled_row: int | None = None  # its last token is not on the host yet: it is this row of the model's `sampled_ids`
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
    fed_rows: Tensor  # the tokens that are still on the device, and
    sampled_rows: Tensor  # where each is among the last step's samples
    page_table: Tensor  # [sequences, the most pages a sequence can have]
    window_page_table: Tensor  # likewise
    is_padded: bool  # to a number of tokens that has CUDA graphs, with rows that belong to no chunk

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
