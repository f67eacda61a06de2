"""A webhook's signature, for each shape of secret that the settings accept."""

import base64
import hmac
from dataclasses import replace

import pytest

from api.background.webhooks import WebhookSender
from api.jobs.services import Services
from api.prompts.served_model import ServedModel
from api.protocols.tgi.generate_request import GenerateBody
from common.checkpoints.checkpoint import Checkpoint
from common.queue.messages import Lane
from common.redis.connection import connect
from common.settings import ApiSettings
from common.tenants import SOLE_TENANT
from tests.support.receiver import Receiver

POOL = "0" * 12


@pytest.mark.parametrize("prefix", ["whsec_", ""])
async def test_a_secret_signs_with_its_decoded_bytes_whatever_its_padding(tiny, redis_server, prefix):
    settings = ApiSettings(allow_network=("127.0.0.1/32",))
    model = ServedModel.load(Checkpoint.find(str(tiny)), settings, POOL)
    async with await connect(redis_server.url) as redis:
        services = Services(settings, [model], redis)
        for length in 24, 25, 26, 100:
            key = bytes(range(255, 255 - length, -1))
            secret = ApiSettings(webhook_secret=prefix + base64.b64encode(key).decode()).webhook_secret
            job = (await services.preparer.prepare(GenerateBody(inputs="Größe"), SOLE_TENANT, Lane.BACKGROUND)).job
            with Receiver() as receiver:
                await services.queue.enqueue(replace(job, webhook_url=receiver.url))
                await services.queue.cancel(job.id)
                await WebhookSender(services, secret).deliver(job.id, attempt=1)
            (request,) = receiver.requests
            signed = f"{job.id}.{request.headers['webhook-timestamp']}.".encode() + request.body
            signature = base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
            assert request.headers["webhook-signature"] == f"v1,{signature}"
