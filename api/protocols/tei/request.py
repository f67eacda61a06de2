"""TEI's requests."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from api.prompts.inputs import EncodedInput, RawPrompt, as_prompt_list
from api.prompts.pooling import MAX_INPUTS, Pair, Text, Texts
from api.prompts.served_model import ServedModel
from api.protocols.fields import Fields, PositiveCount
from api.protocols.pooling import EmbeddingBody, Inputs, PoolingBody, RerankingBody, check_dimensions, pooling_of
from api.protocols.tei.reply import EmbedReplyFormat, PredictReplyFormat, RerankReplyFormat, SimilarityReplyFormat
from common.generation import Task


class TextOptions(Fields):
    truncate: bool = True
    """Cut an input that is too long, and of a pair the longer text first. With false, it is refused"""
    truncation_direction: Literal["Left", "Right", "left", "right"] = "Right"
    prompt_name: str | None = None
    """One of the model's prompts, such as `query`"""

    def texts_of(self, items: Sequence[Text], field_of: Callable[[int], str]) -> Texts:
        side: Literal["left", "right"] = "left" if self.truncation_direction.lower() == "left" else "right"
        return Texts(items, field_of, self.truncate, side, prompt_name=self.prompt_name)


def _within_limit(items: list[Any]) -> list[Any]:
    if len(items) > MAX_INPUTS:
        raise ValueError(f"must have at most {MAX_INPUTS} items. Given: {len(items)}")
    return items


def _as_embed_inputs(value: Any) -> list[RawPrompt]:
    return _within_limit(as_prompt_list(value))


class EmbedBody(EmbeddingBody, TextOptions):
    inputs: Annotated[
        list[RawPrompt], PlainValidator(_as_embed_inputs, json_schema_input_type=RawPrompt | list[RawPrompt])
    ]
    normalize: bool = True
    """With false, a vector is normalized only if the model's own files say so"""
    dimensions: PositiveCount | None = None

    def translate(self, model: ServedModel) -> Texts:
        check_dimensions(self.dimensions, model)
        return self.texts_of(self.inputs, "inputs.{}".format)

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> EmbedReplyFormat:
        return EmbedReplyFormat(pooling_of(model).width, len(encoded.requests), self.dimensions, self.normalize)


class Sentences(Fields):
    source_sentence: str
    sentences: Inputs[str]


class SimilarityBody(EmbeddingBody):
    inputs: Sentences
    parameters: TextOptions = TextOptions()

    def translate(self, model: ServedModel) -> Texts:
        def field_of(index: int) -> str:
            return f"inputs.sentences.{index - 1}" if index else "inputs.source_sentence"

        return self.parameters.texts_of([self.inputs.source_sentence, *self.inputs.sentences], field_of)

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> SimilarityReplyFormat:
        return SimilarityReplyFormat(pooling_of(model).width, len(encoded.requests))


class RerankBody(RerankingBody, TextOptions):
    query: Annotated[str, Field(min_length=1)]
    texts: Inputs[str]
    raw_scores: bool = False
    """Give logits, and not their sigmoids"""
    return_text: bool = False

    def translate(self, model: ServedModel) -> Texts:
        return self.texts_of([Pair(self.query, text) for text in self.texts], "texts.{}".format)

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> RerankReplyFormat:
        return RerankReplyFormat(1, len(encoded.requests), self.raw_scores, self.texts if self.return_text else None)


def _as_text_or_pair(value: Any) -> str | Pair | None:
    match value:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)]:
            return Pair(first, second)
    return None


def _as_predict_inputs(value: Any) -> str | Pair | list[str | Pair | None]:
    if (single := _as_text_or_pair(value)) is not None:
        return single
    items = list(map(_as_text_or_pair, _within_limit(value))) if isinstance(value, list) else []
    if not items or None in items:
        raise ValueError("should be a string, a pair of strings, or a list of lists that have one or two")
    return items


class PredictBody(PoolingBody, TextOptions):
    task: ClassVar = Task.SCORE

    inputs: Annotated[Any, PlainValidator(_as_predict_inputs, json_schema_input_type=str | list[str | list[str]])]
    """Two bare strings are one pair"""
    raw_scores: bool = False
    """Give logits, and not their sigmoid or softmax"""

    def translate(self, model: ServedModel) -> Texts:
        if isinstance(self.inputs, list):
            return self.texts_of(self.inputs, "inputs.{}".format)
        return self.texts_of([self.inputs], lambda _: "inputs")

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> PredictReplyFormat:
        pooling = pooling_of(model)
        return PredictReplyFormat(
            width=pooling.width,
            num_entries=len(encoded.requests),
            labels=pooling.labels,
            raw_scores=self.raw_scores,
            labels_compete=pooling.width > 1 and not pooling.is_multi_label,
            is_batch=isinstance(self.inputs, list),
        )
