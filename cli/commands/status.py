"""`tokenmill status`: a server's workers, queues, batches and jobs, in a terminal."""

import shutil
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import httpx2
from tabulate import tabulate

from common.errors import StartupError, first_line

CLEAR_SCREEN = "\x1b[H\x1b[J"
ADVICE_BY_STATUS = {401: "give --api-key", 404: "it is not tokenmill, or has --disable-ui"}


def run_status(url: str, api_key: str | None, *, watch: bool) -> None:
    headers = {"authorization": f"Bearer {api_key}".encode()} if api_key else {}
    with httpx2.Client(headers=headers, timeout=5) as client:  # type: ignore[arg-type]
        if watch:
            _watch(client, url)
        print("\n".join(_lines(_fetch(client, url))), flush=True)


def _watch(client: httpx2.Client, url: str) -> NoReturn:
    while True:
        try:
            lines = _lines(_fetch(client, url))
        except StartupError as error:  # it may be restarting
            lines = [str(error)]
        if sys.stdout.isatty():
            width, height = shutil.get_terminal_size()
            lines = [line[:width] for line in lines[: height - 1]]
            print(CLEAR_SCREEN, end="")
        print("\n".join(lines), flush=True)
        time.sleep(1)


def _fetch(client: httpx2.Client, url: str) -> Any:
    try:
        response = client.get(f"{url.rstrip('/').removesuffix('/v1')}/pool")
        reply = response.json()
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise StartupError(f"no tokenmill answers at {url} ({first_line(error)}): start one, or give --url") from error
    if response.status_code == 403 and isinstance(reply, dict) and "error" in reply:
        raise StartupError(f"{url} answers with 403. {reply['error']}")
    if response.status_code != 200:
        advice = ADVICE_BY_STATUS.get(response.status_code, response.text)
        raise StartupError(f"{url} answers with {response.status_code}: {advice}")
    if not (isinstance(reply, dict) and reply.keys() >= {"models", "unserved", "batches"}):
        raise StartupError(f"what answers at {url} is not tokenmill: give --url")
    return reply


def _lines(status: Any) -> list[str]:
    """Lay out the reply of /pool. Jobs come last, since a short terminal cuts off the end."""
    lines = []
    jobs = []
    for model in status["models"]:
        lines += _model_lines(model)
        jobs += [_job_cells(job) for job in model["jobs"]]
    for pool in status["unserved"]:
        lines += [_unserved_line(pool), ""]
        jobs += [_job_cells(job | {"status": "no worker"}) for job in pool["jobs"]]
    for pool in status.get("draining", ()):
        lines += [_printable(f"The workers of pool {pool['pool']} are finishing {pool['sequences']} sequences"), ""]
    batches = [_batch_cells(batch) for batch in status["batches"]]
    lines += _table(["Batch", "Status", "Lines", "Completed", "Failed", "Not run"], batches)
    lines += _table(["Job", "Status", "Worker", "Attempts", "Tokens", "Latest text"], jobs)
    return lines


def _model_lines(model: Any) -> list[str]:
    title = " + ".join([model["id"], *model["adapters"]])
    if not model["workers"]:
        title += ": no live worker"
    workers = [_worker_cells(worker) for worker in model["workers"]]
    queues = [_queue_cells(lane, queue) for lane, queue in model["queues"].items()]
    return [
        _printable(title),
        "",
        *_table(["Worker", "Runs on", "Running", "Waiting", "Tokens/s", "Cache"], workers),
        *_table(["Lane", "Sequences", "Unclaimed", "Longest wait"], queues),
    ]


def _unserved_line(pool: Any) -> str:
    model = pool["model"] or f"the model of pool {pool['pool']}"
    left = timedelta(seconds=max(0, round(pool["expires_at"] - time.time())))
    return _printable(f"No worker serves {model}: {pool['sequences']} sequences wait, and start to expire in {left}")


def _worker_cells(worker: Any) -> list[object]:
    running = str(worker["running"])
    if not worker["accepting"]:
        running += ", takes no more"
    return [
        worker["id"],
        f"{worker['device']}, {worker['dtype']}",
        running,
        worker["waiting"],
        f"{worker['tokens_per_second']:.0f}",
        f"{worker['cache_usage']:.1%}",
    ]


def _queue_cells(lane: str, queue: Any) -> list[object]:
    return [lane, queue["depth"], queue["unclaimed"], f"{queue['age_s']:.1f} s"]


def _batch_cells(batch: Any) -> list[object]:
    counts = batch["request_counts"]
    num_failed = counts["failed"] - counts["not_run"]
    return [batch["id"][:13], batch["status"], counts["total"], counts["completed"], num_failed, counts["not_run"]]


def _job_cells(job: Any) -> list[object]:
    name = job["brief_id"] or "direct"  # a direct request comes with no id and no text
    return [name, job["status"], job["worker"] or "-", job["attempts"], job["generated_tokens"], job["text"] or ""]


def _table(titles: list[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Return a table's lines and a blank one, or nothing if it has no rows."""
    if not rows:
        return []
    cells = [list(map(_printable, row)) for row in rows]
    table = tabulate(cells, titles, tablefmt="plain", disable_numparse=True)  # an id such as 12e4567 is no number
    return [*table.splitlines(), ""]


def _printable(value: object) -> str:
    """Replace control characters with spaces, so that a model's text cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(value))
