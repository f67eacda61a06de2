"""Runs each step on all ranks: rank 0 broadcasts the step's chunks, and every rank runs its shard on them."""

from collections.abc import Sequence

from torch import Tensor

from common.errors import first_line
from worker.kernels.batch import Chunk
from worker.models.decoder import Decoder
from worker.parallel.group import TensorParallelGroup

EMPTY_STEP: Sequence[Chunk] = ()  # tells the other ranks to stop


class TensorParallelRunner:
    """The `ModelRunner` of rank 0. `group` is None if another program has started the ranks."""

    def __init__(self, decoder: Decoder, group: TensorParallelGroup | None) -> None:
        self.kernels = decoder.kernels
        self.capacity = decoder.capacity
        self.vocab_size = decoder.vocab_size
        self.runs_ahead = decoder.runs_ahead
        self.sampled_ids = decoder.sampled_ids
        self.placement = decoder.placement
        self.progress = decoder.progress
        self.decoder = decoder
        self._group = group

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        step = [chunk._replace(context=None) for chunk in chunks]
        try:
            self.kernels.shard.broadcast(step)
            return self.decoder.forward(step)
        except RuntimeError as error:
            if self._group:
                self._group.wait_for_failure_report()
            # Not even a lack of memory can be retried, since the other ranks are left in the middle of the step.
            raise RuntimeError(f"the shards' step failed: {first_line(error)}") from error


def run_broadcast_steps(decoder: Decoder) -> None:
    """Run the steps that rank 0 broadcasts, until it sends an empty one. This is the loop of every other rank."""
    while chunks := decoder.kernels.shard.broadcast(EMPTY_STEP):
        decoder.forward(chunks)
