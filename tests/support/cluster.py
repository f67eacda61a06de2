"""Real Redis, API and worker processes, started and stopped one by one."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import redis
from msgspec import msgpack

from cli.serve.private_redis import PrivateRedis, find_server
from tests.support.fork_server import FORK_SERVER

START_TIMEOUT_S = 180  # a worker may have kernels to compile before it is ready or refused


def eventually(condition, timeout=60):
    """Call `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer:
    def __init__(self, *options):
        # A child that rewrites the append-only file outlives a killed Redis, and may still be writing there.
        self._folder = tempfile.TemporaryDirectory(prefix="redis-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)
        self.private = PrivateRedis(find_server(), self.folder, self.folder / "socket")
        # Syncing only matters when the power fails, and a test should not wait for a busy disk.
        self._options = "--appendfsync", "no", *options
        self.url = self.private.url
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        self.process = subprocess.Popen([*self.private.command, *self._options])
        eventually(self.private.is_ready)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def restart(self, keep=1.0):
        """Kill Redis and start it again, keeping only this share of its append-only file."""
        self.kill()
        for path in self.folder.glob("appendonlydir/*.incr.aof"):
            os.truncate(path, int(path.stat().st_size * keep))
        self.start()

    def close(self):
        self.kill()
        self._folder.cleanup()


def _run_role(role, settings, log_path, prepare):
    from api.main import run_api
    from common.settings import ApiSettings, WorkerSettings
    from common.telemetry.logs import configure_logs
    from worker.main import run_worker

    with log_path.open("w") as log:
        os.dup2(log.fileno(), 2)
    configure_logs(role, "info", as_json=settings.get("json_output", False))
    os.environ["HOLD_FILE"] = str(log_path.with_name("hold"))
    if prepare:
        prepare()
    if role == "api":
        run_api(ApiSettings(**settings))
    else:
        run_worker(WorkerSettings(**settings))


class Process:
    def __init__(self, role, settings, log_path, prepare=None):
        self._log_path = log_path
        log_path.touch()
        self.pid = FORK_SERVER.launch(_run_role, role, settings, log_path, prepare)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def alive(self):
        return FORK_SERVER.exit_code(self.pid) is None

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.alive:
            self.signal(signal.SIGKILL)
        return self.wait()

    def wait(self, timeout=START_TIMEOUT_S):
        """Return the exit code. The test fails if the process does not end."""
        eventually(lambda: not self.alive, timeout)
        return FORK_SERVER.exit_code(self.pid)

    def wait_for_log(self, text):
        def logged():
            alive = self.alive
            assert text in self.log or alive, self.log
            return text in self.log

        eventually(logged, timeout=START_TIMEOUT_S)


class Api(Process):
    def __init__(self, settings, log_path, prepare=None):
        settings = {"port": free_port()} | settings
        super().__init__("api", settings, log_path, prepare)
        self.port = settings["port"]
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)

    def answers(self):
        assert self.alive, self.log
        try:
            return self.http.get("/v1/models")
        except httpx2.TransportError:
            return False

    def raw_request(self, path, body):
        """Send a request on a socket of its own, and return the socket without reading from it."""
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(f"{head}\r\n\r\n{content}".encode())
        return connection

    def workers(self):
        return self.http.get("/workers").json()

    def job(self, job_id, wait=0):
        return self.http.get(f"/jobs/{job_id}", params={"wait": wait}).json()

    def holder(self, job_id, min_tokens=1):
        """Wait until a job has this many tokens, and return the pid of its worker."""
        eventually(lambda: self.job(job_id)["generated_tokens"] >= min_tokens)
        return int(self.job(job_id)["worker"].split("-")[-2])

    def submit(self, body):
        response = self.http.post("/jobs", json=body)
        assert response.status_code == 202, response.text
        return response.json()["id"]


class Cluster:
    """A Redis, and the APIs and workers that a test adds to it. Their logs are in `folder`."""

    def __init__(self, folder, model_id, redis_options=()):
        self._folder = folder
        self.redis = RedisServer(*redis_options)
        self.settings = {"model_id": str(model_id), "redis_url": self.redis.url}
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if process.alive:
                process.signal(signal.SIGKILL)
        for process in self.processes:
            process.wait()
        self.redis.close()

    def api(self, prepare=None, **settings):
        api = Api(self.settings | settings, self._next_log(), prepare)
        self.processes.append(api)
        eventually(api.answers)
        return api

    def worker(self, prepare=None, wait=True, **settings):
        settings = self.settings | {"device": "cpu", "threads": 1, "max_batch_total_tokens": 65536} | settings
        worker = Process("worker", settings, self._next_log(), prepare)
        self.processes.append(worker)
        if wait:
            worker.wait_for_log("is ready")
        return worker

    @contextmanager
    def holding(self, steps=100):
        """Stop paced workers after this many steps, so that a fault inside the block finds their jobs unfinished."""
        hold = self._folder / "hold"
        hold.write_text(str(steps))
        try:
            yield
        finally:
            hold.unlink()

    def by_pid(self, pid):
        return next(process for process in self.processes if process.pid == pid)

    def assert_clean(self):
        """Check that no queue entry, channel, KV page or job without an expiry is left, and no traceback is logged."""
        client = self.redis.client
        eventually(lambda: not client.keys("*:tenant-sequences:*"))
        for queue in client.scan_iter("*:queue:*"):
            eventually(lambda queue=queue: client.xlen(queue) == 0)
            assert all(group["pending"] == 0 for group in client.xinfo_groups(queue))
        eventually(lambda: not client.pubsub_channels("*:events:*"))
        for key in (*client.scan_iter("*:job:*"), *client.scan_iter("*:log:*")):
            assert client.ttl(key) != -1, key
        assert not client.keys("*:images:*")
        for key in client.scan_iter("*:worker:*"):
            eventually(lambda key=key: self._cache_tokens_used(key) == 0)
        assert not [process.log for process in self.processes if "Traceback" in process.log]

    def _cache_tokens_used(self, worker_key):
        status = self.redis.client.get(worker_key)
        return msgpack.decode(status)["cache_tokens_used"] if status else 0

    def _next_log(self):
        return self._folder / f"{len(self.processes)}.log"
