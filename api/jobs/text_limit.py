"""Holds a parsed body to --payload-limit. A `data:` URL counts as text, unless it is an image that its model takes.

The body has not been validated yet, and so may have any shape.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from api.http.json import Json
from api.http.payload import count_text_bytes, too_much_text
from api.jobs.services import Services
from api.prompts.served_model import ServedModel
from api.protocols.anthropic.request import MessagesBody
from api.protocols.unions import PROMPT_FIELDS
from common.tenants import Tenant

MAX_INSTANCES = 128  # in a body of Vertex's route


def requests_in(body: Any) -> list[Any]:
    """List the requests in a body: itself, and the instances that Vertex's route takes."""
    return [body, *_items(body, "instances")[:MAX_INSTANCES]]


async def check_text(body: Any, requests: Iterable[Any], services: Services, tenant: Tenant) -> None:
    """Refuse a body with too much text. Only the images of `requests` are left out of the count."""
    limit = services.settings.payload_limit
    size = await services.preparer.off_loop(partial(count_text_bytes, body))
    if size <= limit:
        return
    for request in requests:
        urls = await _image_urls(request, services, tenant)
        size -= sum(len(url) for url in urls if url.startswith("data:"))
    if size > limit:
        raise too_much_text(limit)


async def _image_urls(request: Any, services: Services, tenant: Tenant) -> list[str]:
    if not isinstance(request, dict) or request.keys().isdisjoint(PROMPT_FIELDS):
        return []
    name = request.get("model")
    model = await services.models.find(
        name if isinstance(name, str) else None, tenant, MessagesBody.default_model_prefixes
    )
    if not model.takes_images:
        return []
    return await services.preparer.off_loop(lambda: [*_urls_in_messages(request), *_urls_in_prompts(request, model)])


def _urls_in_prompts(request: Json, model: ServedModel) -> list[str]:
    urls = []
    for prompt in [request.get("inputs"), request.get("prompt"), *_items(request, "prompt")]:
        if isinstance(prompt, str):
            urls += model.mark(prompt).urls
    return urls


def _urls_in_messages(request: Json) -> Iterator[str]:
    """Find the images in the messages of any protocol, and in its tools' results."""
    for message in *_items(request, "messages"), *_items(request, "input"):
        for part in *_items(message, "content"), *_items(message, "output"):
            yield from filter(None, map(_url_in_part, [part, *_items(part, "content")]))


def _url_in_part(part: Any) -> str | None:
    match part:
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
            return url
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return f"data:{data}"
    return None


def _items(parent: Any, name: str) -> list[Any]:
    """Return the list in an object's field, or an empty one if there is no such list."""
    value = parent.get(name) if isinstance(parent, dict) else None
    return value if isinstance(value, list) else []
