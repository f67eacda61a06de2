"""Prometheus metrics. They are read from Redis, so every API gives the same."""

from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from api.service import Service
from common.queue.messages import Lane


class _Collected(list[Metric]):
    def collect(self) -> Iterable[Metric]:
        return self


async def scrape(service: Service) -> bytes:
    depth = GaugeMetricFamily("tokenmill_queue_depth", "Sequences queued or running", labels=["model", "lane"])
    backlog = GaugeMetricFamily(
        "tokenmill_backlog", "Those, and batches' lines that are still to come", labels=["model"]
    )
    batches = await service.batches.unfinished()
    for model in service.models.values():
        depths = {lane: await service.pool(model.pool).depth(lane) for lane in Lane}
        for lane, count in depths.items():
            depth.add_metric([model.id, lane], count)
        backlog.add_metric([model.id], sum(depths.values()) + sum(batch.num_waiting(model.id) for batch in batches))
    return generate_latest(_Collected([depth, backlog]))
