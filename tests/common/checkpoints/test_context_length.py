"""The context that a config's rotary scaling gives."""

import json

import pytest

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import context_length
from common.checkpoints.pretrained import load_config


def yarn(factor, original):
    return {"rope_type": "yarn", "rope_theta": 1e6, "factor": factor, "original_max_position_embeddings": original}


def context_of(folder, stored, **flags):
    (folder / "config.json").write_text(json.dumps(stored))
    return context_length(load_config(Checkpoint.find(str(folder)), **flags), None).total


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("model_type", "positions", "rotary", "context"),
    [
        ("qwen3", 40960, yarn(4.0, 32768), 131072),
        ("qwen3", 131072, yarn(2.0, 32768), 65536),
        ("qwen2", 32768, {"type": "yarn", "factor": 4.0}, 131072),
        ("deepseek_v3", 163840, yarn(40.0, 4096), 163840),
        ("gpt_oss", 131072, yarn(32.0, 4096), 131072),
        ("ministral3", 262144, yarn(16.0, 16384), 262144),
        ("llama", 16384, {"rope_type": "linear", "factor": 4.0}, 16384),
    ],
)
def test_scaling_counts_once(tmp_path, key, model_type, positions, rotary, context):
    stored = {"model_type": model_type, "max_position_embeddings": positions, key: rotary}
    assert context_of(tmp_path, stored) == context


def test_with_two_kinds_of_layers_those_with_full_attention_count(tmp_path):
    stored = {"model_type": "gemma3_text", "max_position_embeddings": 8192}
    assert context_of(tmp_path, stored | {"rope_scaling": yarn(4.0, 8192)}) == 32768
    assert context_of(tmp_path, stored, rope_scaling="dynamic", rope_factor=2) == 16384
