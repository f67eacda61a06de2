"""Logits against transformers: through prefill, chunks, decode and shared pages."""

import json

import pytest
import torch

from tests.support.checkpoints import GPT2, SMOLLM, edit_json, edit_tensors, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from tests.support.logits import logprob_errors, worst_error
from tests.support.shards import in_shards
from worker.kernels.batch import Chunk
from worker.models.families import FAMILIES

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


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_and_layout(tmp_path, variant):
    reference = oracle(save_tiny(tmp_path, **VARIANTS[variant]))
    ids = torch.randint(400, (186,)).tolist()
    for kernels in "cpu", "reference":
        model = load_engine(
            tmp_path, kernels=kernels, exact_arithmetic=True, max_batch_size=4, disable_grammar_support=True
        ).model
        assert (model.placement.runner, model.placement.kernels) == ("decoder", kernels)
        assert worst_error(model, reference, ids) < 1e-4
    count = 2 if variant == "falcon-rw" else 3  # of three, the middle one has part of each KV head's queries
    assert worst_error(in_shards(tmp_path, count, kernels="cpu", exact_arithmetic=True), reference, ids) < 1e-4


def test_no_family_goes_untested():
    assert {variant["family"] for variant in VARIANTS.values()} == {name for name in FAMILIES if "_vl_" not in name}


@pytest.mark.parametrize("variant", ["qwen3_moe", "phimoe", "gemma3_text", "granite", "mpt-clipped", "deepseek_v3"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_sequence_s_logits_are_the_same_in_any_company(tmp_path, variant, quantize):
    model = load_engine(save_tiny(tmp_path, **VARIANTS[variant]), quantize=quantize).model
    ids = torch.randint(400, (150,)).tolist()
    pages = range(10)
    alone = model.forward([Chunk(ids, 0, pages)]).clone()
    assert (alone - oracle(tmp_path)(torch.tensor([ids])).logits[:, -1]).abs().mean() < 0.1
    for start, end in (0, 37), (37, 149), (149, 150):
        logits = model.forward([Chunk(ids[start:end], start, pages), Chunk(ids[: end % 41], 0, range(20, 30))])
    assert torch.equal(logits[:1], alone)


@pytest.mark.parametrize(("variant", "old"), [("falcon-7b", {"multi_query": True}), ("falcon-40b", {"n_head_kv": 2})])
def test_falcon_s_first_configs_need_no_remote_code(tmp_path, variant, old):
    reference = oracle(save_tiny(tmp_path, **VARIANTS[variant]))
    old |= {"model_type": "RefinedWeb" if "n_head_kv" in old else "RefinedWebModel", "vocab_size": 403}
    old |= {"hidden_size": 60, "n_head": 6, "n_layer": 2, "parallel_attn": True, "alibi": False, "bias": False}
    old |= {
        "auto_map": {"AutoModelForCausalLM": "modelling_RW.RWForCausalLM", "AutoConfig": "configuration_RW.RWConfig"}
    }
    (tmp_path / "config.json").write_text(json.dumps(old))
    for trusted in False, True:
        assert worst_error(load_engine(tmp_path, trust_remote_code=trusted).model, reference, [*range(186)]) < 1e-4


def test_santacoder_as_it_was_first_published(tmp_path):
    def take_apart(tensors):
        for name in [name for name in tensors if ".c_" in name]:
            tensor = tensors.pop(name).t()
            parts = {"q_attn": tensor[..., :60], "kv_attn": tensor[..., 60:]} if "c_attn" in name else {"": tensor}
            tensors |= {name.replace("c_attn", new): part.contiguous() for new, part in parts.items()}

    reference = oracle(save_tiny(tmp_path, "gpt_bigcode"))
    edit_tensors(tmp_path, take_apart)
    edit_json(tmp_path / "config.json", model_type="gpt2", attention_head_type="multiquery")
    assert worst_error(load_engine(tmp_path).model, reference, [*range(186)]) < 1e-4


@pytest.mark.parametrize("model_id", [SMOLLM, GPT2])
def test_real_models(model_id):
    reference = oracle(model_id)
    for kernels in "cpu", "reference":
        engine = load_engine(model_id, kernels=kernels, exact_arithmetic=True)
        ids = engine.vocabulary.tokenizer.encode(TEXT).ids
        error = worst_error(engine.model, reference, ids)
        print(model_id, kernels, error)
        assert error < 1e-3


@pytest.mark.parametrize(
    ("settings", "limit"), [({}, 0.03), ({"exact_arithmetic": True, "kv_cache_dtype": "int16"}, 0.01)]
)
def test_rounding_keeps_a_real_model_s_logprobs_close(settings, limit):
    engine = load_engine(SMOLLM, **settings)
    ids = engine.vocabulary.tokenizer.encode(TEXT).ids
    expected = oracle(SMOLLM)(torch.tensor([ids])).logits[0, :-1].log_softmax(dim=1)
    assert 1e-4 < logprob_errors(engine, ids, expected).max() < limit


def test_dtype_rounds_the_weights(tiny):
    ids = list(range(186))
    model = load_engine(tiny, dtype="bfloat16", exact_arithmetic=True).model
    rounded = oracle(tiny)
    for parameter in rounded.parameters():
        if parameter.dim() == 2:
            parameter.copy_(parameter.bfloat16())
    assert worst_error(model, rounded, ids) < 1e-4 < worst_error(model, oracle(tiny), ids)
