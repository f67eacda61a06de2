"""What the engine needs from a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from worker.kernels.batch import Chunk


@dataclass(frozen=True)
class Capacity:
    """The sizes that the scheduler keeps to, and that a model's buffers are made for."""

    num_pages: int
    page_size: int
    max_length: int  # of one sequence, prompt included
    max_sequences: int
    max_prefill_tokens: int  # in one step, in addition to the decodes
    max_background_tokens: int  # in a step that has interactive work, unless a quarter of that is more
    max_scored_tokens: int = 64  # prompt tokens in one step whose logits are kept
    max_drafts: int = 0  # of one sequence in a step
    max_drafting_step: int = 0  # drafts may fill a step up to this many tokens: a memory-bound step has them for free
    max_span: int = 0  # tokens that must be computed together, for which a step may pass `max_prefill_tokens`
    steady_length: int = 0  # a longer sequence has other RoPE frequencies, so its keys differ; 0 for no such length
    recomputes_when_long: bool = False  # a sequence that grows past `steady_length` is recomputed from its start
    window: int = 0  # the widest sliding window of any layer
    num_window_pages: int = 0  # the sliding-window layers' own pool; 0 if they use the same pages as the others
    num_states: int = 0  # slots for a recurrent state: at least two for each sequence, if the model has one

    @property
    def max_step_tokens(self) -> int:
        max_prompt_tokens = max(self.max_prefill_tokens, self.max_span)
        return max(self.max_sequences + max_prompt_tokens, self.max_drafting_step)

    @property
    def max_logits(self) -> int:
        return max(self.max_sequences + self.max_scored_tokens, self.max_drafting_step)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    @property
    def window_pages_per_sequence(self) -> int:
        """The most window pages that a sequence needs in a step, beyond those that its new tokens fill."""
        return self.pages_for(self.window) + 2

    @property
    def window_pages_per_step(self) -> int:
        """The most window pages that a step's new tokens fill."""
        return self.max_step_tokens // self.page_size


class ChunkFailed(Exception):
    """The model failed at the chunk with this index. The caller may run the step's other chunks again."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


class Placement(NamedTuple):
    """Where and on what a model runs."""

    runner: str  # "decoder" or "transformers"
    device: torch.device
    kernels: str
    num_shards: int = 1
    dtype: torch.dtype = torch.float32  # of the decoder's activations and logits


class ModelRunner(Protocol):
    """A model that computes steps: `Decoder`, or `TransformersRunner`."""

    placement: Placement
    progress: Callable[[], object]  # its result keeps changing while a forward pass advances. Any thread may call it
    capacity: Capacity
    vocab_size: int
    runs_ahead: bool  # `forward` returns while the device is still at work
    sampled_ids: Tensor | None  # where the engine may leave tokens for the next step, if it has not read them yet

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run one step, and return `[tokens that want logits, vocabulary]`.

        A model without a head gives their final states instead.
        The logits are valid until the next call, and the caller may change them in place.
        """


class DraftRequest(NamedTuple):
    """What became of one chunk of the last step."""

    chunk: Chunk
    first_row: int  # of the step's tokens
    next_tokens: list[int]  # the token that follows each of its own, as far as those were right
    logit_row: int  # of the step's logits: where its last token was sampled, if one was
    num_drafts: int  # that it wants to follow its last token


Drafter = Callable[[list[DraftRequest]], list[list[int]]]
