"""Shows a drafter what a step has computed, and gives each sequence the drafts that it proposes."""

from collections.abc import Iterable, Mapping

from worker.engine.request_state import RequestState
from worker.kernels.batch import Chunk
from worker.models.interface import Capacity, Drafter, DraftRequest


def run_drafter(
    drafter: Drafter,
    chunks: Iterable[tuple[RequestState, Chunk]],
    logit_rows: Mapping[RequestState, int],
    capacity: Capacity,
) -> None:
    """`logit_rows` says where each sequence that goes on has had its last token sampled."""
    has_room = len(logit_rows) < capacity.max_drafting_step  # in the next step, to verify them
    requests = {}
    first_row = 0
    for state, chunk in chunks:
        # A sequence that has just ended counts too, since the prefix cache keeps its pages.
        if next_tokens := state.sequence.tokens[chunk.start + 1 : chunk.end + 1]:
            num_drafts = capacity.max_drafts if has_room and state in logit_rows else 0
            requests[state] = DraftRequest(chunk, first_row, next_tokens, logit_rows.get(state, 0), num_drafts)
        first_row += len(chunk.tokens)
    for state, drafts in zip(requests, drafter(list(requests.values())), strict=True):
        state.head_drafts = drafts
