"""TGI's own format."""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from api.dialects.base import (
    SEEDS,
    Body,
    Count,
    Dialect,
    Fields,
    Json,
    Order,
    Payload,
    Positive,
    PositiveCount,
    Share,
    check_alternatives,
    check_stops,
    draw_seed,
)
from api.errors import ApiError, invalid
from api.model import Model
from common.generation import Alternative, Request, Sampling, Token


class Parameters(Fields):
    unsupported: ClassVar = {
        "adapter_id": (),
        "best_of": (0, 1),
        "decoder_input_details": (False,),
        "frequency_penalty": (0,),
        "grammar": (),
        "typical_p": (1,),
        "watermark": (False,),
    }

    max_new_tokens: PositiveCount | None = None
    """Unset: until the model ends its text or the context is full"""
    do_sample: bool = False
    """Also turned on by a `temperature` other than 1, `top_k`, `top_p` or `min_p`"""
    temperature: Positive = 1.0
    top_k: PositiveCount | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Share = 0.0
    repetition_penalty: Positive = 1.0
    seed: Annotated[int, Field(ge=0, lt=SEEDS)] | None = None
    stop: list[str] = Field(default_factory=list)
    """The one that ends the text stays in it"""
    ignore_eos: bool = False
    truncate: PositiveCount | None = None
    """Keep only this many of the prompt's last tokens"""
    return_full_text: bool | None = None
    details: bool = False
    top_n_tokens: Count = 0

    def sampling(self) -> Sampling:
        samples = self.do_sample or self.temperature != 1 or self.top_k or self.top_p < 1 or self.min_p
        return Sampling(
            temperature=self.temperature if samples else 0.0,
            top_k=self.top_k or 0,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=draw_seed(self.seed),
        )


class GenerateBody(Body):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)
    """Left out, the text is sampled; empty, it is greedy"""

    def translate(self, model: Model) -> Order:
        return self._order(model, full_text=bool(self.parameters.return_full_text), in_list=False)

    def _order(self, model: Model, *, full_text: bool, in_list: bool) -> Order:
        parameters = self.parameters
        prompt = model.encode(self.inputs)
        if truncate := parameters.truncate:
            if truncate > model.max_input_tokens:
                raise invalid(f"`truncate` must be <= {model.max_input_tokens}. Given: {truncate}")
            prompt = prompt[-truncate:]
        request = Request(
            prompt=prompt,
            max_new_tokens=model.output_budget(prompt, parameters.max_new_tokens, "inputs"),
            sampling=parameters.sampling(),
            stop=check_stops(parameters.stop, model),
            ignore_eos=parameters.ignore_eos,
            num_alternatives=check_alternatives(parameters.top_n_tokens, model, "top_n_tokens"),
        )
        dialect = Native(
            prefix=self.inputs if full_text else "",
            input_length=len(prompt),
            seed=request.sampling.seed if request.sampling.temperature else None,
            details=parameters.details,
            in_list=in_list,
        )
        return Order([request], dialect)


class CompatibleBody(GenerateBody):
    """The body of `POST /`, which behaves like a text-generation pipeline."""

    stream: bool = False

    def translate(self, model: Model) -> Order:
        full_text = self.parameters.return_full_text
        if full_text is None:
            full_text = model.pipeline_tag in ("text-generation", None)
        return self._order(model, full_text=full_text, in_list=True)


class Native(Dialect, frozen=True, tag="native"):
    prefix: str
    input_length: int
    seed: int | None
    details: bool
    in_list: bool

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json | list[Json]:
        (tokens,) = sequences
        result: Json = {"generated_text": self.prefix + self.text(tokens)}
        if self.details:
            result["details"] = self.summary(tokens[-1]) | {"prefill": [], "tokens": [*map(_token, tokens)]}
            if tokens[0].alternatives:
                result["details"]["top_tokens"] = [[*map(_token, token.alternatives)] for token in tokens]
        return [result] if self.in_list else result

    def stream(self, job_id: str) -> "NativeStream":
        return NativeStream(self)

    def summary(self, last: Token) -> Json:
        assert last.finish
        return {"finish_reason": last.finish.reason, "generated_tokens": last.position + 1, "seed": self.seed}


class NativeStream:
    def __init__(self, dialect: Native) -> None:
        self._dialect = dialect
        self._pieces = [dialect.prefix]

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        dialect = self._dialect
        self._pieces.append(dialect.text([token]))
        event: Json = {"index": token.position + 1, "token": _token(token), "generated_text": None, "details": None}
        if token.alternatives:
            event["top_tokens"] = [*map(_token, token.alternatives)]
        if token.finish:
            event["generated_text"] = "".join(self._pieces)
            if dialect.details:
                event["details"] = dialect.summary(token) | {"input_length": dialect.input_length}
        yield event

    def fail(self, error: ApiError) -> Iterator[Payload]:
        yield error.body


def _token(token: Token | Alternative) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
