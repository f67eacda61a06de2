"""LoRA adapters against peft."""

import shutil

import pytest
import torch

from cli.main import parse
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.generation import GenerationRequest
from tests.support.adapters import save_adapter
from tests.support.bare import run_all, source_of
from tests.support.checkpoints import edit_json, oracle, save_tiny
from tests.support.devices import DEVICE
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from tests.support.logits import assert_as_transformers
from tests.support.quantizers import WIDE, by_compressed_tensors, oracle_with
from tests.support.shards import in_shards
from worker.kernels.batch import NO_SLOT, Chunk
from worker.loading.sources import open_adapter

IDS = [*range(5, 400, 3)]
PATTERNS = {
    "rank_pattern": {"up_proj": 7, r"1\.self_attn.q_proj": 2},
    "alpha_pattern": {"down_proj": 20},
    "use_rslora": True,
}


def worst_in_a_mixed_batch(model, references, lengths=(60, 3, 20, 9)):
    """Return the worst error over two prefill chunks and a decode. `references` are the base and then the adapters."""
    adapters = [2, 0, 1, 2]
    errors = []
    for step in slice(None, -2), slice(-2, -1), slice(-1, None):
        chunks = []
        expected = []
        for row, (length, adapter) in enumerate(zip(lengths, adapters, strict=True)):
            positions = range(length)[step]
            pages = range(8 * row, 8 * row + 8)
            chunk = Chunk(IDS[positions.start : positions.stop], positions.start, pages, adapter=adapter)
            if model.capacity.num_window_pages:
                chunk = chunk._replace(window_pages=pages)
            if model.capacity.num_states:
                chunk = chunk._replace(state_slot=row if chunk.start else NO_SLOT, saved_states=[(chunk.end, row)])
            chunks.append(chunk)
            expected.append(references[adapter](torch.tensor([IDS[: positions.stop]])).logits[0, -1])
        errors.append((model.forward(chunks).cpu() - torch.stack(expected)).abs().max())
    return max(errors)


@pytest.mark.parametrize("variant", ["llama", "gpt2", "falcon-40b", "phi3-partial", "cohere", "gemma2", "qwen3_5_text"])
def test_different_adapters_and_the_base_share_a_step(tmp_path, variant):
    base = save_tiny(tmp_path / "base", **VARIANTS[variant])
    few = {"layers_to_transform": 1, "r": 9}
    few |= {"target_modules": ["v_proj", "c_proj", "dense_h_to_4h", "qkv_proj"]}
    references = [
        oracle(base),
        save_adapter(base, tmp_path / "a", **PATTERNS),
        save_adapter(base, tmp_path / "b", 1, **few),
    ]
    for kernels in "cpu", "reference":
        model = load_engine(base, kernels=kernels, lora_adapters=f"a={tmp_path}/a,b={tmp_path}/b").model
        assert worst_in_a_mixed_batch(model, references) < 2e-4
    adapters = [open_adapter(name, Checkpoint.find_adapter(str(tmp_path / name), None)) for name in "ab"]
    assert worst_in_a_mixed_batch(in_shards(source_of(base)._replace(adapters=adapters), 3), references) < 2e-4


def test_an_adapter_may_name_nemotron_h_s_backbone_as_transformers_does(tmp_path):
    base = save_tiny(tmp_path / "base", **VARIANTS["nemotron_h"])
    reference = save_adapter(base, tmp_path / "a", target_modules=["in_proj", "q_proj", "up_proj"])
    served = load_engine(base, lora_adapters=f"a={tmp_path}/a")
    for engine, adapter in (served, "a"), (load_engine(tmp_path / "a"), None):
        request = GenerationRequest(IDS[:30], 4, ignore_eos=True, adapter=adapter)
        assert_as_transformers(run_all(engine, {"a": request})["a"], reference, IDS[:30])


def test_on_a_quantized_base_and_on_the_cuda_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("worker.kernels.cuda.attention"), "WANTED_PROGRAMS", 2)
    base = save_tiny(tmp_path / "base", **WIDE | {"hidden_size": 64, "intermediate_size": 64}, num_hidden_layers=1)
    folder, weights = by_compressed_tensors(base, tmp_path / "out", num_bits=4, group_size=32)
    references = [
        oracle_with(base, weights),
        *(save_adapter(oracle_with(base, weights), tmp_path / str(n), n) for n in (1, 2)),
    ]
    for place in {}, {"device": str(DEVICE), "kernels": "cuda", "cuda_graphs": [4]}:
        model = load_engine(
            folder, dtype="float32", lora_adapters=f"a={tmp_path}/1,b={tmp_path}/2", exact_arithmetic=True, **place
        ).model
        assert worst_in_a_mixed_batch(model, references, lengths=(9, 3, 5, 4)) < 0.02
    edit_json(tmp_path / "1/adapter_config.json", base_model_name_or_path=str(folder))
    merged = load_engine(tmp_path / "1", dtype="float32")
    assert_as_transformers(run_all(merged, {"a": GenerationRequest(IDS, 3)})["a"], references[1], IDS, atol=0.02)


def test_the_prefix_cache_keeps_adapters_apart(tiny, tmp_path):
    references = {None: oracle(tiny), "a": save_adapter(tiny, tmp_path)}
    engine = load_engine(tiny, lora_adapters=f"a={tmp_path}")
    for name, cached in (None, 0), ("a", 0), ("a", 128), (None, 128):
        tokens = run_all(engine, {"x": GenerationRequest(IDS, 4, adapter=name)})["x"]
        assert_as_transformers(tokens, references[name], IDS)
        assert tokens[-1].finish.cached_tokens == cached
    assert "does not have the adapter" in engine.add("y", GenerationRequest(IDS, 4, adapter="b")).message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "has use_dora"),
        ({"modules_to_save": ["lm_head"]}, "changes lm_head.weight"),
        ({"target_modules": ["lm_head"]}, "changes lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "changes embed_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"target_modules": ["q_proj", "lm_head"], "save_embedding_layers": True}, "changes lm_head"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tiny, tmp_path, options, cause):
    save_adapter(tiny, tmp_path, **options)
    with pytest.raises(StartupError, match=cause):
        load_engine(tiny, lora_adapters=f"a={tmp_path}")


def test_another_model_s_adapter_is_refused(tiny, tmp_path):
    save_adapter(save_tiny(tmp_path / "other", intermediate_size=50), tmp_path / "a")
    with pytest.raises(StartupError, match="gate_proj of the adapter a does not fit"):
        load_engine(tiny, lora_adapters=f"a={tmp_path}/a")


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"modules_to_save": ["lm_head"]}), ("gpt2", {}), ("t5", {"target_modules": ["q", "wo"]})],
)
def test_an_adapter_as_the_model_is_merged_into_its_base(tmp_path, family, options):
    base = save_tiny(tmp_path / "base", family)
    reference = save_adapter(base, tmp_path / "a", **options)
    shutil.copy(base / "config.json", tmp_path / "a")
    assert_as_transformers(run_all(load_engine(tmp_path / "a"), {"a": GenerationRequest(IDS, 5)})["a"], reference, IDS)


@pytest.mark.parametrize("saved", ["embed_tokens", "lm_head"])
def test_a_trained_embedding_or_head_on_a_tied_and_quantized_base(tmp_path, saved):
    base = save_tiny(tmp_path / "base", **WIDE, tie_word_embeddings=True)
    folder, weights = by_compressed_tensors(base, tmp_path / "out", num_bits=4, group_size=32)
    reference = save_adapter(oracle_with(base, weights), tmp_path / "a", modules_to_save=[saved])
    next(weight for name, weight in reference.named_parameters() if "modules_to_save" in name).mul_(-1)
    reference.save_pretrained(tmp_path / "a", save_embedding_layers=False)
    edit_json(tmp_path / "a/adapter_config.json", base_model_name_or_path=str(folder))
    tokens = run_all(load_engine(tmp_path / "a", dtype="float32"), {"a": GenerationRequest(IDS, 3)})["a"]
    assert_as_transformers(tokens, reference, IDS, atol=0.05)


@pytest.mark.parametrize("method", ["linear", "ties", "dare_linear"])
def test_the_tool_merges_as_peft_does(tiny, tmp_path, method):
    reference = save_adapter(tiny, tmp_path / "a")
    save_adapter(tiny, tmp_path / "b", seed=1)
    density = 1 if "dare" in method else 0.5  # below 1, DARE drops weights at random
    line = f"merge-adapters {tmp_path}/a=0.7 {tmp_path}/b=0.3 -o {tmp_path}/out --method {method} --density {density}"
    run, arguments = parse(line.split())
    run(arguments)
    reference.load_adapter(tmp_path / "b", "b")
    reference.add_weighted_adapter(["default", "b"], [0.7, 0.3], "both", method, density=density)
    reference.set_adapter("both")
    assert_as_transformers(
        run_all(load_engine(tmp_path / "out"), {"a": GenerationRequest(IDS, 5)})["a"], reference, IDS
    )
