"""TGI's native protocol: the reply."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from api.errors import ApiError
from api.http.json import Json
from api.http.responses import Payload
from api.protocols.base import ReplyFormat, Stream
from common.generation import Alternative, Token


class GenerateReplyFormat(ReplyFormat, frozen=True, tag="native"):
    prefix: str  # the prompt, if the reply repeats it
    input_length: int
    seeds: list[int | None]  # one for each candidate
    details: bool
    in_list: bool

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json | list[Json]:
        mean_logprobs = [fmean(token.logprob for token in tokens) for tokens in sequences]
        best, *others = sorted(range(len(sequences)), key=lambda index: -mean_logprobs[index])
        result = self._generated_text(sequences[best])
        if self.details:
            result["details"] = self._details(best, sequences[best])
            if others:
                result["details"]["best_of_sequences"] = [self._candidate(index, sequences[index]) for index in others]
        return [result] if self.in_list else result

    def stream(self, job_id: str) -> "GenerateStream":
        return GenerateStream(self)

    def summary(self, sequence: int, last: Token) -> Json:
        assert last.finish
        return {
            "finish_reason": last.finish.reason,
            "generated_tokens": last.position + 1,
            "seed": self.seeds[sequence],
        }

    def _generated_text(self, tokens: Sequence[Token]) -> Json:
        return {"generated_text": self.prefix + self.text(tokens)}

    def _candidate(self, sequence: int, tokens: Sequence[Token]) -> Json:
        return self._generated_text(tokens) | self._details(sequence, tokens)

    def _details(self, sequence: int, tokens: Sequence[Token]) -> Json:
        first = tokens[0]
        details = self.summary(sequence, tokens[-1])
        details["prefill"] = [{"id": token.id, "text": token.alone, "logprob": token.logprob} for token in first.prompt]
        details["tokens"] = [_token(token) for token in tokens]
        if first.alternatives:
            details["top_tokens"] = [_top_tokens(token) for token in tokens]
        return details


class GenerateStream(Stream):
    def __init__(self, reply_format: GenerateReplyFormat) -> None:
        self._reply_format = reply_format
        self._pieces = [reply_format.prefix]

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        if sequence > 0:  # a job with `best_of` is followed through its first candidate
            return
        reply_format = self._reply_format
        self._pieces.append(reply_format.text([token]))
        event: Json = {"index": token.position + 1, "token": _token(token), "generated_text": None, "details": None}
        if token.alternatives:
            event["top_tokens"] = _top_tokens(token)
        if token.finish:
            event["generated_text"] = "".join(self._pieces)
            if reply_format.details:
                event["details"] = reply_format.summary(0, token) | {"input_length": reply_format.input_length}
        yield event

    def fail(self, error: ApiError) -> Iterator[Payload]:
        yield error.body


def _top_tokens(token: Token) -> list[Json]:
    return [_token(alternative) for alternative in token.alternatives]


def _token(token: Token | Alternative) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
