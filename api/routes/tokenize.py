"""Tokenizing, with no generation and no limits on length."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from api.http.json import to_json
from api.prompts import chat
from api.prompts.escaping import unescape
from api.prompts.images.marks import Marked
from api.prompts.inputs import RawPrompts
from api.prompts.pieces import Pieces
from api.protocols import schemas
from api.protocols.openai.chat_request import ChatBody
from api.protocols.schemas import replies
from api.protocols.tgi.generate_request import GenerateBody
from api.routes.dependencies import ServicesDep, TenantDep
from api.routes.route_classes import JsonRoute

router = APIRouter(route_class=JsonRoute, tags=["Tokenize"])


@router.post("/tokenize", responses=replies(list[schemas.Piece]))
async def tokenize(body: GenerateBody, services: ServicesDep, tenant: TenantDep) -> Response:
    model = await services.models.find_for(body, tenant, any_task=True)
    files = await services.preparer.fetch_images(RawPrompts([body.inputs], "inputs"), model)

    def respond() -> Response:
        text = body.inputs
        if files:  # the text must spell the images' tokens out
            text = model.encoder.decode(model.encode_raw(text, files).ids, skip_special_tokens=False)
        return _paged_response(model.encoder.pieces(Marked(text, []), add_special_tokens=not files))

    return await services.preparer.off_loop(respond)


@router.post("/chat_tokenize", responses=replies(schemas.ChatPieces))
async def chat_tokenize(body: ChatBody, services: ServicesDep, tenant: TenantDep) -> Response:
    model = await services.models.find_for(body, tenant)
    conversation = await services.preparer.off_loop(body.translate_prompt)
    files = await services.preparer.fetch_images(conversation, model)

    def respond() -> Response:
        text = chat.render(conversation, model).text
        if files:  # the text must spell the images' tokens out
            prompt = chat.tokenize(text, conversation, model, files)
            text = model.encoder.decode(prompt.ids, skip_special_tokens=False)
        pieces = model.encoder.pieces(Marked(text, [], is_escaped=True), add_special_tokens=False)
        return _paged_response(pieces, b'{"tokenize_response":', b',"templated_text":%b}' % to_json(unescape(text)))

    return await services.preparer.off_loop(respond)


def _paged_response(pieces: Pieces, before: bytes = b"", after: bytes = b"") -> Response:
    """Send a JSON array of pieces between two texts. It may be 60 times its request, so it is made as it is read."""

    async def chunks() -> AsyncIterator[bytes]:
        yield before + b"["
        separator = b""
        for page in pieces.pages():
            yield separator + to_json(page)[1:-1]
            separator = b","
            await asyncio.sleep(0)  # sending does not wait for a client that keeps up, so others need a turn
        yield b"]" + after

    return StreamingResponse(chunks(), media_type="application/json")
