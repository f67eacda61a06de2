"""Models on transformers' modules and caches."""

import logging

import pytest
import torch
from safetensors.torch import save_file

from common.errors import StartupError
from common.generation import GenerationRequest, SamplingParams
from tests.support.bare import run_all
from tests.support.checkpoints import T5, edit_json, edit_tensors, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import DELTA_NET
from tests.support.logits import assert_as_transformers
from worker.models.transformers.tracing import NotPageable

DEEPSEEK = {"num_key_value_heads": 6, "kv_lora_rank": 12, "q_lora_rank": 14, "qk_rope_head_dim": 4, "v_head_dim": 6}
DEEPSEEK |= {"qk_nope_head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
DEEPSEEK |= {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
DBRX_MLP = {"hidden_size": 60, "ffn_hidden_size": 60, "moe_num_experts": 3, "moe_top_k": 2}
MODELS = {
    "t5": {},
    "mt5": {},
    "bart": {},
    "marian": {"decoder_vocab_size": 403},
    "m2m_100": {"decoder_start_token_id": 1},
    "mamba": {},
    "deepseek_v3": DEEPSEEK | {"hidden_act": "mish"},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}, "ffn_config": DBRX_MLP},
    "opt": {"word_embed_proj_dim": 20, "do_layer_norm_before": False},
    "gpt_neo": {"window_size": 16},
    "cohere2": {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": DELTA_NET | {"hidden_act": "mish"},
    "llama": {"hidden_act": "mish"},
    "switch_transformers": T5 | {"num_decoder_layers": 2, "num_experts": 2, "num_sparse_decoder_layers": 1},
}
REMOTE_CODE = """
import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ModelOutput

class SumConfig(PreTrainedConfig):
    model_type = "sum"

class SumModel(PreTrainedModel, GenerationMixin):
    config_class = SumConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.head = torch.nn.Embedding(403, 8), torch.nn.Linear(8, 403)
        self.post_init()

    def forward(self, input_ids, past_key_values=None, attention_mask=None, **_):
        keys = self.table(input_ids)
        keys = torch.cat([past_key_values[0][0], keys], 1) if past_key_values else keys
        counts = torch.ones(keys.shape[:2]) if attention_mask is None or self.config.kind == "blind" else attention_mask
        means = (keys * counts[..., None]).cumsum(1) / counts.cumsum(1)[..., None].clamp(min=1)
        cache = {} if self.config.kind == "forgetful" else {"past_key_values": ((keys,),)}
        return ModelOutput(logits=self.head(means[:, -input_ids.shape[1] :]), **cache)
"""


@pytest.fixture
def without_paged_attention(monkeypatch):
    """Keep the plain attention models on this runner too."""

    def refuse(*_):
        raise NotPageable("the test says so")

    monkeypatch.setattr("worker.loading.transformers_backend.build_paged_runner", refuse)


def requests_of(*lengths, **options):
    ids = torch.randint(2, 400, (400,), generator=torch.Generator().manual_seed(0)).tolist()
    return {str(n): GenerationRequest(ids[n : 2 * n], 8 + n % 13, ignore_eos=True, **options) for n in lengths}


def count_rows(engine):
    """Return a list that gets the number of rows of each forward pass from now on."""
    counts = []
    engine.model._calls.module.register_forward_hook(lambda *call: counts.append(len(call[2].logits)))
    return counts


@pytest.mark.usefixtures("without_paged_attention")
@pytest.mark.parametrize("family", MODELS)
def test_sequences_join_and_leave_one_forward_pass(tmp_path, caplog, family):
    caplog.set_level(logging.INFO, "worker")
    engine = load_engine(save_tiny(tmp_path, family, **MODELS[family]), max_batch_size=3, max_batch_prefill_tokens=24)
    assert "on the transformers back end, since the decoder lacks" in caplog.text
    counts = count_rows(engine)
    requests = requests_of(1, 50, 9, 33, 4)
    reference = oracle(tmp_path)
    for id_, tokens in run_all(engine, requests).items():
        assert_as_transformers(tokens, reference, requests[id_].prompt)
    assert max(counts) == 3


@pytest.mark.parametrize("family", ["t5", "mamba", "deepseek_v3"])
def test_samples_survive_preemption_and_a_move(tmp_path, family):
    save_tiny(tmp_path, family, **MODELS[family])
    requests = requests_of(25, 12, 11, sampling=SamplingParams(1.0, top_p=0.9, repetition_penalty=1.5, seed=7))
    roomy = load_engine(tmp_path)
    tight = load_engine(tmp_path, max_batch_total_tokens=64, max_batch_prefill_tokens=8)
    expected = {id_: [token.id for token in tokens] for id_, tokens in run_all(roomy, requests).items()}
    assert {id_: [token.id for token in tokens] for id_, tokens in run_all(tight, requests).items()} == expected
    assert tight.scheduler.num_preemptions
    tight.add("moved", requests["25"], expected["25"][:11])
    assert [token.id for token in run_all(tight, {}, also=["moved"])["moved"]] == expected["25"][11:]


def test_a_step_that_runs_out_of_memory_half_way_is_done_again(tmp_path):
    engine = load_engine(save_tiny(tmp_path, "t5"))
    calls = iter(range(999))

    def fail(*_):
        if next(calls) in (4, 9):
            raise torch.OutOfMemoryError

    engine.model._calls.module.decoder.block[1].register_forward_pre_hook(fail)
    requests = requests_of(9, 12)
    for id_, tokens in run_all(engine, requests).items():
        assert_as_transformers(tokens, oracle(tmp_path), requests[id_].prompt)


def test_a_sequence_that_the_model_fails_at_harms_no_other(tmp_path):
    engine = load_engine(save_tiny(tmp_path, "bart"))
    positions = engine.model._calls.module.model.decoder.embed_positions
    positions.weight.data = positions.weight[:16]  # so its 15th token has none
    requests = requests_of(12, 14, 15)
    outputs = run_all(engine, requests)
    failed = outputs.pop("12")
    assert len(failed) == 15
    assert "index out of range" in failed[-1].message
    for id_, tokens in outputs.items():
        assert_as_transformers(tokens, oracle(tmp_path), requests[id_].prompt)


def test_a_long_neighbour_does_not_stretch_a_short_one_s_rotary(tmp_path):
    rotary = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    save_tiny(tmp_path, hidden_act="mish", max_position_embeddings=48, rope_parameters=rotary)
    requests = requests_of(9, 60, 150)
    for id_, tokens in run_all(load_engine(tmp_path), requests).items():
        assert_as_transformers(tokens, oracle(tmp_path), requests[id_].prompt)


def test_an_encoder_that_passes_for_a_language_model_is_refused(tmp_path):
    with pytest.raises(StartupError, match="attend to later ones, so it does not generate text"):
        load_engine(save_tiny(tmp_path, "bert-generation", pad_token_id=0))


def test_experts_that_are_stored_in_one_tensor(tmp_path):
    reference = oracle(save_tiny(tmp_path, "mixtral"))
    reference.save_pretrained(tmp_path, save_original_format=False)
    requests = requests_of(9)
    tokens = run_all(load_engine(tmp_path), requests)["9"]
    assert_as_transformers(tokens, reference, requests["9"].prompt)


def test_prompts_are_scored(tmp_path):
    request = requests_of(90, score_prompt=True)
    first = run_all(load_engine(save_tiny(tmp_path / "a", "mamba")), request)["90"][0]
    ids = torch.tensor(request["90"].prompt)
    expected = oracle(tmp_path / "a")(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    torch.testing.assert_close(torch.tensor([token.logprob for token in first.prompt[1:]]), expected, atol=1e-4, rtol=0)
    first = run_all(load_engine(save_tiny(tmp_path / "b", "t5")), request)["90"][0]
    assert [(token.id, token.logprob) for token in first.prompt] == [(0, None)]


def test_an_encoder_s_prompt_is_not_penalized(tmp_path):
    request = requests_of(60, sampling=SamplingParams(repetition_penalty=3.0))
    tokens = run_all(load_engine(save_tiny(tmp_path, "t5")), request)["60"]
    assert_as_transformers(tokens, oracle(tmp_path), request["60"].prompt, repetition_penalty=3.0)


def test_t5_never_runs_in_float16(tmp_path, caplog):
    engine = load_engine(save_tiny(tmp_path, "t5", dtype=torch.float16), dtype="float16")
    assert engine.model._calls.module.dtype == torch.float32
    assert "overflows in float16" in caplog.text


@pytest.mark.parametrize(("kind", "rows"), [("sound", 3), ("blind", 1), ("forgetful", 1)])
def test_remote_code_runs_only_if_trusted_and_is_padded_only_if_that_is_safe(tmp_path, kind, rows):
    save_tiny(tmp_path)
    (tmp_path / "own.py").write_text(REMOTE_CODE)
    auto_map = {"AutoConfig": "own.SumConfig", "AutoModelForCausalLM": "own.SumModel"}
    edit_json(tmp_path / "config.json", model_type="sum", auto_map=auto_map, kind=kind, rope_parameters=None)
    table = torch.randn(403, 8)
    head = torch.randn(403, 8)
    bias = torch.randn(403)
    save_file({"table.weight": table, "head.weight": head, "head.bias": bias}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="add --trust-remote-code"):
        load_engine(tmp_path)

    engine = load_engine(tmp_path, trust_remote_code=True, max_batch_prefill_tokens=24)
    counts = count_rows(engine)
    requests = requests_of(3, 9, 30)
    for id_, tokens in run_all(engine, requests).items():
        ids = list(requests[id_].prompt)
        for token in tokens:
            assert token.id == (head @ table[ids].mean(0) + bias).argmax()
            ids.append(token.id)
    assert max(counts) == rows


@pytest.mark.parametrize(
    ("damage", "settings", "cause"),
    [
        (lambda tensors: tensors.pop("backbone.norm_f.weight"), {}, "no tensor backbone.norm_f.weight"),
        (lambda tensors: tensors.update({"backbone.norm_f.weight": torch.ones(7)}), {}, r"norm_f.weight is \[7\]"),
        (len, {"num_shard": 2}, "--num-shard needs our decoder"),
        (len, {"quantize": "int8"}, "--quantize int8 needs our decoder"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, damage, settings, cause):
    edit_tensors(save_tiny(tmp_path, "mamba"), damage)
    with pytest.raises(StartupError, match=cause):
        load_engine(tmp_path, **settings)
