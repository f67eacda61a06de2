"""All that the engine knows about one sequence."""

import secrets
from collections.abc import Collection

import numpy as np
from torch import Tensor

from common.generation import GenerationRequest
from worker.engine.detokenizer import Vocabulary
from worker.engine.output import Output
from worker.engine.sampling.logits_processors import SamplingRow
from worker.engine.sampling.sampler import SampledToken, score
from worker.engine.sampling.token_mask import TokenMask
from worker.engine.sequence import SequenceState
from worker.engine.speculation import PromptLookup
from worker.kernels.batch import Chunk
from worker.models.context import MultimodalInputs, SequenceContext
from worker.models.interface import Capacity


class RequestState:
    def __init__(
        self,
        sequence: SequenceState,
        request: GenerationRequest,
        generated: Collection[int],
        vocabulary: Vocabulary,
        mask: TokenMask,
        mm_inputs: MultimodalInputs | None,
        capacity: Capacity,
    ) -> None:
        self.sequence = sequence
        self.request = request
        self.output = Output(request, vocabulary, mask.rules.stop_id_set)
        self.head_drafts: list[int] = []  # what the drafter expects after the last token
        self.mask = mask
        self._capacity = capacity
        self._context = SequenceContext(sequence.tokens, len(request.prompt), sequence.model_state, mm_inputs)

        # What penalties and masks look at: an encoder-decoder's see only the decoder's tokens. They would turn a list
        # into an array at every step.
        before_output = vocabulary.start_ids or request.prompt
        self._prompt_length = len(before_output)
        self._history = np.empty(len(before_output) + max(request.max_new_tokens, len(generated) + 1), np.int64)
        self._history[: len(before_output) + len(generated)] = [*before_output, *generated]

        # The prompt's scores go with the first token, and an encoder's prompt has none.
        if request.score_prompt and not generated and not vocabulary.start_ids:
            sequence.num_scored = 0
        self._replay(generated)
        self._prompt_lookup = PromptLookup(sequence.tokens) if capacity.max_drafts else None
        if mm_inputs:
            sequence.spans = mm_inputs.spans
        self._salt_page_hashes(mm_inputs)

    @property
    def num_tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_new_tokens - len(self.sequence.tokens)

    @property
    def max_drafts(self) -> int:
        return min(self._capacity.max_drafts, self.num_tokens_left - 1)

    @property
    def num_cached_prompt_tokens(self) -> int:
        return min(self.sequence.num_cached or 0, len(self.request.prompt))

    @property
    def has_just_grown_long(self) -> bool:
        """Whether its last token took it past the length up to which the model's rotary stays the same."""
        return len(self.sequence.tokens) == self._capacity.steady_length + 1

    @property
    def can_plan_past_next_token(self) -> bool:
        """Whether it will go on from its pages after its next token, unless that token itself ends it."""
        return self.num_tokens_left > 1 and len(self.sequence.tokens) != self._capacity.steady_length

    def propose_drafts(self) -> list[int]:
        """Return the longer of the drafts from its own text and those from the drafter."""
        if not self._prompt_lookup or self.sequence.is_prefilling:
            return []
        most = self.max_drafts
        return max(self._prompt_lookup.propose(most), self.head_drafts[:most], key=len)

    def next_chunk(self, num_tokens: int, drafts: list[int]) -> Chunk:
        """Return the model's input for its next `num_tokens` tokens, followed by `drafts`."""
        sequence = self.sequence
        if sequence.is_scoring:
            num_logits = num_tokens
        elif num_tokens == sequence.num_pending:
            num_logits = 1
        else:  # its prompt goes on in the next step
            num_logits = 0
        chunk = sequence.next_chunk(num_tokens, drafts, num_logits=num_logits + len(drafts), context=self._context)
        mm_inputs = self._context.mm_inputs
        return mm_inputs.add_to(chunk) if mm_inputs else chunk

    def score_prompt(self, chunk: Chunk, logits: Tensor) -> None:
        """Keep the logprobs of the prompt's tokens. A position's logits score the token after it."""
        sequence = self.sequence
        start = self.output.num_prompt_scores  # after a preemption, the positions before it come twice
        following = sequence.tokens[start + 1 : chunk.end + 1]
        if following:
            rows = logits[start - chunk.start :][: len(following)]
            self.output.add_prompt_scores(score(rows, following, self.request.num_alternatives))
        sequence.num_scored = self.output.num_prompt_scores if chunk.end < len(sequence.tokens) else None

    def sampling_row(self) -> SamplingRow:
        """Say how its next token is to be sampled. Its mask must be ready. May raise NoTokenAllowed."""
        request = self.request
        history = self._history[: self._history_length]
        allowed = self.mask.allowed(history, self._prompt_length)
        bias = self.mask.rules.bias
        return SamplingRow(request.sampling, history, request.num_alternatives, self._prompt_length, allowed, bias)

    def append_token(self, token_id: int) -> None:
        self._history[self._history_length] = token_id
        self.sequence.tokens.append(token_id)
        self.head_drafts = []
        if self._prompt_lookup:
            self._prompt_lookup.push(token_id)
        if self.has_just_grown_long:
            self._salt_as_long()

    def ends_with(self, token_id: int) -> bool:
        """Say whether its last token ends it, as far as can be told without that token's text."""
        return self.num_tokens_left <= 0 or self.output.is_end_token(token_id)

    @property
    def _history_length(self) -> int:
        return self._prompt_length + len(self.sequence.tokens) - len(self.request.prompt)

    def _replay(self, generated: Collection[int]) -> None:
        """Push another worker's tokens through the output again, which restores the detokenizer and stop strings."""
        for token_id in generated:
            self.sequence.tokens.append(token_id)
            self.output.push(SampledToken(token_id, logprob=0.0, alternatives=[]))

    def _salt_page_hashes(self, mm_inputs: MultimodalInputs | None) -> None:
        """Keep its pages from sequences that have the same tokens, but other keys and values or another owner."""
        sequence = self.sequence
        if self.request.adapter:
            sequence.salt(0, b"adapter " + self.request.adapter.encode())
        if self.request.cache_salt:
            sequence.salt(0, b"salt " + self.request.cache_salt.encode())
        if mm_inputs:
            for position, salt in mm_inputs.salts:
                sequence.salt(position, salt)
        if 0 < self._capacity.steady_length < len(sequence.tokens):
            self._salt_as_long()

    def _salt_as_long(self) -> None:
        """Share pages only with other long sequences, or with none if the rotary changes at every length."""
        self.sequence.salt(0, b"long" if self._capacity.recomputes_when_long else secrets.token_bytes())
