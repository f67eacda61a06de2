"""OpenAI's embeddings."""

import base64
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PlainValidator

from api.errors import invalid
from api.http.json import Json
from api.prompts.inputs import EncodedInput, RawPrompt, as_prompt_list
from api.prompts.pooling import MAX_INPUTS, Texts
from api.prompts.served_model import ServedModel
from api.protocols.fields import PositiveCount
from api.protocols.pooling import (
    EmbeddingBody,
    Matrix,
    PoolingReplyFormat,
    as_json,
    check_dimensions,
    pooling_of,
    shape_vectors,
)


class EmbeddingsBody(EmbeddingBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "The mill stands by the river."}]})

    input: Annotated[
        list[RawPrompt], PlainValidator(as_prompt_list, json_schema_input_type=RawPrompt | list[RawPrompt])
    ]
    """A text, the ids of one with its special tokens, or a list of either"""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveCount | None = None
    """Keep only the first so many, and normalize those"""
    normalize: bool = False
    """Normalize even if the model's own files do not"""
    prompt_name: str | None = None
    """One of the model's prompts, such as `query`, which goes before each text"""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    """Keep only this many of each input's tokens; -1 for as many as fit. Unset: a longer input is refused"""
    truncation_side: Literal["left", "right"] = "right"

    @classmethod
    def claims(cls, given: Json) -> bool:
        return given.get("encoding_format") is not None or given.get("dimensions") is not None

    def translate(self, model: ServedModel) -> Texts:
        if len(self.input) > MAX_INPUTS:
            raise invalid(f"`input` must have at most {MAX_INPUTS} items. Given: {len(self.input)}")
        check_dimensions(self.dimensions, model)
        count = self.truncate_prompt_tokens
        if count == 0:
            raise invalid("`truncate_prompt_tokens` would leave nothing of an input")
        return Texts(
            self.input,
            "input.{}".format,
            truncates=count is not None,
            truncation_side=self.truncation_side,
            max_tokens=None if count == -1 else count,
            prompt_name=self.prompt_name,
        )

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> "EmbeddingsReplyFormat":
        return EmbeddingsReplyFormat(
            width=pooling_of(model).width,
            num_entries=len(encoded.requests),
            model=model.name_in_reply(self.model),
            num_tokens=encoded.num_tokens,
            in_base64=self.encoding_format == "base64",
            dimensions=self.dimensions,
            normalize=self.normalize or self.dimensions is not None,
        )


class EmbeddingsReplyFormat(PoolingReplyFormat, frozen=True, tag="embeddings"):
    model: str
    num_tokens: int
    in_base64: bool
    dimensions: int | None
    normalize: bool

    def word(self, job_id: str, results: Matrix) -> Json:
        data = []
        for index, vector in enumerate(shape_vectors(results, self.dimensions, self.normalize)):
            embedding = base64.b64encode(vector.tobytes()).decode() if self.in_base64 else as_json(vector)
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        usage = {"prompt_tokens": self.num_tokens, "total_tokens": self.num_tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}
