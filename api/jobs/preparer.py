"""Takes a request down through its protocol and `prompts`, to a job that is ready for the queue."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from api.jobs.queue import QueueClient
from api.jobs.registry import ModelRegistry
from api.jobs.responses import StoredResponses
from api.jobs.retention import DIRECT_TTL_S
from api.jobs.routing import Router
from api.jobs.threads import TokenizerThreads, classify_as_slow
from api.prompts import chat, inputs
from api.prompts.constraints.constrainer import Constrainer
from api.prompts.conversation import Conversation
from api.prompts.dropping import without_old_turns
from api.prompts.images.fetching import Fetcher
from api.prompts.inputs import EncodedInput, ModelInput
from api.prompts.pooling import Texts
from api.prompts.served_model import ServedModel
from api.prompts.tokenizing import ImageFiles
from api.protocols.base import Body, ReplyFormat
from api.protocols.openai.responses.request import ResponsesBody
from api.protocols.sampled_body import ConversationBody
from common.queue import keys, messages
from common.queue.jobs import NewJob
from common.queue.messages import Lane
from common.settings import ApiSettings
from common.tenants import Tenant

T = TypeVar("T")


class PreparedJob(NamedTuple):
    job: NewJob
    reply_format: ReplyFormat
    num_characters: int  # of its prompts


class Preparer:
    def __init__(self, settings: ApiSettings, models: ModelRegistry, queue: QueueClient) -> None:
        self._settings = settings
        self._models = models
        self._router = Router(models)
        self._fetcher = Fetcher(settings)
        self._constrainer = Constrainer(self.off_loop)
        self.responses = StoredResponses(settings, queue, self.off_loop)
        self._threads = TokenizerThreads(settings.validation_workers)

    async def prepare(
        self,
        body: Body,
        tenant: Tenant,
        lane: Lane,
        *,
        direct: bool = False,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> PreparedJob:
        """Make a request's job. A direct one lives only while some API follows it.

        `before_waiting` is called before each wait for images or for a grammar's check.
        """
        model = await self._models.find_for(body, tenant)
        kept_input = None
        if isinstance(body, ResponsesBody):
            body = await self.responses.resolve(body, tenant, renews_chain=body.store)
            kept_input = await self.responses.kept_input(body) if body.store else None
        model_input = await self.off_loop(partial(body.translate, model))
        if isinstance(model_input, Texts):
            encoded = await self.off_loop(partial(inputs.encode_texts, model_input, model))
        else:
            encoded = await self._encode_prompts(model_input, model, before_waiting)
        reply_format = body.reply_format(model, encoded)
        partition = await self._router.choose(model.id, encoded.requests[0], tenant)
        job = NewJob(
            id=keys.new_job_id(partition.id),
            requests=encoded.requests,
            reply_format=messages.encode(reply_format),
            lane=lane,
            ttl_s=DIRECT_TTL_S if direct and not kept_input else self._settings.job_ttl,
            watched=direct,
            kept_input=kept_input,
            tenant=tenant,
            model=model.name_in_reply(None),
            model_id=model.id,
            has_output=reply_format.has_output,
        )
        return PreparedJob(job, reply_format, encoded.num_characters)

    async def _encode_prompts(
        self, model_input: ModelInput, model: ServedModel, before_waiting: Callable[[], None]
    ) -> EncodedInput:
        files = await self.fetch_images(model_input, model, before_waiting)
        encoded = await self.off_loop(partial(_encode, model_input, model, files))
        if not encoded.needs_grammar:
            return encoded
        before_waiting()
        return await self._constrainer.constrain(encoded, model_input, model)

    async def count_tokens(self, body: ConversationBody, tenant: Tenant) -> int:
        """Count the tokens of a request's prompt, however many they are."""
        model = await self._models.find_for(body, tenant)
        if isinstance(body, ResponsesBody):
            body = await self.responses.resolve(body, tenant, renews_chain=False)
        conversation = await self.off_loop(partial(body.translate, model))
        files = await self.fetch_images(conversation, model)

        def count() -> int:
            kept = _truncated(conversation, model, files)
            text = chat.render(kept, model).text
            return len(chat.tokenize(text, kept, model, files).ids)

        return await self.off_loop(count)

    async def fetch_images(
        self, model_input: ModelInput, model: ServedModel, before_waiting: Callable[[], None] = lambda: None
    ) -> ImageFiles:
        if not model.takes_images:
            return {}
        urls = await self.off_loop(partial(inputs.image_urls, model_input, model))
        if urls:
            classify_as_slow()  # a short URL may stand for millions of pixels
            before_waiting()
        return await self._fetcher.fetch(urls)

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Run slow work on a tokenizer thread: tokenizing, rendering templates and writing grammars."""
        return await self._threads.run(work)


def _encode(model_input: ModelInput, model: ServedModel, files: ImageFiles) -> EncodedInput:
    if isinstance(model_input, Conversation):
        model_input = _truncated(model_input, model, files)
    return inputs.encode(model_input, model, files)


def _truncated(conversation: Conversation, model: ServedModel, files: ImageFiles) -> Conversation:
    """Drop the turns that do not fit, if the request asks for that."""
    if not conversation.drops_old_turns:
        return conversation

    def count_tokens(candidate: Conversation) -> int:
        return len(inputs.encode(candidate, model, files).requests[0].prompt)

    return without_old_turns(conversation, count_tokens, model.limits.max_input_tokens)
