"""Checkpoints as they are published, where that is not how transformers saves them."""

import json
import re

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from common.errors import StartupError
from tests.support.bare import source_of
from tests.support.checkpoints import edit_json, edit_tensors, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from tests.support.logits import worst_error
from tests.support.shards import in_shards
from worker.weights.formats.detection import detect_format

IDS = torch.randint(400, (186,), generator=torch.Generator().manual_seed(0)).tolist()
FP8_BY_ROW = {"quant_method": "compressed-tensors", "format": "float-quantized"}
FP8_BY_ROW |= {"config_groups": {"all": {"targets": ["Linear"], "weights": {"type": "float", "strategy": "channel"}}}}


def check(folder, reference, bound=1e-4, **settings):
    model = load_engine(folder, max_batch_size=4, disable_grammar_support=True, **settings).model
    assert model.placement.runner == "decoder"
    assert worst_error(model, reference, IDS) < bound
    return model


def check_in_two_shards(folder, reference, bound):
    source = source_of(folder)
    config = json.loads((folder / "config.json").read_text())
    source.weights.format = detect_format(source.weights, lambda name: config if name == "config.json" else {}, 0, 0)
    assert worst_error(in_shards(source, 2), reference, IDS) < bound


def stack_experts(tensors, *, transposed):
    """Put each layer's experts in two tensors."""
    for first in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        prefix = first.removesuffix("0.down_proj.weight")
        count = sum(name.startswith(prefix) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        for name, stack in ("gate_up_proj", torch.cat([gate, up], dim=1)), ("down_proj", down):
            tensors[prefix + name] = stack.mT.contiguous() if transposed else stack


def to_fp8_blocks(weight, size=16):
    """Round a weight, or a stack of them, by blocks. Return the codes, the scales, and the rounded floats."""
    *_, height, width = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -width % size, 0, -height % size))
    scales = padded.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)).abs().amax(dim=(-1, -3)) / 448
    spread = scales.repeat_interleave(size, -1).repeat_interleave(size, -2)[..., :height, :width]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def round_to_fp8(folder, pattern, scale_dims):
    """Round the weights whose names match, and leave them as floats. Return their codes and scales by name."""
    rounded = {}

    def round_weights(tensors):
        for name in [name for name in tensors if re.search(pattern, name)]:
            scales = tensors[name].abs().amax(dim=scale_dims, keepdim=len(scale_dims) == 1) / 448
            codes = (tensors[name] / scales).to(torch.float8_e4m3fn)
            tensors[name] = codes.float() * scales
            rounded.update({name: codes, f"{name}_scale": scales})

    edit_tensors(folder, round_weights)
    assert rounded
    return rounded


@pytest.mark.parametrize("num_experts", [3, 16], ids=["sliced", "spread"])
def test_mxfp4_stays_packed(tmp_path, num_experts):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": num_experts, "num_experts_per_tok": 2}
    save_tiny(tmp_path, **VARIANTS["gpt_oss"] | sizes)
    packed = {}

    def round_stacks(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            count, num_inputs, num_outputs = tensors[name].shape
            blocks = torch.randint(256, (count, num_outputs, num_inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}

    def pack(tensors):
        for name, parts in packed.items():
            del tensors[name]
            tensors.update(parts)

    edit_tensors(tmp_path, round_stacks)
    reference = oracle(tmp_path)
    edit_tensors(tmp_path, pack)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    check(tmp_path, reference, kernels="reference")
    model = check(tmp_path, reference, bound=1e-3)  # these kernels round a quantized layer's inputs to 16 bits
    held = sum(projection.linear.weight.nbytes for projection in model.parameters.projections if projection.top_k)
    num_weights = 2 * num_experts * 96 * (2 * 96 + 64)  # the 64 outputs are padded to two of the kernels' tiles
    assert 8 * held == 4.5 * num_weights
    check_in_two_shards(tmp_path, reference, bound=1e-3)


@pytest.mark.parametrize("variant", ["deepseek_v3", "minimax_m2", "qwen3_5_moe_text", "gemma4_text-experts"])
def test_fp8_in_blocks(tmp_path, variant):
    save_tiny(tmp_path, **VARIANTS[variant])
    rounded = {}

    def round_layers(tensors):
        for name, tensor in tensors.items():
            is_kept = re.search(r"gate\.weight|router|conv1d|in_proj_[ab]\b", name)
            if ".layers." in name and tensor.dim() > 1 and not is_kept:
                codes, scales, tensors[name] = to_fp8_blocks(tensor)
                rounded.update({name: codes, f"{name}_scale_inv": scales})

    edit_tensors(tmp_path, round_layers)
    reference = oracle(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update(rounded))
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    check(tmp_path, reference)
    check_in_two_shards(tmp_path, reference, bound=1e-4)


@pytest.mark.parametrize(
    ("variant", "pattern", "scale_dim"),
    [("granitemoehybrid", r"put_linear\.weight", -1), ("llama4_text", r"experts\.\w+_proj$", -2)],
    ids=["plain", "transposed"],
)
def test_fp8_by_row_in_a_stack_of_experts(tmp_path, variant, pattern, scale_dim):
    rounded = round_to_fp8(save_tiny(tmp_path, **VARIANTS[variant]), pattern, scale_dims=(scale_dim,))
    for name in rounded:
        if name.endswith("down_proj_scale"):  # FBGEMM stores these scales as a column, though the weight is transposed
            rounded[name] = rounded[name].mT.contiguous()
    reference = oracle(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update(rounded))
    edit_json(tmp_path / "config.json", quantization_config=FP8_BY_ROW)
    for tgi_flag in None, "fp8", "compressed-tensors":
        check(tmp_path, reference, quantize=tgi_flag)
    check_in_two_shards(tmp_path, reference, bound=1e-4)


@pytest.mark.parametrize("in_own_file", [False, True])
def test_modelopt_s_fp8_is_read_and_its_nvfp4_is_named(tmp_path, in_own_file):
    def declare(algorithm):
        config = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
        if in_own_file:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
        else:
            edit_json(tmp_path / "config.json", quantization_config=config | {"quant_method": "modelopt"})

    rounded = round_to_fp8(save_tiny(tmp_path, **VARIANTS["nemotron_h-experts"]), r"_proj\.weight", scale_dims=(0, 1))
    unused = ["backbone.layers.0.mixer.in_proj.input_scale", "backbone.layers.2.mixer.k_proj.k_scale"]
    reference = oracle(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update(rounded | {name: torch.tensor(2.0) for name in unused}))
    declare("FP8")
    check(tmp_path, reference)
    declare("NVFP4")
    with pytest.raises(StartupError, match="ModelOpt NVFP4 checkpoints are not supported"):
        load_engine(tmp_path)


@pytest.mark.parametrize(("variant", "transposed"), [("qwen3_5_moe_text", False), ("qwen3_moe", True)])
def test_experts_in_one_tensor(tmp_path, variant, transposed):
    reference = oracle(save_tiny(tmp_path, **VARIANTS[variant]))
    edit_tensors(tmp_path, lambda tensors: stack_experts(tensors, transposed=transposed))
    check(tmp_path, reference)


def test_a_stack_with_too_few_experts_is_refused(tmp_path):
    save_tiny(tmp_path, **VARIANTS["gpt_oss"])
    name = "model.layers.1.mlp.experts.down_proj"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[name][:4]}))
    with pytest.raises(StartupError, match=rf"{name} is \[4, 100, 60\], but config.json makes it \[5, 100, 60\]"):
        load_engine(tmp_path)


@pytest.mark.parametrize("variant", ["mixtral", "minimax_m2", "granitemoehybrid", "nemotron_h-experts", "lfm2_moe"])
def test_experts_under_transformers_own_names_are_not_guessed_at(tmp_path, variant):
    reference = oracle(save_tiny(tmp_path, **VARIANTS[variant]))
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert load_engine(tmp_path).model.placement.runner == "transformers"


@pytest.mark.parametrize(
    ("variant", "old", "new"),
    [("qwen3_5_text", "model.", "model.language_model."), ("nemotron_h", "backbone.", "model.")],
)
def test_another_prefix(tmp_path, variant, old, new):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new, 1)] = tensors.pop(name)

    reference = oracle(save_tiny(tmp_path, **VARIANTS[variant]))
    edit_tensors(tmp_path, rename)
    check(tmp_path, reference)


def test_gemma_4_keeps_projections_in_the_layers_that_share_keys(tmp_path):
    reference = oracle(save_tiny(tmp_path, **VARIANTS["gemma4_text-per-layer"]))
    spare = {f"model.layers.3.self_attn.{name}.weight": torch.ones(4) for name in ("k_proj", "v_proj", "k_norm")}
    edit_tensors(tmp_path, lambda tensors: tensors.update(spare))
    check(tmp_path, reference)


def test_kimi_k2_is_deepseek_v3_and_needs_no_remote_code(tmp_path):
    reference = oracle(save_tiny(tmp_path, **VARIANTS["deepseek_v3"]))
    auto_map = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    auto_map |= {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map=auto_map)
    for trusted in False, True:
        check(tmp_path, reference, trust_remote_code=trusted)


def test_kimi_k2_5_is_served_as_text_and_its_text_config_names_the_quantization(tmp_path):
    def wrap(tensors):
        tensors.update(rounded)
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.patch_embed.proj.weight"] = torch.ones(4)

    save_tiny(tmp_path, **VARIANTS["deepseek_v3"])
    rounded = round_to_fp8(tmp_path, r"experts\.\d", scale_dims=(-1,))
    reference = oracle(tmp_path)
    text_config = json.loads((tmp_path / "config.json").read_text())
    text_config |= {"model_type": "kimi_k2", "quantization_config": FP8_BY_ROW}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text_config}))
    edit_tensors(tmp_path, wrap)
    check(tmp_path, reference)


@pytest.mark.parametrize(
    ("variant", "changes", "obstacle"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.0}, "a swiglu_alpha of 1.0"),
        ("llama4_text", {"num_experts_per_tok": 2}, "inputs weighted for each of several experts"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}, "a time_step_limit"),
    ],
)
def test_a_variant_that_no_spec_expresses_goes_to_transformers(tmp_path, caplog, variant, changes, obstacle):
    caplog.set_level("INFO", "worker")
    engine = load_engine(save_tiny(tmp_path, **VARIANTS[variant] | changes))
    assert engine.model.placement.runner == "transformers"
    assert f"since the decoder lacks {obstacle}" in caplog.text
