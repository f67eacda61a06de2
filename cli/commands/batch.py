"""`tokenmill batch`: a file of requests in, a file of answers out, through the server's Batch API."""

import hashlib
import json
import logging
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
from tqdm import tqdm

from cli.outputs import check_unused, write_output, write_secret
from common.errors import StartupError, first_line
from common.queue.batches import EMBEDDINGS_ENDPOINT, ENDPOINTS, BatchStatus
from common.queue.jsonl import FORMATS, NOT_UNICODE, BadItems, numbered_lines

WINDOW = "720h"
POLL_S = 0.5
PATIENCE_S = 60  # with a server that was answering and has stopped

log = logging.getLogger(__name__)


def run_batch(source: Path, target: Path, url: str, api_key: str | None, *, overwrite: bool) -> None:
    """Run the requests in `source`, and write their answers to `target`. Exits with 1 if some lines failed."""
    server = _Server(url, api_key)
    try:
        batch = _run_and_save(server, source, target, overwrite)
    except OSError as error:
        raise StartupError(f"{error.filename}: {error.strerror}") from error
    for file_id in batch["input_file_id"], *_result_file_ids(batch):
        server.delete_file(file_id)
    if batch["status"] == "failed":
        print(f"{source}: {_cause_of_failure(batch)}", file=sys.stderr)
    counts = batch["request_counts"]
    print(
        f"{target}: {counts['completed']} answered and {counts['failed']} failed, in a {batch['status']} batch",
        file=sys.stderr,
    )
    if counts["failed"] or batch["status"] != "completed":
        sys.exit(1)


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx2.Client(timeout=PATIENCE_S, headers=headers)
        self._give_up_at = 0.0  # a server that has never answered is not waited for

    def call(self, method: str, path: str, *, may_be_missing: bool = False, **options: Any) -> httpx2.Response:
        """Make a request, and raise if the server refuses it."""
        response = self._request_with_retries(method, path, **options)
        self._give_up_at = time.monotonic() + PATIENCE_S
        is_expected_404 = may_be_missing and response.status_code == 404
        if not response.is_success and not is_expected_404:
            raise StartupError(f"{self._url} refused {method} {path}: {response.text[:300].strip()}")
        return response

    def delete_file(self, file_id: str) -> None:
        self.call("DELETE", f"/v1/files/{file_id}", may_be_missing=True)

    def _request_with_retries(self, method: str, path: str, **options: Any) -> httpx2.Response:
        """Repeat a request while the server is down, since it may be restarting."""
        while True:
            try:
                response = self._client.request(method, self._url + path, **options)
                if response.status_code < 500:
                    return response
                problem = f"status {response.status_code}"
            except (httpx2.TransportError, httpx2.InvalidURL) as error:
                problem = first_line(error)
            if time.monotonic() > self._give_up_at:
                raise StartupError(
                    f"{self._url} does not answer ({problem}): start it or correct --url, and run this again"
                )
            time.sleep(POLL_S)


class _ResumeFile:
    """How far a run has got, kept beside its output for the next run to go on from. Its ids are secrets."""

    def __init__(self, target: Path, data: bytes) -> None:
        self.path = target.with_name(f"{target.name}.unfinished")
        self._initial_state = {"input": _digest(data), "key": secrets.token_hex(16)}
        self.state = self._initial_state
        with suppress(OSError, ValueError, LookupError, TypeError):  # a missing or damaged file means a new start
            saved = json.loads(self.path.read_bytes())
            if saved["input"] == self._initial_state["input"]:
                self.state = saved

    def save(self, **changes: str) -> None:
        self.state = self.state | changes
        write_secret(self.path, json.dumps(self.state).encode())

    def reset(self) -> None:
        self.state = self._initial_state


def _run_and_save(server: _Server, source: Path, target: Path, overwrite: bool) -> Any:
    """Start or resume the batch, wait for it, and write its answers. Returns the finished batch."""
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise StartupError(f"{target} is a folder, a device or the input itself: give --output another file")
    data = source.read_bytes()
    endpoint = _endpoint(source, data)
    resume = _ResumeFile(target, data)
    if not overwrite:
        _check_holds_no_other_results(target, resume)
    resume.save()  # an output that cannot be written is found out before any work is done

    batch_id = _start_or_resume(server, resume, source.name, data, endpoint)
    batch = _wait_for(server, batch_id)
    if batch["status"] == "failed" and not _result_file_ids(batch):
        resume.path.unlink()
        server.delete_file(batch["input_file_id"])
        raise StartupError(f"{source}: {_cause_of_failure(batch)}")

    answers = _fetch_answers(server, batch)
    resume.save(output=_digest(answers))  # lets the next run know the output, if this one is killed after writing it
    if not overwrite:
        _check_holds_no_other_results(target, resume)  # after a refusal, the next run fetches the same answers
    write_output(target, answers)
    resume.path.unlink()
    return batch


def _check_holds_no_other_results(target: Path, resume: _ResumeFile) -> None:
    """Refuse an output that holds anything but what an interrupted run of this batch wrote."""
    expected_digest = resume.state.get("output")
    if expected_digest and target.is_file() and _digest(target.read_bytes()) == expected_digest:
        return
    check_unused(target)


def _start_or_resume(server: _Server, resume: _ResumeFile, name: str, data: bytes, endpoint: str) -> str:
    """Upload the file and create the batch, unless an earlier run has done so. Returns the batch's id."""
    if "file" in resume.state:
        if _server_remembers(server, resume):
            log.info("Going on with the batch that was begun earlier")
        else:
            resume.reset()
    if "file" not in resume.state:
        uploaded = server.call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": (name, data)})
        resume.save(file=uploaded.json()["id"])
    if "batch" not in resume.state:
        body = {"input_file_id": resume.state["file"], "endpoint": endpoint, "completion_window": WINDOW}
        created = server.call("POST", "/v1/batches", json=body, headers={"idempotency-key": resume.state["key"]})
        resume.save(batch=created.json()["id"])
    return resume.state["batch"]


def _server_remembers(server: _Server, resume: _ResumeFile) -> bool:
    state = resume.state
    path = f"/v1/batches/{state['batch']}" if "batch" in state else f"/v1/files/{state['file']}"
    return server.call("GET", path, may_be_missing=True).is_success


def _cause_of_failure(batch: Any) -> str:
    return str(batch["errors"]["data"][0]["message"])


def _result_file_ids(batch: Any) -> list[str]:
    return [batch[field] for field in ("output_file_id", "error_file_id") if batch[field]]


def _fetch_answers(server: _Server, batch: Any) -> bytes:
    """Download the results and the errors, and merge them in the order of the input's lines."""
    lines = []
    for file_id in _result_file_ids(batch):
        content = server.call("GET", f"/v1/files/{file_id}/content").content
        lines += content.splitlines(keepends=True)
    lines.sort(key=lambda line: json.loads(line)["line"])
    return b"".join(lines)


def _endpoint(source: Path, data: bytes) -> str:
    """Choose the endpoint by the first line that is a request."""
    first = None
    try:
        for line in numbered_lines(data):
            first = first or line
            with suppress(ValueError, AttributeError, TypeError, RecursionError):
                request = json.loads(line.text or "")
                body = request.get("body", request)
                if request.get("url") == EMBEDDINGS_ENDPOINT or body.get("encoding_format"):
                    return EMBEDDINGS_ENDPOINT
                for field, endpoint in ENDPOINTS.items():
                    if body.get(field):
                        return endpoint
    except BadItems as error:
        raise StartupError(f"{source}: {error}") from error
    if first is None:
        raise StartupError(f"{source} has no lines")
    if not first.is_unicode:
        raise StartupError(f"{source}: {NOT_UNICODE}")
    raise StartupError(
        f"{source} has no request, which is an object with `messages`, `prompt`, `inputs` or `input`. {FORMATS}"
    )


def _wait_for(server: _Server, batch_id: str) -> Any:
    """Poll a batch, showing its progress and any new notice, and return it once it has ended."""
    last_notice = None
    with tqdm(unit="line", disable=None) as bar:
        while True:
            batch = server.call("GET", f"/v1/batches/{batch_id}").json()
            counts = batch["request_counts"]
            bar.total = counts["total"] or None
            bar.set_postfix(failed=counts["failed"], refresh=False)
            bar.update(counts["completed"] + counts["failed"] - bar.n)
            notice = batch.get("notice")
            if notice and notice != last_notice:
                bar.write(notice, file=sys.stderr)
            last_notice = notice
            if BatchStatus(batch["status"]).is_final:
                return batch
            time.sleep(POLL_S)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
