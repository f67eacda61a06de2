"""The routes that embed and score while the client waits."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Response

from api.jobs.direct import answer_and_forget
from api.prompts.served_model import ServedModel
from api.protocols import schemas
from api.protocols.cohere.rerank import CohereRerankBody, JinaRerankBody
from api.protocols.openai.embeddings import EmbeddingsBody
from api.protocols.schemas import replies
from api.protocols.tei.request import EmbedBody, PredictBody, RerankBody, SimilarityBody
from api.routes.dependencies import RequestLogDep, ServicesDep
from api.routes.route_classes import TextRoute
from common.generation import Task

router = APIRouter(route_class=TextRoute, tags=["Embed and score"])


@router.post("/v1/embeddings", responses=replies(schemas.Embeddings, error=schemas.OpenAiError))
async def embeddings(body: EmbeddingsBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer_and_forget(body, services, request_log)


@router.post("/embed", responses=replies(list[list[float]]))
async def embed(body: EmbedBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer_and_forget(body, services, request_log)


@router.post("/similarity", responses=replies(list[float]))
async def similarity(body: SimilarityBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer_and_forget(body, services, request_log)


@router.post("/rerank", responses=replies(list[schemas.Rank]))
async def rerank(body: RerankBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer_and_forget(body, services, request_log)


@router.post("/predict", responses=replies(list[schemas.Prediction] | list[list[schemas.Prediction]]))
async def predict(body: PredictBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer_and_forget(body, services, request_log)


@router.post("/v1/rerank", responses=replies(schemas.Reranking, error=schemas.OpenAiError))
async def jina_rerank(body: JinaRerankBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer_and_forget(body, services, request_log)


@router.post("/v2/rerank", responses=replies(schemas.Reranking))
async def cohere_rerank(body: CohereRerankBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer_and_forget(body, services, request_log)


def root_handler(models: Sequence[ServedModel]) -> Callable[..., Any] | None:
    """Choose what `POST /` does as TEI would, by the first model. With a model that generates, it stays TGI's."""
    if any(model.task is Task.GENERATE for model in models):
        return None
    if EmbedBody.suits(models[0]):
        return embed
    return rerank if RerankBody.suits(models[0]) else predict
