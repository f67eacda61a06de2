"""The body that the lines of a batch have, for each endpoint that it may go to."""

from api.protocols.base import Body
from api.protocols.openai.chat_request import ChatBody
from api.protocols.openai.completion_request import CompletionBody
from api.protocols.openai.embeddings import EmbeddingsBody
from api.protocols.openai.responses.request import ResponsesBody
from api.protocols.tgi.generate_request import GenerateBody
from common.queue.batches import EMBEDDINGS_ENDPOINT, ENDPOINTS

BODIES: dict[str, type[Body]] = {
    ENDPOINTS["messages"]: ChatBody,
    ENDPOINTS["prompt"]: CompletionBody,
    ENDPOINTS["inputs"]: GenerateBody,
    ENDPOINTS["input"]: ResponsesBody,
    EMBEDDINGS_ENDPOINT: EmbeddingsBody,
}
