"""What the protocols that embed and score have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray
from pydantic import Field

from api.errors import ApiError, invalid
from api.http.json import to_json
from api.http.responses import Payload
from api.prompts.pooling import MAX_INPUTS, Texts
from api.prompts.served_model import ServedModel
from api.protocols.base import Body, ReplyFormat, Stream
from api.protocols.known_fields import NEVER, OFF, ON
from common.checkpoints.pooling import PoolingConfig
from common.generation import Task, Token

T = TypeVar("T")
Inputs = Annotated[list[T], Field(min_length=1, max_length=MAX_INPUTS)]
Matrix = NDArray[np.float32]  # a row for each input


class PoolingBody(Body):
    """A request to embed or to score."""

    # Fields of vLLM's, Cohere's and Jina's that would change the answer.
    unsupported: ClassVar = {
        **dict.fromkeys(["messages", "input_type", "task", "instruction", "chat_template_kwargs"], NEVER),
        **dict.fromkeys(["truncate_prompt_tokens", "max_chunks_per_doc", "output_dimension"], NEVER),
        **dict.fromkeys(["rank_fields", "late_chunking", "stream"], OFF),
        **dict.fromkeys(["add_special_tokens", "use_activation"], ON),
        **dict.fromkeys(["embedding_type", "output_dtype"], ("float",)),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    def wanted_adapter(self) -> None:
        return None

    @abstractmethod
    def translate(self, model: ServedModel) -> Texts: ...


class EmbeddingBody(PoolingBody):
    task: ClassVar = Task.EMBED


class RerankingBody(PoolingBody):
    task: ClassVar = Task.SCORE

    @classmethod
    def suits(cls, model: ServedModel) -> bool:
        return super().suits(model) and pooling_of(model).width == 1


def pooling_of(model: ServedModel) -> PoolingConfig:
    assert model.pooling
    return model.pooling


def check_dimensions(dimensions: int | None, model: ServedModel) -> None:
    width = pooling_of(model).width
    if dimensions and dimensions > width:
        raise invalid(f"`dimensions` must be <= {width}, which the model has. Given: {dimensions}")


class PoolingReplyFormat(ReplyFormat, frozen=True):
    width: int
    num_entries: int

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Any:
        data = b"".join(token.raw for (token,) in sequences)
        return self.word(job_id, np.frombuffer(data, "<f4").reshape(-1, self.width))

    def word(self, job_id: str, results: Matrix) -> Any:
        raise NotImplementedError

    def stream(self, job_id: str) -> "_WholeReply":
        return _WholeReply(self, job_id)

    @property
    def has_output(self) -> bool:
        return False


class _WholeReply(Stream):
    """Sends the reply as one event, once it is complete."""

    is_slow = True

    def __init__(self, reply_format: PoolingReplyFormat, job_id: str) -> None:
        self._reply_format = reply_format
        self._job_id = job_id
        self._tokens: dict[int, Token] = {}

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        self._tokens[sequence] = token
        if len(self._tokens) == self._reply_format.num_entries:
            sequences = [[self._tokens[index]] for index in range(len(self._tokens))]
            yield to_json(self._reply_format.result(self._job_id, sequences)).decode()

    def fail(self, error: ApiError) -> Iterator[Payload]:
        yield error.body


def shape_vectors(vectors: Matrix, dimensions: int | None, normalize: bool) -> Matrix:
    """Cut vectors, and only then normalize them."""
    vectors = vectors[:, :dimensions]
    if not normalize:
        return vectors
    norms: Matrix = np.linalg.norm(vectors, axis=1, keepdims=True)
    normalized: Matrix = vectors / norms.clip(min=1e-12)
    return normalized


def as_json(vector: NDArray[np.float32]) -> Raw:
    """Encode one vector. A reply's millions of numbers in one call would hold up the event loop."""
    return Raw(to_json(vector.tolist()))


def sigmoid(logits: Matrix) -> Matrix:
    probabilities: Matrix = np.exp(-np.logaddexp(0, -logits))
    return probabilities


def best_first(logits: NDArray[np.float32]) -> list[int]:
    """Rank by the logits, which still differ where their sigmoids have rounded to 1. Ties keep their order."""
    return [int(index) for index in np.argsort(-logits, kind="stable")]
