"""What each tenant has used, by model and by day."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date

from fastapi import APIRouter, Response

from api.errors import ApiError
from api.http.json import Json
from api.http.responses import JsonResponse
from api.jobs.pacing import off_loop
from api.jobs.services import Services
from api.protocols.schemas import replies
from api.routes.dependencies import ServicesDep, TenantDep
from common.errors import ErrorType
from common.queue.usage import COUNTERS, Count, Ledger

router = APIRouter(tags=["Status"], responses=replies())


@router.get("/usage")
async def usage(
    services: ServicesDep,
    caller: TenantDep,
    tenant: str | None = None,
    model: str | None = None,
    start: date | None = None,
    end: date | None = None,
) -> Response:
    """One's own tenant's, or for an admin, all. Days are in UTC, and `start` and `end` are included."""
    if not caller.admin and tenant not in (None, caller.name):
        raise ApiError(ErrorType.FORBIDDEN, "Another tenant's usage needs the key of an admin")
    ledgers = await _all_ledgers(services)
    names = await _all_tenants(ledgers, services) if caller.admin else [caller.name]
    names = [name for name in names if tenant in (None, name)]
    counts = [count for ledger in ledgers for count in await ledger.counts(names)]

    def is_wanted(count: Count) -> bool:
        return model in (None, count.model) and (start or date.min) <= count.day <= (end or date.max)

    def respond() -> Response:
        by_tenant = _group(filter(is_wanted, counts), lambda count: count.tenant)
        return JsonResponse({"tenants": {name: _describe(by_tenant.get(name, [])) for name in names}})

    return await off_loop(respond)


async def _all_ledgers(services: Services) -> list[Ledger]:
    directory = services.queue.directory
    pool_ids = {*services.models.all_partition_ids(), *await directory.pools(), *await directory.retired_pools()}
    return [Ledger(services.redis, pool_id) for pool_id in pool_ids]


async def _all_tenants(ledgers: list[Ledger], services: Services) -> list[str]:
    """List the tenants of today, and those of the past that have used anything."""
    names = set(services.keyring.tenants)
    for ledger in ledgers:
        names.update(await ledger.tenants())
    return sorted(names)


def _describe(counts: list[Count]) -> Json:
    by_day = _group(counts, lambda count: count.day.isoformat())
    return _with_models(counts) | {"days": {day: _with_models(of_day) for day, of_day in by_day.items()}}


def _with_models(counts: list[Count]) -> Json:
    by_model = _group(counts, lambda count: count.model)
    return _totals(counts) | {"models": {model: _totals(of_model) for model, of_model in by_model.items()}}


def _totals(counts: list[Count]) -> Json:
    totals = dict.fromkeys(COUNTERS, 0)
    for count in counts:
        totals[count.counter] += count.amount
    return totals


def _group(counts: Iterable[Count], key: Callable[[Count], str]) -> dict[str, list[Count]]:
    groups = defaultdict(list)
    for count in counts:
        groups[key(count)].append(count)
    return dict(sorted(groups.items()))
