"""Which processes share a pool."""

import contextlib
import os
import shutil

import pytest
from huggingface_hub import constants

from common.checkpoints import digests
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.digests import digest_files
from common.checkpoints.identity import former_identities, model_identity, worker_flags
from common.queue.keys import pool_id, prefix
from common.queue.pools import join_pool
from common.redis.connection import connect
from common.settings import Settings, WorkerSettings

UNSAMPLED = 5000


@pytest.fixture
def models(tmp_path):
    """A folder with a model and an adapter for it, whose bytes are always the same."""
    files = {
        "base/config.json": b'{"model_type": "llama", "auto_map": {}}',
        "base/generation_config.json": b"{}",
        "base/tokenizer.json": b"words " * 100_000,
        "base/modeling.py": b"# code\n" * 1000,
        "base/model.safetensors": bytes(range(251)) * 5000,
        "adapter/adapter_config.json": b'{"base_model_name_or_path": "./base"}',
        "adapter/adapter_model.safetensors": bytes(range(241)) * 5000,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with contextlib.chdir(tmp_path):
        yield tmp_path


def change_one_byte(path):
    """Its size, mtime and inode stay."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(UNSAMPLED)
        file.write(b"!")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "name", ["base/model.safetensors", "base/tokenizer.json", "base/modeling.py", "adapter/adapter_model.safetensors"]
)
def test_every_byte_counts(models, name):
    checkpoint = Checkpoint.find("./adapter", trust_remote_code=True)
    before = checkpoint.identity()
    change_one_byte(models / name)
    assert checkpoint.identity() != before


def test_a_folder_s_path_and_its_other_files_do_not_count(models):
    copy = shutil.copytree(models / "base", models / "copy")
    for name in "README.md", "optimizer.pt", "modeling.py":
        (copy / name).write_text("other")
    shutil.copytree(models / "base", copy / "4_bit")
    assert Checkpoint.find("./copy").identity() == Checkpoint.find("./base").identity()


def test_a_large_file_is_read_once_until_it_changes(models, monkeypatch, caplog):
    monkeypatch.setattr(digests, "SETTLED_S", -1)
    caplog.set_level("INFO")
    path = models / "base/model.safetensors"
    listed = sorted(path.parent.iterdir())
    first = digest_files([path])
    assert digest_files([path]) == first
    assert caplog.text.count("Reading all of") == 1
    assert sorted(path.parent.iterdir()) == listed

    with monkeypatch.context() as unwritable:
        unwritable.setattr(constants, "HF_ASSETS_CACHE", str(path))
        assert digest_files([path]) == first

    changed_at = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed_at:
        change_one_byte(path)
    assert digest_files([path]) != first


def test_former_ids_are_those_that_version_0_1_computed(models):
    def former_ids(model_id):
        return [pool_id(identity) for identity in former_identities(Checkpoint.find(model_id))]

    assert former_ids("./base") == ["cff56ce27023"]
    assert former_ids("./adapter") == ["0b3ce1be3326"]
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    assert "6ae90c1e0033" in former_ids("./base")


def test_rope_flags_count_and_a_hub_model_without_them_keeps_its_id(tmp_path):
    checkpoint = Checkpoint("mill/tiny", "a" * 40, tmp_path)

    def identity(**flags):
        return model_identity(checkpoint, Settings(**flags))

    assert [identity()] == former_identities(checkpoint) == [f"mill/tiny@{'a' * 40}"]
    assert identity(rope_factor=2) == identity(rope_factor=2, rope_scaling="linear")
    scaled = identity(rope_factor=2), identity(rope_factor=4), identity(rope_factor=2, rope_scaling="dynamic")
    assert len({identity(), *scaled}) == 4


def test_the_flags_that_a_pool_s_workers_must_share(models):
    def flags(**settings):
        return worker_flags(Checkpoint.find("./base"), WorkerSettings(**settings))

    assert flags(threads=3, max_batch_size=5) == {}
    given = flags(kv_cache_dtype="fp8_e5m2", gptq_bits=4, gptq_groupsize=-1)
    assert given == {"--kv-cache-dtype": "fp8_e5m2", "--gptq-bits": "4", "--gptq-groupsize": "-1"}
    copy = shutil.copytree("base", models / "copy")
    assert flags(weights_cache_override=copy) == flags(weights_cache_override="base")
    change_one_byte(copy / "model.safetensors")
    assert flags(weights_cache_override=copy) != flags(weights_cache_override="base")


async def test_a_former_pool_goes_to_one_identity_and_only_if_it_was_used(redis_server):
    async with await connect(redis_server.url) as redis:
        assert await join_pool(redis, "scaled", ["plain"]) == pool_id("scaled")
        assert await join_pool(redis, "plain", ["plain"]) == pool_id("plain")
        assert await join_pool(redis, "scaled", ["plain"]) == pool_id("scaled")

        await redis.flushall()
        await redis.xadd(f"{prefix(pool_id('plain'))}queue:interactive", {"job": "waiting"})
        assert await join_pool(redis, "scaled", ["plain"]) == pool_id("plain")
        spare = await join_pool(redis, "plain", ["plain"])
        assert spare not in (pool_id("plain"), pool_id("scaled"))
        assert await join_pool(redis, "scaled", ["plain"]) == pool_id("plain")

        await redis.delete(*await redis.keys(f"{prefix(pool_id('plain'))}*"))
        assert await join_pool(redis, "plain", ["plain"]) == spare
