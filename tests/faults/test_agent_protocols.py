"""Responses and Messages outlive a worker and an API."""

import signal

import pytest

from tests.support import faults
from tests.support.http import events
from tests.support.reader import Reader

SAMPLING = {"ignore_eos": True, "seed": 1, "stream": True}
REQUESTS = {
    "background": ("/v1/responses", {"input": "Hi", "max_output_tokens": 300, "background": True}),
    "response": ("/v1/responses", {"input": "Hi", "max_output_tokens": 300}),
    "message": ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 300}),
}


def deltas(stream):
    return [event["delta"] for event in stream if "delta" in event]


@pytest.mark.parametrize("name", REQUESTS)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stream_goes_on_with_another_worker_and_at_another_api(cluster, api, name, number):
    path, body = REQUESTS[name]
    worker = cluster.worker(faults.paced)
    leaving = cluster.api(graceful_termination_timeout=0)
    staying = cluster.api()
    with cluster.holding():
        first = Reader(leaving, path, body | SAMPLING).wait_for(30)
        worker.kill()
        leaving.signal(number)
        first.finish()
        seen = [event for id_, event in first.numbered if id_]
        if path == "/v1/responses":
            after = first.numbered[-1][1]["sequence_number"]
            rest = Reader(staying, f"{path}/resp_{first.job_id}?stream=true&starting_after={after}")
        else:
            rest = Reader(staying, f"/jobs/{first.job_id}/stream", after=len(seen))
    cluster.worker()
    whole = seen + rest.finish()
    assert whole == events(staying.http.get(f"/jobs/{first.job_id}/stream"))
    assert deltas(whole) == deltas(events(api.http.post(path, json=body | SAMPLING)))
    cluster.assert_clean()
