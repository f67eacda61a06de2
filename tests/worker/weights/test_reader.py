"""Every tensor of a checkpoint counts, and every row of it."""

import pytest
import torch
from safetensors.torch import save_file

from common.errors import StartupError
from common.generation import GenerationRequest
from tests.support.bare import run_all
from tests.support.checkpoints import edit_json, edit_tensors, oracle, save_tiny
from tests.support.engines import load_all, load_engine
from tests.support.logits import assert_as_transformers, worst_error
from tests.support.vision import save_seeing
from worker.weights.reader import Weights

IDS = [*range(402, 216, -1)]
LAYER = "model.layers.0"
on_both_runners = pytest.mark.parametrize("activation", ["silu", "mish"], ids=["decoder", "transformers"])


def assert_served_as(folder, reference):
    engine = load_engine(folder, disable_grammar_support=True)
    tokens = run_all(engine, {"a": GenerationRequest(IDS[:20], 4, ignore_eos=True)})["a"]
    assert_as_transformers(tokens, reference, IDS[:20])


def add_tensors(folder, added):
    edit_tensors(folder, lambda tensors: tensors.update(added))


@on_both_runners
def test_a_tied_head_that_differs_in_two_rows(tmp_path, activation):
    tied = oracle(save_tiny(tmp_path, tie_word_embeddings=True, hidden_act=activation))
    head = tied.lm_head.weight.clone()
    head[-2:] = torch.stack([head[-1], -head[-1]]) * 20
    add_tensors(tmp_path, {"lm_head.weight": head})
    reference = oracle(tmp_path)
    assert torch.equal(reference.lm_head.weight, head)
    assert not torch.equal(reference.model.embed_tokens.weight, head)
    assert_served_as(tmp_path, reference)


@on_both_runners
def test_names_from_inside_torch_s_wrappers(tmp_path, activation):
    def wrap(tensors):
        for name in [*tensors]:
            tensors["module._orig_mod." + name.replace(".mlp.", "._orig_mod.mlp.module.")] = tensors.pop(name)

    reference = oracle(save_tiny(tmp_path, hidden_act=activation))
    edit_tensors(tmp_path, wrap)
    assert_served_as(tmp_path, reference)


def test_tensors_of_any_type_and_shape_are_read_with_one_parse_of_the_header(tmp_path, monkeypatch):
    dtypes = torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.uint8, torch.int32, torch.int64, torch.bool
    shapes = (), (0, 2), (3,), (3, 1, 5)
    tensors = {f"{dtype} {shape}": (9 * torch.rand(shape)).to(dtype) for dtype in dtypes for shape in shapes}
    save_file(tensors, tmp_path / "model.safetensors")
    weights = Weights([tmp_path / "model.safetensors"])
    monkeypatch.delattr("worker.weights.safetensors_file.safe_open")
    for name, tensor in tensors.items():
        weights.read_any(name).zero_()  # which must not reach the file
        read = weights.read_any(name)
        assert (read.dtype, read.shape, read.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


def test_a_file_that_is_cut_short_while_loading(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"norm.weight": torch.ones(30)}, file)
    weights = Weights([file])
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StartupError, match=r"model\.safetensors cannot be read .*download it again"):
        weights.read_any("norm.weight")


def test_two_versions_of_a_tensor_are_refused(tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in "abc"]
    save_file({"norm.weight": torch.ones(3)}, files[0])
    save_file({"module.norm.weight": torch.ones(3)}, files[1])
    save_file({"norm.weight": torch.zeros(3)}, files[2])
    assert [*Weights(files[:2])] == ["norm.weight"]
    with pytest.raises(StartupError, match=r"a\.safetensors and norm\.weight in c\.safetensors are two versions"):
        Weights(files)


@on_both_runners
@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.self_attn.o_proj.bias",
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.mlp.up_proj.weight_scale",
        f"{LAYER}.mlp.up_proj.lora_A.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_be_dropped_is_refused(tmp_path, activation, name):
    add_tensors(save_tiny(tmp_path, hidden_act=activation), {name: torch.eye(60)[-1].clone()})
    with pytest.raises(StartupError, match=f"no use for the tensor {name}:"):
        load_engine(tmp_path)


@on_both_runners
def test_more_layers_than_the_config_has_are_refused(tmp_path, activation):
    edit_json(save_tiny(tmp_path, hidden_act=activation) / "config.json", num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"model\.layers\.1\.input_layernorm\.weight and 8 more"):
        load_engine(tmp_path)


@pytest.mark.parametrize("name", ["language_model.model.norm.bias", "multi_modal_projector.linear_3.weight"])
def test_a_vision_model_s_text_and_tower_are_both_checked(tmp_path, name):
    add_tensors(save_seeing(tmp_path, "llava"), {name: torch.ones(60)})
    with pytest.raises(StartupError, match=f"no use for the tensor .*{name}"):
        load_engine(tmp_path)


@on_both_runners
def test_tensors_that_change_no_answer_are_passed_over(tmp_path, activation):
    reference = oracle(save_tiny(tmp_path, hidden_act=activation))
    endings = "rotary_emb.inv_freq", "rotary_emb.cos_cached", "masked_bias", "k_scale", "q_proj.input_scale"
    names = [f"{LAYER}.self_attn.{ending}" for ending in endings]
    names += [f"{LAYER}.mlp.up_proj.act_scale", "model.embed_positions.weights"]
    names += ["mtp.fc.weight", "v_head.summary.weight", "model.vision_tower.blocks.0.weight"]
    add_tensors(tmp_path, {name: torch.ones(5) for name in names} | {f"{LAYER}.mlp.up_proj.bias": torch.zeros(100)})
    assert_served_as(tmp_path, reference)


def test_the_layers_of_multi_token_prediction_are_passed_over(tmp_path):
    save_tiny(tmp_path, hidden_act="mish")
    edit_json(tmp_path / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    assert_served_as(tmp_path, oracle(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_narrow_embedding_does_not_round_the_other_layers(tmp_path, dtype):
    name = "model.embed_tokens.weight"
    edit_tensors(save_tiny(tmp_path, dtype=dtype), lambda tensors: tensors.update({name: tensors[name].bfloat16()}))
    loaded = load_all(tmp_path)
    assert loaded.dtype == "float32"
    assert worst_error(loaded.engine.model, oracle(tmp_path), IDS) < 1e-4
