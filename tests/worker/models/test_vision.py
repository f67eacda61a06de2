"""From a prompt with images, through the API's tokens and the tower, to transformers' logprobs."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from api.errors import ContextExceeded
from api.prompts.served_model import ServedModel
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.generation import GenerationRequest
from common.images.families import VISION
from common.settings import ApiSettings
from tests.support.bare import run_all
from tests.support.checkpoints import disturbed, edit_json, edit_tensors, oracle, save_tiny
from tests.support.devices import DEVICE
from tests.support.engines import load_all
from tests.support.logits import assert_as_transformers
from tests.support.quantizers import by_bitsandbytes, oracle_with
from tests.support.vision import TEXT, TOWER, drawing, file_of, picture_words, save_seeing, their_inputs
from worker.engine.cache.manager import TURN_OPENING_TOKENS

IMAGES = {"red": drawing("red"), "blue": drawing("blue"), "tall": drawing("green", (40, 70))}
FILES = {name: file_of(image) for name, image in IMAGES.items()}
# The first two have the same tokens, and only their images tell them apart.
PROMPTS = ["Once upon a time ![](red) the mill", "Once upon a time ![](blue) the mill", "![](tall) and ![](red) stood"]
PROMPTS += ["Once upon a time ![](red) the miller ground the grain", "The children skated"]


def check(folder, family, runner, **settings):
    model = ServedModel.load(Checkpoint.find(str(folder)), ApiSettings())
    reference = oracle(folder)
    loaded = load_all(folder, max_batch_prefill_tokens=12, max_batch_size=5, **settings)
    texts = PROMPTS[: 4 if family == "paligemma" else 5]
    engine = loaded.engine
    prompts = {text: model.encode_raw(text, FILES) for text in texts}
    assert engine.model.placement.runner == runner
    most_recomputed = 16 + TURN_OPENING_TOKENS if engine.model.capacity.num_states else 16
    for is_cached in False, runner == "decoder":
        for text, (ids, images) in prompts.items():
            request = GenerationRequest(ids, 12, ignore_eos=True, images=images)
            assert engine.add(text, request, mm_inputs=loaded.encode_images(request) if images else None) is None
        for text, tokens in run_all(engine, {}, also=prompts).items():
            urls = model.mark(text).urls
            inputs = {}
            if urls:
                plain = model.mark(text).text.replace("\ufffc", picture_words(family))
                inputs = their_inputs(folder, family, plain, [IMAGES[url] for url in urls])
                assert inputs.pop("input_ids").tolist() == [prompts[text].ids]
                assert prompts[text].ids.count(model.tokenizer.bos_token_id) <= 1
                assert not is_cached or tokens[-1].finish.cached_tokens >= len(prompts[text].ids) - most_recomputed
            assert_as_transformers(tokens, reference, prompts[text].ids, **inputs)


@pytest.mark.parametrize("family", VISION)
def test_every_family(tmp_path, family):
    save_seeing(tmp_path, family)
    if family == "mllama":
        check(tmp_path, family, "transformers")
    else:
        for kernels in "cpu", "reference":
            check(tmp_path, family, "decoder", kernels=kernels)


def test_an_image_s_tokens_attend_both_ways_on_the_cuda_kernels_too(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("worker.kernels.cuda.attention"), "WANTED_PROGRAMS", 2)
    save_seeing(tmp_path, "gemma3")
    loaded = load_all(tmp_path, device=str(DEVICE), kernels="cuda", dtype="float32", cuda_graphs=[1])
    ids, images = ServedModel.load(Checkpoint.find(str(tmp_path)), ApiSettings()).encode_raw(PROMPTS[0], FILES)
    request = GenerationRequest(ids, 2, images=images)
    loaded.engine.add("a", request, mm_inputs=loaded.encode_images(request))
    inputs = their_inputs(tmp_path, "gemma3", PROMPTS[0].replace("![](red)", "<boi>"), [IMAGES["red"]])
    prompt = inputs.pop("input_ids")[0].tolist()
    assert_as_transformers(run_all(loaded.engine, {}, also="a")["a"], oracle(tmp_path), prompt, **inputs)


def test_a_small_gemma_4_is_causal_within_an_image(tmp_path):
    check(save_seeing(tmp_path, "gemma4", use_bidirectional_attention=None), "gemma4", "decoder")


def test_without_an_image_processor_a_model_is_served_as_text(tmp_path):
    (save_seeing(tmp_path, "qwen3_5") / "preprocessor_config.json").unlink()
    assert not ServedModel.load(Checkpoint.find(str(tmp_path)), ApiSettings()).takes_images
    engine = load_all(tmp_path).engine
    assert engine.model.placement.runner == "decoder"
    tokens = run_all(engine, {"a": GenerationRequest([5, 6, 7], 4, ignore_eos=True)})["a"]
    assert_as_transformers(tokens, oracle(tmp_path), [5, 6, 7])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_tower_that_bitsandbytes_has_quantized(tmp_path, bits):
    base = save_seeing(tmp_path / "base", "qwen3_vl")
    options = {f"load_in_{bits}bit": True}
    out, weights = by_bitsandbytes(
        base, shutil.copytree(base, tmp_path / "out"), AutoModelForImageTextToText, **options
    )
    assert any("visual" in name for name in weights)
    rounded = shutil.copytree(base, tmp_path / "rounded")
    oracle_with(base, weights).save_pretrained(rounded)

    ids, images = ServedModel.load(Checkpoint.find(str(base)), ApiSettings()).encode_raw(PROMPTS[0], FILES)
    request = GenerationRequest(ids, 1, images=images)
    actual, expected = (load_all(folder).encode_images(request).embeddings for folder in (out, rounded))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_a_tower_in_gptq_s_format_is_refused_as_such(tmp_path):
    def quantize_a_layer(tensors):
        del tensors["model.visual.merger.linear_fc1.weight"]
        tensors["model.visual.merger.linear_fc1.qweight"] = torch.zeros(12, 96, dtype=torch.int32)

    edit_tensors(save_seeing(tmp_path, "qwen3_vl"), quantize_a_layer)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    with pytest.raises(StartupError, match=r"vision tower's model\.visual\.merger\.linear_fc1 is packed as gptq"):
        load_all(tmp_path)


def test_another_vision_model_is_served_as_text(tmp_path):
    config = AutoConfig.for_model("llava_onevision", text_config=TEXT | {"model_type": "qwen2"}, vision_config=TOWER)
    disturbed(AutoModelForImageTextToText.from_config(config)).save_pretrained(save_tiny(tmp_path))
    tokens = run_all(load_all(tmp_path).engine, {"a": GenerationRequest([5, 6, 7], 4, ignore_eos=True)})["a"]
    assert_as_transformers(tokens, oracle(tmp_path), [5, 6, 7])


def test_text_that_does_not_fit_the_decoder(tmp_path):
    check(save_seeing(tmp_path, "llava_next", hidden_act="mish"), "llava_next", "transformers")


def test_an_early_llava_has_no_settings_for_its_processor(tmp_path):
    def encode():
        return ServedModel.load(Checkpoint.find(str(tmp_path)), ApiSettings()).encode_raw(PROMPTS[2], FILES)

    path = save_seeing(tmp_path, "llava_next") / "processor_config.json"
    before = encode()
    edit_json(path, patch_size=None, vision_feature_select_strategy=None, num_additional_image_tokens=0)
    assert encode() == before


def test_no_more_images_are_processed_than_fit(tmp_path):
    model = ServedModel.load(Checkpoint.find(str(save_seeing(tmp_path, "idefics3"))), ApiSettings(max_input_tokens=100))
    with pytest.raises(ContextExceeded, match="Given: 160 or more"):
        model.encode_raw("![](red)" * 16, FILES)
