"""Records each direct request: its timing headers, its metrics, its span and its one line in the log."""

import logging
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace

from api.errors import ApiError
from common.errors import ErrorType
from common.queue.jobs import JobState, NewJob
from common.queue.keys import brief
from common.telemetry.metrics import Metrics
from common.telemetry.tracing import context_of, traceparent_of, tracer
from common.tenants import Tenant

FAILURE_LABELS = {
    ErrorType.OVERLOADED: "overloaded",
    ErrorType.TEMPLATE: "template",
    ErrorType.GENERATION: "generation",
    ErrorType.INCOMPLETE: "incomplete",
    ErrorType.UNAVAILABLE: "incomplete",
    ErrorType.CANCELLED: "dropped",
}
DURATION_METRICS = {
    "total_time": "tgi_request_duration",
    "validation_time": "tgi_request_validation_duration",
    "queue_time": "tgi_request_queue_duration",
    "inference_time": "tgi_request_inference_duration",
    "time_per_token": "tgi_request_mean_time_per_token_duration",
}
REQUEST_ID = re.compile(r"[ -~]{1,200}")

log = logging.getLogger(__name__)


def request_id_of(headers: Mapping[str, str]) -> str:
    """Return the caller's `X-Request-Id`, or a new one if it has none that is fit for a header and a log."""
    given = headers.get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else secrets.token_hex(16)


class RequestLog:
    """One request's record, opened before its body is read. It never sees a prompt's text, so it cannot log any."""

    def __init__(self, name: str, request_headers: Mapping[str, str], tenant: Tenant, metrics: Metrics) -> None:
        request_id = request_id_of(request_headers)
        self.tenant = tenant
        self.headers = {"x-request-id": request_id}
        self._name = name
        self._metrics = metrics
        self._started_at = time.perf_counter()
        self._span = tracer.start_span(name, context_of(request_headers.get("traceparent")), trace.SpanKind.SERVER)
        self._validating = tracer.start_span("validate", trace.set_span_in_context(self._span))
        self._fields: dict[str, Any] = {"tenant": tenant.name, "request_id": request_id}
        self._model_id = ""
        self._closed = False
        self.traceparent = traceparent_of(self._span)
        metrics.count("tgi_request_count")

    def validated(self, job: NewJob, num_characters: int, compute_type: str) -> None:
        requests = job.requests
        self._model_id = job.model_id
        self._validating.end()
        self.headers["x-compute-type"] = compute_type
        self.headers["x-compute-characters"] = str(num_characters)
        self._fields |= {
            "model": job.model,
            "job": brief(job.id),
            "seed": str(requests[0].sampling.seed),
            "validation_time": time.perf_counter() - self._started_at,
            "prompt_tokens": sum(len(request.prompt) for request in requests),
        }
        for request in requests:
            if request.pooling:  # TGI's dashboards are about generation
                continue
            self._metrics.observe("tgi_request_input_length", len(request.prompt))
            self._metrics.observe("tgi_request_max_new_tokens", request.max_new_tokens)

    def relayed(self, num_tokens: int, first_token_at: float | None) -> None:
        """Note what the client has had, however the request ends."""
        self._fields["generated_tokens"] = num_tokens
        if num_tokens and first_token_at:
            self._fields["time_to_first_token"] = first_token_at - self._started_at

    def succeeded(self, num_tokens: int, num_accepted_drafts: int, state: JobState | None) -> None:
        """Close the record of a request that was answered. `state` has Redis's times, if Redis could be asked."""
        self._record_durations(num_tokens, state)
        self._metrics.observe("tokenmill_request_duration_seconds", self._fields["total_time"], model=self._model_id)
        self._metrics.count("tgi_request_success")
        if num_tokens:
            self._metrics.observe("tgi_request_generated_tokens", num_tokens)
            num_steps = num_tokens - num_accepted_drafts
            self._metrics.observe("tgi_request_skipped_tokens", num_accepted_drafts / num_steps)
        for field, metric in DURATION_METRICS.items():
            if field not in self._fields:
                continue
            duration_s = self._fields[field]
            self._metrics.observe(metric, duration_s)
            self.headers["x-" + field.replace("_", "-")] = str(int(1000 * duration_s))
        self.headers["x-compute-time"] = f"{self._fields['total_time']:.6f}"
        self.headers["x-prompt-tokens"] = str(self._fields["prompt_tokens"])
        self.headers["x-generated-tokens"] = str(num_tokens)
        self._close("succeeded")

    def submitted(self, job: NewJob) -> None:
        """Close the record of a request that goes on as a job."""
        self._model_id = job.model_id
        self._fields |= {"model": job.model, "job": brief(job.id), "prompt_tokens": job.num_prompt_tokens}
        self._metrics.count("tgi_request_success")
        self._close("submitted")

    def failed(self, error: ApiError) -> None:
        """Close the record of a request that failed, unless it is closed already."""
        if self._closed:
            return
        self._metrics.count("tgi_request_failure", err=FAILURE_LABELS.get(error.error_type, "validation"))
        self._fields |= {"status": error.status, "error_type": str(error.error_type)}
        self._span.set_status(trace.StatusCode.ERROR, error.error_type)
        self._close("failed")

    def _record_durations(self, num_tokens: int, state: JobState | None) -> None:
        total_s = time.perf_counter() - self._started_at
        queue_s = 0.0
        if state and state.started_at:
            queue_s = state.started_at - state.created_at
        inference_s = max(0.0, total_s - self._fields["validation_time"] - queue_s)
        self._fields |= {
            "total_time": total_s,
            "queue_time": queue_s,
            "inference_time": inference_s,
        }
        if num_tokens:
            self._fields["time_per_token"] = inference_s / num_tokens

    def _close(self, outcome: str) -> None:
        self._closed = True
        labels = {"model": self._model_id, "status": str(self._fields.get("status", 200))}
        self._metrics.count("tokenmill_requests_total", 1, **labels)
        self._metrics.count("tokenmill_tenant_requests_total", 1, tenant=self.tenant.name, **labels)
        if self._validating.is_recording():
            self._validating.end()
        fields = {name: round(value, 4) if isinstance(value, float) else value for name, value in self._fields.items()}
        self._span.set_attributes(fields)
        self._span.end()
        log.info("%s %s", self._name, outcome, extra={"fields": fields})
