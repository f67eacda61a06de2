import json
import re
import subprocess
from contextlib import nullcontext

import pytest

from cli.bench.client import Client
from cli.bench.workloads import WORKLOADS
from cli.main import parse
from common.errors import StartupError
from tests.support.checkpoints import edit_json, save_tiny
from tests.support.cluster import free_port
from tests.support.commands import TOKENMILL
from tests.support.families import VARIANTS
from tests.support.vision import save_seeing


@pytest.fixture
def bench(tmp_path):
    def run(*words):
        run_bench, arguments = parse(["bench", *map(str, words), "--json", str(tmp_path / "out.json")])
        run_bench(arguments)
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_the_engine_with_random_weights(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    words = "bench engine --random-weights config.json --quantize int4 -b 1 -b 3 -s 250 -r 2 --top-k 5"
    words += " --json o --plot o.png"
    output = subprocess.check_output([TOKENMILL, *words.split()], cwd=tmp_path, text=True)
    assert "config.json in int4" in output
    assert re.search(r"\| Batch +\| Prefill ms", output)
    assert "GOP/s in integers" in output
    assert (tmp_path / "o.png").read_bytes().startswith(b"\x89PNG")
    for row, size in zip(json.loads((tmp_path / "o").read_text())["results"], (1, 3), strict=True):
        assert row["prefill_tokens_per_s"] == pytest.approx(size * 250 / row["prefill_ms"]["p50"] * 1000)
        assert 0 < row["decode_step_ms"]["p50"] <= row["decode_step_ms"]["p99"]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "kimi_k2"])
def test_random_weights_in_the_shape_of_a_published_config(bench, tmp_path, family):
    if family == "kimi_k2":
        edit_json(save_tiny(tmp_path, **VARIANTS["deepseek_v3"]) / "config.json", model_type=family)
    else:
        save_seeing(tmp_path, family)
    report = bench("engine", "--random-weights", tmp_path / "config.json", "-b", 2, "-s", 9, "-d", 2, "-r", 1)
    assert [row["batch_size"] for row in report["results"]] == [2]


def test_the_engine_refuses_what_does_not_fit(bench, tiny):
    with pytest.raises(StartupError, match="8 sequences of 112 tokens do not fit"):
        bench("engine", "-t", tiny, "-b", 8, "-s", 100, "--max-batch-total-tokens", 256)


def test_servers_take_turns_at_a_sweep(bench, api, capsys):
    urls = api.url, f"{api.url}/v1/"
    rows = bench("url", *urls, "--concurrency", 1, 3, "--new-tokens", 5, "--rounds", 2)["results"]
    assert [(row["load"], row["url"]) for row in rows] == [(f"busy × {n}", url) for n in (1, 3) for url in urls]
    ratios = [first / second for first, second in zip(rows[0]["rounds"], rows[1]["rounds"], strict=True)]
    assert rows[1]["first_over_this"] == pytest.approx(sum(ratios) / 2)
    assert "busy × 3" in capsys.readouterr().out


def test_a_rate_and_a_prompt_file(bench, api, tmp_path):
    (tmp_path / "prompt").write_text("Größe\r\n", "utf-8-sig")
    words = "--rate", 20, "--requests", 4, "--new-tokens", 3, "--prompt-file", tmp_path / "prompt", "--rounds", 1
    (row,) = bench("url", api.url, *words)["results"]
    num_prompt_tokens = len(api.http.post("/tokenize", json={"inputs": "Größe\r\n"}).json())
    assert row["prompt_tokens_per_s"] / row["new_tokens_per_s"] == pytest.approx(num_prompt_tokens / 3)


def test_failed_requests_are_counted(bench, api, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        bench("url", api.url, "--prompt-tokens", 9000, "--requests", 2, "--concurrency", 1, "--rounds", 1)
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["failed"] == 2
    assert "2 requests failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("url http://127.0.0.1:{port}", "does not work: .*refused"),
        ("url 127.0.0.1:{port}", "starts with http"),
        ("url http://127.0.0.1:port", "does not work"),
        ("url {api}/health", "answered 404"),
        ("url {api} --body [1]", "not a JSON object"),
        ("url {api} --rate nan", "not between"),
        ("url {api} --prompt-file missing", "cannot be read"),
        ("url {api} --plot a.gif", "should end in"),
        ("url {api} --plot missing/a.png", "a folder that exists"),
        ("url {api} --concurency 2", "did you mean --concurrency"),
        ("url {api} --requests 2", "too few for 16 clients"),
        ("engine -d 1", "not between 2 and"),
        ("engine --random-weights missing.json", "does not exist"),
    ],
)
def test_mistakes(bench, api, words, cause):
    with pytest.raises(StartupError, match=cause):
        bench(*words.format(port=free_port(), api=api.url).split())


@pytest.mark.parametrize("count", [1, 2, 5, 32])
def test_arrivals_keep_the_rate(count):
    arrivals = WORKLOADS["busy"]._replace(requests=count, rate=4).arrivals_s()
    assert (len(arrivals), arrivals[0], arrivals[-1]) == (count, 0, pytest.approx((count - 1) / 4))


@pytest.mark.parametrize(("pieces", "count"), [(["", "a", "", "b", ""], 3), (["", ""], 1), (["a", "b"], 2)])
def test_empty_pieces_that_open_or_close_a_stream_are_no_tokens(monkeypatch, pieces, count):
    choices = [{"text": piece} for piece in pieces]
    choices[-1]["finish_reason"] = "length"
    lines = [f"data: {json.dumps({'choices': [choice]})}".encode() for choice in choices]
    monkeypatch.setattr(Client, "_call", lambda *_: nullcontext(lines))
    assert len(Client("", None, 1).complete({}, 0).arrivals_s) == count
