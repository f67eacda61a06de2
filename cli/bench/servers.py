"""`tokenmill bench url`. Servers take turns at each load, so that a machine's slow minutes hit them alike."""

import argparse
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from tqdm import tqdm

from cli.bench.client import Client, Reply, RequestFailed
from cli.bench.report import Plot, Row, check_outputs, percentiles, print_table, write_outputs
from cli.bench.workloads import WORKLOADS, Workload
from common.errors import StartupError

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
WARM_UP = Workload(clients=1, requests=1, prompt_tokens=16, new_tokens=8, sampled=True)
COLUMNS = {
    "load": "Load",
    "url": "Server",
    "new_tokens_per_s": "New tokens/s",
    "first_over_this": "First ÷ this",
    "prompt_tokens_per_s": "Prompt tokens/s",
    "first_token_ms": "First token ms, p50 / p90 / p99",
    "gap_ms": "Gap ms, p50 / p90 / p99",
    "failed": "Failed",
}

log = logging.getLogger(__name__)


class Server(NamedTuple):
    client: Client
    fields: dict[str, Any]


class Run(NamedTuple):
    replies: list[Reply]
    failures: list[str]
    wall_s: float

    @property
    def new_tokens_per_s(self) -> float:
        return sum(reply.new_tokens for reply in self.replies) / self.wall_s


def bench_servers(arguments: argparse.Namespace) -> None:
    """Exits with 1 if some requests failed."""
    check_outputs(arguments)
    loads, rows = _loads(arguments), []
    servers = [_greet(url, arguments) for url in arguments.urls]
    total = arguments.rounds * len(servers) * sum(load.requests for load in loads.values())
    with tqdm(total=total, unit="request", leave=False, disable=None) as progress:
        for name, load in loads.items():
            runs: list[list[Run]] = [[] for _ in servers]
            for _ in range(arguments.rounds):
                for server, own_runs in zip(servers, runs, strict=True):
                    progress.set_description(f"{name} on {server.client.url}")
                    own_runs.append(_run(server, load, progress))
                    progress.set_postfix_str(f"last run {own_runs[-1].new_tokens_per_s:.1f} tokens/s")
            rows += [_summary(name, load, server, own, runs[0]) for server, own in zip(servers, runs, strict=True)]
    print_table(rows, COLUMNS)
    write_outputs(arguments, {"results": rows}, Plot(rows, "series", "load", "new_tokens_per_s", "gap_ms"))
    if any(row["failed"] for row in rows):
        raise SystemExit(1)


def _loads(arguments: argparse.Namespace) -> dict[str, Workload]:
    changes = {"prompt_tokens": arguments.prompt_tokens, "new_tokens": arguments.new_tokens}
    if arguments.prompt_file:
        try:
            changes["prompt"] = arguments.prompt_file.read_bytes().decode("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"--prompt-file {arguments.prompt_file} cannot be read as UTF-8: {error}") from error
        if not changes["prompt"]:
            raise StartupError(f"--prompt-file {arguments.prompt_file} is empty")
    changes = {field: value for field, value in (changes | {"requests": arguments.requests}).items() if value}

    loads: dict[str, Workload] = {}
    for name in arguments.workload or (["busy"] if changes or arguments.concurrency or arguments.rate else WORKLOADS):
        base = WORKLOADS[name]
        each = base.requests // base.clients
        if arguments.concurrency:
            loads |= {f"{name} × {n}": base._replace(clients=n, requests=n * each) for n in arguments.concurrency}
        elif arguments.rate:
            loads |= {f"{name} at {rate:g}/s": base._replace(rate=rate, clients=1) for rate in arguments.rate}
        else:
            loads[name] = base
    if arguments.requests and arguments.requests < (most := max(load.clients for load in loads.values())):
        raise StartupError(f"--requests {arguments.requests} is too few for {most} clients: lower --concurrency")
    return {name: load._replace(**changes) for name, load in loads.items()}


def _greet(url: str, arguments: argparse.Namespace) -> Server:
    if not (arguments.api_key or "").isprintable():
        raise StartupError("--api-key has a line break or another control character: remove it")
    client = Client(url, arguments.api_key, arguments.timeout)
    try:
        server = Server(client, {"model": arguments.model or client.first_model()} | STREAMING | arguments.body)
        client.complete(_body(server, WARM_UP.bodies()[0]), time.perf_counter())
    except RequestFailed as error:
        raise StartupError(f"{url} does not work: {error}") from error
    return server


def _body(server: Server, request: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in (request | server.fields).items() if value is not None}


def _run(server: Server, load: Workload, progress: "tqdm[Any]") -> Run:
    def send(request: dict[str, Any], due: float | None) -> Reply | str:
        try:
            return server.client.complete(_body(server, request), due or time.perf_counter())
        except RequestFailed as error:
            return str(error)
        finally:
            progress.update()

    requests, futures = load.bodies(), []
    began, pool = time.perf_counter(), ThreadPoolExecutor(load.requests if load.rate else load.clients)
    try:
        for request, delay_s in zip(requests, load.arrivals_s(), strict=True):
            time.sleep(max(0, began + delay_s - time.perf_counter()))
            # At a rate, a request is timed from when it was due, so that falling behind cannot hide a wait.
            futures.append(pool.submit(send, request, began + delay_s if load.rate else None))
        results = [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    replies = [result for result in results if isinstance(result, Reply)]
    return Run(replies, [result for result in results if isinstance(result, str)], time.perf_counter() - began)


def _summary(name: str, load: Workload, server: Server, runs: list[Run], firsts: list[Run]) -> Row:
    """Throughputs and ratios are medians over the rounds. Percentiles are over all their requests."""
    url, replies = server.client.url, [reply for run in runs for reply in run.replies]
    if failures := [failure for run in runs for failure in run.failures]:
        log.warning("%s on %s: %d requests failed, the first since %s", name, url, len(failures), failures[0])
    if num_short := sum(reply.new_tokens < (server.fields.get("max_tokens") or load.new_tokens) for reply in replies):
        log.warning("%s on %s: %d replies were short, so it may not know ignore_eos", name, url, num_short)
    if not all(reply.prompt_tokens for reply in replies):
        log.warning("%s on %s: it sent no usage, so chunks count as tokens", name, url)
    pairs = [(first, run) for first, run in zip(firsts, runs, strict=True) if run.replies and run is not first]
    return {
        "load": name,
        "url": url,
        "series": f"{url} {name.split()[0]}",
        "workload": load._asdict(),
        "new_tokens_per_s": median(run.new_tokens_per_s for run in runs),
        "rounds": [run.new_tokens_per_s for run in runs],
        "first_over_this": median(a.new_tokens_per_s / b.new_tokens_per_s for a, b in pairs) if pairs else None,
        "prompt_tokens_per_s": median(sum(reply.prompt_tokens for reply in run.replies) / run.wall_s for run in runs)
        or None,
        "first_token_ms": percentiles([1000 * reply.arrivals_s[0] for reply in replies]),
        "gap_ms": percentiles([1000 * (b - a) for reply in replies for a, b in pairwise(reply.arrivals_s)]),
        "failed": len(failures),
    }
