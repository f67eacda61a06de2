import shutil

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, ByT5Tokenizer

from api.prompts.served_model import ServedModel
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.generation import GenerationRequest, SamplingParams
from common.settings import ApiSettings
from tests.support.bare import run_all
from tests.support.checkpoints import USUAL, VOCAB_SIZE, edit_json, edit_tensors, save_tiny
from tests.support.engines import load_engine


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


DAMAGE = {
    "no tensor model.norm.weight": lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")),
    "no tensor lm_head.weight": lambda f: edit_tensors(f, lambda t: t.pop("lm_head.weight")),
    r"gate_proj.weight is \[100, 60\]": lambda f: edit_json(f / "config.json", intermediate_size=99),
    "is torch.int8": lambda f: edit_tensors(
        f, lambda t: t.update({"lm_head.weight": torch.zeros(1, dtype=torch.int8)})
    ),
    "model.safetensors cannot be read": lambda f: (f / "model.safetensors").write_bytes(b"\0" * 100),
    "has no model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "config.json of .* cannot be read": lambda f: (f / "config.json").write_text("{"),
    "tokenizer": lambda f: [path.unlink() for path in f.glob("tokenizer*")],
    "model type abacus.*upgrade": lambda f: edit_json(f / "config.json", model_type="abacus"),
    "a vit model does not generate text": lambda f: edit_json(f / "config.json", model_type="vit"),
    "no bits or group size": lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "gptq"}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_checkpoint_that_cannot_be_served_is_refused_in_one_line(folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(StartupError, match=cause) as caught:
        load_engine(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("family", "auto"),
    [
        ("bert", AutoModel),
        ("roberta", AutoModelForMaskedLM),
        ("bert", AutoModelForSequenceClassification),
        ("llama", AutoModelForSequenceClassification),
        ("mistral", AutoModel),
    ],
)
def test_a_model_for_another_task_does_not_generate(folder, family, auto):
    auto.from_config(AutoConfig.for_model(family, vocab_size=VOCAB_SIZE, **USUAL)).save_pretrained(folder)
    assert "does not generate text" in load_engine(folder).add("a", GenerationRequest([5, 6], 1)).message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "abacus"}, "--device abacus"),
        ({"max_total_tokens": 9000, "max_batch_total_tokens": 9000}, "use 8192 or less"),
        ({"max_batch_total_tokens": 10**14}, "more memory than is free"),
        ({"max_batch_total_tokens": None, "cache_memory_fraction": 1e-12}, "--cache-memory-fraction"),
    ],
)
def test_impossible_settings_are_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load_engine(tiny, **settings)


def test_tied_weights_may_be_stored_under_the_head(tmp_path):
    save_tiny(tmp_path, tie_word_embeddings=True)
    request = {"a": GenerationRequest([5, 6, 7], 8)}
    before = run_all(load_engine(tmp_path), request)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    assert run_all(load_engine(tmp_path), request) == before


def test_a_head_that_training_has_untied_is_used(folder):
    request = {"a": GenerationRequest([5, 6, 7], 8)}
    before = run_all(load_engine(folder), request)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert run_all(load_engine(folder), request) == before


def test_an_old_bart_has_its_first_tokens_in_its_config(tmp_path):
    edit_json(save_tiny(tmp_path, "bart") / "config.json", forced_bos_token_id=7)
    assert load_engine(tmp_path).vocabulary.start_ids == (0, 7)


def test_a_variant_of_mpt_that_transformers_would_mistake_is_refused(tmp_path):
    with pytest.raises(StartupError, match="qk_ln"):
        load_engine(save_tiny(tmp_path, "mpt", attn_config={"qk_ln": True}))


def test_every_eos_that_is_named_anywhere_counts(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9])
    assert load_engine(folder).vocabulary.eos_ids == {1, 7, 8, 9}


def test_the_cache_takes_no_memory_until_it_is_used(tiny):
    load_engine(tiny)
    before = psutil.Process().memory_info()
    engine = load_engine(tiny, max_batch_total_tokens=2_000_000)
    run_all(engine, {"a": GenerationRequest([5] * 100, 8)})
    after = psutil.Process().memory_info()
    assert after.rss - before.rss < 100e6
    assert engine.model.capacity.num_pages * engine.model.capacity.page_size == 2_000_000


def test_a_tokenizer_that_is_written_in_python(tmp_path):
    for path in save_tiny(tmp_path, "t5").glob("tokenizer*"):
        path.unlink()
    tokenizer = ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path)
    prompt = ServedModel.load(Checkpoint.find(str(tmp_path)), ApiSettings()).encode_raw("Größe", {}).ids
    assert prompt == tokenizer.encode("Größe")
    letter = SamplingParams(logit_bias=((tokenizer.encode("a")[0], 99.0),))
    tokens = run_all(load_engine(tmp_path), {"a": GenerationRequest(prompt, 3, letter)})["a"]
    assert [token.text for token in tokens] == ["a"] * 3
