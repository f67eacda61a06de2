"""A batch job as its owner sees it."""

from datetime import UTC, datetime

from api.http.json import Json
from api.jobs.services import Services
from common.queue.batches import BatchJob, BatchStatus, Outcome


def error_fields(code: str, message: str, line_number: int = 0) -> dict[str, str]:
    """Make the fields that say why a batch job failed."""
    return {"error_code": code, "error_message": message, "error_line": str(line_number)}


async def describe_batch(batch_job: BatchJob, services: Services) -> Json:
    spec = batch_job.spec
    fields = batch_job.fields
    error = {
        "code": fields.get("error_code"),
        "message": fields.get("error_message"),
        "param": None,
        "line": batch_job.count("error_line") or None,
    }
    later_statuses = [status for status in BatchStatus if status is not BatchStatus.VALIDATING]
    return {
        "id": batch_job.id,
        "object": "batch",
        "status": batch_job.status,
        "endpoint": spec.endpoint,
        "completion_window": spec.completion_window,
        "metadata": spec.metadata,
        "input_file_id": spec.input_file_id,
        "output_file_id": fields.get("output_file_id"),
        "error_file_id": fields.get("error_file_id"),
        "errors": {"object": "list", "data": [error]} if error["code"] else None,
        "notice": await _notice(batch_job, services),
        "request_counts": {name: batch_job.count(name) for name in ("total", *map(str, Outcome), "not_run")},
        "created_at": spec.created_at,
        "expires_at": spec.expires_at,
        **{f"{status}_at": batch_job.time_of(status) for status in later_statuses},
    }


async def _notice(batch_job: BatchJob, services: Services) -> str | None:
    """Say which of a running batch job's models have no worker, if any."""
    if not batch_job.status.is_running:
        return None
    unserved = [model_id for model_id in batch_job.model_ids if not await _has_worker(batch_job, model_id, services)]
    if not unserved:
        return None
    deadline = datetime.fromtimestamp(batch_job.spec.expires_at, UTC)
    models = " or ".join(unserved)
    return f"No worker serves {models}. The batch waits for one until {deadline:%Y-%m-%d %H:%M:%S} UTC"


async def _has_worker(batch_job: BatchJob, model_id: str, services: Services) -> bool:
    """Look in the pool that the batch job began on, and in that of this API's revision, which may take it over."""
    first_pool_id = batch_job.spec.pools[model_id]
    stand_in = services.models.stand_ins(batch_job.spec).get(model_id, "")
    for pool_id in {first_pool_id, services.models.pool_ids.get(stand_in, first_pool_id)}:
        if await services.queue.pool(pool_id).workers():
            return True
    return False
