"""Gives a repeated submission the job that its `Idempotency-Key` first made."""

import json
from collections.abc import Collection
from typing import NamedTuple

from api.jobs.queue import QueueClient
from api.protocols.base import Body
from common.queue.keys import digest
from common.tenants import Tenant


class IdempotencyKey(NamedTuple):
    tenant: Tenant
    text: str
    body_digest: str


def digest_body(body: Body) -> str:
    """Hash only what the caller gave, so that a release with more fields still knows a repeat."""
    return digest(json.dumps(body.model_dump(mode="json", exclude_unset=True), sort_keys=True))


async def find_job(key: IdempotencyKey, queue: QueueClient) -> str | None:
    """Return the id of the job that the key made, if that is still there."""
    job_id = await queue.directory.earlier_use(key.tenant.name, key.text, key.body_digest)
    if job_id and await queue.pool_of(job_id).read_state(job_id):
        return job_id
    return None


async def choose_job_id(key: IdempotencyKey, new_id: str, partition_ids: Collection[str], queue: QueueClient) -> str:
    """Return the id that the key's first use chose, or else `new_id`, whose pool has these partitions."""
    while True:
        job_id = await queue.idempotent_id(key.tenant, key.text, new_id, key.body_digest)
        pool = queue.pool_of(job_id)
        if pool.id in partition_ids or await pool.read_state(job_id):
            return job_id
        # The first try chose another revision's pool, but never got its job in.
        await queue.directory.forget(key.tenant.name, key.text)
