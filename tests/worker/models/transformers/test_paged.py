"""transformers' modules on our paged attention and linear layers."""

import gc
import logging
import weakref

import pytest
import torch
from transformers import masking_utils
from transformers.models.olmo import modeling_olmo

from common.generation import GenerationRequest
from tests.support.bare import run_all
from tests.support.checkpoints import oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.logits import assert_as_transformers, worst_error
from worker.loading import transformers_backend
from worker.models.transformers.linears import KernelWeight

IDS = torch.randint(2, 400, (186,), generator=torch.Generator().manual_seed(0)).tolist()
# The window is longer than the probe's sequences, so only the trace can find it.
WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA4 = EXPERTS | {"head_dim": 10, "intermediate_size_mlp": 30, "attention_chunk_size": 24}
PAGED = {
    "arcee": {},
    "olmo": {"clip_qkv": 2.0},
    "persimmon": {"hidden_size": 72},  # biases, and RoPE on a part of each head
    "ernie4_5": {"head_dim": 10},  # a tied LM head
    "diffllama": {},  # attends twice in a layer
    "cohere2": WINDOW,
    "vaultgemma": WINDOW | {"head_dim": 10, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
    "olmoe": EXPERTS,
    "gpt_oss": EXPERTS | WINDOW | {"head_dim": 10},  # sinks
    "llama4_text": LLAMA4 | {"attn_temperature_tuning": False},  # chunked attention
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
NOT_PAGED = {
    "mamba": ({}, "takes no `position_ids`"),
    "t5": ({}, "has an encoder"),
    "bloom": ({}, "takes no `position_ids`"),
    "gpt_neo": ({"window_size": 16}, "attention cannot be replaced"),
    "doge": ({}, "attention cannot be replaced"),
    "minimax": (EXPERTS, "caches more than keys and values"),
    "minicpm3": ({"num_key_value_heads": 6, "v_head_dim": 6}, "keys and values differ in size"),
    "olmo": ({"rope_parameters": DYNAMIC_ROPE}, "by a sequence's length"),
    "llama4_text": (LLAMA4 | {"no_rope_layers": [1, 0], "floor_scale": 16}, "by a sequence's length"),
}


@pytest.fixture(autouse=True)
def without_the_decoder(monkeypatch):
    """Treat every family as one that has no spec."""
    monkeypatch.setattr("worker.models.families.FAMILIES", {})


def assert_falls_back(folder, caplog, reason):
    caplog.set_level(logging.INFO, "worker")
    engine = load_engine(folder)
    assert engine.model.placement.kernels == "torch"
    assert reason in caplog.text
    request = GenerationRequest(IDS[:50], 8, ignore_eos=True)
    assert_as_transformers(run_all(engine, {"a": request})["a"], oracle(folder), request.prompt)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("family", PAGED)
def test_logits_are_those_of_transformers(tmp_path, family, kernels):
    model = load_engine(save_tiny(tmp_path, family, **PAGED[family]), kernels=kernels).model
    assert (model.placement.runner, model.placement.kernels) == ("transformers", kernels)
    assert worst_error(model, oracle(tmp_path), IDS) < 1e-4


def test_a_repeated_prompt_comes_from_the_prefix_cache(tmp_path):
    engine = load_engine(save_tiny(tmp_path, "olmo"))
    request = GenerationRequest(IDS[:70], 4, ignore_eos=True)
    run_all(engine, {"a": request})
    counts = []
    engine.model.module.model.norm.register_forward_hook(lambda *call: counts.append(call[2].shape[1]))
    assert_as_transformers(run_all(engine, {"b": request})["b"], oracle(tmp_path), request.prompt)
    assert counts == [70 - 64, 1, 1, 1]


def test_weights_are_held_once_and_in_the_checkpoint_s_precision(tmp_path, monkeypatch):
    originals = []
    build_runner = transformers_backend.build_runner

    def watch(calls, *args):
        originals.extend(weakref.ref(weight) for weight in calls.module.parameters() if weight.dim() > 1)
        return build_runner(calls, *args)

    monkeypatch.setattr(transformers_backend, "build_runner", watch)
    save_tiny(tmp_path, "olmoe", dtype=torch.bfloat16, tie_word_embeddings=True, **EXPERTS)
    model = load_engine(tmp_path).model
    gc.collect()
    assert {original() for original in originals} == {None}
    head = model.module.lm_head.weight
    assert head is model.module.model.embed_tokens.weight
    assert head._layer.weight.dtype == torch.bfloat16
    assert worst_error(model, oracle(tmp_path), IDS) < 1e-4


def test_a_weight_that_the_model_reads_itself_stays_with_torch(tmp_path, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * (x @ self.up_proj.weight.T + self.up_proj(x)))

    monkeypatch.setattr(modeling_olmo.OlmoMLP, "forward", forward)
    model = load_engine(save_tiny(tmp_path, "olmo"), threads=2).model
    mlp = model.module.model.layers[0].mlp
    assert isinstance(mlp.gate_proj.weight, KernelWeight)
    assert isinstance(mlp.up_proj.weight, torch.Tensor)
    assert torch.get_num_threads() == 2
    assert worst_error(model, oracle(tmp_path), IDS) < 1e-4


def test_a_module_in_bfloat16_is_paged_too(tmp_path):
    model = load_engine(save_tiny(tmp_path, "olmo", dtype=torch.bfloat16), dtype="bfloat16").model
    assert model.placement.kernels == "cpu"
    assert worst_error(model, oracle(tmp_path), IDS) < 0.3


@pytest.mark.parametrize("family", NOT_PAGED)
def test_other_models_keep_transformers_caches(tmp_path, caplog, family):
    settings, reason = NOT_PAGED[family]
    assert_falls_back(save_tiny(tmp_path, family, **settings), caplog, reason)


def test_a_layer_that_mixes_tokens_outside_attention_fails_the_probe(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "worker")
    monkeypatch.setattr(modeling_olmo.OlmoMLP, "forward", lambda _, x: x.cumsum(1))
    assert load_engine(save_tiny(tmp_path, "olmo")).model.placement.kernels == "torch"
    assert "prefix cache, since it would give: other logits" in caplog.text


def test_a_mask_that_differs_only_past_the_probe_is_refused(tmp_path, monkeypatch, caplog):
    def is_visible(batch, head, query, key):
        return (key <= query) & ((query < 4000) | (key % 2 == 0))

    monkeypatch.setattr(masking_utils, "causal_mask_function", is_visible)
    assert_falls_back(save_tiny(tmp_path, "olmo"), caplog, "mask is not causal, sliding or chunked")


def test_an_unknown_option_of_attention_is_refused(tmp_path, monkeypatch, caplog):
    forward = modeling_olmo.OlmoAttention.forward
    monkeypatch.setattr(
        modeling_olmo.OlmoAttention, "forward", lambda *args, **options: forward(*args, **options, top_k=2048)
    )
    assert_falls_back(save_tiny(tmp_path, "olmo"), caplog, "its attention takes `top_k`")


def test_a_model_that_asks_its_cache_for_the_length_is_refused(tmp_path, caplog):
    assert_falls_back(save_tiny(tmp_path, "opt"), caplog, "takes positions from the length of its cache")
