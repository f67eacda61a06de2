"""Chooses the partition for a new job."""

from collections import Counter

from api.jobs.registry import ModelRegistry
from common.generation import GenerationRequest
from common.queue.affinity import prefix_hashes
from common.queue.jobs import JobQueue
from common.tenants import Tenant


class Router:
    """Deals each tenant's jobs out in turn, so that every partition shares the pool among them in the same way."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._num_dealt: Counter[tuple[str, str]] = Counter()

    async def choose(self, model_id: str, request: GenerationRequest, tenant: Tenant) -> JobQueue:
        """A conversation stays in one partition, since that knows which worker has its last turn in cache."""
        partitions = self._models.partitions[model_id]
        if len(partitions) == 1:
            return partitions[0]
        self._num_dealt[model_id, tenant.name] += 1
        number = self._num_dealt[model_id, tenant.name] % len(partitions)
        if not request.pooling and (hashes := prefix_hashes(request.prompt, request.cache_salt)):
            guide = partitions[int(hashes[-1], 16) % len(partitions)]  # by its first tokens, which all turns share
            number = await guide.route(hashes, number)
        return partitions[number % len(partitions)]
