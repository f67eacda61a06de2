"""Sweeps every pool in Redis, so that jobs for a model that nobody serves any more expire, and files too."""

import asyncio
from typing import NoReturn

from api.jobs.services import Services
from common.queue.unserved import UnservedPool

INTERVAL_S = 1.0


async def sweep_pools(services: Services) -> NoReturn:
    is_discovered = False
    applied = None
    while True:
        with services.outages.tolerated():
            await _sweep_once(services)
            tenants = services.keyring.tenants
            if services.settings.keys_file and tenants is not applied:
                await services.limiter.apply_terms(tenants.values())
                applied = tenants
            if not is_discovered:
                await services.queue.directory.discover()
                is_discovered = True
        await asyncio.sleep(INTERVAL_S)


async def _sweep_once(services: Services) -> None:
    directory = services.queue.directory
    await services.models.current()  # a pool may have grown
    by_model = services.models.partitions
    models_by_pool = {partition.id: model_id for model_id in by_model for partition in by_model[model_id]}
    registered = await directory.pools()
    services.limiter.registered_pools = registered
    await services.files.sweep()
    for pool_id in {*models_by_pool, *registered}:
        is_spent = await UnservedPool(services.redis, pool_id).sweep(models_by_pool.get(pool_id))
        if is_spent:
            await directory.unregister(pool_id)
        elif pool_id not in registered:
            await directory.register(pool_id)
