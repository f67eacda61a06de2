"""The ways in which one sequence fails without harming the others."""

from collections.abc import Container
from typing import NamedTuple

from common.generation import GenerationRequest
from worker.models.context import MultimodalInputs
from worker.models.interface import ModelRunner


class Failure(NamedTuple):
    message: str


NOT_FINITE = Failure("the model's logits are not finite; if it runs in float16, try --dtype bfloat16")
UNKNOWN_TOKEN = Failure("the prompt is empty, or a token is outside the model's vocabulary")
NO_MEMORY = Failure("the worker has too little memory for this sequence, even alone")


def check_request(
    request: GenerationRequest,
    num_generated: int,
    mm_inputs: MultimodalInputs | None,
    model: ModelRunner,
    adapters: Container[str | None],
) -> Failure | None:
    """Say why this worker cannot run a request, if it cannot. The API checked it without knowing the worker."""
    if request.pooling:
        return Failure("this worker's model only generates text")
    length = len(request.prompt) + num_generated
    limit = model.capacity.max_length
    if length >= limit:
        return Failure(f"the sequence has {length} tokens, but this worker holds at most {limit} with its output")
    if not request.prompt or min(request.prompt) < 0 or max(request.prompt) >= model.vocab_size:
        return UNKNOWN_TOKEN
    if request.adapter not in adapters:
        return Failure("this worker does not have the adapter")
    if request.score_prompt and mm_inputs and mm_inputs.spans:
        return Failure("a prompt whose tokens attend both ways has no logprobs")
    return None
