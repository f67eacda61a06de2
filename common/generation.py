"""What an engine is asked for and what it gives back.

These types are stored in Redis as they are, so a new field goes last and has a default.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Task(StrEnum):
    """What a model is for."""

    GENERATE = "generate"
    EMBED = "embed"
    SCORE = "score"  # as a reranker or a classifier does


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How a token is chosen. Each default turns its step off."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    typical_p: float = 1.0
    frequency_penalty: float = 0.0  # these two count the output only, as OpenAI's do
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    watermark: tuple[float, float] | None = None  # the share of tokens that is favoured, and by how much
    raw_logprobs: bool = False  # report the model's own logprobs, from before all these steps


class ThinkingBudget(NamedTuple):
    """After this many tokens of thought, the closer is forced."""

    num_tokens: int
    opener: str  # with which the output starts if it thinks. Empty if the prompt has opened the thought
    closer: str
    closer_ids: tuple[int, ...]


class PoolingMode(StrEnum):
    """How an input's final states become one vector. Several are concatenated."""

    CLS = "cls"
    MAX = "max"
    MEAN = "mean"
    MEAN_SQRT_LEN = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"
    LAST = "lasttoken"


class PoolingInput(NamedTuple):
    """A text or a pair to embed or score. Its positions count from its own first token."""

    length: int
    second_segment: int = 0  # where token type 1 begins, if it does
    first_pooled: int = 0  # the tokens before it are a prompt that is left out of the pooling


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One sequence to generate, or with `pooling`, some inputs to embed or score."""

    prompt: list[int]
    max_new_tokens: int
    sampling: SamplingParams = SamplingParams()
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    num_alternatives: int = 0
    score_prompt: bool = False
    grammar: str | None = None  # in llguidance's form
    grammar_is_slow: bool = False  # to compile, as the API found when it checked it
    stop_until: str | None = None  # once this text has come, as at the start of a tool call, stop strings are off
    images: tuple[bytes, ...] = ()  # files, in the order of their tokens in the prompt
    image_pieces: tuple[tuple[int, int], ...] = ()  # stands for large `images` while the request is in the queue
    adapter: str | None = None
    stop_token_ids: tuple[int, ...] = ()  # these end it as the model's own ends do, even with `ignore_eos`
    min_tokens: int = 0  # of output, before which nothing ends it
    min_length: int = 0  # of all the decoder's tokens, before which no end token is written
    allowed_token_ids: tuple[int, ...] = ()  # none for all
    bad_words_ids: tuple[tuple[int, ...], ...] = ()  # never completed, even if the prompt began them
    bad_output_ids: tuple[tuple[int, ...], ...] = ()  # never written whole
    begin_suppress_tokens: tuple[int, ...] = ()  # never written first
    no_repeat_ngram_size: int = 0
    cache_salt: str | None = None  # it shares prefixes only with sequences that have the same
    grammar_prefix: str = ""  # the end of the prompt, if that is where the grammar starts
    thinking_budget: ThinkingBudget | None = None
    pooling: tuple[PoolingInput, ...] = ()  # the inputs, whose tokens lie end to end in `prompt`
    pooled_bytes: int = 0  # of their results


class FinishReason(StrEnum):
    LENGTH = "length"
    EOS = "eos_token"
    STOP = "stop_sequence"


class Finish(NamedTuple):
    reason: FinishReason
    stop: str | None = None  # the stop string that the text ends with, or the text of its end token
    cached_tokens: int = 0  # of the prompt
    accepted_drafts: int = 0

    @property
    def is_cut_short(self) -> bool:
        """Whether the limit on tokens ended it. Its last allowed token may have been an end of its own."""
        return self.reason is FinishReason.LENGTH and self.stop is None


class Alternative(NamedTuple):
    """One of the likeliest tokens at a position, decoded alone."""

    id: int
    text: str
    logprob: float
    special: bool
    raw: bytes = b""  # its bytes, if they are not whole characters


class PromptToken(NamedTuple):
    id: int
    text: str  # what it adds to the running text
    alone: str
    logprob: float | None  # None for the first
    special: bool
    alternatives: tuple[Alternative, ...] = ()


class Token(NamedTuple):
    position: int  # among the generated tokens, from 0
    id: int
    text: str  # what it adds to the running text; empty inside a character
    logprob: float
    special: bool
    alternatives: tuple[Alternative, ...] = ()
    finish: Finish | None = None
    raw: bytes = b""  # its bytes, if they are not whole characters. A pooling request's one token has its results
    prompt: Sequence[PromptToken] = ()  # with the first token, if the prompt was scored


class Budget(NamedTuple):
    """How much more an engine can take on."""

    sequences: int
    prefill_tokens: int
    cache_tokens: int


class StepReport(NamedTuple):
    """What an engine's step did, and how long its parts took."""

    method: str  # prefill if it computed any prompt tokens, else decode
    num_sequences: int
    num_tokens: int  # without drafts
    num_admitted: int
    plan_s: float
    forward_s: float
    detokenize_s: float
