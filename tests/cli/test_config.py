"""--config."""

import pytest

from cli.flags import as_variables
from cli.main import parse
from cli.serve.placement import worker_settings
from common.errors import StartupError

CONFIG = """\ufeff
port = 4000
api-key = ["one", "two"]
max_total_tokens = 512
threads = 6

[models.chat]
model_id = "mill/large"
revision = "v2"
quantize = "int8"
workers = 2

[models."mill/embedder-1.5"]
max_total_tokens = 128
threads = 1
"""


@pytest.fixture
def read(tmp_path):
    def read(role, *flags, text=CONFIG):
        (tmp_path / "mill.toml").write_text(text, newline="\r\n")
        return parse([role, "--config", str(tmp_path / "mill.toml"), *flags])[1]

    return read


def test_each_model_s_workers_get_its_section(read):
    workers = worker_settings(read("serve"), num_gpus=0)
    assert [(each.model_id, each.quantize, each.max_total_tokens, each.threads) for each in workers] == [
        (("mill/large@v2",), "int8", 512, 3),
        (("mill/large@v2",), "int8", 512, 2),
        (("mill/embedder-1.5",), None, 128, 1),
    ]


def test_the_api_takes_its_own_settings_also_from_serve(read, monkeypatch):
    direct = read("api")
    for name, value in as_variables(read("serve")).items():
        monkeypatch.setenv(name, value)
    for api in direct, parse(["api"])[1]:
        assert (api.port, api.api_key, api.served_names) == (4000, ("one", "two"), {"chat": "mill/large"})
        assert [api.for_model(model_id).max_total_tokens for model_id, _ in api.models] == [512, 128]


@pytest.mark.parametrize("name", ["chat", "mill/large"])
def test_a_worker_picks_its_section(read, name):
    worker = read("worker", "--model-id", name)
    assert worker.models == [("mill/large", "v2")]
    assert worker.for_model("mill/large").quantize == "int8"


def test_flags_and_variables_win(read, monkeypatch):
    monkeypatch.setenv("PORT", "5000")
    settings = read("serve", "--quantize", "int4", "--api-key", "a", "--api-key", "b")
    assert (settings.port, settings.api_key, settings.for_model("mill/large").quantize) == (5000, ("a", "b"), "int4")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port = ", "cannot be read"),
        ("prot = 1", "did you mean port"),
        ("port = 0", "in --config, port = 0 is wrong"),
        ("api_key = 5", r"api_key = \.\.\. is wrong"),
        ('api_key = ""', "leaves api_key empty"),
        ("models = 1", "as a section"),
        ("[models.a]\nport = 1", "port cannot be set for a alone"),
        ('[models.a]\nquantize = "int3"', "in the settings of a, quantize = int3 is wrong"),
        ("[models.qwen3.5]\nworkers = 1", "needs quotes"),
        ('model_id = "a"\n[models.b]', "both model_id and"),
    ],
)
def test_a_mistake_is_named(read, text, cause):
    with pytest.raises(StartupError, match=cause):
        read("serve", text=text)


def test_a_named_gpu_is_not_dealt_again_and_shares_leave_room(read):
    text = '[models.a]\ndevice = "cuda:0"\ncache_memory_fraction = 0.6\n[models.b]\nworkers = 2'
    placed = [(each.device, each.cache_memory_fraction) for each in worker_settings(read("serve", text=text), 2)]
    assert placed == [("cuda:0", 0.6), ("cuda:1", 0.9), ("cuda:0", pytest.approx(0.3))]


def test_what_belongs_to_the_first_model_stays_with_it(read):
    text = 'draft_model_id = "small"\nserved_model_name = "main"\n[models.a]\n[models.b]'
    assert [read("worker", "--model-id", id_, text=text).for_model(id_).draft_model_id for id_ in "ab"] == [
        "small",
        None,
    ]
    assert read("api", "--model-id", "b", text=text).served_names == {}
    assert read("api", "--served-model-name", "z", text=text).served_names == {"z": "a", "main": "a"}
    with pytest.raises(StartupError, match="c has no section"):
        read("worker", "--model-id", "c", text=text)


def test_what_is_given_for_one_model_leaves_the_others_alone(read):
    text = 'served_model_name = ["e=b"]\n[models.a]\n[models.b]\nlora_adapters = ["y"]'
    workers = worker_settings(read("serve", "--lora-adapters", "x", text=text), num_gpus=0)
    assert [each.lora_adapters for each in workers] == [("x",), ("y",)]
    assert [read("api", "--model-id", id_, text=text).served_names for id_ in "ab"] == [{}, {"e": "b"}]
    assert read("api", "--model-id", "a@v2", "--revision", "v1", text=text).models == [("a", "v2")]
