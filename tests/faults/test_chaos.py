"""Three tenants' requests on 3 workers and 2 APIs, beside hostile ones, while one part after another fails."""

import itertools
import os
import random
import signal
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import httpx2

from tests.support import faults
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.cluster import Cluster, eventually
from tests.support.hostile import HOSTILE
from tests.support.http import chat, completion, native
from tests.support.resuming import MODES, ResumingClient, count_tokens
from tests.support.tenants import as_tenant, totals, write_keys

NUM_REQUESTS = int(os.environ.get("CHAOS_REQUESTS", "36"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
NUM_CLIENTS = min(NUM_REQUESTS // 3, 48)
ANSWERS_PER_FAULT = max(1, NUM_REQUESTS // 200)  # at least, or faults would come so fast that few requests end
HOSTILE_INTERVAL_S = 2
TENANTS = {"first": {"weight": 3}, "second": {}, "third": {"tokens_per_minute": 10**9}}
FREEZE_S = 4  # longer than a lease
SIGNALS = signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM
POISON = "request", None  # one that crashes every worker that runs it
FAULTS = [*itertools.product(["worker", "api", "redis"], SIGNALS), POISON]


def random_request(rng, number):
    """Return a path, a body, a mode and a priority. Any twelve numbers in a row give every route in every mode."""
    prompt = rng.choice(["The mill by the river. " * 8, ""]) + "word " * rng.randint(1, 30)
    length = rng.randint(1, 300)
    options = {"seed": rng.getrandbits(32), "top_k": rng.choice([5, 200]), "stop": rng.choice([[], ["the"]])}
    options["repetition_penalty"] = rng.choice([1.0, 1.3])
    routes = [
        ("/generate", native(prompt, max_new_tokens=length, details=True, **options)),
        ("/v1/completions", completion([prompt, "a"], max_tokens=length, logprobs=1, **options)),
        ("/v1/chat/completions", chat(prompt, max_tokens=length, n=rng.randint(1, 3), **options)),
    ]
    path, body = routes[number % len(routes)]
    return path, body, MODES[number % len(MODES)], rng.choice(["background", "background", "interactive"])


class FaultInjector:
    """Three workers and two APIs, and the faults that they and Redis suffer: each once, in random order, and again."""

    def __init__(self, cluster, keys_file, rng):
        self._cluster = cluster
        self._keys_file = keys_file
        self._rng = rng
        self._upcoming = []
        self.workers = [self._start("worker") for _ in range(3)]
        self.apis = [self._start("api") for _ in range(2)]
        self.injected = Counter()

    def _start(self, role):
        if role == "api":
            settings = {"graceful_termination_timeout": 0.5, "max_concurrent_requests": 1000, "api_key": "root-key"}
            api = self._cluster.api(faults.keeps_direct_requests, keys_file=self._keys_file, **settings)
            return as_tenant(api, "root")
        return self._cluster.worker(
            faults.dies_after_poison_s_first_token, graceful_termination_timeout=0.5, max_batch_total_tokens=2048
        )

    def inject_next(self):
        if not self._upcoming:
            self._upcoming = self._rng.sample(FAULTS, len(FAULTS))
        fault = self._upcoming.pop()
        if fault == POISON:
            self._poison()
        else:
            self._signal(*fault)

    def _signal(self, role, number):
        redis = self._cluster.redis
        processes = {"worker": self.workers, "api": self.apis, "redis": [redis.process]}[role]
        index = self._rng.randrange(len(processes))
        os.kill(processes[index].pid, number)
        if number == signal.SIGSTOP:
            time.sleep(FREEZE_S)
            os.kill(processes[index].pid, signal.SIGCONT)
        elif role == "redis":
            redis.process.wait()
            redis.restart()
        else:
            assert processes[index].wait() == (0 if number == signal.SIGTERM else -number)
            processes[index] = self._start(role)
        self.injected[f"{role} {number.name}"] += 1

    def _poison(self):
        """Submit the request, and replace the workers that it kills until it is stopped."""
        body = completion(faults.POISON, max_tokens=1000)
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(ResumingClient(self.apis).ask, uuid.uuid4(), None, body, "polled", "interactive")
            while not wait([answer], timeout=0.05).done:
                self._replace_dead_workers()
        self._replace_dead_workers()
        assert answer.result()["error"]["error_type"] == "generation"
        self.injected["poison"] += 1

    def _replace_dead_workers(self):
        for index, worker in enumerate(self.workers):
            if not worker.alive:
                self.workers[index] = self._start("worker")


class Traffic:
    """Clients that go round the requests until they are stopped, so that every fault finds work under way."""

    def __init__(self, clients, requests, expected):
        self._clients = clients
        self._requests = requests
        self._expected = expected
        self._numbers = itertools.count()
        self.stopping = threading.Event()
        self.answered = set()

    def run_client(self):
        while not self.stopping.is_set():
            number = next(self._numbers)
            index = number % NUM_REQUESTS
            client = random.choice(self._clients)
            assert client.ask(number, *self._requests[index]) == self._expected[index], self._requests[index]
            self.answered.add(index)


class HostileCaller:
    """Sends the costliest requests, one after another. Each must get the status that an undisturbed API gives."""

    def __init__(self, apis, undisturbed_api, rng):
        self._apis = apis
        self._undisturbed_api = undisturbed_api
        self._names = rng.sample(list(HOSTILE), len(HOSTILE))
        self._expected = {}
        self.num_answered = 0

    def run(self, stopping):
        while not stopping.wait(HOSTILE_INTERVAL_S):
            name = self._names[self.num_answered % len(self._names)]
            if name not in self._expected:
                self._expected[name] = HOSTILE[name].send(self._undisturbed_api.http, VOCAB_SIZE).status_code
            try:
                response = HOSTILE[name].send(random.choice(self._apis).http, VOCAB_SIZE)
            except httpx2.TransportError:
                continue
            if response.status_code != 503:
                assert response.status_code == self._expected[name], (name, response.text[:400])
                self.num_answered += 1


def jobs_by_attempts(redis):
    attempts = [redis.hget(key, "attempts") for key in redis.keys("*:job:*")]
    return Counter(int(count) for count in attempts if count is not None)  # a job may expire meanwhile


def assert_usage_is_exact(api, redis, tenant, answers):
    """Compare a tenant's usage with what its client received, and what it sent to an API that then died."""
    keys = [key for key in redis.keys("*:job:*") if redis.hget(key, "tenant") == tenant.encode()]
    jobs = {key.decode().rpartition(":")[2]: redis.hgetall(key) for key in keys}
    assert answers.keys() <= jobs.keys()
    orphans = [job for job_id, job in jobs.items() if job_id not in answers]
    assert all(b"watched_until" in job for job in orphans)  # a submitted job is never run twice
    num_unread = sum(int(count) for job in orphans for field, count in job.items() if field.startswith(b"logged:"))
    usage = totals(api, tenant)
    assert usage["requests"] == len(jobs)
    assert usage["output_tokens"] == sum(map(count_tokens, answers.values())) + num_unread > 0


def test_every_answer_equals_the_undisturbed_one(tmp_path, tiny, api):
    rng = random.Random(SEED)
    requests = [random_request(rng, number) for number in range(NUM_REQUESTS)]
    with ThreadPoolExecutor(NUM_CLIENTS) as threads:
        ask = ResumingClient([api]).ask
        expected = list(threads.map(lambda request: ask(uuid.uuid4(), *request), requests))

    with Cluster(tmp_path, tiny) as cluster, ThreadPoolExecutor(NUM_CLIENTS + 1) as threads:
        injector = FaultInjector(cluster, write_keys(tmp_path / "keys.toml", **TENANTS), rng)
        clients = {name: ResumingClient(injector.apis, name) for name in TENANTS}
        traffic = Traffic(list(clients.values()), requests, expected)
        hostile = HostileCaller(injector.apis, api, rng)

        def num_resumed():
            return sum(len(client.resumed) for client in clients.values())

        def faults_have_hit():
            """Tell whether every fault has happened, a job has changed workers, and a client has had to resume."""
            if len(injector.injected) < len(FAULTS) or not num_resumed() or not hostile.num_answered:
                return False
            return max(jobs_by_attempts(cluster.redis.client)) > 1

        running = [threads.submit(traffic.run_client) for _ in range(NUM_CLIENTS)]
        running.append(threads.submit(hostile.run, traffic.stopping))
        answered_at_last_fault = 0
        try:
            while len(traffic.answered) < NUM_REQUESTS or not faults_have_hit():
                if wait(running, rng.uniform(0.5, 2), FIRST_EXCEPTION).done:
                    break  # a client has failed
                if len(traffic.answered) < answered_at_last_fault + ANSWERS_PER_FAULT and faults_have_hit():
                    continue
                answered_at_last_fault = len(traffic.answered)
                injector.inject_next()
                if injector.injected.total() == 4 * len(FAULTS):
                    assert faults_have_hit()
        finally:
            traffic.stopping.set()
        for future in running:
            future.result()

        eventually(lambda: len(injector.apis[0].workers()) == 3)
        cluster.assert_clean()
        for name, client in clients.items():
            assert_usage_is_exact(injector.apis[0], cluster.redis.client, name, client.answers)
        print(f"\n{len(traffic.answered)} requests got the same answers through {dict(injector.injected)}.")
        print(f"{hostile.num_answered} hostile requests got the same statuses.")
        print(f"{num_resumed()} were resumed. Jobs by attempts: {dict(jobs_by_attempts(cluster.redis.client))}")
