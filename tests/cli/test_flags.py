import json
import logging
import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from cli.flags import as_variables, reference_page
from cli.main import parse
from cli.serve.launcher import ready_message
from cli.serve.placement import worker_settings
from cli.serve.tunnel import check_tunnel, open_tunnel
from common.errors import StartupError
from common.settings import ServeSettings


@pytest.fixture(autouse=True)
def _keep_logging(monkeypatch):
    """Parsing a command line sets logging up."""
    monkeypatch.setattr(logging.root, "handlers", [])


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("PORT", "81")
    monkeypatch.setenv("MAX_TOTAL_TOKENS", "99")
    monkeypatch.setenv("THREADS", "")  # as Compose passes one that is not set
    _, settings = parse(["serve", "-p", "82"])
    assert (settings.port, settings.max_total_tokens, settings.threads) == (82, 99, None)


def test_flags_or_a_model_s_variable_with_no_command_mean_serve(monkeypatch):
    assert parse(["--model-id", "a/b", "-p", "82"]) == parse(["serve", "--model-id", "a/b", "-p", "82"])
    with pytest.raises(StartupError, match="required: COMMAND"):
        parse([])
    monkeypatch.setenv("MODEL_ID", "a/b")
    assert parse([]) == parse(["serve"])


@pytest.mark.parametrize(("flag", "text"), [("--help", "COMMAND"), ("--version", "tokenmill 0.")])
def test_help_and_version_are_the_whole_command_s(flag, text, capsys):
    with pytest.raises(SystemExit):
        parse([flag])
    assert text in capsys.readouterr().out


def test_only_upper_case_variables_are_read(monkeypatch):
    monkeypatch.setenv("port", "81")
    monkeypatch.setenv("Threads", "all")
    _, settings = parse(["serve"])
    assert (settings.port, settings.threads) == (3000, None)


@pytest.mark.parametrize("text", ["a/b, c/d", '["a/b", "c/d"]'])
def test_a_variable_holds_a_list_with_commas_or_in_json(monkeypatch, text):
    monkeypatch.setenv("MODEL_ID", text)
    assert parse(["api"])[1].model_id == ("a/b", "c/d")


def test_the_ready_line_names_only_pages_that_are_served():
    assert "http://127.0.0.1:3000/ui" in ready_message(ServeSettings())
    assert "/ui" not in ready_message(ServeSettings(disable_ui=True))


def test_the_ready_line_suggests_a_request_that_some_model_answers():
    for tasks, route in (["score", "generate"], "/generate_stream"), (["embed"], "/embed"), (["score"], "/predict"):
        assert f"curl -N http://127.0.0.1:3000{route} " in ready_message(ServeSettings(), tasks)


def test_the_machine_s_own_name_in_hostname_opens_no_port_to_others(monkeypatch):
    monkeypatch.setenv("HOSTNAME", socket.gethostname())
    assert parse(["api"])[1].hostname == "127.0.0.1"
    monkeypatch.setenv("HOSTNAME", "0.0.0.0")
    assert parse(["api"])[1].hostname == "0.0.0.0"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --modelid x", "does not take --modelid: did you mean --model-id"),
        ("worker --port 1", "`worker` does not take --port"),
        ("serve --port", "--port.*expected one argument"),
        ("serve --port many", "--port many is wrong: it should be a valid integer"),
        ("serve --workers 0", "--workers 0 is wrong: it should be greater than 0"),
        ("serve --dtype int3", "--dtype int3 is wrong: it should be 'bfloat16'"),
        ("serve --max-input-tokens 9 --max-total-tokens 9", "--max-input-tokens must be less"),
        ("serve --max-batch-total-tokens 8 --max-total-tokens 9", "--max-batch-total-tokens must be at least"),
        ("serve --model-id a --model-id a@v2", "names a model twice"),
        ("serve --model-id=", "--model-id is empty"),
        ("api --webhook-secret hunter2", r"--webhook-secret \.\.\. is wrong"),
        ("api --allow-network everywhere", "--allow-network everywhere is wrong"),
        ("batch in.jsonl", "-o/--output"),
        ("serve --quantize int3", "--quantize int3 is wrong: it should be 'int8', 'int4'"),
        ("serve --lora-adapters a=x,a=y", "a name for each"),
        ("serve --ngrok-domain x", "--ngrok-domain is not supported"),
        ("serve --num-shard 2 --sharded false", "--sharded contradicts --num-shard"),
        ("serve --cuda-graphs 1,x", "--cuda-graphs x is wrong"),
        ("serve --max-input-length 5 --max-input-tokens 5", "give only one"),
        ("sevre", "invalid choice"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(StartupError, match=message):
        parse(arguments.split())


def test_a_tgi_command_line_and_environment_work(monkeypatch, capsys):
    monkeypatch.setattr(
        os, "environ", os.environ | {"HF_MODEL_ID": "a/b", "LOG_LEVEL": "warn,router=debug", "SHARDED": "false"}
    )
    line = (
        "serve --max-input-length 99 --json-output --num-shard 1 --max-waiting-tokens 20 --enable-prefill-logprobs -g 5"
    )
    _, settings = parse(line.split())
    assert (settings.model_id, settings.log_level, settings.max_input_length) == (("a/b",), "warning", 99)
    assert json.loads(capsys.readouterr().err)["message"].startswith("--max-waiting-tokens has no effect")


def test_the_tunnel_is_asked_of_ngrok_s_sdk(monkeypatch):
    calls = []
    settings = ServeSettings(ngrok=True, ngrok_authtoken="t", ngrok_edge="e")
    monkeypatch.setitem(sys.modules, "ngrok", None)
    with pytest.raises(StartupError, match="extra"):
        check_tunnel(settings)
    listener = SimpleNamespace(url=lambda: None)
    monkeypatch.setitem(sys.modules, "ngrok", SimpleNamespace(forward=lambda *a, **k: calls.append((a, k)) or listener))
    assert open_tunnel(settings) == "the edge e"
    assert calls == [(("http://127.0.0.1:3000",), {"authtoken": "t", "proto": "labeled", "labels": "edge:e"})]


def test_a_wrong_variable_is_named_as_one(monkeypatch):
    monkeypatch.setenv("THREADS", "all")
    with pytest.raises(StartupError, match="the variable THREADS=all"):
        parse(["worker"])


def test_settings_survive_the_trip_to_a_child(monkeypatch):
    several = ["--model-id", "a/b@v2", "--model-id", "c,d", "--allow-network", "10.0.0.0/8", "--cuda-graphs", "1,8"]
    _, settings = parse(["serve", "--dtype", "float16", "--log-level", "DEBUG", "--queue-timeout", "0.5", *several])
    for name, value in as_variables(settings).items():
        monkeypatch.setenv(name, value)
    assert parse(["serve"])[1] == settings
    assert settings.models == [("a/b", "v2"), ("c,d", None)]


def test_threads_gpus_and_memory_are_dealt_out():
    on_cpu = worker_settings(ServeSettings(workers=3, threads=8, cache_memory_fraction=0.6), num_gpus=0)
    assert [share.threads for share in on_cpu] == [3, 3, 2]
    assert [share.cache_memory_fraction for share in on_cpu] == pytest.approx([0.2] * 3)
    on_gpus = worker_settings(ServeSettings(workers=3, threads=1), num_gpus=2)
    assert [(share.device, share.threads, share.cache_memory_fraction) for share in on_gpus] == [
        ("cuda:0", 1, 0.45),
        ("cuda:1", 1, 0.9),
        ("cuda:0", 1, 0.45),
    ]
    sharded = worker_settings(ServeSettings(workers=3, num_shard=2), num_gpus=5)
    assert [share.device for share in sharded] == ["cuda:0", "cuda:2", "cuda:0"]
    assert worker_settings(ServeSettings(sharded=True), num_gpus=4)[0].num_shard == 4


def test_the_reference_page_is_current():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert page == reference_page(ServeSettings), "run `make docs`"
