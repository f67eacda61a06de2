import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import eventually
from tests.support.http import chat, native


def scrape(*apis):
    """Summed over the APIs, as a dashboard would."""
    sums = Counter()
    for api in apis:
        page = api.http.get("/metrics").text
        assert list(text_string_to_metric_families(page))
        for line in page.splitlines():
            if not line.startswith("#"):
                series, _, value = line.rpartition(" ")
                sums[series] += float(value)
    return sums


def test_metrics_have_tgi_s_names_and_are_counted_once(cluster, tiny):
    cluster.worker()
    apis = cluster.api(), cluster.api(json_output=True)
    cached_tokens = []
    for api in apis:
        reply = api.http.post("/v1/chat/completions", json=chat("a secret, long enough to be cached")).json()
        cached_tokens.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        api.http.post("/generate_stream", json=native())
        api.http.post("/generate", json=native(temperature=0))
    eventually(lambda: scrape(*apis)[f'tokenmill_generated_tokens_total{{model="{tiny}"}}'] == 80)
    eventually(lambda: scrape(*apis)["tgi_request_success"] == 4)

    sums = scrape(*apis)
    expected = {
        "tgi_request_count": 6,
        "tgi_request_success": 4,
        'tgi_request_failure{err="validation"}': 2,
        'tgi_request_duration_bucket{le="+Inf"}': 4,
        "tgi_request_generated_tokens_sum": 80,
        'tgi_batch_inference_count{method="prefill"}': 4,
        'tgi_batch_forward_duration_count{method="decode"}': 76,
        'tgi_batch_next_size_bucket{le="1"}': 4,
        f'tgi_batch_max_total_tokens{{model="{tiny}"}}': 65536,
        f'tokenmill_time_to_first_token_seconds_count{{model="{tiny}",lane="interactive"}}': 4,
        f'tokenmill_requests_total{{model="{tiny}",status="200"}}': 4,
    }
    assert {name: sums[name] for name in expected} == expected
    assert sums[f'tokenmill_cached_prompt_tokens_total{{model="{tiny}"}}'] == sum(cached_tokens) > 0

    logged = [json.loads(line) for line in apis[1].log.splitlines()]
    listening = next(place for place, line in enumerate(logged) if line["message"].startswith("Listening"))
    lines = sorted(logged[listening + 1 :], key=lambda line: line["message"])
    assert [line["message"] for line in lines] == [
        "chat_completions succeeded",
        "generate failed",
        "generate_stream succeeded",
    ]
    assert lines[0]["generated_tokens"] == 20
    assert not any("secret" in process.log for process in cluster.processes)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_another_api_reports_the_gauges_as_soon_as_the_reporter_dies_or_drains(cluster, tiny, number):
    def wait_until_present(count):
        eventually(lambda: len(cluster.redis.client.pubsub_channels("*:api:*")) == count)

    queue_size = f'tgi_queue_size{{model="{tiny}"}}'
    reporter, *others = [cluster.api() for _ in range(3)]
    wait_until_present(3)
    others[0].submit(native())
    with reporter.raw_request("/generate", native()):  # with no worker, it keeps a draining API alive
        eventually(lambda: scrape(reporter)[queue_size] == 2)
        assert queue_size not in scrape(*others)
        reporter.signal(number)
        wait_until_present(2)
        assert reporter.alive or number == signal.SIGKILL
        assert f'tokenmill_workers{{model="{tiny}"}}' in scrape(others[0])
        assert queue_size not in scrape(others[1])
        assert "has failed" not in reporter.log


def test_a_trace_follows_a_request_into_the_worker(cluster):
    spans = {}

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, _):  # noqa: N802
            scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
            spans.update({span.name: span for scope in scopes for span in scope.spans})
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    cluster.settings["otlp_endpoint"] = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        cluster.worker()
        cluster.api().http.post("/generate", json=native(), headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
        eventually(lambda: spans.keys() >= {"generate", "validate", "queued", "infer", "batch", "prefill", "decode"})
    finally:
        server.stop(0)
    assert spans["generate"].parent_span_id.hex() == "b" * 16
    for name in "validate", "queued", "infer":
        assert (spans[name].trace_id.hex(), spans[name].parent_span_id) == ("a" * 32, spans["generate"].span_id)
    assert "time_per_token" in {attribute.key for attribute in spans["generate"].attributes}
