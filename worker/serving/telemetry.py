"""A worker's metrics and spans."""

import time
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from opentelemetry import trace

from common.generation import StepReport, Token
from common.queue.claims import Claim
from common.queue.messages import Lane
from common.telemetry.metrics import Metrics
from common.telemetry.tracing import context_of, tracer

NS_PER_S = 10**9
RECENT_S = 5


class _FirstToken(NamedTuple):
    came_at: float
    wait_s: float


class Telemetry:
    def __init__(self) -> None:
        self.metrics = Metrics()  # the heartbeat takes them to Redis, and an API from there
        self._spans: dict[Claim, trace.Span] = {}
        self._first_tokens: deque[_FirstToken] = deque(maxlen=64)  # of interactive sequences
        self._store_totals: Mapping[str, int] = {}

    def first_token_s(self) -> float | None:
        """Return the median wait of the interactive sequences that have just had their first token."""
        waits = [token.wait_s for token in self._first_tokens if time.time() - token.came_at < RECENT_S]
        return round(median(waits), 3) if waits else None

    def record_claim(self, claim: Claim) -> None:
        is_takeover = claim.attempt > 1
        # Also with 0, since Prometheus does not see the rise with which a series appears.
        self.metrics.count("tokenmill_takeovers_total", int(is_takeover))
        if not claim.traceparent:
            return
        context = context_of(claim.traceparent)
        if not is_takeover:
            tracer.start_span("queued", context, start_time=int(claim.queued_at * NS_PER_S)).end()
        attributes = {"sequence": claim.index, "attempt": claim.attempt, "inherited_tokens": claim.num_inherited}
        self._spans[claim] = tracer.start_span("infer", context, attributes=attributes)

    def record_token(self, claim: Claim, token: Token) -> None:
        pooled_inputs = claim.request.pooling
        if pooled_inputs:
            self.metrics.count("tokenmill_pooled_inputs_total", len(pooled_inputs))
        else:
            self.metrics.count("tokenmill_generated_tokens_total")
        if token.position == 0 and not pooled_inputs:
            now = time.time()
            self.metrics.observe("tokenmill_time_to_first_token_seconds", now - claim.queued_at, lane=claim.lane)
            if claim.lane is Lane.INTERACTIVE:
                self._first_tokens.append(_FirstToken(now, now - claim.queued_at))
        if token.finish:
            self.metrics.count("tokenmill_prompt_tokens_total", len(claim.request.prompt))
            self.metrics.count("tokenmill_tenant_prompt_tokens_total", len(claim.request.prompt), tenant=claim.tenant)
            self.metrics.count("tokenmill_cached_prompt_tokens_total", token.finish.cached_tokens)

    def record_end(self, claim: Claim) -> None:
        if claim.generated and not claim.request.pooling:
            self.metrics.count("tokenmill_tenant_generated_tokens_total", len(claim.generated), tenant=claim.tenant)
        if span := self._spans.pop(claim, None):
            span.set_attribute("generated_tokens", len(claim.generated))
            span.end()

    def record_store(self, totals: Mapping[str, int]) -> None:
        """Count what the KV store has done since the last call."""
        for name, total in totals.items():
            self.metrics.count(f"tokenmill_kv_store_{name}_total", total - self._store_totals.get(name, 0))
        self._store_totals = totals

    def record_step(self, step: StepReport, *, failed: bool, delivery_s: float) -> None:
        """Count a step under the names that TGI has for the parts of one."""
        metrics = self.metrics
        method = step.method
        total_s = step.plan_s + step.forward_s + step.detokenize_s
        metrics.count("tgi_batch_inference_count", method=method)
        metrics.count("tgi_batch_inference_failure" if failed else "tgi_batch_inference_success", method=method)
        metrics.observe("tgi_batch_inference_duration", total_s, method=method)
        metrics.observe("tgi_batch_forward_duration", step.forward_s, method=method)
        metrics.observe("tgi_batch_decode_duration", step.detokenize_s, method=method)
        metrics.observe("tgi_batch_filter_duration", delivery_s, method=method)
        if step.num_admitted:
            metrics.observe("tgi_batch_next_size", step.num_admitted)
            joined_running_batch = step.num_sequences > step.num_admitted
            if joined_running_batch:
                metrics.count("tgi_batch_concat", reason="chunking")
                metrics.observe("tgi_batch_concat_duration", step.plan_s, method="decode")
        if self._spans:
            self._trace_step(step, total_s)

    def _trace_step(self, step: StepReport, total_s: float) -> None:
        began_ns = time.time_ns() - int(total_s * NS_PER_S)
        links = [trace.Link(span.get_span_context()) for span in self._spans.values()]
        attributes = {"batch_size": step.num_sequences}
        batch = tracer.start_span("batch", attributes=attributes, links=links, start_time=began_ns)
        tracer.start_span(step.method, trace.set_span_in_context(batch), start_time=began_ns).end()
        batch.end()
