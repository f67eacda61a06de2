"""A model's generation_config.json, against transformers' `generate`."""

import pytest
import torch
from transformers import AutoTokenizer

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.generation_config import load_generation_config
from common.errors import StartupError
from tests.support.checkpoints import edit_json, oracle, save_tiny
from tests.support.cluster import Cluster
from tests.support.http import chat, completion

GREEDY = {"temperature": 0, "ignore_eos": False}


def silent(**fields):
    return {"messages": chat()["messages"], "max_tokens": 30, "seed": 1} | fields


def generated(folder, prompt, **options):
    output = oracle(folder).generate(torch.tensor([prompt]), **{"max_new_tokens": 30, "do_sample": False} | options)
    return output[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model that forbids what it would write first, and whose end is the token that it would write next."""
    folder = save_tiny(tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(silent()["messages"], add_generation_prompt=True).input_ids
    path = folder / "generation_config.json"
    free = generated(folder, prompt)
    edit_json(path, suppress_tokens=[free[0]])
    edit_json(path, begin_suppress_tokens=generated(folder, prompt)[:1])
    edit_json(path, bad_words_ids=[[prompt[-1], generated(folder, prompt)[0]], free[4:6]])
    edit_json(path, eos_token_id=[1, generated(folder, prompt)[1]], min_length=len(prompt) + 12)
    edit_json(path, do_sample=True, temperature=0.4, top_k=5, repetition_penalty=1.2, no_repeat_ngram_size=2)
    with Cluster(tmp_path_factory.mktemp("logs"), folder) as cluster:
        cluster.worker()
        yield cluster, cluster.api(), folder, tokenizer, prompt


def content(api, body):
    return api.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]


def native_ids(api, text, **parameters):
    body = {"inputs": text, "parameters": {"details": True} | parameters}
    return [token["id"] for token in api.http.post("/generate", json=body).json()["details"]["tokens"]]


def test_a_silent_chat_gets_the_models_defaults(served):
    _, api, folder, tokenizer, prompt = served
    expected = generated(folder, prompt)
    assert len(expected) > 12
    if len(expected) < 30:
        expected.pop()  # its end token
    assert content(api, silent(temperature=0)) == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
    assert content(api, silent()) == content(api, silent(temperature=0.4, top_k=5)) != content(api, silent(top_k=0))


def test_a_chat_overrides_the_defaults_but_not_what_is_forbidden(served):
    _, api, folder, _, prompt = served
    off = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    first, end = generated(folder, prompt, min_length=0, **off)
    logits = oracle(folder)(torch.tensor([[*prompt, first]])).logits[0, -2:]
    expected = logits.log_softmax(1)[[0, 1], [first, end]].tolist()

    reply = api.http.post("/v1/chat/completions", json=silent(**GREEDY, **off, min_tokens=0, logprobs=True)).json()
    assert [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]] == pytest.approx(
        expected[:1], abs=1e-4
    )
    assert reply["usage"]["completion_tokens"] == 2
    reply = api.http.post("/v1/completions", json=completion(prompt, **GREEDY, logprobs=0)).json()
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_forbidden_token_is_never_written(served):
    _, api, folder, *_ = served
    (suppressed,) = load_generation_config(Checkpoint.find(str(folder))).suppress_tokens
    assert suppressed not in native_ids(api, "a", max_new_tokens=5, logit_bias={str(suppressed): 100})


def test_none_turns_it_off(served):
    cluster, _, folder, *_ = served
    api = cluster.api(generation_config="none")
    (suppressed,) = load_generation_config(Checkpoint.find(str(folder))).suppress_tokens
    assert native_ids(api, "a", max_new_tokens=5, logit_bias={str(suppressed): 100}) == [suppressed] * 5
    assert content(api, silent()) == content(api, silent(temperature=1, top_k=0, min_tokens=0))


def test_an_encoder_decoder_has_its_defaults_and_a_context_for_each_side(cluster, tmp_path):
    folder = save_tiny(tmp_path / "bart", "bart", max_position_embeddings=64)
    options = {"min_length": 64, "no_repeat_ngram_size": 2, "num_beams": 4, "forced_bos_token_id": 7}
    edit_json(folder / "generation_config.json", **options, forced_eos_token_id=None)
    cluster.worker(model_id=str(folder))
    api = cluster.api(model_id=str(folder))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    article = "z" * 63
    prompt = tokenizer(article, return_tensors="pt").input_ids
    assert prompt.shape == (1, 64)

    expected = oracle(folder).generate(prompt, max_length=64, num_beams=1)[0, 2:].tolist()
    assert native_ids(api, article) == expected
    text = api.http.post("/generate", json={"inputs": article}).json()["generated_text"]
    assert text == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
    assert api.http.post("/v1/completions", json={"prompt": article}).json()["choices"][0]["text"] == text
    sampled = {"prompt": article, "do_sample": True, "seed": 1}
    assert api.http.post("/v1/completions", json=sampled).json()["choices"][0]["text"] != text
    assert api.http.post("/generate", json={"inputs": article + "z"}).status_code == 422


def test_an_old_model_has_its_options_in_its_config(tmp_path):
    (save_tiny(tmp_path) / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", no_repeat_ngram_size=3, top_k=50, do_sample=False)
    config = load_generation_config(Checkpoint.find(str(tmp_path)))
    assert (config.sampling_defaults, config.samples) == ({"no_repeat_ngram_size": 3}, None)


def test_a_wrong_option_is_named(tmp_path):
    edit_json(save_tiny(tmp_path) / "generation_config.json", top_p=7)
    with pytest.raises(StartupError, match=r"`top_p`.*--generation-config none"):
        load_generation_config(Checkpoint.find(str(tmp_path)))
