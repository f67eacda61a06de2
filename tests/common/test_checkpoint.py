"""Which files are a model's weights, and getting them from a Hub."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from huggingface_hub import constants, hf_api

from common import hub as hub_client
from common.checkpoint import Checkpoint
from common.errors import StartupError
from common.queue.connection import connect
from common.queue.revisions import agreed_checkpoint
from common.settings import Settings
from tests.support.checkpoints import save_tiny
from tests.support.commands import TOKENMILL
from tests.support.hub import Hub
from tests.support.server import serving

CLUTTER = "training_args.bin", "optimizer.pt", "optimizer.bin", "consolidated.safetensors", "rng_state_0.pt"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(save_tiny(tmp_path / "model", shard_size="200KB"))
    hub.shards = sorted(name for name in hub.files if name.endswith(".safetensors"))
    hub.files |= {
        name: name.encode() for name in (*CLUTTER, "pytorch_model.bin", "old.safetensors", "onnx/model.safetensors")
    }
    with serving(hub.answer) as hub.url:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hub_client, "RETRY_DELAYS_S", (0.01, 0.01))
        monkeypatch.setenv("HF_TOKEN", "none")
        yield hub


def fetch(*_):
    return [path.name for path in Checkpoint.find("mill/tiny").fetch_weights()]


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (["model.safetensors", "pytorch_model.bin", "model-fp16.safetensors"], ["model.safetensors"]),
        (["pretrained-4bit.safetensors", "pretrained.bin"], ["pretrained-4bit.safetensors"]),
        (["value_head.safetensors", "pytorch_model.bin"], ["pytorch_model.bin"]),
        (["pytorch_model.bin", "model.safetensors.index.json"], ["pytorch_model.bin"]),
        (["weights.pt", "._weights.pt"], ["weights.pt"]),
    ],
)
def test_a_folder_s_weights(tmp_path, files, wanted):
    for name in "config.json", *CLUTTER, *files:
        (tmp_path / name).write_text('{"weight_map": {"a": "model-1.safetensors"}}')
    assert [path.name for path in Checkpoint.find(str(tmp_path)).fetch_weights()] == wanted


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_named(tmp_path, has_index):
    shard = sorted(save_tiny(tmp_path, shard_size="200KB").glob("*.safetensors"))[1]
    shard.unlink()
    if not has_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(StartupError, match=f"has no {shard.name}"):
        Checkpoint.find(str(tmp_path)).fetch_weights()


def test_several_at_once_fetch_only_the_indexed_files_and_each_once(hub):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(fetch, range(4))) == [hub.shards] * 4
    assert sorted(hub.fetched) == hub.shards


def test_a_failed_download_is_tried_again_but_not_for_ever(hub):
    hub.failures = 99
    with pytest.raises(StartupError, match="cannot be downloaded"):
        fetch()
    hub.failures = 2
    assert fetch() == hub.shards


def test_a_gated_model_needs_a_token(hub, monkeypatch):
    hub.token = "secret"
    with pytest.raises(StartupError, match=r"is gated.*HF_TOKEN"):
        fetch()
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert fetch() == hub.shards


def test_after_the_command_no_network_is_needed(hub, tmp_path, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(StartupError, match="run `tokenmill download`"):
            fetch()
    command = [TOKENMILL, "download", "mill/tiny", "--huggingface-hub-cache", tmp_path / "cache"]
    result = subprocess.run(command, env=os.environ | {"HF_ENDPOINT": hub.url}, capture_output=True, text=True)
    assert f"mill/tiny@{hub.commit}: " in result.stdout, result.stderr
    assert f"write mill/tiny@{hub.commit}" in result.stderr
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == hub.shards


async def test_a_process_that_starts_after_the_branch_has_moved_joins_the_others(hub, redis_server):
    async with await connect(redis_server.url) as redis:
        agreed = partial(agreed_checkpoint, redis, "mill/tiny", settings=Settings(redis_url=redis_server.url))
        first, hub.commit = await agreed(None), "b" * 40
        assert (await agreed("main")).identity() == first.identity()
        assert (await agreed(hub.commit)).commit == hub.commit
