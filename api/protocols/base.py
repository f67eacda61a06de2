"""What a protocol provides: a `Body` that translates a request, and a `ReplyFormat` that words its reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from msgspec import Struct

from api.errors import ApiError
from api.http.json import Json
from api.http.responses import Payload
from api.prompts.inputs import EncodedInput, ModelInput
from api.prompts.pooling import Texts
from api.prompts.served_model import ServedModel
from api.protocols.fields import Fields
from api.protocols.known_fields import KNOWN_FIELDS
from common.generation import Task, Token


class Stream(ABC):
    """A fold from a job's log to events. It depends on nothing else, so any API can rebuild any stream."""

    is_slow = False  # even a small token may bring a large event, so it is worded off the event loop

    def start(self) -> Iterable[Payload]:
        return ()

    @abstractmethod
    def push(self, sequence: int, token: Token) -> Iterable[Payload]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[Payload]: ...

    def interrupt(self, error: ApiError) -> Iterable[Payload]:
        """Word an error that ends this reading of the job, but is not in its log."""
        return self.fail(error)


class ReplyFormat(Struct, frozen=True, tag_field="dialect"):
    """How to word a job's reply. It is stored with the job, so tags and field names never change."""

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json | list[Json]:
        """Word the whole reply of a job that has completed."""
        raise NotImplementedError

    def stream(self, job_id: str) -> Stream:
        raise NotImplementedError

    def text(self, tokens: Sequence[Token]) -> str:
        """Return the text that a sequence has shown so far."""
        return "".join(token.text for token in tokens if not token.special)

    @property
    def has_output(self) -> bool:
        """Whether its tokens are output, and do not only carry scores or vectors."""
        return True


class Options(Fields):
    """Hugging Face's clients put `use_cache` and `wait_for_model` here, and Ollama's put their sampling fields."""

    unsupported: ClassVar = KNOWN_FIELDS

    @classmethod
    def _refusal(cls, name: str) -> str:
        return f"`{name}` is not supported inside `options`"


class Body(Fields, ABC):
    """A request to a model."""

    task: ClassVar[Task] = Task.GENERATE
    unsupported: ClassVar = KNOWN_FIELDS
    default_model_prefixes: ClassVar[tuple[str, ...]] = ()  # of further names that mean the first model

    model: str | None = None
    """A model or an adapter. Unset, `tgi`, `dummy` and a URL mean the first model that can answer"""
    options: Options | None = None
    """Has no effect, so a field in it that would change the answer is refused"""

    @classmethod
    def claims(cls, given: Json) -> bool:
        """Say whether a body that is not validated yet is in this protocol, though another has its prompt field."""
        return False

    @classmethod
    def suits(cls, model: ServedModel) -> bool:
        return model.task is cls.task

    @abstractmethod
    def wanted_adapter(self) -> str | None:
        """Return the request's `adapter_id`."""

    @abstractmethod
    def translate(self, model: ServedModel) -> ModelInput | Texts:
        """Restate the request in no protocol's words. Templates and tokenizing are left to `prompts`."""

    @abstractmethod
    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> ReplyFormat:
        """Gather all that is needed to word the reply later."""
