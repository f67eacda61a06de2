"""The shapes of replies, for the OpenAPI document. Replies are built as plain dicts; tests hold them to these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

NativeReason = Literal["length", "eos_token", "stop_sequence"]


class Error(TypedDict):
    error: str
    error_type: str


class OpenAiErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(TypedDict):
    error: OpenAiErrorDetails
    error_type: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class Details(TypedDict):
    finish_reason: NativeReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class Candidate(Details):
    generated_text: str


class BestDetails(Details):
    best_of_sequences: NotRequired[list[Candidate]]


class Result(TypedDict):
    generated_text: str
    details: NotRequired[BestDetails]


class Piece(TypedDict):
    """`start` and `stop` count bytes of UTF-8."""

    id: int
    text: str
    start: int
    stop: int


class ChatPieces(TypedDict):
    tokenize_response: list[Piece]
    templated_text: str


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: NotRequired[dict[str, int]]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage


class Choice(TypedDict):
    index: int
    logprobs: dict[str, list[Any]] | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class TextChoice(Choice):
    text: str


class Completion(Envelope):
    choices: list[TextChoice]


class Call(TypedDict):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class Reply(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[Call]]


class ChatChoice(Choice):
    message: Reply


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class Job(TypedDict):
    id: str
    status: Literal["queued", "running", "completed", "failed", "cancelled"]
    priority: Literal["interactive", "background"]
    text: str
    generated_tokens: int
    attempts: int
    worker: str | None
    created_at: float
    started_at: float | None
    ended_at: float | None
    result: Result | list[Result] | Completion | ChatCompletion | dict[str, Any] | None
    error: Error | None
    notice: str | None


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class Prediction(TypedDict):
    score: float
    label: str


class Relevance(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[Literal["text"], str]]


class Reranking(TypedDict):
    id: str
    model: str
    results: list[Relevance]
    usage: dict[Literal["total_tokens"], int]
    meta: dict[str, Any]


def replies(
    shape: Any = None, *, events: bool = False, status: int = 200, error: Any = Error
) -> dict[int | str, dict[str, Any]]:
    """Describe a route's replies, as FastAPI's `responses` takes them."""
    success: dict[str, Any] = {"model": shape} if shape else {}
    if events:
        success["content"] = {"text/event-stream": {"schema": {}}}
    failure = {"model": error, "description": "See `error`"}
    return {status: success, "4XX": failure, "5XX": failure}
