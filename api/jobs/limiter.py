"""Holds each tenant to its limits, over all models and partitions together."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress

from redis.asyncio import Redis
from redis.exceptions import RedisError

from api.errors import ApiError, RateLimited, invalid, redis_unavailable
from api.jobs.queue import QueueClient, Share
from api.jobs.registry import ModelRegistry
from common.queue.jobs import NewJob
from common.queue.rates import Bucket, Rates
from common.queue.refusals import TooLarge, TooManyBytes, TooManySequences
from common.queue.usage import Ledger
from common.tenants import Tenant

STORAGE_RETRY_S = 60

Headers = dict[str, str]


class Limiter:
    """Its methods return OpenAI's rate-limit headers. A tenant without limits costs no call to Redis."""

    def __init__(self, redis: Redis, models: ModelRegistry, queue: QueueClient) -> None:
        self.registered_pools: Sequence[str] = ()  # as last swept. Other APIs may serve them
        self._redis = redis
        self._models = models
        self._queue = queue
        self._rates = Rates(redis)
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failed_at: dict[str, float] = {}

    async def count_request(self, tenant: Tenant) -> Headers:
        """Count a request before any work goes into it. It is refused too while the tenant has no tokens left."""
        return await self._take(tenant, _buckets(tenant, num_requests=1, num_tokens=0))

    async def enqueue(self, job: NewJob) -> Headers:
        """Queue a job, and count its prompt."""
        tenant = job.tenant
        limit = tenant.max_concurrent_sequences
        if limit and len(job.requests) > limit and not job.requests[0].pooling:
            raise invalid(f"the request has {len(job.requests)} sequences, and your tenant may have {limit} at once")
        num_tokens = job.num_prompt_tokens if tenant.tokens_per_minute else 0
        headers = await self._take(tenant, _buckets(tenant, num_requests=0, num_tokens=num_tokens), only="tokens")
        try:
            await self._enqueue_within_share(job)
        except TooManySequences:
            raise _too_many_sequences(tenant, await self._refund(tenant, num_tokens)) from None
        except TooManyBytes:
            raise too_many_bytes(tenant, await self._refund(tenant, num_tokens)) from None
        except TooLarge:
            await self._refund(tenant, num_tokens)
            raise too_large(tenant, "the job, with room for its output,") from None
        except ApiError:
            await self._refund(tenant, num_tokens)
            raise
        return headers

    async def allowed_file_bytes(self, tenant: Tenant) -> int | None:
        """Return what a tenant's jobs leave for its files and batches."""
        return await _allowed_bytes(tenant, self._ledgers())

    async def apply_terms(self, tenants: Collection[Tenant]) -> None:
        """Tell Redis of a new keys file, so that it holds for queued jobs too."""
        weights = {tenant.name: tenant.weight for tenant in tenants}
        for partition in self._models.all_partitions():
            await Ledger(self._redis, partition.id).set_weights(weights)
        await self._rates.forget_tokens(tenant.name for tenant in tenants if not tenant.tokens_per_minute)

    @asynccontextmanager
    async def _one_at_a_time(self, tenant: Tenant) -> AsyncIterator[None]:
        asked_at = time.monotonic()
        async with self._locks[tenant.name]:
            if self._failed_at.get(tenant.name, 0.0) > asked_at:  # or each would wait for a timeout of its own
                raise redis_unavailable()
            try:
                yield
            except RedisError:
                self._failed_at[tenant.name] = time.monotonic()
                raise

    async def _enqueue_within_share(self, job: NewJob) -> None:
        tenant = job.tenant
        partition = self._queue.pool_of(job.id)
        # A script sees one partition. What the others hold is read first, so this API's requests must not race.
        has_limit = tenant.max_concurrent_sequences or tenant.max_stored_bytes
        others = [ledger for ledger in self._ledgers() if ledger.id != partition.id] if has_limit else []
        # Files and answers leave a batch job's lines their room, or its own answers could stop it for good.
        stores = others if job.batch_id else [*others, Ledger(self._redis)]
        async with self._one_at_a_time(tenant) if others else nullcontext():
            share = Share(
                num_partitions=len(self._models.siblings(partition.id)),
                tenant_sequences=await _allowed_sequences(job, others),
                tenant_bytes=await _allowed_bytes(tenant, stores),
            )
            await self._queue.enqueue(job, share)

    def _ledgers(self) -> list[Ledger]:
        pool_ids = {*self._models.all_partition_ids(), *self.registered_pools}
        return [Ledger(self._redis, pool_id) for pool_id in pool_ids]

    async def _take(self, tenant: Tenant, buckets: Mapping[str, Bucket], only: str | None = None) -> Headers:
        """Pay from the buckets, or raise a 429. With `only`, no other bucket can refuse."""
        if not buckets or (only and only not in buckets):
            return {}
        deciding = [only] if only else list(buckets)
        is_taken, levels = await self._rates.take(tenant.name, buckets, deciding, await self._outputs(tenant))
        headers = _headers(buckets, levels)
        if is_taken:
            return headers
        waits_s = {name: buckets[name].seconds_to_gain(buckets[name].needed - levels[name]) for name in deciding}
        name = max(waits_s, key=waits_s.__getitem__)
        raise RateLimited(
            f"Your tenant is over its limit of {buckets[name].limit} {name} a minute", waits_s[name], headers
        )

    async def _refund(self, tenant: Tenant, num_tokens: int) -> Headers:
        """Give back the prompt of a job that was not queued."""
        if buckets := _buckets(tenant, num_requests=0, num_tokens=-num_tokens):
            with suppress(RedisError):
                _, levels = await self._rates.take(tenant.name, buckets, deciding=[], outputs={})
                return _headers(buckets, levels)
        return {}

    async def _outputs(self, tenant: Tenant) -> dict[str, int]:
        if tenant.tokens_per_minute is None:
            return {}
        ledgers = self._ledgers()
        totals = await asyncio.gather(*(ledger.output_tokens(tenant.name) for ledger in ledgers))
        return {ledger.id: total for ledger, total in zip(ledgers, totals, strict=True)}


async def _allowed_sequences(job: NewJob, others: Sequence[Ledger]) -> int | None:
    limit = job.tenant.max_concurrent_sequences
    if limit is None:
        return None
    limit = max(limit, len(job.requests))  # texts to embed are cut into sequences by us, and not by the caller
    return limit - sum(await asyncio.gather(*(ledger.num_sequences(job.tenant.name, job.lane) for ledger in others)))


async def _allowed_bytes(tenant: Tenant, others: Sequence[Ledger]) -> int | None:
    limit = tenant.max_stored_bytes
    if limit is None:
        return None
    return limit - sum(await asyncio.gather(*(ledger.stored_bytes(tenant.name) for ledger in others)))


def too_large(tenant: Tenant, subject: str) -> ApiError:
    """Refuse what no waiting would help."""
    return invalid(f"{subject} takes more than the {tenant.max_stored_bytes} bytes that your tenant may store", 413)


def too_many_bytes(tenant: Tenant, headers: Headers) -> RateLimited:
    message = f"Your tenant would store more than its {tenant.max_stored_bytes} bytes: delete jobs, responses or files"
    return RateLimited(message, STORAGE_RETRY_S, headers)


def _too_many_sequences(tenant: Tenant, headers: Headers) -> RateLimited:
    limit = tenant.max_concurrent_sequences
    as_requests = {
        "x-ratelimit-limit-requests": str(limit),
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "1s",
    }
    return RateLimited(f"Your tenant is at its limit of {limit} concurrent sequences", 1, as_requests | headers)


def _buckets(tenant: Tenant, num_requests: int, num_tokens: int) -> dict[str, Bucket]:
    buckets = {}
    if tenant.requests_per_minute:
        buckets["requests"] = Bucket(tenant.requests_per_minute, num_requests)
    if tenant.tokens_per_minute:
        buckets["tokens"] = Bucket(tenant.tokens_per_minute, num_tokens)
    return buckets


def _headers(buckets: Mapping[str, Bucket], levels: Mapping[str, float]) -> Headers:
    headers = {}
    for name, bucket in buckets.items():
        level = min(levels[name], bucket.limit)
        headers[f"x-ratelimit-limit-{name}"] = str(bucket.limit)
        headers[f"x-ratelimit-remaining-{name}"] = str(max(0, math.floor(level)))
        headers[f"x-ratelimit-reset-{name}"] = f"{math.ceil(bucket.seconds_to_gain(bucket.limit - level))}s"
    return headers
