"""The parts that an API process builds once, and hands to its routes and background tasks."""

from collections.abc import Sequence

from redis.asyncio import Redis

from api.http.keyring import Keyring
from api.jobs.admission import Admission
from api.jobs.limiter import Limiter
from api.jobs.preparer import Preparer
from api.jobs.queue import QueueClient
from api.jobs.registry import ModelRegistry
from api.jobs.relay import Relay
from api.prompts.served_model import ServedModel
from api.telemetry.prometheus import Exporter, create_metrics
from common.queue.batches import BatchStore
from common.queue.files import FileStore
from common.redis.connection import Outages
from common.settings import ApiSettings


class Services:
    def __init__(self, settings: ApiSettings, models: Sequence[ServedModel], redis: Redis) -> None:
        self.settings = settings
        self.redis = redis
        self.keyring = Keyring(settings)
        self.outages = Outages()
        self.queue = QueueClient(settings, redis)
        self.models = ModelRegistry(models, self.queue)
        self.admission = Admission(self.models, settings.max_concurrent_requests)
        self.limiter = Limiter(redis, self.models, self.queue)
        self.preparer = Preparer(settings, self.models, self.queue)
        self.responses = self.preparer.responses
        self.relay = Relay(redis, self.outages, self.models.all_partitions, settings.queue_timeout)
        self.files = FileStore(redis)
        self.batch_jobs = BatchStore(redis)
        default_limits = self.models.default.limits
        self.metrics = create_metrics(default_limits.max_input_tokens, default_limits.max_total_tokens)
        tasks = {model.id: model.task for model in models}
        self.exporter = Exporter(self.metrics, self.models.partitions, tasks, self.batch_jobs)
