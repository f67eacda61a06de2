"""The ids of responses and of their items. Each has its job's id in it, so any API can find what it names."""

import re

from common.queue import keys

OUTPUT_ITEM = re.compile(r"[a-z]+_(.+)_(\d{1,6})")


def response_id(job_id: str) -> str:
    return f"resp_{job_id}"


def job_id_of(response_id: str) -> str | None:
    job_id = response_id.removeprefix("resp_")
    return job_id if job_id != response_id and keys.pool_of(job_id) else None


def output_item_id(prefix: str, job_id: str, index: int) -> str:
    return f"{prefix}_{job_id}_{index}"


def job_id_of_item(item_id: str) -> str | None:
    match = OUTPUT_ITEM.fullmatch(item_id)
    return match[1] if match and keys.pool_of(match[1]) else None
