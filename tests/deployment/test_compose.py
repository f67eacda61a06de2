"""The deployment files. With no Docker here, their commands run as plain processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import psutil
import pytest
import redis
import yaml

from cli.main import parse
from cli.private_redis import find_server
from common.settings import ServeSettings
from tests.support.cluster import eventually, free_port
from tests.support.commands import ROOT, TOKENMILL, program
from tests.support.http import native

VARIABLES = {name.upper() for name in ServeSettings.model_fields} | {"HF_TOKEN"}


def compose(*flags, **variables):
    command = [program("docker-compose"), *flags, "config", "--format", "json"]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True)


def test_every_file_is_valid_and_names_only_what_there_is():
    services = json.loads(compose("-f", "compose/compose.yaml", "-f", "compose/gpu.yaml", "--profile", "monitoring"))[
        "services"
    ]
    assert "ports" not in services["redis"]
    assert services["worker"]["image"] != "tokenmill-worker"
    for role in "api", "worker":
        assert services[role]["environment"].keys() <= VARIABLES
        assert services[role]["stop_grace_period"] == "1m40s"
    assert ServeSettings().graceful_termination_timeout < 100
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert [Path(mount["source"]).is_file() for mount in mounts] == [True] * 3


def test_the_release_workflow():
    result = subprocess.run([program("actionlint"), *ROOT.glob(".github/workflows/*")], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_dashboard_and_the_autoscaler_ask_for_metrics_that_there_are(api, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])
    api.http.post("/generate", json=native())
    api.http.post("/generate", json=native(top_k=0))
    api.submit(native())
    wanted = set(re.findall(r"\b(?:tgi|tokenmill)_\w+", (ROOT / "compose/monitoring/dashboard.json").read_text()))
    for manifest in yaml.safe_load_all((ROOT / "compose/kubernetes.yaml").read_text()):
        assert manifest.get("data", {}).keys() <= VARIABLES
        if manifest["kind"] == "Deployment":
            assert parse(manifest["spec"]["template"]["spec"]["containers"][0]["args"])
        if manifest["kind"] == "ScaledObject":
            wanted.add(manifest["spec"]["triggers"][0]["metadata"]["valueLocation"])
    assert json.loads((ROOT / "compose/monitoring/dashboard.json").read_text())["panels"]
    eventually(lambda: wanted <= set(re.findall(r"^\w+", api.http.get("/metrics").text, re.MULTILINE)))


@pytest.mark.parametrize("role", ["api", "worker"])
def test_a_container_s_first_process_stops_while_it_is_still_starting(role):
    as_first = [program("unshare"), "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*as_first, "true"]).returncode:
        pytest.skip("This user may not make namespaces")
    with socket.create_server(("127.0.0.1", 0)) as silent_redis:
        variables = {"REDIS_URL": f"redis://127.0.0.1:{silent_redis.getsockname()[1]}", "PORT": str(free_port())}
        with (
            subprocess.Popen([*as_first, TOKENMILL, role], env=os.environ | variables) as outer,
            silent_redis.accept()[0],
        ):
            psutil.Process(outer.pid).children()[0].terminate()
            assert outer.wait(60) == 128 + signal.SIGTERM


def test_its_commands_scale_from_one_worker_to_three_and_back_and_lose_no_request(tiny, tmp_path):
    port, redis_port = free_port(), free_port()
    text = compose(MODEL_ID=str(tiny), THREADS="1", REDIS_PASSWORD="secret").replace("$$", "$")
    # Containers have their own names, ports and files. Here they share the loopback and a folder.
    text = text.replace("@redis:6379", f"@127.0.0.1:{redis_port}").replace(":3000/", f":{port}/")
    services, stack = json.loads(text)["services"], ExitStack()
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(find_server()).parent), os.environ["PATH"]])

    def start(role, number=0):
        service = json.loads(json.dumps(services[role]).replace("/tmp/ready", str(tmp_path / f"ready-{number}")))
        variables = os.environ | service["environment"] | {"PORT": str(port), "PATH": path}
        command, (kind, *check) = [TOKENMILL, *service["command"]], service["healthcheck"]["test"]
        if role == "redis":
            command = [find_server(), *command[2:], "--bind", "127.0.0.1", "--port", str(redis_port)]
            check = [
                check[0].replace(
                    "redis-cli",
                    f"{program('redis-cli', 'valkey-cli', Path(find_server()).with_name('redis-cli'))} -p {redis_port}",
                )
            ]
        process = stack.enter_context(subprocess.Popen(command, env=variables, cwd=tmp_path))
        stack.callback(process.kill)
        process.is_healthy = lambda: (
            not subprocess.run(check, shell=kind == "CMD-SHELL", env=variables, capture_output=True).returncode
        )
        return process

    with (
        stack,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
        ThreadPoolExecutor(4) as threads,
    ):
        eventually(start("redis").is_healthy)
        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", redis_port).ping()
        api, workers = start("api"), [start("worker")]
        assert not workers[0].is_healthy()
        for process in api, workers[0]:
            eventually(process.is_healthy, timeout=180)

        def generate():
            response = http.post("/generate", json=native(max_new_tokens=200))
            return (
                response.status_code,
                response.text,
                http.get(f"/jobs/{response.headers['x-job-id']}").json()["worker"],
            )

        def keep_asking():
            while not done.wait(0.3):
                answers.append(generate())

        done, answers = threading.Event(), [generate()]
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            workers += start("worker", 1), start("worker", 2)
            eventually(lambda: len({worker for *_, worker in answers}) == 3, timeout=180)
            for worker in workers[:2]:
                worker.send_signal(signal.SIGTERM)
            assert [worker.wait(100) for worker in workers[:2]] == [0, 0]
            count = len(answers)
            eventually(lambda: len(answers) > count + 4)
        finally:
            done.set()
        assert [client.result() for client in clients] == [None] * 4
        assert {answer[:2] for answer in answers} == {(200, answers[0][1])}
        assert len(http.get("/workers").json()) == 1
