"""A client that rides out faults, in each of the ways to get an answer."""

import random
import time

import httpx2

from tests.support.http import numbered_events

MODES = "whole", "polled", "streamed", "followed"
PATIENCE_S = 180  # for faults in a row


def comparable(answer):
    """Strip a result or a list of events of its ids, times, cache hits and the interleaving of its choices."""
    if isinstance(answer, dict):
        return answer.get("choices", answer)
    parts = [part for event in answer if event != "[DONE]" for part in event.get("choices", [event])]
    return sorted(parts, key=lambda part: part["index"])


def count_tokens(answer):
    """Count the generated tokens in a result or a list of events."""
    if isinstance(answer, list):
        return sum(event != "[DONE]" for event in answer)
    return answer["usage"]["completion_tokens"] if "usage" in answer else answer["details"]["generated_tokens"]


class Unavailable(Exception):
    pass


class ResumingClient:
    """A client that does what the manual says: after a broken connection or a 503, it goes on at any API."""

    def __init__(self, apis, tenant=None):
        self._apis = apis
        self._headers = {"authorization": f"Bearer {tenant}-key"} if tenant else {}
        self.answers = {}  # by job id
        self.resumed = set()  # the keys of the requests whose jobs it has had to come back for

    def ask(self, key, path, body, mode, priority):
        """Return the answer. `key` and `priority` are for the modes that submit a job."""
        progress = {"key": str(key), "priority": priority, "job_id": None, "events": []}
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                answer = getattr(self, mode)(random.choice(self._apis), path, body, progress)
                self.answers[progress["job_id"]] = answer
                return comparable(answer)
            except (httpx2.TransportError, Unavailable):
                assert time.monotonic() < deadline
                if progress["job_id"]:
                    self.resumed.add(key)
                time.sleep(0.1)

    def whole(self, api, path, body, progress):
        if progress["job_id"]:
            return self.polled(api, path, body, progress)
        response = api.http.post(path, json=body, headers=self._headers)
        progress["job_id"] = response.headers.get("x-job-id")
        return self._checked(response).json()

    def polled(self, api, path, body, progress):
        self._submit(api, body, progress)
        while True:
            job = self._checked(api.http.get(f"/jobs/{progress['job_id']}?wait=5", headers=self._headers)).json()
            if job["status"] not in ("queued", "running"):
                return job["result"] or job

    def streamed(self, api, path, body, progress):
        if progress["job_id"]:
            return self.followed(api, path, body, progress)
        path = path.replace("/generate", "/generate_stream")
        with api.http.stream("POST", path, json=body | {"stream": True}, headers=self._headers) as response:
            return self._read(response, progress)

    def followed(self, api, path, body, progress):
        self._submit(api, body, progress)
        headers = self._headers | {"last-event-id": str(len(progress["events"]))}
        with api.http.stream("GET", f"/jobs/{progress['job_id']}/stream", headers=headers) as response:
            return self._read(response, progress)

    def _submit(self, api, body, progress):
        if not progress["job_id"]:
            job = body | {"priority": progress["priority"]}
            response = api.http.post("/jobs", json=job, headers=self._headers | {"idempotency-key": progress["key"]})
            progress["job_id"] = self._checked(response).json()["id"]

    def _read(self, response, progress):
        progress["job_id"] = self._checked(response).headers["x-job-id"]
        for number, data in numbered_events(response):
            if number:
                assert number == len(progress["events"]) + 1
                progress["events"].append(data)
            elif data:
                assert data["error_type"] == "unavailable", data
                raise Unavailable
        return progress["events"]

    def _checked(self, response):
        if response.status_code == 503:
            raise Unavailable
        assert response.is_success, response.read()
        return response
