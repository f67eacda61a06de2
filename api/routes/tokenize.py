"""Tokenizing, with no generation and no limits on length."""

from fastapi import APIRouter, Response

from api.body import JsonRoute
from api.dialects import schemas
from api.dialects.chat_body import ChatBody
from api.dialects.native import GenerateBody
from api.dialects.schemas import replies
from api.replies import JsonResponse
from api.routes.dependencies import ServiceDep

router = APIRouter(route_class=JsonRoute, tags=["Tokenize"])


@router.post("/tokenize", responses=replies(list[schemas.Piece]))
async def tokenize(body: GenerateBody, service: ServiceDep) -> Response:
    model = service.model(body.model)
    return await service.off_loop(lambda: JsonResponse(model.pieces(body.inputs, add_special_tokens=True)))


@router.post("/chat_tokenize", responses=replies(schemas.ChatPieces))
async def chat_tokenize(body: ChatBody, service: ServiceDep) -> Response:
    model = service.model(body.model)

    def respond() -> Response:
        text, _ = body.prompt(model)
        return JsonResponse({"tokenize_response": model.pieces(text, add_special_tokens=False), "templated_text": text})

    return await service.off_loop(respond)
