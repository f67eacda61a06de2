"""`tokenmill bench url`. Servers take turns at each load, so that a machine's slow minutes hit them alike."""

import argparse
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tqdm import tqdm

from cli.bench.client import Client, Reply, RequestFailed
from cli.bench.report import Measurement, Plot, check_outputs, percentiles, print_table, write_outputs
from cli.bench.workloads import GENERATING_WORKLOADS, POOLING_WORKLOADS, WORKLOADS, Workload
from common.errors import StartupError

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
WARM_UP = Workload(clients=1, requests=1, prompt_tokens=16, new_tokens=8, sampled=True)
POOLING_WARM_UP = WARM_UP._replace(texts=2)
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
POOLING_COLUMNS = {key: title for key, title in COLUMNS.items() if key != "gap_ms"} | {
    "new_tokens_per_s": "Texts/s",
    "first_token_ms": "Reply ms, p50 / p90 / p99",
}

log = logging.getLogger(__name__)


class Server(NamedTuple):
    client: Client
    fields: dict[str, Any]  # added to each request
    task: str

    def send(self, request: dict[str, Any], due: float) -> Reply:
        body = {field: value for field, value in (request | self.fields).items() if value is not None}
        if self.task == "generate":
            return self.client.complete(body, due)
        return self.client.pool(body, due, reranks=self.task == "score")


class Run(NamedTuple):
    """One workload on one server, once."""

    replies: list[Reply]
    failures: list[str]
    wall_s: float

    @property
    def new_tokens_per_s(self) -> float:
        return sum(reply.new_tokens for reply in self.replies) / self.wall_s

    @property
    def prompt_tokens_per_s(self) -> float:
        return sum(reply.prompt_tokens for reply in self.replies) / self.wall_s


def bench_servers(arguments: argparse.Namespace) -> None:
    """Measure each workload on each server, and report the results. Exits with 1 if some requests failed."""
    check_outputs(arguments)
    first = _warm_up(arguments.urls[0], arguments)
    servers = [first, *(_warm_up(url, arguments, first.task) for url in arguments.urls[1:])]
    generates = first.task == "generate"
    workloads = _workloads(arguments, generates=generates)
    if any(bool(workload.texts) == generates for workload in workloads.values()):
        suitable = ", ".join(GENERATING_WORKLOADS if generates else POOLING_WORKLOADS)
        raise StartupError(f"the model's task is to {first.task}: give --workload any of {suitable}")
    num_requests = arguments.rounds * len(servers) * sum(workload.requests for workload in workloads.values())
    measurements = []
    with tqdm(total=num_requests, unit="request", leave=False, disable=None) as progress:
        for name, workload in workloads.items():
            measurements += _compare(servers, name, workload, arguments.rounds, progress)
    print_table(measurements, COLUMNS if generates else POOLING_COLUMNS)
    latency = "gap_ms" if generates else "first_token_ms"
    plot = Plot(measurements, series="series", label="load", throughput="new_tokens_per_s", latency=latency)
    write_outputs(arguments, {"results": measurements}, plot)
    if any(measurement["failed"] for measurement in measurements):
        raise SystemExit(1)


def _compare(
    servers: list[Server], name: str, workload: Workload, num_rounds: int, progress: "tqdm[Any]"
) -> list[Measurement]:
    """Run a workload on the servers in turn, and return a measurement for each."""
    runs_by_server: list[list[Run]] = [[] for _ in servers]
    for _ in range(num_rounds):
        for server, runs in zip(servers, runs_by_server, strict=True):
            progress.set_description(f"{name} on {server.client.url}")
            run = _run(server, workload, progress)
            runs.append(run)
            progress.set_postfix_str(f"last run {run.new_tokens_per_s:.1f} tokens/s")
    measurements = []
    for server, runs in zip(servers, runs_by_server, strict=True):
        _warn_of_problems(name, workload, server, runs)
        measurements.append(_summarize(name, workload, server, runs, baseline=runs_by_server[0]))
    return measurements


def _asks_for_pooling(arguments: argparse.Namespace) -> bool:
    return any(name in POOLING_WORKLOADS for name in arguments.workload or ())


def _workloads(arguments: argparse.Namespace, *, generates: bool) -> dict[str, Workload]:
    """Build the workloads that the flags ask for, each under its name in the table."""
    given = {
        "prompt_tokens": arguments.prompt_tokens,
        "new_tokens": arguments.new_tokens,
        "requests": arguments.requests,
        "prompt": _read_prompt(arguments.prompt_file) if arguments.prompt_file else None,
    }
    changes: dict[str, Any] = {field: value for field, value in given.items() if value}
    is_customized = changes or arguments.concurrency or arguments.rate
    default_names = list(GENERATING_WORKLOADS if generates else POOLING_WORKLOADS)
    if is_customized:
        default_names = ["busy" if generates else "documents"]

    workloads: dict[str, Workload] = {}
    for name in arguments.workload or default_names:
        workloads |= _sweep(name, arguments)
    most_clients = max(workload.clients for workload in workloads.values())
    if arguments.requests and arguments.requests < most_clients:
        raise StartupError(
            f"--requests {arguments.requests} is too few for {most_clients} clients: lower --concurrency"
        )
    return {name: workload._replace(**changes) for name, workload in workloads.items()}


def _sweep(name: str, arguments: argparse.Namespace) -> dict[str, Workload]:
    """Make a variant of a workload for each --concurrency or --rate."""
    base = WORKLOADS[name]
    if arguments.concurrency:
        per_client = base.requests // base.clients
        return {f"{name} × {n}": base._replace(clients=n, requests=n * per_client) for n in arguments.concurrency}
    if arguments.rate:
        return {f"{name} at {rate:g}/s": base._replace(rate=rate, clients=1) for rate in arguments.rate}
    return {name: base}


def _read_prompt(path: Path) -> str:
    try:
        prompt = path.read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--prompt-file {path} cannot be read as UTF-8: {error}") from error
    if not prompt:
        raise StartupError(f"--prompt-file {path} is empty")
    return prompt


def _warm_up(url: str, arguments: argparse.Namespace, task: str | None = None) -> Server:
    """Find out which model to ask a server for, and for what if `task` is not given. Check that it answers."""
    if not (arguments.api_key or "").isprintable():
        raise StartupError("--api-key has a line break or another control character: remove it")
    client = Client(url, arguments.api_key, arguments.timeout)
    try:
        model, task = _model_and_task(client, arguments, task)
        server = Server(client, {"model": model} | (STREAMING if task == "generate" else {}) | arguments.body, task)
        server.send((WARM_UP if task == "generate" else POOLING_WARM_UP).bodies()[0], time.perf_counter())
    except RequestFailed as error:
        raise StartupError(f"{url} does not work: {error}") from error
    return server


def _model_and_task(client: Client, arguments: argparse.Namespace, task: str | None) -> tuple[str, str]:
    try:
        tasks = client.tasks()
    except RequestFailed:
        if not arguments.model:
            raise
        tasks = {}
    pools = _asks_for_pooling(arguments)
    suitable = [name for name, own in tasks.items() if (own != "generate") == pools]
    model = arguments.model or next(iter(suitable or tasks), "")
    own_task = tasks.get(model, "generate")
    if pools and own_task == "generate":  # another server does not say what its model does
        own_task = "embed"
    return model, task or own_task


def _run(server: Server, workload: Workload, progress: "tqdm[Any]") -> Run:
    def send(request: dict[str, Any], due: float | None) -> Reply | str:
        try:
            return server.send(request, due or time.perf_counter())
        except RequestFailed as error:
            return str(error)
        finally:
            progress.update()

    requests = workload.bodies()
    futures = []
    began = time.perf_counter()
    executor = ThreadPoolExecutor(workload.requests if workload.rate else workload.clients)
    try:
        for request, delay_s in zip(requests, workload.arrivals_s(), strict=True):
            due = began + delay_s
            time.sleep(max(0, due - time.perf_counter()))
            # At a rate, a request is timed from when it was due, so that falling behind cannot hide a wait.
            futures.append(executor.submit(send, request, due if workload.rate else None))
        results = [future.result() for future in futures]
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
    replies = [result for result in results if isinstance(result, Reply)]
    failures = [result for result in results if isinstance(result, str)]
    return Run(replies, failures, time.perf_counter() - began)


def _warn_of_problems(name: str, workload: Workload, server: Server, runs: list[Run]) -> None:
    url = server.client.url
    failures = [failure for run in runs for failure in run.failures]
    if failures:
        log.warning("%s on %s: %d requests failed, the first since %s", name, url, len(failures), failures[0])
    replies = [reply for run in runs for reply in run.replies]
    num_wanted = server.fields.get("max_tokens") or workload.new_tokens
    num_short = sum(reply.new_tokens < num_wanted for reply in replies)
    if num_short:
        log.warning("%s on %s: %d replies were short, so it may not know ignore_eos", name, url, num_short)
    if not all(reply.prompt_tokens for reply in replies):
        log.warning("%s on %s: it sent no usage, so chunks count as tokens", name, url)


def _summarize(name: str, workload: Workload, server: Server, runs: list[Run], baseline: list[Run]) -> Measurement:
    """Sum up one server's runs: throughputs as medians over the rounds, and percentiles over all requests."""
    url = server.client.url
    replies = [reply for run in runs for reply in run.replies]
    gaps_s = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals_s)]
    return {
        "load": name,
        "url": url,
        "series": f"{url} {name.split()[0]}",
        "workload": workload._asdict(),
        "new_tokens_per_s": median(run.new_tokens_per_s for run in runs),
        "rounds": [run.new_tokens_per_s for run in runs],
        "first_over_this": None if runs is baseline else _median_ratio(baseline, runs),
        "prompt_tokens_per_s": median(run.prompt_tokens_per_s for run in runs) or None,
        "first_token_ms": percentiles([1000 * reply.arrivals_s[0] for reply in replies]),
        "gap_ms": percentiles([1000 * gap_s for gap_s in gaps_s]),
        "failed": sum(len(run.failures) for run in runs),
    }


def _median_ratio(baseline: list[Run], runs: list[Run]) -> float | None:
    """Divide the first server's throughput by another's in each round, and return the median."""
    pairs = zip(baseline, runs, strict=True)
    ratios = [first.new_tokens_per_s / run.new_tokens_per_s for first, run in pairs if run.replies]
    return median(ratios) if ratios else None
