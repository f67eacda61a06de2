"""Finds the model and the adapter that a request names."""

from collections.abc import Iterable, Sequence

from api.errors import ApiError, invalid
from api.jobs.queue import QueueClient
from api.prompts.names import choose_model
from api.prompts.served_model import ServedModel
from api.protocols.base import Body
from common.errors import ErrorType
from common.generation import Task
from common.queue.adapters import Adapters
from common.queue.jobs import JobQueue


class ModelRegistry:
    def __init__(self, models: Sequence[ServedModel], queue: QueueClient) -> None:
        self.loaded = list(models)  # as at start-up, with nothing that the workers report
        self.default = next((model for model in models if model.task is Task.GENERATE), models[0])
        self.pool_ids = {model.id: model.pool for model in models}
        self.pools = {model.id: queue.pool(model.pool) for model in models}
        self.any_takes_images = any(model.takes_images for model in models)
        self._ids_by_name = ids_by_name(models)  # as last seen

    async def current(self) -> list[ServedModel]:
        """List the models, with the limits and adapters of the workers that serve them now."""
        models = []
        for model in self.loaded:
            pool_limit, adapters = await self.pools[model.id].worker_limits()
            models.append(model.with_workers(pool_limit, adapters))
        self._ids_by_name = ids_by_name(models)
        return models

    def known_pool(self, body: Body) -> JobQueue | None:
        """Return the pool of the model that a request's name last stood for, if any, without asking Redis."""
        try:
            return self.pools[self._choose(body)]
        except ApiError:
            return None

    async def find(self, name: str | None, default_prefixes: tuple[str, ...] = ()) -> ServedModel:
        """Find the model that a name stands for. An adapter's name gives its base model."""
        models = {model.id: model for model in await self.current()}
        return models[choose_model(name, self._ids_by_name, default_prefixes, self.default.id)]

    def ids_for(self, kind: type[Body]) -> list[str]:
        """List the models' ids, with those first that suit a kind of request."""
        return [model.id for model in sorted(self.loaded, key=lambda model: not kind.suits(model))]

    def only_embeds(self, name: object) -> bool:
        """Tell whether a request's `model` is an embedder. Without one, that is so if no model generates."""
        named = [model for model in self.loaded if name in model.names]
        tasks = {model.task for model in named or self.loaded}
        return Task.EMBED in tasks and Task.GENERATE not in tasks

    def _choose(self, body: Body) -> str:
        default_id = self.ids_for(type(body))[0]
        return choose_model(body.model, self._ids_by_name, body.default_model_prefixes, default_id)

    async def find_for(self, body: Body, *, any_task: bool = False) -> ServedModel:
        """Find the model that a request names, as its adapter changes it. Refuse one that is for another task."""
        models = {model.id: model for model in await self.current()}
        model = models[self._choose(body)]
        if not any_task and not body.suits(model):
            raise _wrong_task(model)
        adapter = _choose_adapter(body, model)
        if not adapter:
            return model
        files = await Adapters(self.pools[model.id].redis, model.pool).describe_adapter(adapter)
        if not files:
            raise ApiError(ErrorType.UNAVAILABLE, f"No worker of this release has described the adapter {adapter} yet")
        return model.with_adapter(adapter, files)


def ids_by_name(models: Iterable[ServedModel]) -> dict[str, str]:
    """Map each name that a request may give, an adapter's too, to the id of the model that answers."""
    ids = {}
    for model in models:
        for name in (*model.names, *model.adapters):
            ids[name] = model.id
    return ids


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
