"""TGI's own format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated

from pydantic import ConfigDict, Field

from api.dialects.base import (
    SEEDS,
    Body,
    Count,
    Dialect,
    Fields,
    Json,
    Order,
    Payload,
    Penalty,
    Positive,
    PositiveCount,
    Share,
    check_alternatives,
    check_stops,
    draw_seed,
    nth_seed,
)
from api.errors import ApiError, invalid
from api.grammars import Format, checked
from api.model import ImageFiles, Model
from common.generation import Alternative, Request, Sampling, Token
from common.settings import ApiSettings


class Parameters(Fields):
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
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    frequency_penalty: Penalty = 0.0
    watermark: bool = False
    best_of: Count = 1
    """Sample this many, and answer with the one whose mean logprob is highest"""
    decoder_input_details: bool = False
    """`details`, with the prompt's logprobs"""
    grammar: Format | None = None
    adapter_id: str | None = None
    """One of the LoRA adapters in /v1/models"""

    def sampling(self, settings: ApiSettings) -> Sampling:
        samples = (
            self.do_sample or self.temperature != 1 or self.top_k or self.min_p or min(self.top_p, self.typical_p) < 1
        )
        if self.best_of > 1:
            if self.best_of > settings.max_best_of:
                raise invalid(f"`best_of` must be <= {settings.max_best_of}. Given: {self.best_of}")
            if self.seed is not None or not (samples or self.model_fields_set & {"temperature", "top_p", "typical_p"}):
                raise invalid("`best_of` above 1 needs sampling, and no `seed`")
        return Sampling(
            temperature=self.temperature if samples else 0.0,
            top_k=self.top_k or 0,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=draw_seed(self.seed),
            typical_p=self.typical_p,
            frequency_penalty=self.frequency_penalty,
            watermark=(settings.watermark_gamma, settings.watermark_delta) if self.watermark else None,
        )


class GenerateBody(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}}]}
    )

    inputs: str
    parameters: Parameters = Parameters(do_sample=True)
    """Left out, the text is sampled; empty, it is greedy"""

    def image_urls(self, model: Model) -> list[str]:
        return model.mark(self.inputs).urls

    def translate(self, model: Model, files: ImageFiles) -> Order:
        return self._order(model, files, full_text=bool(self.parameters.return_full_text), in_list=False)

    def check_streamable(self) -> None:
        if self.parameters.best_of > 1 or self.parameters.decoder_input_details:
            raise invalid("`best_of` and `decoder_input_details` are not supported when streaming")

    def _order(self, model: Model, files: ImageFiles, *, full_text: bool, in_list: bool) -> Order:
        parameters = self.parameters
        prompt, images = model.encode_raw(self.inputs, files)
        rule = parameters.grammar and parameters.grammar.rule("grammar")
        if truncate := parameters.truncate:
            if truncate > model.max_input_tokens:
                raise invalid(f"`truncate` must be <= {model.max_input_tokens}. Given: {truncate}")
            if images and model.expander and model.expander.token_id in prompt[:-truncate]:
                raise invalid(f"`truncate` would cut an image: the prompt has {len(prompt)} tokens")
            prompt = prompt[-truncate:]
        request = Request(
            prompt=prompt,
            max_new_tokens=model.output_budget(prompt, parameters.max_new_tokens, "inputs"),
            sampling=parameters.sampling(model.settings),
            stop=check_stops(parameters.stop, model),
            ignore_eos=parameters.ignore_eos,
            num_alternatives=check_alternatives(parameters.top_n_tokens, model, "top_n_tokens"),
            score_prompt=parameters.decoder_input_details,
            grammar=checked(f"start: {rule}", model, "grammar") if rule else None,
            images=images,
            adapter=model.choose_adapter(parameters.adapter_id),
        )
        seeds = [nth_seed(request.sampling.seed, index) for index in range(max(1, parameters.best_of))]
        dialect = Native(
            prefix=self.inputs if full_text else "",
            input_length=len(prompt),
            seeds=[seed if request.sampling.temperature else None for seed in seeds],
            details=parameters.details or parameters.decoder_input_details,
            in_list=in_list,
        )
        requests = [replace(request, sampling=replace(request.sampling, seed=seed)) for seed in seeds]
        return Order(requests, dialect, len(self.inputs))


class CompatibleBody(GenerateBody):
    """The body of `POST /`, which behaves like a text-generation pipeline."""

    stream: bool = False

    def translate(self, model: Model, files: ImageFiles) -> Order:
        if self.stream:
            self.check_streamable()
        full_text = self.parameters.return_full_text
        if full_text is None:
            full_text = model.pipeline_tag in ("text-generation", None)
        return self._order(model, files, full_text=full_text, in_list=True)


class Native(Dialect, frozen=True, tag="native"):
    prefix: str
    input_length: int
    seeds: list[int | None]  # one for each candidate
    details: bool
    in_list: bool

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json | list[Json]:
        best, *others = sorted(
            range(len(sequences)), key=lambda index: -fmean(token.logprob for token in sequences[index])
        )
        result: Json = {"generated_text": self.prefix + self.text(sequences[best])}
        if self.details:
            result["details"] = self._details(best, sequences[best])
            if others:
                result["details"]["best_of_sequences"] = [
                    {"generated_text": self.prefix + self.text(sequences[index])}
                    | self._details(index, sequences[index])
                    for index in others
                ]
        return [result] if self.in_list else result

    def stream(self, job_id: str) -> "NativeStream":
        return NativeStream(self)

    def summary(self, sequence: int, last: Token) -> Json:
        assert last.finish
        return {
            "finish_reason": last.finish.reason,
            "generated_tokens": last.position + 1,
            "seed": self.seeds[sequence],
        }

    def _details(self, sequence: int, tokens: Sequence[Token]) -> Json:
        prefill = [{"id": token.id, "text": token.alone, "logprob": token.logprob} for token in tokens[0].prompt]
        details = self.summary(sequence, tokens[-1]) | {"prefill": prefill, "tokens": [*map(_token, tokens)]}
        if tokens[0].alternatives:
            details["top_tokens"] = [[*map(_token, token.alternatives)] for token in tokens]
        return details


class NativeStream:
    def __init__(self, dialect: Native) -> None:
        self._dialect = dialect
        self._pieces = [dialect.prefix]

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        if sequence:  # a job with `best_of` is followed through its first candidate
            return
        dialect = self._dialect
        self._pieces.append(dialect.text([token]))
        event: Json = {"index": token.position + 1, "token": _token(token), "generated_text": None, "details": None}
        if token.alternatives:
            event["top_tokens"] = [*map(_token, token.alternatives)]
        if token.finish:
            event["generated_text"] = "".join(self._pieces)
            if dialect.details:
                event["details"] = dialect.summary(0, token) | {"input_length": dialect.input_length}
        yield event

    def fail(self, error: ApiError) -> Iterator[Payload]:
        yield error.body


def _token(token: Token | Alternative) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
