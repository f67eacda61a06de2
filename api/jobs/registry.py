"""Finds the model and the adapter that a request names, and the partitions of a model's pool."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from msgspec import structs
from redis.exceptions import RedisError

from api.errors import ApiError, ModelNotFound, invalid
from api.jobs.queue import QueueClient
from api.prompts.names import choose_model
from api.prompts.served_model import ServedModel
from api.protocols.base import Body
from common.adapters import AdapterFiles
from common.errors import ErrorType
from common.generation import Task
from common.queue.adapters import Adapters
from common.queue.batches import BatchSpec
from common.queue.jobs import JobQueue
from common.queue.messages import WorkerStatus
from common.queue.partitions import partition_ids
from common.queue.pools import Pool
from common.redis.cluster import is_cluster
from common.tenants import SOLE_TENANT, Tenant


class ModelRegistry:
    """To a tenant, a model or an adapter that it may not use does not exist."""

    def __init__(self, models: Sequence[ServedModel], queue: QueueClient) -> None:
        self.loaded = list(models)  # as at start-up, with nothing that the workers report
        self.default = next((model for model in models if model.task is Task.GENERATE), models[0])
        self.pool_ids = {model.id: model.pool for model in models}
        self.pools = {model.id: queue.pool(model.pool) for model in models}  # each one's first partition
        self.partitions: dict[str, list[JobQueue]] = {model.id: [] for model in models}
        self.any_takes_images = any(model.takes_images for model in models)
        self._queue = queue
        self._last_seen = self.loaded
        for model in models:
            self._grow(model, model.settings.queue_partitions)

    async def current(self, tenant: Tenant = SOLE_TENANT) -> list[ServedModel]:
        """List the models, with the limits and adapters of the workers that serve them now."""
        self._last_seen = [await self._read(model) for model in self._last_seen]
        return usable_by(tenant, self._last_seen)

    async def _read(self, model: ServedModel) -> ServedModel:
        redis = self.pools[model.id].redis
        try:
            info = await Pool(redis, model.pool).read_info()
        except RedisError:
            if not is_cluster(redis):
                raise
            return model  # as last seen, since the other nodes can still take its requests
        self._grow(model, info.num_partitions)
        return model.with_workers(info.max_total_tokens, info.adapters, info.live_adapters)

    async def workers(self, model: ServedModel, tenant: Tenant) -> list[WorkerStatus]:
        """List a model's workers. Only an admin learns which adapters they hold."""
        workers = await self.pools[model.id].workers()
        if tenant.admin:
            return workers
        return [structs.replace(worker, live_adapters=(), adapter_errors={}) for worker in workers]

    def _grow(self, model: ServedModel, num_partitions: int) -> None:
        if num_partitions > len(self.partitions[model.id]):
            self.partitions[model.id] = list(map(self._queue.pool, partition_ids(model.pool, num_partitions)))

    def all_partitions(self) -> list[JobQueue]:
        return [partition for partitions in self.partitions.values() for partition in partitions]

    def all_partition_ids(self) -> set[str]:
        return {partition.id for partition in self.all_partitions()}

    def siblings(self, partition_id: str) -> list[str]:
        """List the partitions of the pool that has this one."""
        for partitions in self.partitions.values():
            ids = [partition.id for partition in partitions]
            if partition_id in ids:
                return ids
        return [partition_id]

    def known_partitions(self, body: Body, tenant: Tenant) -> list[JobQueue]:
        """Return those of the model that a request's name last stood for, if any, without asking Redis."""
        try:
            return self.partitions[_choose_for(body, usable_by(tenant, self._last_seen), tenant).id]
        except ApiError:
            return []

    async def find(self, name: str | None, tenant: Tenant, default_prefixes: tuple[str, ...] = ()) -> ServedModel:
        """Find the model that a name stands for. An adapter's name gives its base model."""
        generating_first = sorted(await self.current(tenant), key=lambda model: model.task is not Task.GENERATE)
        return _choose(name, generating_first, tenant, default_prefixes)

    async def find_for(self, body: Body, tenant: Tenant, *, any_task: bool = False) -> ServedModel:
        """Find the model that a request names, as its adapter changes it. Refuse one that is for another task."""
        models = await self.current(tenant)
        model = _choose_for(body, models, tenant)
        if not any_task and not body.suits(model):
            raise _wrong_task(model)
        if not tenant.is_alone:
            model = replace(model, tenant_salt=f"{tenant.name}\n")
        if adapter := _choose_adapter(body, model):
            return model.with_adapter(adapter, await self._adapter_files(model, adapter))
        if not tenant.may_use(*model.names):  # but only its adapters
            raise ModelNotFound(ids_by_name(models, tenant))
        return model

    async def _adapter_files(self, model: ServedModel, name: str) -> AdapterFiles:
        adapters = Adapters(self.pools[model.id].redis, model.pool)
        if key := model.live_adapters.get(name):
            live = await adapters.find(key)
            files = live.files if live else None
        else:
            files = await adapters.describe_adapter(name)
        if not files:
            raise ApiError(ErrorType.UNAVAILABLE, f"No worker of this release has described the adapter {name} yet")
        return files

    def only_embeds(self, name: object) -> bool:
        """Tell whether a request's `model` is an embedder. Without one, that is so if no model generates."""
        named = [model for model in self.loaded if name in model.names]
        tasks = {model.task for model in named or self.loaded}
        return Task.EMBED in tasks and Task.GENERATE not in tasks

    def stand_ins(self, spec: BatchSpec) -> dict[str, str]:
        """Map a batch job's models to those here that have their ids, or else their --served-model-name."""
        served = ids_by_name(self.loaded)
        found = {id_: served.get(id_) or served.get(spec.served_names.get(id_, "")) for id_ in spec.pools}
        return {id_: stand_in for id_, stand_in in found.items() if stand_in}


def usable_by(tenant: Tenant, models: Iterable[ServedModel]) -> list[ServedModel]:
    """Keep the adapters that a tenant may use, and the models that it may use or that have such an adapter."""
    if tenant.models is None:
        return list(models)
    narrowed = [replace(model, adapters=tuple(filter(tenant.may_use, model.adapters))) for model in models]
    return [model for model in narrowed if model.adapters or tenant.may_use(*model.names)]


def ids_by_name(models: Iterable[ServedModel], tenant: Tenant = SOLE_TENANT) -> dict[str, str]:
    """Map each name that a request may give, an adapter's too, to the id of the model that answers."""
    ids = {}
    for model in models:
        own_names = model.names if tenant.may_use(*model.names) else []
        for name in (*own_names, *model.adapters):
            ids[name] = model.id
    return ids


def suited_first(models: Iterable[ServedModel], kind: type[Body]) -> list[ServedModel]:
    return sorted(models, key=lambda model: not kind.suits(model))


def _choose_for(body: Body, models: Sequence[ServedModel], tenant: Tenant) -> ServedModel:
    return _choose(body.model, suited_first(models, type(body)), tenant, body.default_model_prefixes)


def _choose(
    name: str | None, models: Sequence[ServedModel], tenant: Tenant, default_prefixes: tuple[str, ...]
) -> ServedModel:
    """Find a model by its name. The first is the default."""
    if not models:
        raise ModelNotFound(["none for your tenant"])
    model_id = choose_model(name, ids_by_name(models, tenant), default_prefixes)
    return next(model for model in models if model.id == model_id)


def _wrong_task(model: ServedModel) -> ApiError:
    if not model.pooling:
        use = "generates text, at /generate or /v1/chat/completions"
    elif model.task is Task.EMBED:
        use = "embeds texts, at /v1/embeddings or /embed"
    elif model.pooling.width == 1:
        use = "reranks, at /rerank or /v2/rerank"
    else:
        use = "classifies texts, at /predict"
    return invalid(f"`model` cannot answer this request: {model.names[0]} {use}")


def _choose_adapter(body: Body, model: ServedModel) -> str | None:
    """Return the adapter that `adapter_id` names, or else the one that `model` names."""
    adapter_id = body.wanted_adapter()
    if adapter_id is None:
        return body.model if body.model in model.adapters else None
    if adapter_id not in model.adapters:
        served = ", ".join(model.adapters) or "there are none"
        raise invalid(f"`adapter_id` is not one of the adapters served: {served}")
    return adapter_id
