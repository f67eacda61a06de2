"""TEI's replies, which are bare lists."""

import numpy as np
from msgspec import Raw

from api.http.json import Json
from api.protocols.pooling import Matrix, PoolingReplyFormat, as_json, best_first, shape_vectors, sigmoid


class EmbedReplyFormat(PoolingReplyFormat, frozen=True, tag="embed"):
    dimensions: int | None
    normalize: bool

    def word(self, job_id: str, results: Matrix) -> list[Raw]:
        return [as_json(vector) for vector in shape_vectors(results, self.dimensions, self.normalize)]


class SimilarityReplyFormat(PoolingReplyFormat, frozen=True, tag="similarity"):
    def word(self, job_id: str, results: Matrix) -> list[float]:
        source, *others = shape_vectors(results, None, normalize=True)
        return [float(source @ other) for other in others]


class RerankReplyFormat(PoolingReplyFormat, frozen=True, tag="rerank"):
    raw_scores: bool
    texts: list[str] | None  # if the reply repeats them

    def word(self, job_id: str, results: Matrix) -> list[Json]:
        scores = results if self.raw_scores else sigmoid(results)
        ranks: list[Json] = [{"index": index, "score": float(scores[index, 0])} for index in best_first(results[:, 0])]
        if self.texts:
            return [rank | {"text": self.texts[rank["index"]]} for rank in ranks]
        return ranks


class PredictReplyFormat(PoolingReplyFormat, frozen=True, tag="predict"):
    labels: tuple[str, ...]
    raw_scores: bool
    labels_compete: bool  # in a softmax
    is_batch: bool

    def word(self, job_id: str, results: Matrix) -> list[Json] | list[list[Json]]:
        predictions = [
            [{"score": float(scores[index]), "label": self.labels[index]} for index in best_first(logits)]
            for logits, scores in zip(results, self._scores(results), strict=True)
        ]
        return predictions if self.is_batch else predictions[0]

    def _scores(self, logits: Matrix) -> Matrix:
        if self.raw_scores:
            return logits
        if not self.labels_compete:
            return sigmoid(logits)
        probabilities: Matrix = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return probabilities
