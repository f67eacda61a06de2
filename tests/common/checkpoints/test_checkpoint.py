"""Which files are a model's weights, and getting them from a Hub."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from huggingface_hub import constants

from api.prompts.served_model import ServedModel
from common.checkpoints import hub as hub_client
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.identity import former_identities
from common.errors import StartupError
from common.queue.revisions import agreed_checkpoint
from common.redis.connection import connect
from common.settings import ApiSettings, Settings
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, oracle, save_tiny
from tests.support.commands import TOKENMILL
from tests.support.engines import load_engine
from tests.support.hub import Hub, serving_hub
from tests.support.logits import worst_error

CLUTTER = "training_args.bin", "optimizer.pt", "optimizer.bin", "consolidated.safetensors", "rng_state_0.pt"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 999\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(save_tiny(tmp_path / "model", shard_size="200KB"))
    hub.shards = sorted(name for name in hub.files if name.endswith(".safetensors"))
    hub.files |= {
        name: name.encode() for name in (*CLUTTER, "pytorch_model.bin", "old.safetensors", "onnx/model.safetensors")
    }
    with serving_hub(hub, tmp_path / "cache", monkeypatch):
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
        first = await agreed(None)
        hub.commit = "b" * 40
        assert (await agreed("main")).identity() == first.identity()
        assert (await agreed(hub.commit)).commit == hub.commit


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "model.gguf", "adapter_model.safetensors", "tokenizer.json"]
)
def test_a_git_lfs_pointer_is_named(tmp_path, tiny, name):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    if name.startswith("adapter"):
        (tmp_path / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{tiny}"}}')
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(StartupError, match=f"{name} is only a git-lfs pointer.*git lfs pull"):
        Checkpoint.find(str(tmp_path)).fetch_weights()


def test_pointers_that_are_never_read_do_no_harm(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "model")
    for name in "pytorch_model.bin", "tokenizer.model":
        (folder / name).write_text(POINTER)
    assert Checkpoint.find(str(folder)).fetch_weights() == [folder / "model.safetensors"]


@pytest.mark.parametrize("has_index", [True, False])
def test_whole_weights_beside_shards_are_refused(tmp_path, tiny, has_index):
    save_tiny(tmp_path, shard_size="200KB")
    shutil.copy(tiny / "model.safetensors", tmp_path)
    if not has_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(StartupError, match=r"both model\.safetensors and shards such as model-00001"):
        Checkpoint.find(str(tmp_path)).fetch_weights()


@pytest.mark.parametrize("is_cached", [True, False])
def test_whole_weights_beside_shards_on_the_hub_are_refused(hub, is_cached):
    hub.files["model.safetensors"] = b"old"
    if is_cached:
        hub_client.download("mill/tiny", None, ["model.safetensors"], show_progress=False)
    with pytest.raises(StartupError, match=r"both model\.safetensors and shards"):
        fetch()


def test_an_adapter_goes_on_the_weights_in_its_own_folder_as_in_transformers(tmp_path, tiny):
    folder = save_tiny(tmp_path / "both", seed=1)
    save_adapter(tiny, folder)  # it names another base
    assert worst_error(load_engine(folder).model, oracle(folder), [*range(186)]) < 1e-3
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(StartupError, match="remove the config to serve the model alone"):
        Checkpoint.find(str(folder))


@pytest.mark.parametrize("names_itself", [True, False])
def test_an_adapter_beside_weights_on_the_hub_goes_on_the_base_that_it_names(hub, tiny, names_itself):
    base = "mill/tiny" if names_itself else str(tiny)
    hub.files["adapter_config.json"] = f'{{"base_model_name_or_path": "{base}"}}'.encode()
    hub.files["adapter_model.safetensors"] = b"adapter"
    found = Checkpoint.find("mill/tiny")
    assert [path.name for path in found.fetch_weights()] == ["adapter_model.safetensors"]
    assert found.whole.model_id == base


@pytest.mark.parametrize(("revision", "commit"), [("b" * 40, "b" * 40), (None, "a" * 40), ("unsloth", "a" * 40)])
def test_an_adapter_goes_on_the_revision_that_it_names(hub, tiny, tmp_path, revision, commit):
    save_adapter(tiny, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="mill/tiny", revision=revision)
    checkpoint = Checkpoint.find(str(tmp_path / "adapter"))
    assert checkpoint.base.commit == commit
    assert former_identities(checkpoint)[-1].endswith("a" * 40)


def test_an_adapter_on_a_revision_starts_offline_without_the_main_branch(hub, tiny, tmp_path, monkeypatch):
    save_adapter(tiny, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="mill/tiny", revision="b" * 40)
    Checkpoint.find(str(tmp_path / "adapter")).whole.fetch_weights()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (former,) = former_identities(Checkpoint.find(str(tmp_path / "adapter")))
    assert former.endswith("b" * 40)


def test_weights_on_the_hub_beside_an_adapter_whose_base_is_gone_say_how_to_choose(hub):
    hub.files["adapter_config.json"] = b'{"base_model_name_or_path": "/content/gone"}'
    with pytest.raises(StartupError, match=r"mill/tiny names /content/gone as its base.*To serve its own weights"):
        Checkpoint.find("mill/tiny")


def test_an_adapter_as_the_model_has_its_own_template_or_else_its_bases(tiny, tmp_path):
    def rendered():
        return (
            ServedModel.load(Checkpoint.find(str(tmp_path)), ApiSettings())
            .templates.choose(with_tools=False)
            .render([{"role": "user"}], [], {})
        )

    save_adapter(tiny, tmp_path)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(tiny / name, tmp_path)
    assert rendered() == "<s>user: </s>assistant: "
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    (tmp_path / "chat_template.jinja").write_text("Its own")
    assert rendered() == "Its own"
