"""Tensor parallelism: on gloo, and with two GPUs on NCCL."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

from common.errors import StartupError
from tests.support.bare import build_model
from tests.support.checkpoints import save_tiny
from tests.support.devices import ON_GPU
from worker.kernels.reference.backend import ReferenceKernels
from worker.kernels.shard import Shard
from worker.models.families import describe
from worker.models.parameters import Precision, load_parameters
from worker.weights.reader import Weights

on_gloo = pytest.mark.skipif(ON_GPU, reason="it would show nothing new, and a GPU's minutes are dear")


def start(folder, options, *group):
    command = [sys.executable, "-m", "tests.gpu.shard_logits", folder, json.dumps(options), *group]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if group else None
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)


def error_of(process):
    output, _ = process.communicate(timeout=200)
    assert process.returncode == 0
    return float(output.split()[-1])


@on_gloo
@pytest.mark.parametrize(
    ("num_shard", "kernels", "shape"),
    [
        (2, "cpu", {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),  # fewer KV heads than shards
        (3, "reference", {"tie_word_embeddings": True}),  # the middle shard's queries have different KV heads
        (3, "cpu", {"family": "gpt2", "n_inner": 50}),
    ],
)
def test_shards_give_the_whole_model_s_logits(tmp_path, num_shard, kernels, shape):
    options = {"num_shard": num_shard, "kernels": kernels, "device": "cpu"}
    assert error_of(start(save_tiny(tmp_path, **shape), options)) < 1e-4


@on_gloo
def test_a_process_group_that_exists_is_used(small, tmp_path):
    options = {"num_shard": 2, "kernels": "reference", "device": "cpu"}
    first = start(small, options, tmp_path / "rendezvous", "0")
    second = start(small, options, tmp_path / "rendezvous", "1")
    assert error_of(first) < 1e-4
    assert second.wait(60) == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_with_graphs(small):
    assert error_of(start(small, {"num_shard": 2, "device": "cuda:0", "cuda_graphs": [4]})) < 2e-4


def test_an_impossible_split_names_those_that_work(small):
    with pytest.raises(StartupError, match="4 shards cannot share the model's 6 heads: use --num-shard 1, 2, 3, 6"):
        build_model(small, num_shard=4)


def test_a_shard_reads_only_its_part(small):
    weights = Weights([small / "model.safetensors"])
    sizes = []

    def read(name, *shape, part=None):
        tensor = Weights.read(weights, name, *shape, part=part)
        sizes.append((tensor.numel(), torch.Size(shape).numel()))
        return tensor

    weights.read = read
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32, Shard(rank=1, count=2))
    load_parameters(describe(AutoConfig.from_pretrained(small)), weights, kernels, Precision(torch.float32))
    assert all(taken <= 0.51 * whole for taken, whole in sizes if whole > 60)
    assert len(sizes) == 21
