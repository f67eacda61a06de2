import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.bare import options_of, source_of
from tests.support.checkpoints import byte_level_tokenizer, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from tests.support.shards import ThreadShard, in_shards
from worker.kernels.batch import Chunk
from worker.kernels.choice import torch_threads
from worker.loading.decoder import build_decoder
from worker.models.inventory import Inventory
from worker.quantizing.calibration_text import CALIBRATION_TEXT
from worker.quantizing.importance import IMPORTANCE_FLOOR, MAX_TOKENS, calibration_ids, measure_importance
from worker.weights.rounding import SCHEMES, quantize

CPU = torch.device("cpu")
IDS = list(range(100, 150))
# One of each way in which a layer gets its weights or its inputs.
FAMILIES = "gpt2", "gpt_oss", "gemma4_text-per-layer", "deepseek_v3", "qwen3_next", "nemotron_h-latent-experts", "lfm2"


def importance_of(folder, ids=IDS):
    source = source_of(folder)
    return measure_importance(source.spec, source.weights, ids, CPU)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_importance_is_the_power_of_two_nearest_to_the_inputs_in_transformers(tmp_path, family):
    reference = oracle(save_tiny(tmp_path, family))
    importance = importance_of(tmp_path)
    inputs = {}
    for name in importance:
        module = reference.get_submodule(name)
        module.register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0][0]}))
    reference(torch.tensor([IDS]))

    assert len(importance) == 4 * reference.config.num_hidden_layers + 1
    for name, measured in importance.items():
        squares = inputs[name].square().mean(dim=0)
        expected = squares / squares.median() + IMPORTANCE_FLOOR
        assert (measured / expected).log2().abs().max() < 0.501
        assert torch.equal(measured.log2(), measured.log2().round())


@pytest.mark.parametrize("variant", FAMILIES)
def test_every_projection_is_measured(tmp_path, variant):
    source = source_of(save_tiny(tmp_path, **VARIANTS[variant]))
    projections = Inventory(source.spec, source.weights).all_projections
    widths = {projection.name: projection.pieces[0].num_inputs for projection in projections}
    importance = importance_of(tmp_path)
    assert {name: len(values) for name, values in importance.items()} == widths | {"lm_head": source.spec.hidden_size}
    assert all(values.max() > values.min() > 0 for values in importance.values())


@pytest.mark.parametrize("variant", ["llama", "qwen3_moe"])
def test_shards_lose_no_more_than_the_whole_model(tmp_path, variant):
    exact = oracle(save_tiny(tmp_path, **VARIANTS[variant]))(torch.tensor([IDS])).logits[0]

    def error(num_shards):
        model = in_shards(tmp_path, num_shards, kernels="reference", quantize="int4")
        return (model.forward([Chunk(IDS, 0, range(4), len(IDS))]) - exact).norm() / exact.norm()

    assert error(2) < 1.2 * error(1)


def test_shards_measure_the_inputs_of_the_whole_model(tmp_path):
    source = source_of(save_tiny(tmp_path))
    meeting = threading.Barrier(2, timeout=60), [None, None]

    def measure(rank):
        return measure_importance(source.spec, source.weights, IDS, CPU, ThreadShard(rank, 2, meeting))

    whole = importance_of(tmp_path)
    with ThreadPoolExecutor(2) as threads:
        for of_shard in threads.map(measure, range(2)):
            for name in "model.layers.1.mlp.gate_proj", "lm_head":
                assert torch.equal(of_shard[name], whole[name])


def test_the_weights_do_not_depend_on_the_threads(tmp_path):
    save_tiny(tmp_path, hidden_size=384, intermediate_size=700)
    name = "model.layers.1.mlp.down_proj"
    weight = source_of(tmp_path).weights.read_any(f"{name}.weight")

    def rounded(num_threads):
        with torch_threads(num_threads):
            return quantize(weight, SCHEMES["int4"], importance_of(tmp_path, IDS * 4)[name]).dequantize()

    assert torch.equal(rounded(1), rounded(3))


def test_the_text_is_cut_to_the_context_and_to_the_vocabulary():
    tokenizer = byte_level_tokenizer()
    ids = tokenizer.encode(CALIBRATION_TEXT).ids
    assert calibration_ids(tokenizer, vocab_size=1000, context=30) == ids[:30]
    assert calibration_ids(tokenizer, vocab_size=1000, context=10**6) == ids[:MAX_TOKENS]
    assert max(calibration_ids(tokenizer, vocab_size=80, context=30)) < 80


def test_a_served_model_is_calibrated_on_the_text(tiny):
    options = options_of(device=CPU, kernels="reference", quantize="int4")

    def head(tokenizer):
        return build_decoder(source_of(tiny)._replace(tokenizer=tokenizer), options).parameters.head.weight

    engine = load_engine(tiny, kernels="reference", quantize="int4")
    assert torch.equal(engine.model.parameters.head.weight, head(engine.vocabulary.tokenizer))
    assert not torch.equal(engine.model.parameters.head.weight, head(None))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_max_total_tokens_does_not_change_the_weights(tmp_path, family):
    """Workers that differ in it share a pool and a KV store."""
    source = source_of(save_tiny(tmp_path, family))
    options = options_of(kernels="reference", quantize="int4")
    chunk = Chunk(IDS, 0, range(4), len(IDS))
    short, whole = (build_decoder(each, options).forward([chunk]) for each in (source._replace(context=64), source))
    assert torch.equal(short, whole)
