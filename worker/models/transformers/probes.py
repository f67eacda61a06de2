"""Short made-up sequences that find out, at startup, which ways of running a model give the same logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from common.errors import first_line
from worker.kernels.batch import Chunk
from worker.models.context import SequenceContext

LONG = 13  # the tokens of the two probe sequences
SHORT = 6

Forward = Callable[[Sequence[Chunk]], Tensor]


def probe_sequence(length: int) -> SequenceContext:
    """Make up a sequence, whose first third is its prompt."""
    tokens = [5 + 7 * index % 23 for index in range(length)]
    return SequenceContext(tokens, prompt_length=length // 3, state={})


def chunk_of(context: SequenceContext, start: int, end: int, num_logits: int = 1) -> Chunk:
    return Chunk(context.tokens[start:end], start, pages=(), num_logits=num_logits, context=context)


def run_whole(forward: Forward, length: int) -> Tensor:
    """Return the last logits of a sequence that is run alone and in one chunk. The other probes must match them."""
    return forward([chunk_of(probe_sequence(length), 0, length)]).float()


def run_with_later_tokens(forward: Forward) -> Tensor:
    """Return the short sequence's last logits, from a pass in which more tokens follow it."""
    later_tokens = [9, 8, 7]
    short = probe_sequence(SHORT)
    extended = short._replace(tokens=[*short.tokens, *later_tokens])
    chunk = chunk_of(extended, 0, len(extended.tokens), num_logits=1 + len(later_tokens))
    return forward([chunk])[:1]


def run_chunked_prefill(forward: Forward, continues_cache: Callable[[Chunk], bool]) -> Tensor:
    """Return the long sequence's last logits, from a prefill in two chunks."""
    sequence = probe_sequence(LONG)
    forward([chunk_of(sequence, 0, LONG - 3)])
    rest = chunk_of(sequence, LONG - 3, LONG)
    assert continues_cache(rest), "no cache"
    return forward([rest])


def run_padded_decode(forward: Forward, is_batchable: Callable[[Chunk], bool]) -> Tensor:
    """Return both sequences' last logits, from one decode in which the short one is padded."""
    prefills = [chunk_of(probe_sequence(length), 0, length - 1) for length in (LONG, SHORT)]
    forward(prefills)
    decodes = [chunk_of(prefill.context, prefill.end, prefill.end + 1) for prefill in prefills]
    assert all(is_batchable(decode) for decode in decodes), "no cache"
    return forward(decodes)


def run_paged(forward: Forward) -> Tensor:
    """Return both sequences' last logits, from steps that mix their chunks and decodes. Each has one page."""
    long = probe_sequence(LONG).tokens
    short = other_tokens(SHORT)

    def chunk(tokens: Sequence[int], start: int, end: int) -> Chunk:
        page = int(tokens is short)
        return Chunk(tokens[start:end], start, [page], num_logits=int(end == len(tokens)))

    forward([chunk(long, 0, 4)])
    forward([chunk(short, 0, SHORT - 2), chunk(long, 4, LONG - 3)])
    forward([chunk(short, SHORT - 2, SHORT - 1), chunk(long, LONG - 3, LONG - 1)])
    return forward([chunk(long, LONG - 1, LONG), chunk(short, SHORT - 1, SHORT)])


def other_tokens(length: int) -> list[int]:
    """Make up tokens that are no prefix of a probe sequence, so that reading its keys by mistake shows."""
    return [30 - 3 * index % 17 for index in range(length)]


def find_problem(probe: Callable[[], Tensor], expected: Tensor, dtype: torch.dtype) -> str | None:
    """Run a probe. Return what went wrong, or None if it gave the expected logits."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.05
    is_finite = expected.isfinite()
    try:
        difference = probe().float() - expected
        relative_error = float(difference[is_finite].std() / expected[is_finite].std())
    except Exception as error:  # the model may be anyone's code
        return first_line(error)
    return None if relative_error < tolerance else "other logits"
