"""Logits against transformers: through prefill, chunks, decode and shared pages."""

import pytest
import torch

from tests.support.checkpoints import GPT2, SMOLLM, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.logits import worst_error

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": {},
    "llama-bfloat16-in-shards": {"dtype": torch.bfloat16, "shard_size": "50KB"},
    "llama-float16-tied": {"dtype": torch.float16, "tie_word_embeddings": True},
    "llama-biases-wide-heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "hidden_act": "gelu"},
    "llama3-rotary": {"rope_parameters": LLAMA3},
    "linear-rotary": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "yarn-rotary": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}},
    "gpt2": {"family": "gpt2"},
    "gpt2-untied-unscaled": {
        "family": "gpt2",
        "tie_word_embeddings": False,
        "scale_attn_weights": False,
        "n_inner": 50,
    },
}
TEXT = (
    "The mill stood where the river bends, and for two hundred years it ground the valley's grain. When the railway "
    "came, the farmers sent their harvest to the city instead, and the wheel turned only for visitors. "
    "The last miller kept a diary, in which he noted the height of the water, the price of flour and the birds that "
    "nested under the roof. His daughter became an engineer, and returned after thirty years with a plan to make "
    "electricity. The council thought it foolish, but the school wanted lights, so she was allowed to try. She "
    "replaced the rotten paddles, bought a generator from a ship that was being broken up, and ran a cable along the "
    "hedge. On the first evening of December the whole village stood in the yard and watched one bulb begin to glow. "
    "Nobody spoke for a while. Then the baker asked whether it could also heat an oven, and what that would cost him. "
    "She told him that it would take a second wheel, a wetter summer and more patience than he had ever shown."
)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models(tmp_path, variant, kernels):
    save_tiny(tmp_path, **VARIANTS[variant])
    ids = torch.randint(400, (186,)).tolist()
    assert worst_error(load_engine(tmp_path, kernels=kernels).model, oracle(tmp_path), ids) < 1e-4


@pytest.mark.parametrize("model_id", [SMOLLM, GPT2])
def test_real_models(model_id):
    reference = oracle(model_id)
    for kernels in "cpu", "reference":
        engine = load_engine(model_id, kernels=kernels)
        ids = engine.vocabulary.tokenizer.encode(TEXT).ids
        error = worst_error(engine.model, reference, ids)
        print(model_id, kernels, error)
        assert error < 1e-3


def test_dtype_rounds_the_weights(tiny):
    ids = list(range(186))
    model = load_engine(tiny, dtype="bfloat16").model
    rounded = oracle(tiny)
    for parameter in rounded.parameters():
        if parameter.dim() == 2:
            parameter.copy_(parameter.bfloat16())
    assert worst_error(model, rounded, ids) < 1e-4 < worst_error(model, oracle(tiny), ids)
