"""The page that Prometheus scrapes."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from common.queue.batches import BatchJob, BatchStore
from common.queue.jobs import Backlog, JobQueue, total_backlog
from common.queue.messages import Lane, WorkerStatus
from common.queue.reporting import Reporting
from common.queue.usage import Ledger
from common.redis.connection import Outages
from common.redis.subscriber import Subscriptions
from common.telemetry.metrics import Metrics, label_text, sample_line

REPORTER_TERM_S = 90  # longer than the time between two scrapes


def create_metrics(max_input_tokens: int, max_total_tokens: int) -> Metrics:
    """Create an API's metrics, with TGI's buckets for lengths: a hundred equal steps up to each limit."""

    def steps(limit: int) -> list[float]:
        return [limit * step / 100 for step in range(1, 101)]

    buckets: dict[str, list[float]] = {
        "tgi_request_input_length": steps(max_input_tokens),
        "tgi_request_generated_tokens": steps(max_total_tokens),
        "tgi_request_max_new_tokens": steps(max_total_tokens),
        "tgi_request_skipped_tokens": list(range(9)),
    }
    return Metrics(buckets)


class Exporter:
    """Joins this API's metrics with those that the workers left in Redis. One API at a time reports on the workers."""

    def __init__(
        self,
        metrics: Metrics,
        partitions: Mapping[str, Sequence[JobQueue]],
        tasks: Mapping[str, str],
        batch_jobs: BatchStore,
    ) -> None:
        self._reporter_id = secrets.token_hex(8)
        self._metrics = metrics
        self._partitions = partitions
        self._tasks = tasks
        self._batch_jobs = batch_jobs
        self._reporting = {model_id: Reporting(pool.redis, pool.id) for model_id, (pool, *_) in partitions.items()}

    async def stay_present(self, outages: Outages, until: asyncio.Event) -> None:
        """Show Redis that this API can be scraped. Once it drains or dies, the next one that is scraped reports."""
        subscriptions = Subscriptions(self._batch_jobs.redis, outages)
        for reporting in self._reporting.values():
            subscriptions.subscribe(reporting.channel(self._reporter_id), _Silence())
        async with asyncio.TaskGroup() as tasks:
            listening = tasks.create_task(subscriptions.run())
            await until.wait()
            listening.cancel()
        await asyncio.Future()  # a background task that returns is taken to have failed

    async def scrape(self, *, with_tenants: bool) -> str:
        gauges = _Gauges()
        batch_jobs = await self._batch_jobs.unfinished()
        for model_id, partitions in self._partitions.items():
            sums, is_reporter = await self._reporting[model_id].take_metrics(self._reporter_id, REPORTER_TERM_S)
            self._metrics.add(sums, model_id)
            lanes = await total_backlog(partitions)
            gauges.set("tokenmill_model_info", 1, model=model_id, task=self._tasks[model_id])
            _set_queue_gauges(gauges, model_id, lanes, batch_jobs)
            if is_reporter:
                _set_worker_gauges(gauges, model_id, lanes, await partitions[0].workers())
            if with_tenants:
                await _set_tenant_gauges(gauges, model_id, partitions)
        return "\n".join([*self._metrics.lines(with_tenants=with_tenants), *gauges.lines(), ""])


class _Silence:
    """Listens on a channel that carries no messages."""

    def on_subscribed(self) -> None:
        pass

    def on_message(self, data: bytes) -> None:
        pass


class _Gauges:
    def __init__(self) -> None:
        self._samples: dict[str, list[str]] = defaultdict(list)

    def set(self, name: str, value: float, **labels: str) -> None:
        self._samples[name].append(sample_line(name, label_text(labels), value))

    def lines(self) -> list[str]:
        lines = []
        for name, samples in self._samples.items():
            lines.append(f"# TYPE {name} gauge")
            lines += samples
        return lines


def _set_queue_gauges(gauges: _Gauges, model: str, lanes: dict[Lane, Backlog], batch_jobs: list[BatchJob]) -> None:
    """Set the gauges that every API has, so that an autoscaler may ask any."""
    for lane, backlog in lanes.items():
        gauges.set("tokenmill_queue_depth", backlog.depth, model=model, lane=lane)
        gauges.set("tokenmill_queue_age_seconds", backlog.age_s, model=model, lane=lane)
    num_queued = sum(backlog.depth for backlog in lanes.values())
    num_lines_to_come = sum(batch_job.num_waiting(model) for batch_job in batch_jobs)
    gauges.set("tokenmill_backlog", num_queued + num_lines_to_come, model=model)


def _set_worker_gauges(gauges: _Gauges, model: str, lanes: dict[Lane, Backlog], workers: list[WorkerStatus]) -> None:
    num_unclaimed = sum(backlog.unclaimed for backlog in lanes.values())
    num_waiting = sum(worker.waiting for worker in workers)
    used = sum(worker.cache_tokens_used for worker in workers)
    capacity = sum(worker.cache_tokens for worker in workers)
    gauges.set("tgi_queue_size", num_unclaimed + num_waiting, model=model)
    gauges.set("tgi_batch_current_size", sum(worker.running for worker in workers), model=model)
    gauges.set("tgi_batch_current_max_tokens", used, model=model)
    gauges.set("tgi_batch_max_total_tokens", capacity, model=model)
    gauges.set("tokenmill_kv_cache_usage", used / capacity if capacity else 0, model=model)
    gauges.set("tokenmill_workers", len(workers), model=model)


async def _set_tenant_gauges(gauges: _Gauges, model: str, partitions: Sequence[JobQueue]) -> None:
    for lane in Lane:
        depths: Counter[str] = Counter()
        for partition in partitions:
            depths.update(await Ledger(partition.redis, partition.id).sequences_by_tenant(lane))
        for tenant, depth in depths.items():
            gauges.set("tokenmill_tenant_queue_depth", depth, model=model, tenant=tenant, lane=lane)
