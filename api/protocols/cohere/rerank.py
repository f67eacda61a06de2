"""The requests and the reply of /v1/rerank and /v2/rerank."""

from typing import Annotated

from pydantic import Field

from api.http.json import Json
from api.prompts.inputs import EncodedInput
from api.prompts.pooling import Pair, Texts
from api.prompts.served_model import ServedModel
from api.protocols.fields import Count, Fields, PositiveCount
from api.protocols.pooling import Inputs, Matrix, PoolingReplyFormat, RerankingBody, best_first, sigmoid
from api.protocols.unions import string_or


class Document(Fields):
    text: str


class CohereRerankBody(RerankingBody):
    query: Annotated[str, Field(min_length=1)]
    documents: Inputs[Annotated[str | Document, string_or(str, Document)]]
    """One that is too long is cut"""
    top_n: Count | None = None
    """Unset or 0: all"""
    return_documents: bool = False
    max_tokens_per_doc: PositiveCount | None = None

    def translate(self, model: ServedModel) -> Texts:
        pairs = [Pair(self.query, text) for text in self._texts()]
        return Texts(pairs, "documents.{}".format, truncates=True, max_second_tokens=self.max_tokens_per_doc)

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> "CohereRerankReplyFormat":
        return CohereRerankReplyFormat(
            width=1,
            num_entries=len(encoded.requests),
            model=model.name_in_reply(self.model),
            num_tokens=encoded.num_tokens,
            top_n=self.top_n or None,
            texts=self._texts() if self.return_documents else None,
        )

    def _texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]


class JinaRerankBody(CohereRerankBody):
    return_documents: bool = True  # Jina's clients count on them, and those of Cohere's version 1 do not mind


class CohereRerankReplyFormat(PoolingReplyFormat, frozen=True, tag="cohere_rerank"):
    model: str
    num_tokens: int
    top_n: int | None
    texts: list[str] | None  # if the reply repeats them

    def word(self, job_id: str, results: Matrix) -> Json:
        scores = sigmoid(results)
        ranks = []
        for index in best_first(results[:, 0])[: self.top_n]:
            rank: Json = {"index": index, "relevance_score": float(scores[index, 0])}
            if self.texts:
                rank["document"] = {"text": self.texts[index]}
            ranks.append(rank)
        return {
            "id": job_id,
            "model": self.model,
            "results": ranks,
            "usage": {"total_tokens": self.num_tokens},
            "meta": {"tokens": {"input_tokens": self.num_tokens}},
        }
