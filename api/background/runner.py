"""Gives arq the batch jobs and webhooks that are due, and keeps arq's workers running."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import msgspec
from arq import ArqRedis, Worker, func
from arq.constants import abort_jobs_ss, in_progress_key_prefix
from redis.exceptions import ResponseError

from api.background import webhooks
from api.background.batches import BatchRunner
from api.jobs.services import Services
from common.queue.keys import SHARED, Key, digest
from common.queue.webhooks import Outbox, batch_of_line
from common.redis.cluster import client_for, is_cluster

SWEEP_INTERVAL_S = 1.0
BATCH_SLICE_S = 5.0
BATCH_TIMEOUT_S = 20.0  # an API that has not renewed its hold on a batch job for this long loses it
MAX_TASK_S = 3600
NUM_SLOTS = 32  # tasks of one queue that run at once
NUM_LINE_QUEUES = 8
SLOTS_PER_LINE_QUEUE = 16


def line_queue_index(batch_id: str) -> int:
    """Choose the one queue for all of a batch job's line webhooks, so that a receiver that hangs fills no other."""
    return int(digest(batch_id), 16) % NUM_LINE_QUEUES


class TaskRunner:
    """A transactional outbox: the script that makes a task due also records it, and a sweep passes it on to arq."""

    def __init__(self, services: Services) -> None:
        self._services = services
        # arq's transactions touch one key of a fixed name, so in a cluster all its keys must be in that key's slot.
        self._slot_tag = f"{{{abort_jobs_ss}}}" if is_cluster(services.redis) else ""
        connections = client_for(services.redis, abort_jobs_ss).connection_pool
        self._arq = ArqRedis(connections, msgspec.msgpack.encode, msgspec.msgpack.decode)
        self._webhook_queue = self._queue_key("webhooks")
        self._line_queues = [self._queue_key(f"lines:{index}") for index in range(NUM_LINE_QUEUES)]
        self._batch_queue = self._queue_key(digest(" ".join(services.models.pool_ids.values())))
        self._batch_runner = BatchRunner(services)

    def _queue_key(self, name: str) -> str:
        if self._slot_tag:
            return f"arq:{self._slot_tag}{Key.TASKS}{name}"
        return self._services.queue.directory.key(Key.TASKS, name)

    async def run(self) -> None:
        logging.getLogger("arq").setLevel(logging.ERROR)  # it would log each task with its arguments
        services = self._services
        secret = services.settings.webhook_secret

        async def advance_batch(_: Any, batch_id: str) -> None:
            holding = asyncio.create_task(self._keep_hold(batch_id))
            try:
                with services.outages.tolerated():
                    await self._batch_runner.advance(batch_id, BATCH_SLICE_S)
            finally:
                holding.cancel()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(self._sweep_batch_jobs))
            tasks.create_task(self._work(self._batch_queue, advance_batch, BATCH_TIMEOUT_S))
            if secret:
                sender = webhooks.WebhookSender(services, secret)

                async def deliver_webhook(context: Any, id_: str) -> None:
                    await sender.deliver(id_, context["job_try"])

                async def deliver_line_webhook(context: Any, line_id: str) -> None:
                    await sender.deliver_line(line_id, context["job_try"])

                hold_s = 3 * webhooks.TIMEOUT_S
                tasks.create_task(self._repeat(self._sweep_webhooks))
                tasks.create_task(self._work(self._webhook_queue, deliver_webhook, hold_s))
                for queue in self._line_queues:
                    tasks.create_task(self._work(queue, deliver_line_webhook, hold_s, SLOTS_PER_LINE_QUEUE))

    async def _repeat(self, sweep: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
        while True:
            with self._services.outages.tolerated():
                await sweep()
            await asyncio.sleep(SWEEP_INTERVAL_S)

    async def _sweep_batch_jobs(self) -> None:
        for batch_job in await self._services.batch_jobs.unfinished():
            if await self._batch_runner.may_work_on(batch_job):
                await self._schedule_batch_job(batch_job.id)

    async def _schedule_batch_job(self, batch_id: str) -> None:
        try:
            await self._arq.enqueue_job(
                "advance_batch",
                batch_id,
                _job_id=self._slot_tag + batch_id,
                _queue_name=self._batch_queue,
                _expires=BATCH_TIMEOUT_S,
            )
        except ResponseError:  # arq cannot work in a full Redis, and ending a batch job is what frees memory
            with self._services.outages.tolerated():
                await self._batch_runner.advance(batch_id, SWEEP_INTERVAL_S)

    async def _keep_hold(self, batch_id: str) -> NoReturn:
        """Renew arq's lock on a task, which makes it a lease. Reading or writing a large file may outlast one term."""
        while True:
            await asyncio.sleep(BATCH_TIMEOUT_S / 4)
            with self._services.outages.tolerated():
                await self._arq.pexpire(in_progress_key_prefix + self._slot_tag + batch_id, int(1000 * BATCH_TIMEOUT_S))

    async def _sweep_webhooks(self) -> None:
        redis = self._services.redis
        for pool_id in SHARED, *await self._services.queue.directory.pools():
            await self._hand_over(
                Outbox(redis, Key.WEBHOOKS, pool_id), "deliver_webhook", lambda _: self._webhook_queue
            )
        await self._hand_over(Outbox(redis, Key.LINE_WEBHOOKS), "deliver_line_webhook", self._queue_of_line)

    async def _hand_over(self, outbox: Outbox, task_name: str, queue_of: Callable[[str], str]) -> None:
        """Give arq some of the webhooks in an outbox."""
        for id_ in await outbox.owed():
            task_id = f"{self._slot_tag}webhook:{id_}"  # a batch job's own id names the task that advances it
            await self._arq.enqueue_job(task_name, id_, _job_id=task_id, _queue_name=queue_of(id_))
            await outbox.settle(id_)

    def _queue_of_line(self, line_id: str) -> str:
        return self._line_queues[line_queue_index(batch_of_line(line_id))]

    async def _work(
        self, queue: str, task: Callable[..., Coroutine[Any, Any, None]], hold_s: float, num_slots: int = NUM_SLOTS
    ) -> NoReturn:
        """Run an arq worker for a queue, and start another whenever it ends, as it does at any error from Redis.

        Another API may take over a task `hold_s` after it began.
        """
        while True:
            worker = Worker(
                [func(task, name=task.__name__)],
                redis_pool=self._arq,
                queue_name=queue,
                job_serializer=msgspec.msgpack.encode,
                job_deserializer=msgspec.msgpack.decode,
                job_timeout=MAX_TASK_S,
                max_jobs=num_slots,
                poll_delay=SWEEP_INTERVAL_S,
                max_tries=100,  # the tasks count for themselves
                keep_result=0,
                handle_signals=False,
            )
            worker.in_progress_timeout_s = hold_s  # arq would lock a task for as long as it may run
            try:
                with self._services.outages.tolerated():
                    await worker.async_run()
            finally:
                for running in worker.job_tasks.values():
                    running.cancel()  # arq then puts it back
                await asyncio.gather(*worker.tasks.values(), return_exceptions=True)
            await asyncio.sleep(SWEEP_INTERVAL_S)
