"""RoPE that depends on a sequence's length, and the flags that scale it."""

import pytest
import torch

from api.prompts.served_model import ServedModel
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.generation import GenerationRequest
from common.settings import ApiSettings
from tests.support.bare import run_all
from tests.support.checkpoints import edit_json, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import LLAMA3, VARIANTS
from tests.support.logits import assert_as_transformers

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3, 5, 9],
}
PHI_3 = {"family": "phi3", "original_max_position_embeddings": 48, "partial_rotary_factor": 0.8}


def check(engine, folder, lengths):
    """Compare with transformers twice, the second time with cached prefixes. Each prompt is a prefix of the next."""
    ids = torch.randint(2, 400, (max(lengths),), generator=torch.Generator().manual_seed(0)).tolist()
    for _ in range(2):
        outputs = run_all(
            engine, {str(length): GenerationRequest(ids[:length], 14, ignore_eos=True) for length in lengths}
        )
        for length, tokens in outputs.items():
            reference = oracle(folder)  # a new one, since transformers keeps the frequencies of its last length
            assert_as_transformers(tokens, reference, ids[: int(length)])


@pytest.mark.parametrize("speculate", [0, 3])
def test_longrope_switches_for_the_whole_sequence(tmp_path, speculate):
    save_tiny(tmp_path, **PHI_3, rope_parameters=LONGROPE)
    check(load_engine(tmp_path, max_batch_prefill_tokens=24, speculate=speculate), tmp_path, [20, 40, 48, 70])


@pytest.mark.parametrize("scaling", ["linear", "dynamic"])
def test_the_flags_stretch_the_context(tmp_path, scaling):
    save_tiny(tmp_path, max_position_embeddings=48)
    engine = load_engine(tmp_path, rope_scaling=scaling, rope_factor=2, max_batch_prefill_tokens=24)
    assert engine.model.capacity.max_length == 96
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": scaling, "rope_theta": 1e4, "factor": 2.0})
    check(engine, tmp_path, [20, 40, 60, 70])


def test_yarn_stretches_the_context_of_both_the_api_and_the_worker(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    save_tiny(tmp_path, "qwen3", max_position_embeddings=40, rope_parameters=yarn)
    engine = load_engine(tmp_path)
    served = ServedModel.load(Checkpoint.find(str(tmp_path)), ApiSettings())
    assert engine.model.capacity.max_length == served.limits.context.total == 128
    check(engine, tmp_path, [20, 110])


@pytest.mark.parametrize(
    ("shape", "why"),
    [
        ({"family": "gpt2"}, "no rotary"),
        (VARIANTS["granitemoehybrid"] | {"position_embedding_type": "nope"}, "no rotary"),
        ({"rope_parameters": LLAMA3}, "its own"),
    ],
)
def test_the_flags_are_refused_where_they_would_do_harm(tmp_path, shape, why):
    with pytest.raises(StartupError, match=why):
        load_engine(save_tiny(tmp_path, **shape), rope_factor=2)
