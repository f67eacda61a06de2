"""A checkpoint's own multi-token prediction, against the same layer built from transformers' parts."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from common.generation import GenerationRequest, SamplingParams
from tests.support.bare import run_all, source_of
from tests.support.checkpoints import edit_tensors, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from tests.support.shards import in_shards
from worker.engine.engine import Engine
from worker.models.mtp import propose_drafts

DEEPSEEK_NAMES = [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
QWEN_NAMES = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
# The changes that leave a family only the predicting layer, that layer's published prefix, and its other parts' names.
FAMILIES = {
    "deepseek_v3": ({"first_k_dense_replace": 0}, "model.layers.2.", DEEPSEEK_NAMES),
    "glm4_moe": ({"first_k_dense_replace": 0}, "model.layers.2.", DEEPSEEK_NAMES),
    "qwen3_5_moe_text": ({"layer_types": ["full_attention"]}, "mtp.layers.0.", QWEN_NAMES),
}
PROMPT = list(range(100, 137))


def save_with_mtp(folder, family):
    """Save a model with a random predicting layer. Return a function that gives transformers' drafts after a text."""
    changes, prefix, names = FAMILIES[family]
    main = oracle(save_tiny(folder, **VARIANTS[family]))
    extra = oracle(save_tiny(folder / "extra", seed=1, **VARIANTS[family] | changes | {"num_hidden_layers": 1}))
    embedding_norm, state_norm = copy.deepcopy(main.model.norm), copy.deepcopy(main.model.layers[0].input_layernorm)
    projection = torch.nn.Linear(120, 60, bias=False).requires_grad_(False)
    parts = embedding_norm, state_norm, projection, extra.model.norm

    stored = load_file(folder / "extra/model.safetensors")
    added = {name.replace("model.layers.0.", prefix): tensor for name, tensor in stored.items() if ".layers." in name}
    added |= {f"{name}.weight": part.weight.clone() for name, part in zip(names, parts, strict=True)}
    edit_tensors(folder, lambda tensors: tensors.update(added))

    def drafts_after(tokens, count):
        states = main.model(torch.tensor([tokens[:-1]])).last_hidden_state
        next_tokens = tokens[1:]
        for _ in range(count):
            embeddings = embedding_norm(main.model.embed_tokens(torch.tensor([next_tokens])))
            inputs = projection(torch.cat([embeddings, state_norm(states)], dim=2))
            state = extra.model(inputs_embeds=inputs).last_hidden_state[:, -1:]
            states = torch.cat([states, state], dim=1)
            next_tokens = [*next_tokens, int(main.lm_head(state).argmax())]
        return next_tokens[-count:]

    return drafts_after


def check_drafts(engine, drafts_after):
    """Check every step's drafts for two sequences, of which the second takes its start from the prefix cache."""
    run_all(engine, {"ended": GenerationRequest(PROMPT + [7] * 9, 1)})
    engine.add("new", GenerationRequest(PROMPT[:20][::-1], 9, ignore_eos=True))
    engine.add("cached", GenerationRequest([*PROMPT, 8], 9, ignore_eos=True))
    lengths = []
    while len(engine):
        for id_, _ in engine.step():
            if state := engine._states.get(id_):
                assert state.head_drafts == drafts_after(state.sequence.tokens, 3)[: len(state.head_drafts)]
                assert id_ == "new" or state.sequence.num_cached == 32
                lengths.append(len(state.head_drafts))
    assert len(lengths) >= 14
    assert min(lengths) >= 1
    assert lengths.count(3) >= 12  # fewer only at the end of a page


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_drafts_are_those_of_the_checkpoint_s_layer(tmp_path, family, kernels):
    drafts_after = save_with_mtp(tmp_path, family)
    check_drafts(load_engine(tmp_path, speculate=3, kernels=kernels, max_batch_prefill_tokens=16), drafts_after)


def test_the_kv_store_has_the_layer_s_pages_too(tmp_path, monkeypatch):
    monkeypatch.setattr("worker.engine.store.chunks.CHUNK_TOKENS", 32)
    drafts_after = save_with_mtp(tmp_path / "model", "glm4_moe")
    first, second = (load_engine(tmp_path / "model", speculate=3, kv_store=tmp_path / "store") for _ in range(2))
    run_all(first, {"a": GenerationRequest(PROMPT, 1)})
    first.store.close()
    check_drafts(second, drafts_after)
    assert second.store.num_read_tokens == 32
    second.store.close()


def test_shards_draft_alike(tmp_path):
    drafts_after = save_with_mtp(tmp_path, "deepseek_v3")
    model = in_shards(source_of(tmp_path)._replace(uses_mtp=True), 2, speculate=3)
    vocabulary = load_engine(tmp_path).vocabulary
    check_drafts(Engine(model, vocabulary, drafter=lambda requests: propose_drafts(model, requests)), drafts_after)


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_change_no_sample(tmp_path, family):
    save_with_mtp(tmp_path, family)
    # With two tokens to choose from, drafts by prompt lookup are often right, and the layer must keep up with them.
    sampling = SamplingParams(temperature=1.0, seed=3, logit_bias=((5, 52.0), (6, 50.0)))
    requests = {str(length): GenerationRequest(PROMPT[:length], 60, sampling) for length in (3, 37)}
    plain = run_all(load_engine(tmp_path), requests)
    engine = load_engine(tmp_path, speculate=3)
    for id_, tokens in run_all(engine, requests).items():
        assert [(token.id, token.logprob) for token in tokens] == [(token.id, token.logprob) for token in plain[id_]]
    assert engine.num_accepted_drafts > 0
